"""What the ranks' fork server does once, for all ranks of all tests."""

import functools
import gc

import hypothesis  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.tensor.parallel  # noqa: F401
from lightning.fabric.utilities import registry

import lightning_distplug  # noqa: F401

# Each Trainer would read the metadata of every installed package, which takes a fifth of a small fit.
registry.entry_points = functools.cache(registry.entry_points)
registry.entry_points(group="lightning.pytorch.callbacks_factory")
gc.freeze()  # or a collection in a rank would copy all of these objects' pages
