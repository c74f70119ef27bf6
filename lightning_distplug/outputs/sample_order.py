"""Learn which samples each batch held, and which of them a DistributedSampler added as padding."""

import operator
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from lightning_distplug.compat.loaders import index_sampler, is_indexed, pads, with_index_sampler
from lightning_distplug.sharding.shard import Shard, counts_up


class Origin(NamedTuple):
    """Where one batch came from."""

    indices: range | np.ndarray | None  # in the dataset; `None` if its keys are not numbers
    size: int | None  # `None` if the dataset's item is the whole batch
    padding: int  # how many of the last samples are repeats


class Recorder:
    """Stands in for a batch sampler and notes what it yields, which workers fetch ahead of the steps."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.sampler = getattr(source, "sampler", source)  # where Lightning calls `set_epoch`
        # Other samplers may number the samples of each rank's own dataset.
        self.spans_ranks = isinstance(source, Shard) or isinstance(self.sampler, DistributedSampler)
        self._origins: deque[Origin] = deque()
        self._taken = 0

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        self._origins, self._taken = deque(), 0
        return self._recording(iter(self._source), self._origins)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)

    def origin(self, batch_index: int) -> Origin | None:
        """Return a batch's origin, and forget all up to it."""
        found = None
        while self._origins and self._taken <= batch_index:
            found, self._taken = self._origins.popleft(), self._taken + 1
        return found

    def _recording(self, batches: Iterator[Any], origins: deque[Origin]) -> Iterator[Any]:
        sampler, drawn = self.sampler, 0
        real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)) if pads(sampler) else np.inf
        for batch in batches:
            is_batch = isinstance(batch, (list, tuple, range)) or np.ndim(batch) > 0
            keys = batch if is_batch else [batch]
            drawn += len(keys)
            origins.append(Origin(_compact(keys), len(keys) if is_batch else None, int(max(0, drawn - real))))
            yield batch


def _compact(keys: Any) -> range | np.ndarray | None:
    try:
        indices = np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except TypeError:
        return None
    run = range(indices[0], indices[0] + len(indices)) if len(indices) else range(0)
    return run if (np.diff(indices) == 1).all() else indices


def recorded(loader: Any) -> Any:
    """Return `loader` with a `Recorder`, unless its order is known without one or cannot be known."""
    if not is_indexed(loader) or recorder_of(loader) is not None or counts_up(index_sampler(loader)):
        return loader
    if loader.num_workers and not loader.in_order:
        raise ValueError("GatherOutputs cannot tell a batch's samples with `in_order=False`. Leave that option out.")
    return with_index_sampler(loader, Recorder(index_sampler(loader)))


def recorder_of(loader: Any) -> Recorder | None:
    source = index_sampler(loader) if is_indexed(loader) else None
    return source if isinstance(source, Recorder) else None
