"""How a loader's samples are numbered when no rank may ask another, and how known ones are left out."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from lightning.fabric.utilities.data import sized_len

from lightning_distplug.data.digests import dataset_digest
from lightning_distplug.data.shard import Shard, sampler_of
from lightning_distplug.outputs.reader import Reader
from lightning_distplug.outputs.sample_order import (
    Indices,
    Recorder,
    Skipping,
    StreamRecorder,
    compact,
    keys_of,
    recorder_of,
)

RANK_STRIDE = 10**12  # ranks with data of their own number it from their multiple of this


class Facts(NamedTuple):
    """What one rank knows about a loader."""

    length: int | None
    is_own: bool
    spans_ranks: bool
    stream_order: list[int | None] | None  # what a stream's order depends on
    planned: int | None  # samples that this rank accounts for
    data: str | None  # a digest of what its dataset stores
    replica: Hashable  # the same on ranks whose samplers draw the same samples of one dataset


def describe(by_rank: Sequence[Facts]) -> dict[str, Any]:
    """Return a loader's entry in the manifest."""
    is_own, first = any(facts.is_own for facts in by_rank), by_rank[0]
    return {
        "length": [facts.length for facts in by_rank] if is_own else first.length,
        "own_ranks": len(by_rank) if is_own else 0,
        "stream_order": first.stream_order,
        "spans_ranks": first.spans_ranks,
        "data": [facts.data for facts in by_rank] if is_own else first.data,
    }


class Source:
    """One loader on this rank, of which it runs `limit` batches.

    Attributes:
        is_copy: Whether a lower rank's sampler has the same samples, so that this rank need not write.
    """

    def __init__(self, reader: Reader, rank: int, ranks: int, limit: int | float, has_peers: bool = False) -> None:
        """Tensor-parallel peers all give the first one's `rank`."""
        self._has_peers = has_peers
        loader, recorder = reader.loader, reader.recorder
        self.reader, self._loader, self._recorder, self._rank, self._limit = reader, loader, recorder, rank, limit
        self.is_copy = False
        self.batch_size = getattr(recorder, "batch_size", None) or getattr(loader, "batch_size", None)
        self._length = sized_len(getattr(loader, "dataset", None))
        self._spans_ranks = ranks == 1 or (recorder is not None and recorder.spans_ranks)
        self._is_own = not self._spans_ranks and (not isinstance(recorder, Recorder) or _draws_all(loader, recorder))
        self.first = rank * RANK_STRIDE
        self.offset = self.first if self._is_own else 0

    @property
    def fingerprint(self) -> Hashable:
        """Of the samples of a rank's own loader. Those that a resumed run leaves out of a dataset are not loaded."""
        if self.is_copy or not (self._is_own and self.reader.may_have_copies):
            return None
        is_partial = isinstance(self._recorder, Recorder) and self._recorder.skipping is not None
        return dataset_digest(self._loader.dataset) if is_partial else self.reader.fingerprint

    @property
    def skipped(self) -> int:
        """How many known samples this rank has left out. Rank 0 does that for all ranks' shards."""
        if isinstance(selection := getattr(self._shard, "select", None), _Selection):
            return 0 if self._rank or self.is_copy else sum(selection.skipped.values())
        return 0 if self._recorder is None or self.is_copy else self._recorder.skipped

    def facts(self) -> Facts:
        is_stream = isinstance(self._recorder, StreamRecorder)
        order = [self.batch_size, getattr(self._loader, "num_workers", None)] if is_stream else None
        data = None if is_stream or self._loader is None else dataset_digest(self._loader.dataset)
        return Facts(self._length, self._is_own, self._spans_ranks, order, self._planned(), data, self._replica(data))

    def _replica(self, data: str | None) -> Hashable:
        if self._has_peers:
            return self._rank
        if not (self._spans_ranks and self.reader.may_have_copies and self._length):
            return None
        rank = getattr(sampler_of(self._loader), "rank", None)
        return None if rank is None else (rank, self._length, data)

    @property
    def _shard(self) -> Shard | None:
        source = getattr(self._recorder, "source", None)
        return source if isinstance(source, Shard) else None

    def _planned(self) -> int | None:
        if self._shard is not None:
            return sum(len(keys_of(batch)) for batch in self._shard.planned()) + self.skipped
        if not isinstance(self._recorder, Recorder):
            return None
        if self._loader.batch_sampler is not None and self._recorder.sampler is self._recorder.source:
            return None  # a batch sampler that does not tell its samples
        drawn = sized_len(self._recorder.sampler)
        return None if drawn is None else int(min(drawn, self._limit * (self.batch_size or math.inf)))


def _draws_all(loader: Any, recorder: Recorder) -> bool:
    return sized_len(recorder.sampler) == sized_len(loader.dataset)


def without_known(
    loader: Any, rank: int, ranks: int, known: Callable[[Indices], np.ndarray], limit: Callable[[], int | float]
) -> Callable[[], None]:
    """Make a `recorded` loader leave out the `known` samples, and return what undoes that."""
    recorder: Any = recorder_of(loader)
    if isinstance(shard := recorder.source, Shard):
        before, shard.select = shard.select, _Selection(known, shard.select)
        return lambda: setattr(shard, "select", before)
    # Whether a stream is sharded is settled only when it is opened.
    offset = functools.cache(lambda: Source(Reader(loader), rank, ranks, math.inf).offset)
    recorder.skipping = Skipping(lambda indices: known(offset() + np.asarray(indices, np.int64)), limit)
    return lambda: setattr(recorder, "skipping", None)


class _Selection:
    def __init__(self, known: Callable[[Indices], np.ndarray], before: Callable[..., Sequence[Any]]) -> None:
        self._known, self._before = known, before
        self.skipped: dict[int, int] = {}  # for each list of batches, which may be asked about again

    def __call__(self, batches: Sequence[Any]) -> list[Any]:
        selected, self.skipped[id(batches)] = [], 0
        for batch in self._before(batches):
            indices = compact(keys_of(batch))
            is_known = np.zeros(1, bool) if indices is None else self._known(indices)
            self.skipped[id(batches)] += int(is_known.sum())
            if not is_known.all():
                selected.append(np.asarray(indices)[~is_known].tolist() if is_known.any() else batch)
        return selected
