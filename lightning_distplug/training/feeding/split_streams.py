"""Split a training stream that every rank reads whole, and keep checking that it is the same on all."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.loaders import pinned
from lightning_distplug.data.cuts import Cutter, Pieces
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.data.random_state import PrivateState, RandomState
from lightning_distplug.training.feeding.passes import BasePass, LoaderPass

Reading = tuple[int, int]  # how often a rank has asked a stream for a step's batches, and a checksum of what it got


class SplitPass(BasePass):
    """Of every `ranks` batches, one. The stream draws from a random state of its own, which the steps cannot part.

    Attributes:
        has_repeated: Whether the last batches did not reach this rank, so that it got another's.
    """

    def __init__(self, whole: LoaderPass, private: PrivateState, rank: int, ranks: int) -> None:
        self.whole, self.private, self.ranks, self._rank = whole, private, ranks, rank
        self.has_repeated = False
        self.reading: Reading = 0, 0

    def __len__(self) -> int:
        return math.ceil(len(self.whole) / self.ranks)

    def batches(self) -> Iterator[Any]:
        self.has_repeated = False
        with self.private.in_use():
            return self._own(iter(self.whole))

    def _own(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.private.in_use():
                group = list(itertools.islice(batches, self.ranks))
            self.reading = self.reading[0] + 1, checksum_of(group, self.reading[1])
            if not group:
                return
            self.has_repeated = self._rank >= len(group)
            yield group[self._rank % len(group)]


class CuttingCollate:
    """Collates only this rank's pieces of a stream's batch."""

    def __init__(self, collate: Callable[[list[Any]], Any], cutter: Cutter, rank: int, seed: int) -> None:
        self._collate, self._cutter, self._rank, self._seed = collate, cutter, rank, seed
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers read it too
        self._is_off = False
        self._samples: list[Any] = []

    def __call__(self, samples: list[Any]) -> Any:
        if self._is_off:
            return self._collate(samples)
        self._samples, checksum, batches = samples, checksum_of(samples), []
        cut, (runs,) = self._cutter([len(samples)])[self._rank]
        with (random := RandomState()).kept():
            for run in runs:
                random.seed(derive_seed(self._seed, int(self.epoch), checksum, run[0]))
                batches.append(self._collate([samples[position] for position in run]))
        return _PinnedPieces(cut, batches, checksum)

    def turn_off(self) -> Any:
        """Leave the batches whole from now on. Return the last one whole, if this process has collated one."""
        self._is_off = True
        return [self._collate(self._samples)] if self._samples else []


class _PinnedPieces(Pieces):
    def pin_memory(self) -> Pieces:
        return Pieces(self.cut, [pinned(each) for each in self.batches], self.checksum)


def checksum_of(batches: Sequence[Any], before: int = 0) -> int:
    marks = [each.checksum if isinstance(each, Pieces) else fingerprint_of([each]) for each in batches]
    return zlib.crc32(repr(marks).encode(), before)


def require_same_streams(by_rank: Sequence[Sequence[Reading]]) -> None:
    for readings in zip(*by_rank, strict=True):
        checksums = dict(reversed(readings))
        if ranks := [rank for rank, (asked, checksum) in enumerate(readings) if checksum != checksums[asked]]:
            raise CollectiveError(
                "The training stream started alike on all ranks, so each has kept only its share of it. But now "
                f"{name_ranks(ranks)} got other data from it. If it shards itself, or is meant to differ, set "
                "`DistPlugStrategy(shard_streams=False)`. If not, give it the same seed on every rank."
            )
