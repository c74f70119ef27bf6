"""Give each rank a contiguous run of the batches that one device would see."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from lightning_distplug.compat.loaders import index_sampler, is_indexed, with_attributes, with_index_sampler

_ORIGINAL = "_distplug_original"


def even_runs(items: Sequence[Any], parts: int) -> list[Sequence[Any]]:
    """Cut `items` into `parts` runs, the longer ones first.

    >>> even_runs("abcde", 3)
    ['ab', 'cd', 'e']
    """
    size, longer = divmod(len(items), parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[start:stop] for start, stop in itertools.pairwise(edges)]


def split_for(batches: Sequence[Sequence[Any]], ranks: int) -> Sequence[Sequence[Any]]:
    """If there are fewer batches than ranks, cut the largest ones until there are enough or none can be cut.

    >>> split_for(["abcd", "e"], 3)
    ['ab', 'cd', 'e']
    """
    if not 0 < len(batches) < ranks:
        return batches
    parts = [1] * len(batches)
    for _ in range(ranks - len(batches)):
        largest = max(range(len(batches)), key=lambda index: len(batches[index]) / parts[index])
        parts[largest] += parts[largest] < len(batches[largest])
    return [run for batch, count in zip(batches, parts, strict=True) for run in even_runs(batch, count)]


def counts_up(source: object) -> bool:
    """Return whether `source` is the batch sampler of a plain, unshuffled loader."""
    return type(source) is BatchSampler and type(source.sampler) is SequentialSampler


class Shard:
    """This rank's batches, in the place of a loader's batch sampler. Until they are dealt, it has the whole length."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader  # as one device would run it
        self._source = index_sampler(loader)
        self.yields_lists = loader.batch_sampler is not None or isinstance(self._source, BatchSampler)
        self.batches: Sequence[Any] | None = None
        self.was_iterated = False
        # Given one device's batches, returns those that are to run. Only rank 0's answer counts.
        self.select: Callable[[Sequence[Any]], Sequence[Any]] = list

    def __len__(self) -> int:
        return len(self._source if self.batches is None else self.batches)

    def __iter__(self) -> Iterator[Any]:
        self.was_iterated = True
        return (list(batch) if isinstance(batch, range) else batch for batch in self.batches or ())

    def list_all(self, limit: int | None) -> list[Any]:
        """Return the first `limit` batches of one device."""
        source = self._source
        if counts_up(source):
            samples, size = range(len(source.sampler)), source.batch_size
            return [samples[index * size : (index + 1) * size] for index in range(len(source))[:limit]]
        # A loader draws its workers' seed first. Doing the same gives a seeded run one device's order.
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.loader.generator)
        batches = itertools.islice(source, limit)
        return [list(batch) for batch in batches] if self.yields_lists else list(batches)


def shard_loader(loader: Any, as_on_one_device: Callable[[Any], Any], allowed: bool) -> tuple[Any, Shard | None]:
    """Return a loader that draws from a new `Shard`, or no shard if the loader is to be left as it is."""
    original = getattr(loader, _ORIGINAL, loader)  # Lightning writes our copies back into a user's CombinedLoader
    if not is_indexed(original):
        return as_on_one_device(original), None
    source = index_sampler(original)
    sampler = getattr(source, "sampler", source)
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        whole = _with_sampler(original, SequentialSampler(sampler.dataset))
    elif allowed and not isinstance(sampler, DistributedSampler) and not isinstance(source, DistributedSampler):
        whole = original
    else:
        return as_on_one_device(original), None
    shard = Shard(as_on_one_device(whole))
    return with_attributes(with_index_sampler(shard.loader, shard), **{_ORIGINAL: original}), shard


def _with_sampler(loader: DataLoader, sampler: SequentialSampler) -> DataLoader:
    source = index_sampler(loader)
    if not hasattr(source, "sampler"):
        return with_attributes(loader, sampler=sampler)
    source = copy.copy(source)
    source.sampler = sampler
    return with_index_sampler(with_attributes(loader, sampler=sampler), source)
