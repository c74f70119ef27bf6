"""Collectives on many tensors at once: one message for each dtype."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives.group import Group


def by_dtype(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def average(tensors: Iterable[Tensor], group: Group, wire_dtype: torch.dtype | None = None) -> None:
    """Replace each tensor by its mean over the ranks."""

    def mean(flat: Tensor) -> Tensor:
        # Dividing first keeps the sum within a 16-bit dtype's range.
        flat = narrowed(flat.div_(dist.get_world_size(group)), wire_dtype)
        dist.all_reduce(flat, group=group)
        return flat

    _together(tensors, mean)


def copy_from_first_rank(tensors: Iterable[Tensor], group: dist.ProcessGroup) -> None:
    def broadcast(flat: Tensor) -> Tensor:
        dist.broadcast(flat, dist.get_global_rank(group, 0), group=group)
        return flat

    _together(tensors, broadcast)


def narrowed(tensor: Tensor, wire_dtype: torch.dtype | None) -> Tensor:
    return tensor if wire_dtype is None or tensor.is_complex() else tensor.to(wire_dtype)


def _together(tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor]) -> None:
    for alike in by_dtype(tensors):
        unflatten_into(alike, collective(flatten(alike)))
