"""Which rows this rank sends to and gets from each rank under a permutation, and moving them."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.payload.tensor_bytes import as_bytes, row_bytes
from lightning_distplug.collectives.transport.allocation import allocate

_WIDE_ROW_BYTES = 128 << 10  # from here, a transfer for each row costs the CPU less than sorting rows by rank


class Rows(NamedTuple):
    """Local row numbers, grouped by the rank at the other end: rank `r` has `order[bounds[r] : bounds[r + 1]]`."""

    order: np.ndarray
    bounds: list[int]

    def by_rank(self) -> list[list[int]]:
        order = self.order.tolist()
        return [order[start:stop] for start, stop in itertools.pairwise(self.bounds)]

    def counts(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.bounds)]

    def spread(self, lengths: Sequence[int]) -> "Rows":
        """Return the same for the points of samples that lie end to end and have these `lengths`."""
        sizes = np.asarray(lengths, np.int64)
        starts = np.cumsum(sizes) - sizes
        edges = np.concatenate([[0], np.cumsum(sizes[self.order])])
        points = np.repeat(starts[self.order] - edges[:-1], sizes[self.order]) + np.arange(edges[-1])
        return Rows(points, edges[self.bounds].tolist())


class Route(NamedTuple):
    out: Rows
    into: Rows

    @classmethod
    def of(cls, indices: np.ndarray, sizes: tuple[int, ...], me: int) -> "Route":
        owners, edges = _layout(sizes)
        first, end = edges[me : me + 2].tolist()
        sources = owners[indices]
        (targets,) = (sources == me).nonzero()
        arrival = sources[first:end].argsort(kind="stable")
        # Arrivals are sorted by rank only, which is enough for a search at the ranks' edges.
        return cls(
            Rows(indices[targets] - first, targets.searchsorted(edges).tolist()),
            Rows(arrival, indices[first:end][arrival].searchsorted(edges).tolist()),
        )

    def reversed(self) -> "Route":
        return Route(self.into, self.out)


@functools.lru_cache(8)
def _layout(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank of each global row, and each rank's first row."""
    return np.repeat(np.arange(len(sizes)), sizes), np.cumsum([0, *sizes])


class Move(NamedTuple):
    rows: Tensor
    route: Route
    wire: torch.device


def move_rows(channel: Channel, moves: Sequence[Move]) -> list[Tensor]:
    """Send each tensor's rows along its route, all in one transfer, and return the rows that arrive."""
    sends: list[tuple[int, Tensor]] = []
    receives: list[tuple[int, Tensor]] = []
    landed = [_queue(route, rows.detach().to(wire), sends, receives) for rows, route, wire in moves]
    channel.transfer(sends, receives)
    del sends, receives  # frees the sorted copies before the results are made
    results = []
    for move in moves:
        rows, order = landed.pop(0)
        results.append((rows if order is None else _select(rows, order.argsort())).to(move.rows.device))
    return results


def _queue(
    route: Route, source: Tensor, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]
) -> tuple[Tensor, np.ndarray | None]:
    """Return where the rows will land and, if that is not yet their place, the row that each one is."""
    landing = allocate((len(route.into.order), *source.shape[1:]), source.dtype, source.device)
    if source.device == CPU and row_bytes(source) >= _WIDE_ROW_BYTES:
        for queue, tensor, ends in ((sends, source, route.out), (receives, landing, route.into)):
            wide = as_bytes(tensor).view(len(tensor), row_bytes(source)).unbind()
            queue.extend((place, wide[row]) for place, rows in enumerate(ends.by_rank()) for row in rows)
        return landing, None
    sends.extend(enumerate(_select(source, route.out.order).split(route.out.counts())))
    receives.extend(enumerate(landing.split(route.into.counts())))
    return landing, route.into.order


def _select(source: Tensor, rows: np.ndarray) -> Tensor:
    selected = allocate((len(rows), *source.shape[1:]), source.dtype, source.device)
    if selected.numel():
        # As bytes, because `index_select` lacks some dtypes.
        index = torch.from_numpy(rows).to(source.device, non_blocking=True)
        torch.index_select(as_bytes(source).view(len(source), -1), 0, index, out=as_bytes(selected).view(len(rows), -1))
    return selected
