"""Learn which samples each batch held, and which of them a DistributedSampler added as padding."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from lightning_distplug.compat.loaders import index_sampler, is_indexed, pads, with_index_sampler
from lightning_distplug.data.fingerprint import Fingerprint
from lightning_distplug.data.shard import Shard, shard_of
from lightning_distplug.data.streams import StreamShard, sample_count

Indices = range | np.ndarray


class Origin(NamedTuple):
    """Where one batch came from."""

    indices: Indices | None  # in the dataset or stream; `None` if its keys are not numbers
    size: int | None  # `None` if the dataset's item is the whole batch
    padding: int = 0  # how many of the last samples are repeats
    streamed: bool = False  # then the size is a guess


class Skipping(NamedTuple):
    """Leaves samples out of a pass."""

    known: Callable[[Indices], np.ndarray]  # a flag for each
    limit: Callable[[], int | float]  # of batches, which Lightning would count after the skipping


class _Recording:
    """Notes each batch's origin as it is drawn, which is ahead of the steps."""

    spans_ranks = False  # whether all ranks number the same samples
    pads = False
    skipping: Skipping | None = None
    skipped = 0  # samples, in this pass

    def __init__(self, source: Any) -> None:
        self.source = source
        self._origins: deque[Origin] = deque()
        self._forgotten = 0

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        self._origins, self._forgotten, self.skipped = deque(), 0, 0
        batches, limit = iter(self.source), math.inf if self.skipping is None else self.skipping.limit()
        return self._record(batches if math.isinf(limit) else itertools.islice(batches, int(limit)), self._origins)

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def origin(self, step: int) -> Origin | None:
        """Return the origin of this rank's `step`-th batch, and forget all before it."""
        while self._origins and self._forgotten < step:
            self._origins.popleft()
            self._forgotten += 1
        return self._origins[0] if self._origins else None

    def _record(self, batches: Iterator[Any], origins: deque[Origin]) -> Iterator[Any]:
        raise NotImplementedError


class Recorder(_Recording):
    """Stands in for a batch sampler."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.sampler = getattr(source, "sampler", source)  # where Lightning calls `set_epoch`
        for name in ("batch_size", "drop_last"):  # Lightning copies attributes into its wrapper for prediction
            if hasattr(source, name):
                setattr(self, name, getattr(source, name))
        self.pads = pads(self.sampler)
        # Other samplers may number the samples of each rank's own dataset.
        self.spans_ranks = isinstance(self.sampler, DistributedSampler)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def _record(self, batches: Iterator[Any], origins: deque[Origin]) -> Iterator[Any]:
        sampler, drawn = self.sampler, 0
        real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)) if self.pads else math.inf
        for batch in batches:
            keys = keys_of(batch)
            drawn += len(keys)
            origin = Origin(compact(keys), len(keys) if keys is batch else None, int(max(0, drawn - real)))
            if self.skipping is not None and origin.indices is not None:
                indices = np.asarray(origin.indices[: len(keys) - origin.padding], np.int64)
                wanted = indices[~self.skipping.known(indices)]
                self.skipped += len(indices) - len(wanted)
                if not len(wanted):
                    continue
                if len(wanted) < len(keys):
                    batch, origin = wanted.tolist(), Origin(wanted, len(wanted))
            origins.append(origin)
            yield batch


class ShardRecorder:
    """Exact evaluation has planned each batch, so nothing needs noting."""

    spans_ranks, pads, skipped = True, False, 0

    def __init__(self, shard: Shard) -> None:
        self.source, self.batch_size = shard, getattr(shard.source, "batch_size", None)

    def origin(self, step: int) -> Origin:
        keys = keys_of(batch := self.source.planned()[step])
        return Origin(compact(keys), len(keys) if keys is batch else None)


class StreamRecorder(_Recording):
    """Stands in for a loader without indices, and numbers its samples."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._skipped_samples = Fingerprint()

    def report_skipped_to(self, fingerprint: Fingerprint) -> None:
        """The loop has drawn its first batch by now."""
        fingerprint.merge(self._skipped_samples)
        self._skipped_samples = fingerprint

    @property
    def spans_ranks(self) -> bool:  # type: ignore[override]
        return isinstance(self.source, StreamShard) and getattr(self.source, "is_sharded", True)

    def _record(self, batches: Iterator[Any], origins: deque[Origin]) -> Iterator[Any]:
        span = range(0)
        for batch in batches:
            if self.spans_ranks:
                span = self.source.spans[-1]
            else:
                span = range(span.stop, span.stop + (sample_count(batch) or 1))
            if self.skipping is not None and self.skipping.known(span).all():
                self.skipped += len(span)
                self._skipped_samples.add(batch)
                continue
            origins.append(Origin(span, len(span), streamed=True))
            yield batch

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning seeds a loader's workers through this one.
        if name == "worker_init_fn":
            setattr(self.source, name, value)
        else:
            super().__setattr__(name, value)


class _StreamShardRecorder(StreamRecorder, StreamShard):
    """Lightning writes it back into a user's CombinedLoader, where the next run must know it for a shard."""


AnyRecorder = Recorder | ShardRecorder | StreamRecorder


def keys_of(batch: Any) -> Any:
    """Return the dataset's keys in what an index sampler yields: that very object if it is a batch of them."""
    return batch if isinstance(batch, (list, tuple, range)) or np.ndim(batch) > 0 else [batch]


def compact(keys: Any) -> Indices | None:
    if isinstance(keys, range):
        return keys if keys.step == 1 else np.asarray(keys, np.int64)
    try:
        indices = np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except TypeError:
        return None
    run = range(indices[0], indices[0] + len(indices)) if len(indices) else range(0)
    return run if (np.diff(indices) == 1).all() else indices


def recorded(loader: Any, caller: str) -> Any:
    """Return a loader that tells each batch's origin."""
    if recorder_of(loader) is not None:
        return loader
    if not is_indexed(loader):
        return (_StreamShardRecorder if isinstance(loader, StreamShard) else StreamRecorder)(loader)
    if loader.num_workers and not loader.in_order:
        raise ValueError(f"{caller} cannot tell a batch's samples with `in_order=False`. Leave that option out.")
    return with_index_sampler(loader, Recorder(index_sampler(loader)))


def recorder_of(loader: Any) -> AnyRecorder | None:
    if (shard := shard_of(loader)) is not None:
        return ShardRecorder(shard)
    source = index_sampler(loader) if is_indexed(loader) else loader
    return source if isinstance(source, (Recorder, StreamRecorder)) else None
