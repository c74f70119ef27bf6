"""Put a rank's share of the batches in the place of a loader's batch sampler."""

import copy
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_distplug.adapters.torchdata import take_remaining_batches, without_position
from lightning_distplug.compat.loaders import (
    index_sampler,
    is_indexed,
    with_attributes,
    with_index_sampler,
    wrapped_sampler,
)

_ORIGINAL = "_distplug_original"


def counts_up(source: object) -> bool:
    """Return whether `source` is the batch sampler of a plain, unshuffled loader."""
    return type(source) is BatchSampler and type(source.sampler) is SequentialSampler


class Shard:
    """This rank's batches. Until they are assigned, it has the whole length.

    Attributes:
        loader: As one device would run it.
        is_own_share: Whether the loader's sampler shards by itself, so that it yields only this rank's samples.
        select: Given one device's batches, returns those that are to run. Only rank 0's answer counts.
    """

    batch_size: int
    drop_last: bool

    def __init__(self, loader: DataLoader, original: DataLoader, is_own_share: bool) -> None:
        self.loader, self.is_own_share = loader, is_own_share
        self._original = original
        self._source = index_sampler(loader)
        self.yields_lists = loader.batch_sampler is not None or isinstance(self._source, BatchSampler)
        self.batches: Sequence[Any] | None = None
        self.was_iterated = False
        self.was_resumed = False
        self.select: Callable[[Sequence[Any]], Sequence[Any]] = list
        self.worker_seeds = torch.Generator()
        self._passes = 0
        # As attributes of its own, since Lightning copies those into its wrapper for prediction.
        known = [name for name in ("sampler", "batch_size", "drop_last") if hasattr(self._source, name)]
        vars(self).update({name: getattr(self._source, name) for name in known})

    def __len__(self) -> int:
        return len(self._source if self.batches is None else self.batches)

    def __iter__(self) -> Iterator[Any]:
        self.was_iterated = True
        return (list(batch) if isinstance(batch, range) else batch for batch in self.batches or ())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def list_all(self, limit: int | None) -> list[Any]:
        """Return the first `limit` batches of one device, and draw the random numbers that it would."""
        remaining = take_remaining_batches(self._original, self.loader)
        self.was_resumed = remaining is not None
        source, batches = self._source, iter(self._source) if remaining is None else remaining
        if remaining is None:
            self._draw_worker_seed()
            if counts_up(source):
                samples, size = range(len(source.sampler)), source.batch_size
                return [samples[index * size : (index + 1) * size] for index in range(len(source))[:limit]]
        if self.loader.num_workers and limit == sized_len(source):
            limit = None  # workers read ahead to the end, where a random sampler draws once more
        batches = itertools.islice(batches, limit)
        return [list(batch) for batch in batches] if self.yields_lists else list(batches)

    def _draw_worker_seed(self) -> None:
        """A loader draws this before its sampler's order. The sharded loader draws it again, from a copy."""
        self._passes += 1
        if self._passes == 1 or not self.loader.persistent_workers:
            generator = self.loader.generator or torch.default_generator
            self.worker_seeds.set_state(generator.get_state())
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)

    def stock_order(self, epoch: int) -> Sequence[int] | None:
        """Return the order in which stock DDP would deal the samples out, unless it is the sampler's own."""
        sampler = _sampler_of(self._original)
        if self.was_resumed or self.select is not list:
            return None
        if type(sampler) is SequentialSampler:
            return range(len(sampler))
        whole: DistributedSampler[int]
        if _is_plain_distributed(sampler):
            whole = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
        elif type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
            whole = DistributedSampler(self.loader.dataset, 1, 0, seed=int(os.getenv("PL_GLOBAL_SEED", "0")))
        else:
            return None
        whole.set_epoch(epoch)
        return list(whole)


def shard_loader(loader: Any, as_on_one_device: Callable[[Any], Any], allowed: bool) -> tuple[Any, Shard | None]:
    """Return a loader that draws from a new `Shard`, or no shard if the loader is to be left as it is."""
    original = getattr(loader, _ORIGINAL, loader)  # Lightning writes our copies back into a user's CombinedLoader
    if not is_indexed(original):
        return as_on_one_device(original), None
    sampler, whole = _sampler_of(original), original
    is_own_share = False
    if _is_plain_distributed(sampler):
        whole = _with_sampler(original, SequentialSampler(sampler.dataset))
    elif (inner := wrapped_sampler(sampler)) is not None:
        whole = _with_sampler(original, inner)
    else:
        is_own_share = _knows_its_rank(sampler) or _knows_its_rank(index_sampler(original))
        if not (allowed or is_own_share):
            return as_on_one_device(original), None
    shard = Shard(as_on_one_device(whole), original, is_own_share)
    attributes = {"generator": shard.worker_seeds, _ORIGINAL: original, **without_position(original)}
    return with_attributes(with_index_sampler(shard.loader, shard), **attributes), shard


def _sampler_of(loader: DataLoader) -> Any:
    source = index_sampler(loader)
    return getattr(source, "sampler", source)


def _is_plain_distributed(sampler: object) -> bool:
    return getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__


def _knows_its_rank(sampler: object) -> bool:
    return any(isinstance(getattr(sampler, name, None), int) for name in ("rank", "process_index"))


def _with_sampler(loader: DataLoader, sampler: Any) -> DataLoader:
    source = index_sampler(loader)
    if not hasattr(source, "sampler"):
        return with_attributes(loader, sampler=sampler)
    source = copy.copy(source)
    source.sampler = sampler
    return with_index_sampler(with_attributes(loader, sampler=sampler), source)
