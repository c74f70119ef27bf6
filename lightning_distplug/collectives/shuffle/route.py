"""Which rows this rank sends to and gets from each rank under a permutation."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Local row numbers, grouped by the rank at the other end: rank `r` has `order[bounds[r] : bounds[r + 1]]`."""

    order: np.ndarray
    bounds: np.ndarray

    def counts(self) -> np.ndarray:
        return self.bounds[1:] - self.bounds[:-1]

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Yield each rank that has rows, with where they start and stop in `order`. Among many ranks, few do."""
        for place, (start, stop) in enumerate(itertools.pairwise(self.bounds.tolist())):
            if start < stop:
                yield place, start, stop

    def spread(self, lengths: Sequence[int]) -> "Rows":
        """Return the same for the points of samples that lie end to end and have these `lengths`."""
        sizes = np.asarray(lengths, np.int64)
        starts = np.cumsum(sizes) - sizes
        edges = np.concatenate([[0], np.cumsum(sizes[self.order])])
        points = np.repeat(starts[self.order] - edges[:-1], sizes[self.order]) + np.arange(edges[-1])
        return Rows(points, edges[self.bounds])


class Route(NamedTuple):
    out: Rows
    into: Rows

    @classmethod
    def of(cls, indices: np.ndarray, sizes: tuple[int, ...], me: int) -> "Route":
        owners, edges = _layout(sizes)
        first, end = edges[me : me + 2].tolist()
        (targets,) = ((indices >= first) & (indices < end)).nonzero()
        wanted = indices[first:end]
        arrival = owners[wanted].argsort(kind="stable")
        # Arrivals are sorted by rank only, which is enough for a search at the ranks' edges.
        return cls(
            Rows(indices[targets] - first, targets.searchsorted(edges)),
            Rows(arrival, wanted[arrival].searchsorted(edges)),
        )

    def reversed(self) -> "Route":
        return Route(self.into, self.out)


@functools.lru_cache(8)
def _layout(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank of each global row, and each rank's first row."""
    return np.repeat(np.arange(len(sizes)), sizes), np.cumsum([0, *sizes])
