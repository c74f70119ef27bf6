"""Turn one loader's samples into each rank's batches, in the layout that `eval_batches` names."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_distplug.data import plan
from lightning_distplug.data.lengths import by_length
from lightning_distplug.data.plan import Batches
from lightning_distplug.data.shard import Shard


class Dealer(NamedTuple):
    """
    Attributes:
        limit: The Trainer's limit of batches, which counts for each rank if it is an int.
        wanted: How many of one device's batches are to be seen.
        splits_batches: Whether to cut batches, if there are fewer than ranks.
        is_sanity_check: Then no score is kept, so the samples need not be one device's.
        lengths: Of the dataset's samples, if the batches are to be made by them.
    """

    shard: Shard
    ranks: int
    layout: str
    limit: int | float
    wanted: int | None
    splits_batches: bool = True
    is_sanity_check: bool = False
    lengths: np.ndarray | None = None

    @property
    def follows_stocks_order(self) -> bool:
        """Of a shuffled loader that is cut short, stock DDP would see other samples than one device."""
        shard = self.shard
        if shard.sampler is None or not shard.is_regular or shard.has_position or shard.select is not list:
            return False
        if self.lengths is not None:
            return False
        is_same = not shard.sampler.shuffle or self.samples_seen == len(shard.inner_sampler)
        return is_same or shard.has_users_sampler or self.is_sanity_check or self.layout == "global"

    @property
    def samples_seen(self) -> int:
        count, size = len(self.shard.inner_sampler), self.shard.batch_size or 1
        return min(count - count % size * self.shard.drop_last, count if self.wanted is None else self.wanted * size)

    def preview(self) -> list[Batches] | None:
        """Return shares of the right lengths, without running the sampler."""
        if self.wanted is None:
            return None
        if self.lengths is not None:
            return plan.in_turn([range(self.shard.batch_size or 1)] * self.wanted, self.ranks)
        if self.shard.sampler is not None and self.shard.batch_size:
            return self.in_order(range(len(self.shard.inner_sampler)))
        return self._spread([range(self.shard.batch_size or 1)] * self.wanted)

    def in_order(self, order: Sequence[Any]) -> list[Batches]:
        """Deal all of a regular loader's samples, less those that the limit and `drop_last` leave out."""
        shard, ranks, size, limit = self.shard, self.ranks, self.shard.batch_size, self.limit
        if size is None:
            return self._spread(order[: self.wanted])
        if self.layout == "auto":
            return plan.as_stock(order[: self.samples_seen], ranks, size, shard.drop_last)
        step = ranks * size
        if not isinstance(limit, int) and limit < 1:  # a fraction of the steps, as under stock DDP
            limit = max(1, int(limit * (len(order) // step if shard.drop_last else math.ceil(len(order) / step))))
        return plan.strided(order[: limit * step] if isinstance(limit, int) else order, ranks, size, shard.drop_last)

    def from_batches(self, batches: Batches) -> list[Batches]:
        """Deal batches that one device has drawn."""
        shard, size = self.shard, self.shard.batch_size
        if self.lengths is not None and size is not None:
            return by_length(batches, self.lengths, self.ranks, size)
        if self.layout == "whole" or size is None:
            shares = self._spread(batches)
            return plan.with_even_end(shares) if self.layout == "global" and shard.yields_lists else shares
        samples = list(itertools.chain.from_iterable(batches))
        return (plan.as_stock if self.layout == "auto" else plan.strided)(samples, self.ranks, size, shard.drop_last)

    def step_by_step(self, batches: Batches, steps: int, cycles: bool) -> list[Batches]:
        """Deal whole batches of a loader that is combined with others, so that all are cut at the same steps."""
        if cycles:
            batches = list(itertools.islice(itertools.cycle(batches), steps))
        spread = plan.even_runs if self.layout == "whole" else plan.in_turn
        by_step = spread([*batches, *[None] * (steps - len(batches))], self.ranks)
        return [[batch for batch in each if batch is not None] for each in by_step]

    def _spread(self, batches: Batches) -> list[Batches]:
        if self.shard.yields_lists and self.splits_batches and self.layout != "global" and not self.shard.drop_last:
            batches = plan.split_for(batches, self.ranks)
        return (plan.even_runs if self.layout == "whole" else plan.in_turn)(batches, self.ranks)


def keeps_loaders_aligned(dealers: Sequence[Dealer], combination: str) -> bool:
    """Return whether stock's batches of combined loaders hold the samples that one device's hold."""
    if not all(each.follows_stocks_order and len(each.shard.inner_sampler) % each.ranks == 0 for each in dealers):
        return False
    if dealers[0].layout == "global":
        return True
    whole_steps = all(each.samples_seen % (each.ranks * (each.shard.batch_size or 1)) == 0 for each in dealers)
    ends_together = combination == "max_size" or len({each.wanted for each in dealers}) == 1
    return whole_steps or (ends_together and not any(each.shard.drop_last for each in dealers))
