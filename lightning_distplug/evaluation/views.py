"""The loader that the user's code sees: stock DDP's, less the padding. The loop itself draws from a `Shard`."""

import itertools
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from torch.utils.data import DataLoader, DistributedSampler

from lightning_distplug.compat.loaders import (
    as_rebuilt_for_prediction,
    is_plain_distributed,
    rebuilt_with,
    stock_sampler,
    with_index_sampler,
)
from lightning_distplug.data.plan import even_runs
from lightning_distplug.data.shard import Shard, sampler_of, takes_each_once, unpadded, with_sampler


def view_of(shard: Shard, trainer: pl.Trainer, rank: int, ranks: int, layout: str) -> DataLoader:
    """Return the user's loader for this rank. If it is stock's, set the shard's `sampler` too."""
    whole = shard.whole
    if shard.is_own_share:
        return whole
    if layout != "whole" and (sampler := _stocks_sampler(shard, trainer)) is not None:
        sampler = unpadded(sampler, rank, ranks)
        view = with_sampler(whole, sampler) if shard.is_regular else rebuilt_with(trainer, whole, sampler)
        if view is not None:
            shard.sampler = sampler
            return as_rebuilt_for_prediction(view) if trainer.predicting else view
    return with_index_sampler(whole, _SomeBatches(shard.source, rank, ranks, in_a_run=layout == "whole"))


def _stocks_sampler(shard: Shard, trainer: pl.Trainer) -> DistributedSampler | None:
    given, inner = sampler_of(shard.original), shard.inner_sampler
    if not shard.is_regular and shard.whole.batch_sampler is None:  # stock DDP deals such batches whole
        return None
    if shard.has_users_sampler and (shard.is_regular or is_plain_distributed(given)):
        return given
    is_whole = takes_each_once(inner, shard.whole.dataset)
    if not (is_whole or shard.is_regular):  # Lightning would drop the sampler inside this batch sampler
        return None
    return stock_sampler(trainer, shard.original, inner, is_whole)


class _SomeBatches:
    """Every `ranks`-th batch of `source`, or a run of them."""

    def __init__(self, source: Any, rank: int, ranks: int, in_a_run: bool) -> None:
        self._source, self._rank, self._ranks = source, rank, ranks
        self._in_a_run = in_a_run and hasattr(source, "__len__")

    def _steps(self) -> Any:
        steps = range(len(self._source))
        return even_runs(steps, self._ranks)[self._rank] if self._in_a_run else steps[self._rank :: self._ranks]

    def __len__(self) -> int:
        return len(self._steps())

    def __iter__(self) -> Iterator[Any]:
        if self._in_a_run:
            return itertools.islice(self._source, self._steps().start, self._steps().stop)
        return itertools.islice(self._source, self._rank, None, self._ranks)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)
