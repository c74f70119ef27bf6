"""How `exact_train` cuts a global batch into pieces, and which rank gets which.

A piece is a micro-batch. Without `micro_batch_size`, it is one rank's whole part of the global batch.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_distplug.data.plan import by_cost, even_runs

Positions = Sequence[int]  # of samples in a global batch

_LEAST_GAIN = 1.05  # that `balance` must promise for a step; a smaller one is noise in the ranks' times


class Cut(NamedTuple):
    """One rank's view of one global batch."""

    samples: int  # in the global batch
    ranks: int  # the first so many ranks have a part of the batch, and the others stand in
    places: Sequence[int]  # of this rank's pieces, among all pieces of the batch
    sizes: Sequence[int]  # of this rank's pieces
    idle: int = 0  # how many stand-in pieces this rank runs after its own
    work: float = 0.0  # this rank's samples; with lengths, their total length after padding


class Pieces:
    """What one loader brings to one step on this rank. `checksum` covers the global batch."""

    def __init__(self, cut: Cut, batches: list[Any], checksum: int) -> None:
        self.cut, self.batches, self.checksum = cut, batches, checksum


class Cutter(NamedTuple):
    """
    Attributes:
        micro_batch_size: The most samples in a piece. With `None`, each rank gets one piece.
        joins: Whether a rank's pieces are loaded as one batch.
        least: The fewest samples in a piece, where the rank count decides their size.
        equal_turns: Whether all ranks must run as many pieces, as those of a sharded model must.
        seconds: With `balance`, what each rank needs for a unit of work. This moves pieces, and never changes one.
    """

    ranks: int
    micro_batch_size: int | None = None
    joins: bool = False
    least: int = 1
    equal_turns: bool = False
    seconds: Sequence[float] | None = None

    def __call__(
        self, counts: Sequence[int], lengths: np.ndarray | None = None
    ) -> list[tuple[Cut, list[list[Positions]]]]:
        """Cut a step's batches, of `counts` samples. Return for each rank what each loader is to load.

        >>> [loads for _, loads in Cutter(2, micro_batch_size=2)([5])]
        [[[range(0, 2), range(2, 4)]], [[range(4, 5)]]]
        """
        pieces = self.count_pieces(counts)
        takers = min(self.ranks, pieces)
        if lengths is None:
            runs = [even_runs(range(count), pieces) for count in counts]
            costs: list[float] = list(map(len, runs[0]))
            shares: Sequence[Sequence[int]] = even_runs(range(pieces), takers)
        else:
            runs = [even_runs(np.argsort(-lengths, kind="stable").tolist(), pieces)]
            longest = lengths[[run[0] for run in runs[0]]].tolist()
            costs = [len(run) * length for run, length in zip(runs[0], longest, strict=True)]
            shares = by_cost(costs, takers)
        if self.seconds is not None and pieces > self.ranks > 1:
            shares = _balanced(shares, costs, self.seconds)
        result, turns = [], max(map(len, shares)) if self.equal_turns else 0
        for places in shares:
            loads = [list(map(each.__getitem__, places)) for each in runs]
            idle, work = turns and turns - len(places), float(sum(map(costs.__getitem__, places)))
            cut = Cut(counts[0], takers, places, list(map(len, loads[0])), idle, work)
            result.append((cut, [[range(each[0][0], each[-1][-1] + 1)] for each in loads] if self.joins else loads))
        # A stand-in takes the batch's first samples: a gather's offset of 0 then finds its rows.
        few = [range(min(len(each[0]), 2)) for each in runs]
        stand_in: Any = Cut(counts[0], takers, [0], [len(few[0])], max(0, turns - 1)), [[each] for each in few]
        return result + [stand_in] * (self.ranks - takers)

    def count_pieces(self, counts: Sequence[int]) -> int:
        """Return how many pieces a step has, whose loaders' batches have `counts` samples."""
        if self.micro_batch_size is None:
            return min(self.ranks, max(1, min(counts) // self.least))
        return min(math.ceil(max(counts) / self.micro_batch_size), *counts)


def _balanced(
    even_shares: Sequence[Sequence[int]], costs: Sequence[float], seconds: Sequence[float]
) -> Sequence[Sequence[int]]:
    """Return the places of each rank's pieces, so that the ranks end together. The `costs` go from large to small.

    >>> _balanced([[0, 1], [2, 3]], [1, 1, 1, 1], seconds=[3, 1])
    [[0], [1, 2, 3]]
    """

    def duration(shares: Sequence[Sequence[int]]) -> float:
        return max(sum(costs[at] for at in places) * each for places, each in zip(shares, seconds, strict=True))

    # Rank 0 keeps the first piece, which alone moves BatchNorm's running statistics. Every other rank gets one of the
    # smallest, so that no rank stands in, and each is still timed.
    free = len(costs) - len(seconds) + 1
    shares = [[place] for place in (0, *range(free, len(costs)))]
    loads = [costs[place] for (place,) in shares]
    ends = [((load + costs[1]) * seconds[rank], rank) for rank, load in enumerate(loads)]  # after one more piece
    heapq.heapify(ends)
    for place in range(1, free):
        rank = ends[0][1]
        shares[rank].append(place)
        loads[rank] += costs[place]
        heapq.heapreplace(ends, ((loads[rank] + costs[place + 1]) * seconds[rank], rank))
    return [sorted(each) for each in shares] if duration(shares) * _LEAST_GAIN < duration(even_shares) else even_shares
