"""How `exact_train` cuts a global batch into pieces, and which rank gets which."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_distplug.data.plan import by_cost, even_runs

Positions = Sequence[int]  # of samples in a global batch


class Cut(NamedTuple):
    """One rank's view of one global batch."""

    samples: int  # of the global batch
    ranks: int  # the first so many have a part of it, and the others stand in
    places: Sequence[int]  # of this rank's pieces among all
    sizes: Sequence[int]  # of these
    idle: int = 0  # stand-in pieces that follow them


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
    """

    ranks: int
    micro_batch_size: int | None = None
    joins: bool = False
    least: int = 1
    equal_turns: bool = False

    def __call__(
        self, counts: Sequence[int], lengths: np.ndarray | None = None
    ) -> list[tuple[Cut, list[list[Positions]]]]:
        """Cut a step's batches, of `counts` samples. Return for each rank what each loader is to load.

        >>> [loads for _, loads in Cutter(2, micro_batch_size=2)([5])]
        [[[range(0, 2), range(2, 4)]], [[range(4, 5)]]]
        """
        if self.micro_batch_size is None:
            pieces = min(self.ranks, max(1, min(counts) // self.least))
        else:
            pieces = min(math.ceil(max(counts) / self.micro_batch_size), *counts)
        takers = min(self.ranks, pieces)
        if lengths is None:
            runs = [even_runs(range(count), pieces) for count in counts]
            shares: Sequence[Sequence[int]] = even_runs(range(pieces), takers)
        else:
            runs = [even_runs(np.argsort(-lengths, kind="stable").tolist(), pieces)]
            longest = lengths[[run[0] for run in runs[0]]].tolist()
            shares = by_cost([len(run) * length for run, length in zip(runs[0], longest, strict=True)], takers)
        result, turns = [], max(map(len, shares)) if self.equal_turns else 0
        for places in shares:
            loads = [list(map(each.__getitem__, places)) for each in runs]
            cut = Cut(counts[0], takers, places, list(map(len, loads[0])), turns and turns - len(places))
            result.append((cut, [[range(each[0][0], each[-1][-1] + 1)] for each in loads] if self.joins else loads))
        # A stand-in takes the batch's first samples: a gather's offset of 0 then finds its rows.
        few = [range(min(len(each[0]), 2)) for each in runs]
        stand_in: Any = Cut(counts[0], takers, [0], [len(few[0])], max(0, turns - 1)), [[each] for each in few]
        return result + [stand_in] * (self.ranks - takers)
