"""A loader with indices that the ranks share out: as one device runs it, and this rank's batches of it."""

import copy
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_distplug.adapters.torchdata import has_position, take_remaining_batches, without_position
from lightning_distplug.compat.loaders import (
    index_sampler,
    is_indexed,
    is_plain_distributed,
    with_attributes,
    with_index_sampler,
    wrapped_sampler,
)
from lightning_distplug.data.index_batches import IndexBatches
from lightning_distplug.data.plan import Batches

_ORIGINAL, _SHARD = "_distplug_original", "_distplug_shard"


class Shard:
    """This rank's batches, in the place of a batch sampler.

    Attributes:
        whole: The loader as one device would run it.
        is_own_share: Whether its sampler shards by itself, so that it yields only this rank's samples.
        has_users_sampler: Whether the loader came with one of torch's or Lightning's distributed samplers.
        sampler: Stock DDP's for this rank, less the padding, if stock DDP has one.
        select: Given one device's batches, returns those that are to run. Only rank 0's answer counts.
        plan: Sets `batches`. All ranks call it together.
    """

    def __init__(self, whole: DataLoader, original: DataLoader, is_own_share: bool, has_users_sampler: bool) -> None:
        self.whole, self.original = whole, original
        self.is_own_share, self.has_users_sampler = is_own_share, has_users_sampler
        source = self.source = index_sampler(whole)
        self.yields_lists = whole.batch_sampler is not None or isinstance(source, BatchSampler)
        # Whether it cuts a sampler's order into batches of one size, or does not batch.
        is_cut_as_usual = whole.batch_sampler is not None or self.has_users_sampler
        is_plain = whole.batch_size is not None or (type(source) is BatchSampler and is_cut_as_usual)
        self.is_regular = is_plain or not self.yields_lists
        self.batch_size: int | None = source.batch_size if is_plain else None
        self.drop_last = self.yields_lists and getattr(source, "drop_last", False)
        self.sampler: DistributedSampler | None = None
        self.select: Callable[[Batches], Batches] = list
        self.plan: Callable[[], None] | None = None
        self.batches: Batches | None = None
        self.first = 0  # the batch that the next iterator starts with
        self.was_iterated = self.was_resumed = False

    def planned(self) -> Batches:
        if self.batches is None and self.plan is not None:
            self.plan()
        return self.batches or []

    def __iter__(self) -> Iterator[Any]:
        self.was_iterated = True
        yield from map(self.__getitem__, range(self.first, len(self.planned())))

    def __getitem__(self, step: int) -> Any:
        batch = self.planned()[step]
        return list(batch) if isinstance(batch, range | array) else batch

    def __len__(self) -> int:
        return len(self.source if self.batches is None else self.batches)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "plan": None}

    def loader(self, like: DataLoader) -> DataLoader:
        """Return a copy of `like` that loads this rank's batches."""
        name = "sampler" if like.batch_sampler is None else "batch_sampler"
        return with_attributes(like, **{name: self, _ORIGINAL: self.original}, **without_position(like))

    def marked(self, loader: DataLoader) -> DataLoader:
        """Return a copy that `shard_of` and `original_of` know."""
        return with_attributes(loader, **{_ORIGINAL: self.original, _SHARD: self}, **without_position(loader))

    @property
    def inner_sampler(self) -> Any:
        return sampler_of(self.whole)

    @property
    def is_in_dataset_order(self) -> bool:
        is_shuffled = self.sampler is not None and self.sampler.shuffle
        return self.is_regular and type(self.inner_sampler) is SequentialSampler and not is_shuffled

    @property
    def has_position(self) -> bool:
        return has_position(self.original)

    def list_all(self, limit: int | None, packed: bool = False) -> Batches:
        """Return the first `limit` batches of one device, and draw the random numbers that it would.

        `packed` saves memory, and needs batches of integers.
        """
        remaining = take_remaining_batches(self.original, self.whole)
        self.was_resumed = remaining is not None
        source = self.source
        is_in_order = type(source) is BatchSampler and type(source.sampler) is SequentialSampler
        if remaining is None and is_in_order and not packed:
            samples, size = range(len(source.sampler)), source.batch_size
            return [samples[index * size : (index + 1) * size] for index in range(len(source))[:limit]]
        if self.whole.num_workers and limit == sized_len(source):
            limit = None  # workers read ahead to the end, where a random sampler draws once more
        batches = itertools.islice(source if remaining is None else remaining, limit)
        if packed:
            return IndexBatches(batches)
        return [list(batch) for batch in batches] if self.yields_lists else list(batches)

    def stock_order(self) -> Sequence[Any]:
        """Return the order in which stock DDP deals the samples out."""
        assert self.sampler is not None
        if not self.sampler.shuffle and type(self.inner_sampler) is SequentialSampler:
            return range(len(self.inner_sampler))
        return list(unpadded(self.sampler, 0, 1))


