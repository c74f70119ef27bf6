"""The installed MONAI's distributed helpers."""

import importlib
from unittest import mock

import torch
import torch.distributed as dist


def monai_helpers():
    # MONAI's networks, which the helpers do not use, are decorated with something that torch 2.16 has dropped.
    with mock.patch.object(torch.jit, "interface", lambda cls: cls, create=True):
        helpers = importlib.import_module("monai.utils.dist")
    if dist.is_initialized() and dist.get_backend() == "simccl":  # MONAI knows NCCL by its name
        helpers.get_dist_device = lambda: torch.device("sim", 0)
    return helpers
