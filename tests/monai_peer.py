"""The installed MONAI's distributed helpers."""

import importlib
from unittest import mock

import torch


def monai_helpers():
    # MONAI's networks, which the helpers do not use, are decorated with something that torch 2.16 has dropped.
    with mock.patch.object(torch.jit, "interface", lambda cls: cls, create=True):
        return importlib.import_module("monai.utils.dist")