def shard_loader(loader: Any, as_on_one_device: Callable[[Any], Any], allowed: bool) -> Shard | None:
    """Return a new `Shard`, or `None` if the loader is to be left as it is."""
    original = original_of(loader)
    if not is_indexed(original):
        return None
    sampler, whole, is_own_share = sampler_of(original), original, False
    if is_plain_distributed(sampler):
        whole = with_sampler(original, SequentialSampler(sampler.dataset))
    elif (inner := wrapped_sampler(sampler)) is not None:
        whole = with_sampler(original, inner)
    else:
        is_own_share = _knows_its_rank(sampler) or _knows_its_rank(index_sampler(original))
        if not (allowed or is_own_share):
            return None
    return Shard(as_on_one_device(whole), original, is_own_share, has_users_sampler=whole is not original)


def original_of(loader: Any) -> Any:
    """Lightning writes our copies back into a user's CombinedLoader."""
    return getattr(loader, _ORIGINAL, loader)


def shard_of(loader: Any) -> Shard | None:
    """Return what an evaluation loop draws from in the place of `loader`, which is the one that the user sees."""
    shard = vars(loader).get(_SHARD) if is_indexed(loader) else None
    return shard if shard is not None and shard.plan is not None else None


def unpadded(sampler: DistributedSampler, rank: int, ranks: int) -> DistributedSampler:
    """Return `sampler`, or a copy if it is not for that rank, pads or drops."""
    length = len(sampler.dataset)  # type: ignore[arg-type]
    if (sampler.rank, sampler.num_replicas, sampler.total_size) == (rank, ranks, length):
        return sampler
    twin = copy.copy(sampler)
    twin.rank, twin.num_replicas, twin.drop_last = rank, ranks, False
    twin.total_size, twin.num_samples = length, len(range(rank, length, ranks))
    return twin


def takes_each_once(sampler: Any, dataset: Any) -> bool:
    is_plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    return is_plain and len(sampler) == len(sampler.data_source) == sized_len(dataset)


def sampler_of(loader: DataLoader) -> Any:
    source = index_sampler(loader)
    return getattr(source, "sampler", source)


def samplers_in(source: Any) -> Iterator[Any]:
    """Yield a batch sampler, its sampler, and so on."""
    while source is not None:
        yield source
        inner = wrapped_sampler(source)
        source = getattr(source, "sampler", None) if inner is None else inner


def with_sampler(loader: DataLoader, sampler: Any) -> DataLoader:
    source = index_sampler(loader)
    if not hasattr(source, "sampler"):
        return with_attributes(loader, sampler=sampler)
    source = copy.copy(source)
    source.sampler = sampler
    return with_index_sampler(with_attributes(loader, sampler=sampler), source)


def _knows_its_rank(sampler: object) -> bool:
    return any(isinstance(getattr(sampler, name, None), int) for name in ("rank", "process_index"))
