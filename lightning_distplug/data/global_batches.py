"""One device's batches in an order that a seed fixes, and each rank's part of them."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.loaders import index_sampler, is_indexed, is_plain_distributed, set_sampler_epoch
from lightning_distplug.data.plan import even_runs
from lightning_distplug.data.random_state import PrivateState, RandomState
from lightning_distplug.data.shard import samplers_in, unpadded


def obstacle(loader: Any) -> str | None:
    """Return why the loader's batches cannot be split between ranks, or `None`."""
    if not is_indexed(loader):
        return "it is a stream"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "it has `in_order=False`, so the ranks' parts of a batch would not meet"
    source = index_sampler(loader)
    if loader.batch_sampler is None and not isinstance(source, BatchSampler):
        return "it has `batch_size=None`, so its batches are made in the dataset"
    if any(isinstance(each, DistributedSampler) and not is_plain_distributed(each) for each in samplers_in(source)):
        return "its sampler shards the data in a way of its own"
    return None


class GlobalBatches:
    """The batches that a loader yields on one device."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self.source = index_sampler(loader)
        if is_plain_distributed(sampler := getattr(self.source, "sampler", None)):
            self.source = copy.copy(self.source)
            self.source.sampler = unpadded(sampler, 0, 1)  # type: ignore[arg-type]
        found = (getattr(each, "generator", None) for each in samplers_in(self.source))
        self.generator = next((each for each in found if isinstance(each, torch.Generator)), None)

    def of_epoch(self, epoch: int, seed: int, again: bool = False) -> Iterator[Sequence[Any]]:
        """Yield the keys of an epoch's batches. With `again`, start over at the end, as `max_size_cycle` needs.

        The sampler draws from a random state of its own, so neither it nor the steps change each other's draws.
        """
        set_sampler_epoch(self._loader, epoch)
        if is_plain_distributed(sampler := getattr(self.source, "sampler", None)):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        random = RandomState(others=[] if self.generator is None else [self.generator])
        with random.kept():
            random.seed(derive_seed(seed, epoch))
            private = PrivateState(random)
        passes = itertools.takewhile(len, itertools.repeat(self.source)) if again else [self.source]
        batches = itertools.chain.from_iterable(passes)
        while True:
            with private.in_use():
                drawn = [list(batch) for batch in itertools.islice(batches, _DRAWN_AT_ONCE)]
            yield from drawn
            if len(drawn) < _DRAWN_AT_ONCE:
                return


_DRAWN_AT_ONCE = 16  # batches; swapping the random states for each single one would be slow


class OwnParts:
    """This rank's parts of the global batches, for a loop of the user's own over the training loader."""

    def __init__(self, batches: GlobalBatches, rank: int, ranks: int) -> None:
        self._batches, self._rank, self._ranks = batches, rank, ranks
        self.epoch_and_seed = 0, 0

    def __len__(self) -> int:
        return len(self._batches.source)

    def __iter__(self) -> Iterator[Sequence[Any]]:
        parts = (even_runs(batch, self._ranks)[self._rank] for batch in self._batches.of_epoch(*self.epoch_and_seed))
        return (part for part in parts if len(part))
