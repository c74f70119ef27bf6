"""One device's batches in an order that a seed fixes, and each rank's part of them."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.loaders import index_sampler, is_indexed, is_plain_distributed, set_sampler_epoch
from lightning_distplug.data.plan import even_runs
from lightning_distplug.data.shard import unpadded


def obstacle(loader: Any) -> str | None:
    """Return why the loader's batches cannot be split between ranks, or `None`."""
    if not is_indexed(loader):
        return "it is a stream, or no DataLoader"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "it has `in_order=False`, so the ranks' parts of a batch would not meet"
    source = index_sampler(loader)
    if loader.batch_sampler is None and not isinstance(source, BatchSampler):
        return "it has `batch_size=None`, so its batches are made in the dataset"
    if any(isinstance(each, DistributedSampler) and not is_plain_distributed(each) for each in _samplers(source)):
        return "its sampler shards the data in a way of its own"
    return None


def _samplers(source: Any) -> Iterator[Any]:
    """Yield a batch sampler, its sampler, and so on."""
    while source is not None:
        yield source
        source = getattr(source, "sampler", None)


class GlobalBatches:
    """The batches that a loader yields on one device."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self.source = index_sampler(loader)
        if is_plain_distributed(sampler := getattr(self.source, "sampler", None)):
            self.source = copy.copy(self.source)
            self.source.sampler = unpadded(sampler, 0, 1)  # type: ignore[arg-type]
        found = (getattr(each, "generator", None) for each in _samplers(self.source))
        self.generator = next((each for each in found if isinstance(each, torch.Generator)), None)

    def of_epoch(self, epoch: int, seed: int, again: bool = False) -> Iterator[Sequence[Any]]:
        """Yield an epoch's batches, with `again` over and over. No random state outside is used or changed."""
        set_sampler_epoch(self._loader, epoch)
        if is_plain_distributed(sampler := getattr(self.source, "sampler", None)):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        generators = [torch.default_generator, *([] if self.generator is None else [self.generator])]
        private = _RandomState(generators, derive_seed(seed, epoch))
        passes = itertools.takewhile(len, itertools.repeat(self.source)) if again else [self.source]
        batches = itertools.chain.from_iterable(passes)
        while True:
            with private.in_use():
                drawn = [list(batch) for batch in itertools.islice(batches, _DRAWN_AT_ONCE)]
            yield from drawn
            if len(drawn) < _DRAWN_AT_ONCE:
                return


_DRAWN_AT_ONCE = 16  # batches for each change of the random state


class _RandomState:
    def __init__(self, generators: list[torch.Generator], seed: int) -> None:
        self._generators = generators
        tensors = [
            torch.Generator(each.device).manual_seed(derive_seed(seed, place)).get_state()
            for place, each in enumerate(generators)
        ]
        self._other = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state(), tensors

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        python, numpy, tensors = self._other
        self._other = random.getstate(), np.random.get_state(), [each.get_state() for each in self._generators]
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(self._generators, tensors, strict=True):
            generator.set_state(state)


class OwnParts:
    """This rank's parts of the global batches, in the place of a loader's batch sampler.

    Attributes:
        queue: While it is set, a new iterator takes its parts from it. It is filled as training goes on.
        epoch_and_seed: The order for any other iterator, as in a loop of the user's own over the training loader.
    """

    def __init__(self, batches: GlobalBatches, rank: int, ranks: int) -> None:
        self._batches, self._rank, self._ranks = batches, rank, ranks
        self.queue: deque[Sequence[Any]] | None = None
        self.epoch_and_seed = 0, 0

    def __len__(self) -> int:
        return len(self._batches.source)

    def __iter__(self) -> Iterator[Sequence[Any]]:
        if self.queue is not None:
            return _drained(self.queue)
        parts = (even_runs(batch, self._ranks)[self._rank] for batch in self._batches.of_epoch(*self.epoch_and_seed))
        return (part for part in parts if len(part))


def _drained(queue: deque[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    while queue:
        yield queue.popleft()
