"""Decide, before each run of a loop, which batches of each loader this rank gets."""

import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.compat.loaders import index_sampler, is_indexed, set_sampler_epoch
from lightning_distplug.compat.loops import ObservedLoop
from lightning_distplug.compat.trainer_state import shards_data
from lightning_distplug.evaluation.data_checks import DataChecks
from lightning_distplug.sharding.layouts import Batches, even_runs, in_turn, split_for, strided, with_even_end
from lightning_distplug.sharding.shard import Shard, shard_loader
from lightning_distplug.sharding.streams import StreamShard

_CALL = "exact evaluation"


class Assignment:
    """Rank 0's batches are the ones that count: a random sampler gives each rank others."""

    def __init__(self, loop: ObservedLoop, channel: Channel, checks: DataChecks, shard_streams: bool) -> None:
        self._loop, self._channel, self._checks, self._shard_streams = loop, channel, checks, shard_streams
        self._prepared: list[tuple[Any, Shard | None]] = []
        self._wanted: list[int | float] = []  # how many batches are drawn from each loader
        self._drawn: dict[int, Batches] = {}
        self._own_shares: dict[int, list[Batches]] = {}  # of the loaders whose samplers shard by themselves
        self.loaders: list[Any] = []
        self.shards: list[Shard | None] = []  # `None` for a loader that is left as it is, and for a stream
        self.has_odd_batches = False  # smaller ones than one device or stock DDP would have
        self.batches_before: list[int] = []  # for each loader: how many the lower ranks have

    def prepare_loader(self, loader: Any, as_on_one_device: Callable[[Any], Any]) -> Any:
        loader = loader.loader if isinstance(loader, StreamShard) else loader
        loader, shard = shard_loader(loader, as_on_one_device, shards_data(self._loop.trainer))
        if self._shard_streams and not is_indexed(loader) and self._channel.peers:
            loader = StreamShard(loader, self._channel.me, self._channel.size)
        self._prepared.append((loader, shard))
        return loader

    def on_loaders_prepared(self) -> None:
        self.loaders, self.shards = [each for each, _ in self._prepared], [each for _, each in self._prepared]
        self._prepared = []
        channel, counts, limit = self._channel, self._loop.batch_counts, self._loop.limit
        all_counts = self._checks.compare_datasets(self.loaders, self.shards, counts)
        self._wanted = list(counts)
        for index, shard in enumerate(self.shards):
            if shard is not None and not shard.is_own_share:
                if isinstance(limit, int):  # Lightning counts such a limit for each rank
                    length = sized_len(shard)
                    self._wanted[index] = min(limit * channel.size, math.inf if length is None else length)
                if math.isfinite(self._wanted[index]):
                    counts[index] = len(even_runs(range(int(self._wanted[index])), channel.size)[channel.me])
            # At a count of 0, Lightning would skip the loop and checkpoint at other times than the other ranks.
            counts[index] = max(counts[index], int(any(theirs[index] for theirs in all_counts)))

    def draw(self) -> None:
        """List the batches of this run. All ranks do, so that their random numbers advance alike."""
        loop, self._drawn, self._own_shares = self._loop, {}, {}
        for index, loader in enumerate(self.loaders):
            if isinstance(loader, StreamShard):
                self._checks.open_stream(index, loader)
        with preparing(self._channel, _CALL):
            for index, shard in enumerate(self.shards):
                if shard is not None:
                    set_sampler_epoch(shard.loader, loop.trainer.current_epoch)
                    wanted = self._combined_steps() or self._wanted[index]
                    self._drawn[index] = shard.list_all(int(wanted) if math.isfinite(wanted) else None)
        if self._drawn:
            own = {index: batches for index, batches in self._drawn.items() if self._shard(index).is_own_share}
            everyones = share(self._channel, _CALL, own)
            for index in own:
                shares = [theirs[index] for theirs in everyones]
                self._own_shares[index] = self._checks.each_once(index, self._shard(index), shares)

    def assign(self, layout: str, splits_batches: bool) -> None:
        self.batches_before = [0] * len(self.shards)
        if not self._drawn:
            return
        channel = self._channel
        with preparing(channel, _CALL):
            messages: list[Any] = [b""] * channel.size
            is_odd = False
            if channel.me == 0:
                shares = [self._shares(index, layout, splits_batches) for index in self._drawn]
                is_odd = any(
                    len(each[0]) != len(each[-1]) if layout == "global" else sum(map(len, each)) > len(drawn)
                    for each, drawn in zip(shares, self._drawn.values(), strict=True)
                )
                starts = [list(itertools.accumulate(map(len, each), initial=0)) for each in shares]
                for rank in range(channel.size):
                    own = [(each[rank], before[rank]) for each, before in zip(shares, starts, strict=True)]
                    messages[rank] = pickled(own, "a sampler's indices")
        self.has_odd_batches = share(channel, _CALL, is_odd)[0]
        for index, (batches, before) in zip(self._drawn, pickle.loads(channel.swap(messages)[0]), strict=True):
            shard, self.batches_before[index] = self._shard(index), before
            shard.batches, shard.was_iterated = batches, False
            self._loop.batch_counts[index] = max(len(batches), min(1, self._loop.batch_counts[index]))

    def _shares(self, index: int, layout: str, splits_batches: bool) -> Sequence[Batches]:
        shard, ranks = self._shard(index), self._channel.size
        if shard.is_own_share:
            shares = [shard.select(each) for each in self._own_shares[index]]
            return with_even_end(shares) if layout == "global" and shard.yields_lists else shares
        batches, steps = shard.select(self._drawn[index]), self._combined_steps()
        if layout == "global" and self._can_be_strided(index, batches) and not (steps and self._some_are_uneven()):
            return self._strided(shard, batches)
        spread = in_turn if layout == "global" else even_runs
        if steps:
            if self._loop.combination == "max_size_cycle":
                batches = list(itertools.islice(itertools.cycle(batches), steps))
            # Padded, so that a shorter loader is cut at the same steps.
            by_step = spread([*batches, *[None] * (steps - len(batches))], ranks)
            return [[batch for batch in each if batch is not None] for each in by_step]
        if layout == "global":
            return with_even_end(in_turn(batches, ranks)) if shard.yields_lists else self._unbatched(shard, batches)
        return even_runs(split_for(batches, ranks) if shard.yields_lists and splits_batches else batches, ranks)

    def _unbatched(self, shard: Shard, items: Batches) -> list[Batches]:
        order = shard.stock_order(self._loop.trainer.current_epoch)
        return in_turn(items if order is None else order[: len(items)], self._channel.size)

    def _can_be_strided(self, index: int, batches: Batches) -> bool:
        source = index_sampler(self._shard(index).loader)
        return isinstance(source, BatchSampler) and all(len(each) == source.batch_size for each in batches[:-1])

    def _strided(self, shard: Shard, batches: Batches) -> list[Batches]:
        source, ranks, limit = index_sampler(shard.loader), self._channel.size, self._loop.limit
        is_plain = type(source) is BatchSampler
        order = shard.stock_order(self._loop.trainer.current_epoch) if is_plain else None
        if order is None:
            return strided(list(itertools.chain.from_iterable(batches)), ranks, shard.batch_size, shard.drop_last)
        step = ranks * shard.batch_size
        if not isinstance(limit, int) and limit < 1:  # a fraction of the steps, as under stock DDP
            limit = max(1, int(limit * (len(order) // step if shard.drop_last else math.ceil(len(order) / step))))
        return strided(
            order[: limit * step] if isinstance(limit, int) else order, ranks, shard.batch_size, shard.drop_last
        )

    def _some_are_uneven(self) -> bool:
        return any(sum(map(len, batches)) % self._channel.size for batches in self._drawn.values())

    def _combined_steps(self) -> int | None:
        """Return one device's step count if each step has a batch of every loader, which must then stay aligned."""
        loop = self._loop
        if loop.is_sequential or not all(each is not None and not each.is_own_share for each in self.shards):
            return None
        steps = (min if loop.combination == "min_size" else max)(self._wanted)
        return int(steps) if math.isfinite(max(self._wanted)) else None

    def _shard(self, index: int) -> Shard:
        shard = self.shards[index]
        assert shard is not None
        return shard
