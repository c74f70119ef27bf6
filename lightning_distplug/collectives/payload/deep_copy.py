"""`copy.deepcopy`, for objects with tensors and array subclasses in them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_distplug.collectives.payload.subclasses import metadata_of, plain, with_metadata

ATOMS = frozenset({str, int, float, bool, bytes, complex, type(None)})


def deep_copy(value: Any, device: torch.device | None, memo: dict[int, Any] | None = None) -> Any:
    """Return a copy whose tensors are detached and on `device`. `memo` has stand-ins for objects, by `id`."""
    with _CopyingTensors(device):
        return copy.deepcopy(value, memo)


def copy_tensor(tensor: Tensor, device: torch.device | None) -> Tensor:
    if (metadata := metadata_of(tensor)) is not None:
        attributes = deep_copy(metadata.attributes, None)
        return with_metadata(copy_tensor(plain(tensor), device), metadata._replace(attributes=attributes))
    copied = tensor.detach().to(device or tensor.device, copy=True)
    return nn.Parameter(copied, tensor.requires_grad) if type(tensor) is nn.Parameter else copied


class _CopyingTensors(TorchFunctionMode):
    """Torch would copy a view's whole storage, and refuse a tensor that is part of a graph."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return copy_tensor(args[0], self._device) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
