"""Split a training stream that every rank reads whole, and keep checking that it is the same on all ranks.

There are two ways to split one. The ranks can take turns, so that each trains on one of every n batches. Under
`exact_train`, a DataLoader's batch is the global batch, and each rank collates its own pieces of every batch.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.loaders import pinned
from lightning_distplug.data.cuts import Cutter, Pieces
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.data.random_state import PrivateState, RandomState
from lightning_distplug.data.streams import own_turns
from lightning_distplug.training.feeding.passes import BasePass, LoaderPass

Reading = tuple[int, int]  # the steps for which a rank has read a stream, and a checksum of all that it has read


class _Turn(NamedTuple):
    """What a rank keeps of the batches that a stream yields for one step."""

    batch: Any
    marks: list[Hashable]  # of all those batches


class SplitPass(BasePass):
    """Yields one of every `ranks` batches of `whole`.

    The stream draws from a random state of its own. The ranks' global states part as soon as their steps draw
    different amounts, and a shuffle buffer would then give each rank another order.

    Attributes:
        has_repeated: Whether the stream ended before this rank's turn, so that it has yielded another rank's batch.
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
                turn = self._read_step(batches)
            steps, checksum = self.reading
            self.reading = steps + 1, _checksum_of(turn.marks, checksum)
            if not turn.marks:
                return
            self.has_repeated = self._rank >= len(turn.marks)
            yield turn.batch

    def _read_step(self, batches: Iterator[Any]) -> _Turn:
        """Read all ranks' batches for one step, so that every rank is at the same place in the stream."""
        marks: list[Hashable] = []
        first = None  # is repeated if the stream ends before this rank's turn

        def inspect(batch: Any) -> None:
            nonlocal first
            first = first if marks else batch
            marks.append(mark_of(batch))

        own = list(own_turns(itertools.islice(batches, self.ranks), self._rank, self.ranks, inspect))
        return _Turn(own[0] if own else first, marks)


class CuttingCollate:
    """Takes the place of a stream's `collate_fn`, and collates only this rank's pieces of each batch."""

    def __init__(self, collate: Callable[[list[Any]], Any], cutter: Cutter, rank: int, seed: int) -> None:
        self._collate, self._cutter, self._rank, self._seed = collate, cutter, rank, seed
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers read it too
        self._is_off = False
        self._samples: list[Any] = []

    def __call__(self, samples: list[Any]) -> Any:
        if self._is_off:
            return self._collate(samples)
        self._samples, checksum, batches = samples, _checksum_of(list(map(mark_of, samples))), []
        cut, (runs,) = self._cutter([len(samples)])[self._rank]
        with (random := RandomState()).kept():
            for run in runs:
                random.seed(derive_seed(self._seed, int(self.epoch), checksum, run[0]))
                batches.append(self._collate([samples[position] for position in run]))
        return _PinnedPieces(cut, batches, checksum)

    def turn_off(self) -> list[Any]:
        """Leave the batches whole from now on. Return the last one whole, if this process has collated one."""
        self._is_off = True
        return [self._collate(self._samples)] if self._samples else []


class _PinnedPieces(Pieces):
    def pin_memory(self) -> Pieces:
        return Pieces(self.cut, [pinned(each) for each in self.batches], self.checksum)


def mark_of(batch: Any) -> Hashable:
    """Return a few numbers that are equal on ranks that have read the same batch, or `None` if it is unreadable."""
    return batch.checksum if isinstance(batch, Pieces) else fingerprint_of([batch])


def _checksum_of(marks: list[Hashable], before: int = 0) -> int:
    return zlib.crc32(repr(marks).encode(), before)


def require_same_streams(by_rank: Sequence[Sequence[Reading]]) -> None:
    """Raise if ranks that have read a split stream for equally many steps have got different data from it."""
    for readings in zip(*by_rank, strict=True):
        first_checksums = dict(reversed(readings))  # by the count of steps
        if ranks := [rank for rank, (steps, checksum) in enumerate(readings) if checksum != first_checksums[steps]]:
            raise CollectiveError(
                "The training stream is split, so each rank keeps only its share of it. But now "
                f"{name_ranks(ranks)} got other data from it. If it shards itself, or is meant to differ, set "
                "`DistPlugStrategy(shard_streams=False)`. If not, give it the same seed on every rank."
            )
