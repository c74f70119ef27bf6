"""Copies that share nothing with the caller's data."""

from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.payload.tree import Tree


def moved(value: Any, device: torch.device) -> Any:
    """Return `value` with a detached copy, on `device`, of each tensor in it."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, list) and set(map(type, value)) <= {str, int, float}:
        return list(value)
    tree = Tree(value, "", lambda node: isinstance(node, Tensor))
    if not tree.kinds:
        return value
    return tree.rebuild({path: moved(leaf, device) for path, leaf in tree.leaves.items()})
