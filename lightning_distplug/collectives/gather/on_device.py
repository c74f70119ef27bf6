"""Gather device tensors with one all-gather for each dtype, and sum their gradients with one reduce-scatter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_distplug.collectives.gather.layout import Layout
from lightning_distplug.collectives.transport.device_plane import DevicePlane


def all_gather(plane: DevicePlane, layouts: Sequence[Layout], parts: Sequence[Tensor]) -> list[Tensor]:
    """Return each part joined with the other ranks'."""
    results: dict[int, Tensor] = {}
    for members in _by_dtype(parts):
        counts = [layouts[index].element_counts() for index in members]
        own = _end_to_end([parts[index].detach().to(plane.device) for index in members])
        whole = plane.all_gather(own, list(map(sum, zip(*counts, strict=True))))
        if len(members) == 1 and layouts[members[0]].is_end_to_end:
            results[members[0]] = whole.view(layouts[members[0]].shape).detach()
            continue
        runs = whole.split([count for of_rank in zip(*counts, strict=True) for count in of_rank])
        for place, index in enumerate(members):
            results[index] = layouts[index].join(runs[place :: len(members)])
    return [results[index] for index in range(len(parts))]


def reduce_scatter(plane: DevicePlane, layouts: Sequence[Layout], gradients: Sequence[Tensor]) -> list[Tensor]:
    """Return the sum over ranks of this rank's piece of each gradient."""
    me, sums = plane.group.rank(), {}
    for members in _by_dtype(gradients):
        counts = [layouts[index].element_counts() for index in members]
        if len(members) == 1 and layouts[members[0]].is_end_to_end:
            whole = gradients[members[0]].reshape(-1)
        else:
            pieces = [layouts[index].pieces(gradients[index]) for index in members]
            whole = _end_to_end([piece for of_rank in zip(*pieces, strict=True) for piece in of_rank])
        own = plane.reduce_scatter(whole, list(map(sum, zip(*counts, strict=True))))
        for index, run in zip(members, own.split([each[me] for each in counts]), strict=True):
            sums[index] = run.view(layouts[index].piece_shape(me))
    return [sums[index] for index in range(len(gradients))]


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    members: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        members.setdefault(tensor.dtype, []).append(index)
    return list(members.values())


def _end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([tensor.reshape(-1) for tensor in tensors])
