"""Move tensors' rows along their routes: between pairs on the host, and in one all-to-all on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.tensor_bytes import as_bytes, row_bytes, upload
from lightning_distplug.collectives.payload.words import word_dtype
from lightning_distplug.collectives.shuffle.route import Route, Rows
from lightning_distplug.collectives.shuffle.wide_rows import has_wide_rows, row_by_row
from lightning_distplug.collectives.transport.allocation import allocate
from lightning_distplug.collectives.transport.device_plane import DevicePlane


def move_on_host(channel: Channel, routes: Sequence[Route], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the rows that arrive, on the device of those that leave."""
    sends: list[tuple[int, Tensor]] = []
    receives: list[tuple[int, Tensor]] = []
    landed = []
    for route, tensor in zip(routes, tensors, strict=True):
        source = tensor.detach().cpu() if channel.peers else tensor.detach()
        landed.append(allocate((len(route.into.order), *source.shape[1:]), source.dtype, source.device))
        if has_wide_rows(source):
            sends += row_by_row(source, route.out)
            receives += row_by_row(landed[-1], route.into)
        else:
            sends += _by_rank(_select(source, route.out.order), route.out)
            receives += _by_rank(landed[-1], route.into)
    channel.transfer(sends, receives)
    del sends, receives  # frees the sorted copies before the results are made
    results = []
    for route, tensor in zip(routes, tensors, strict=True):
        rows = landed.pop(0)
        results.append((rows if has_wide_rows(rows) else _select(rows, route.into.order.argsort())).to(tensor.device))
    return results


def move_on_device(plane: DevicePlane, routes: Sequence[Route], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same in one all-to-all, of bytes: for each rank, its rows of each tensor in turn."""
    widths = np.array([row_bytes(tensor) for tensor in tensors])[:, None]
    sent = np.stack([route.out.counts() for route in routes]) * widths
    received = np.stack([route.into.counts() for route in routes]) * widths
    outgoing = _interleaved(
        [
            as_bytes(_select(tensor.detach().to(plane.device), route.out.order))
            for route, tensor in zip(routes, tensors, strict=True)
        ],
        sent,
    )
    incoming = plane.all_to_all(outgoing, sent.sum(0).tolist(), received.sum(0).tolist())
    del outgoing
    results = []
    for route, tensor, content in zip(routes, tensors, _separated(incoming, received), strict=True):
        rows = content.view(tensor.dtype).view(len(route.into.order), *tensor.shape[1:])
        results.append(_select(rows, route.into.order.argsort()).to(tensor.device))
    return results


def _interleaved(contents: Sequence[Tensor], counts: np.ndarray) -> Tensor:
    """Order bytes by rank first. `counts[t, r]` of `contents[t]` are for rank `r`."""
    if len(contents) == 1 or not counts.any():
        return contents[0]
    runs = [iter(content.split(own[own > 0].tolist())) for content, own in zip(contents, counts, strict=True)]
    return torch.cat([next(runs[index]) for index in counts.T.nonzero()[1].tolist()])


def _separated(content: Tensor, counts: np.ndarray) -> list[Tensor]:
    """Undo `_interleaved`."""
    if len(counts) == 1:
        return [content]
    runs: list[list[Tensor]] = [[content[:0]] for _ in counts]
    for index, run in zip(counts.T.nonzero()[1].tolist(), content.split(counts.T[counts.T > 0].tolist()), strict=True):
        runs[index].append(run)
    return [torch.cat(own) for own in runs]


def _by_rank(tensor: Tensor, ends: Rows) -> list[tuple[int, Tensor]]:
    """Return the bytes of each rank's run of rows."""
    counts = ends.counts() * row_bytes(tensor)
    (places,) = counts.nonzero()
    runs = as_bytes(tensor).split(counts[places].tolist()) if len(places) else ()
    return list(zip(places.tolist(), runs, strict=True))


def _select(source: Tensor, rows: np.ndarray) -> Tensor:
    selected = allocate((len(rows), *source.shape[1:]), source.dtype, source.device)
    if selected.numel():
        # As integers, because `index_select` lacks some dtypes.
        words, target = (as_bytes(each).view(word_dtype(each.dtype)).view(len(each), -1) for each in (source, selected))
        torch.index_select(words, 0, upload(rows, source.device), out=target)
    return selected
