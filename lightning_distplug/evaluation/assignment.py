"""Decide, for each run of a loop, which batches of each loader this rank gets."""

import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len

from lightning_distplug.collectives.agreement import preparing, send_each, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.compat.loaders import index_sampler, is_indexed, set_sampler_epoch
from lightning_distplug.compat.loops import ObservedLoop
from lightning_distplug.compat.trainer_state import shards_data
from lightning_distplug.data import plan
from lightning_distplug.data.plan import Batches
from lightning_distplug.data.shard import Shard, original_of, sampler_of, shard_loader
from lightning_distplug.data.streams import StreamShard
from lightning_distplug.evaluation.data_checks import DataChecks
from lightning_distplug.evaluation.dealing import Dealer, keeps_loaders_aligned
from lightning_distplug.evaluation.last_batches import OtherEnd, SeenCalls, cut_last_batches
from lightning_distplug.evaluation.lengths import usable_lengths
from lightning_distplug.evaluation.loader_changes import LoaderChanges
from lightning_distplug.evaluation.views import view_of

_CALL = "exact evaluation"


class _Share(NamedTuple):
    batches: Batches
    other_end: OtherEnd | None
    batches_before: int  # of the lower ranks
    is_even: bool


class AssignedLoader:
    """This rank's part in one loader.

    Attributes:
        loader: As the user sees it.
        shard: `None` for a loader that is left as it is, and for a stream.
        places: For each rank, which share it gets. Ranks that hold the same samples have the same.
        count: This rank's batches in the present run, or an estimate until they are planned.
        wanted: How many of one device's batches are to be seen, if that is known.
        is_even: Whether all ranks have as many batches, of the same sizes, as far as is known.
        is_even_under_stock: Whether they are known to have equally many samples there.
        lengths: Of its samples, if the batches are made by them.
        changes: What the user sets on a loader that has a `shard`.
        other_end: Set until the ranks have decided whether to use it.
    """

    def __init__(self, loader: Any, shard: Shard | None) -> None:
        self.loader, self.shard = loader, shard
        self.places: Sequence[int] = ()
        self.count: int | None = None
        self.wanted: int | None = None
        self.other_end: OtherEnd | None = None
        self.lengths: np.ndarray | None = None
        self.changes: LoaderChanges | None = None
        self.batches_before = 0
        self.is_even = self.is_even_under_stock = self.has_batches = False
        self.seen_calls = SeenCalls()

    @property
    def expected_copies(self) -> Sequence[int]:
        """A number for each rank. Ranks with the same number may load the same samples."""
        is_shared_out = isinstance(self.loader, StreamShard) or self.shard is not None
        return self.places if is_shared_out else [0] * len(self.places)

    @property
    def may_have_copies(self) -> bool:
        return len(set(self.expected_copies)) < len(self.places)

    @property
    def unwrapped_loader(self) -> Any:
        return self.loader.loader if isinstance(self.loader, StreamShard) else self.loader


class Assignment:
    """Rank 0's batches are the ones that count: a random sampler gives each rank others."""

    def __init__(
        self, loop: ObservedLoop, channel: Channel, data: Channel, checks: DataChecks, layout: str, shard_streams: bool
    ) -> None:
        self._loop, self._channel, self._data, self._checks = loop, channel, data, checks
        self._layout, self._shard_streams = layout, shard_streams
        self._prepared: list[AssignedLoader] = []
        self.parts: list[AssignedLoader] = []
        self.splits_batches = True
        self.plans_lazily = False  # when a loader's first batch is drawn, which is when its sampler runs under stock

    def prepare_loader(self, loader: Any, as_on_one_device: Callable[[Any], Any]) -> Any:
        loader = original_of(loader.loader if isinstance(loader, StreamShard) else loader)
        is_whole = is_indexed(loader) and getattr(sampler_of(loader), "num_replicas", None) == 1
        shard = None
        if not (is_whole and self._channel.peers):
            shard = shard_loader(loader, as_on_one_device, shards_data(self._loop.trainer))
        if shard is not None:
            shard.plan = partial(self._plan, len(self._prepared))
        loader = as_on_one_device(loader) if shard is None else shard.marked(shard.whole)
        if self._shard_streams and not is_indexed(loader) and self._data.peers:
            loader = StreamShard(loader, self._data.me, self._data.size)
        self._prepared.append(AssignedLoader(loader, shard))
        return loader

    def on_loaders_prepared(self, loaders: list[Any]) -> list[Any]:
        """Lightning has counted one device's batches. Return the loaders that the user is to see."""
        self.release()
        self.parts, self._prepared = self._prepared, []
        if self._data.peers:
            self._checks.require_every_sample([part.unwrapped_loader for part in self.parts])
        counts, limit, me = self._loop.batch_counts, self._loop.limit, self._channel.me
        own_sizes = [(count, _own_samples(part.loader)) for part, count in zip(self.parts, counts, strict=True)]
        own = own_sizes, self._data.me, [_replica(part.shard) for part in self.parts]
        sizes, places, replicas = zip(
            *self._checks.compare_datasets(loaders, [each.shard for each in self.parts], own), strict=True
        )
        self._checks.require_no_leak(self._loop.trainer)
        for index, (part, processed) in enumerate(zip(self.parts, loaders, strict=True)):
            part.places = _declared([each[index] for each in replicas]) or places
            part.has_batches = any(each[index][0] for each in sizes)
            part.is_even = is_indexed(part.loader) and len({each[index] for each in sizes}) == 1
            part.is_even_under_stock = part.is_even or isinstance(part.loader, StreamShard)
            part.count = part.wanted = int(counts[index]) if math.isfinite(counts[index]) else None
            part.lengths = usable_lengths(part.loader, part.shard, self._loop, self._layout, not self.splits_batches)
            if (shard := part.shard) is None or shard.is_own_share:
                continue
            ranks = len(set(part.places))
            if isinstance(limit, int):  # Lightning counts such a limit for each rank
                part.wanted = int(min(limit * ranks, sized_len(shard.source) or math.inf)) if part.count else 0
            shard.whole = processed  # with Lightning's seeding of the workers
            loaders[index] = part.loader = shard.marked(
                view_of(shard, self._loop.trainer, part.places[me], ranks, self._layout)
            )
            set_sampler_epoch(part.loader, self._loop.trainer.current_epoch)
            if self._runs_rebuilt_sampler(part, is_sanity_check=False):
                part.count, part.is_even = sized_len(part.loader), len(shard.inner_sampler) % ranks == 0
            elif (shares := self._dealer(part).preview()) is not None:
                part.count, part.is_even = len(shares[part.places[me]]), plan.is_even(shares, shard.yields_lists)
                part.is_even &= part.lengths is None
        for index, part in enumerate(self.parts):
            self._show_count(index, part)
            part.changes = None if part.shard is None else LoaderChanges(part.shard, loaders[index])
        return loaders

    def release(self) -> None:
        for part in self.parts:
            if part.shard is not None:
                part.shard.plan = None

    def start_run(self) -> None:
        loop, parts = self._loop, self.parts
        # A fetcher that reads ahead, or a loader that samples in a thread, would plan while a step still runs.
        can_wait = not loop.steps_fetch_for_themselves and all(map(_samples_when_asked, parts))
        self.plans_lazily = can_wait and loop.is_sequential
        for index, part in enumerate(parts):
            if isinstance(part.loader, StreamShard):
                self._checks.open_stream(index, part.loader, self._data)
            if (shard := part.shard) is not None:
                shard.batches, shard.first, shard.was_iterated = None if part.has_batches else [], 0, False
                part.other_end = None
            if loop.trainer.state.fn == "fit":  # Lightning does this to the passes, which have no sampler
                for loader in [part.loader] if shard is None else [part.loader, shard.whole]:
                    set_sampler_epoch(loader, loop.trainer.current_epoch)
        if not can_wait:
            self.plan_ahead()

    def plan_ahead(self) -> None:
        for part in () if self.plans_lazily else self.parts:
            if part.shard is not None:
                part.shard.planned()

    def steps_of(self, part: AssignedLoader) -> int | None:
        """Return how many steps this rank runs.

        While the ranks have something to decide together, it is high enough for the loop to ask each for a batch.
        """
        assert part.shard is not None
        if part.shard.batches is not None:
            return max(len(part.shard.batches), 0 if part.other_end is None else part.other_end.first_step + 1)
        return None if part.count is None else max(1, min(part.count, self._most_steps))

    def choose_end(self, index: int) -> bool:
        """Switch to a loader's other end, if its steps so far call for that. Return whether they did."""
        part = self.parts[index]
        assert part.shard is not None and part.shard.batches is not None and part.other_end is not None
        end, part.other_end, batches = part.other_end, None, part.shard.batches
        if is_needed := part.seen_calls.call_for(end):
            part.shard.first, batches = end.first_step, [*batches[: end.first_step], *end.batches]
        self._set_batches(index, batches)
        return is_needed

    @property
    def _most_steps(self) -> Any:
        """For each loader on each rank, beside the limit."""
        trainer = self._loop.trainer
        return trainer.num_sanity_val_steps if trainer.sanity_checking else math.inf

    def _dealer(self, part: AssignedLoader, in_a_run: bool = False) -> Dealer:
        assert part.shard is not None
        loop, ranks, wanted = self._loop, len(set(part.places)), part.wanted
        is_sanity_check = in_a_run and loop.trainer.sanity_checking
        limit = loop.limit
        if is_sanity_check and math.isfinite(most := self._most_steps):
            wanted = int(min(most * (1 if part.shard.is_own_share else ranks), math.inf if wanted is None else wanted))
            limit = min(most, limit) if isinstance(limit, int) else most
        return Dealer(
            part.shard, ranks, self._layout, limit, wanted, self.splits_batches, is_sanity_check, part.lengths
        )

    def _plan(self, index: int) -> None:
        part, channel = self.parts[index], self._channel
        dealer = self._dealer(part, in_a_run=True)
        shares = self._own_shares(index, dealer)
        with preparing(channel, _CALL):
            deal = self._draw(dealer) if shares is None else lambda: shares
            messages: list[Any] = [b""] * channel.size
            if channel.me == 0:
                messages = [pickled(each, "a sampler's indices") for each in self._for_each_rank(part, deal())]
        own: _Share = pickle.loads(send_each(channel, _CALL, messages)[0])
        part.batches_before, part.is_even = own.batches_before, own.is_even
        part.other_end = own.other_end if own.other_end and own.other_end.first_step < self._most_steps else None
        self._set_batches(index, own.batches)

    def _own_shares(self, index: int, dealer: Dealer) -> list[Batches] | None:
        """Return what each rank's own batch sampler yields, if that is what counts."""
        part, shard = self.parts[index], dealer.shard
        if not (shard.is_own_share or self._runs_rebuilt_sampler(part, dealer.is_sanity_check)):
            return None
        with preparing(self._channel, _CALL):
            own = shard.list_all(dealer.wanted) if shard.is_own_share else list(map(list, index_sampler(part.loader)))
        by_place = dict(zip(part.places, share(self._channel, _CALL, own), strict=True))
        shares = [by_place[place] for place in sorted(by_place)]
        if shard.is_own_share:
            if self._is_left_to_lightning(shard) and len({pickle.dumps(each) for each in shares}) == 1:
                shares = plan.in_turn(shares[0], len(shares))  # the sampler has a `rank`, but does not shard by it
            shares = self._checks.each_once(index, shard, shares)
            shares = shares if self._channel.me else [shard.select(each) for each in shares]
        elif sorted(itertools.chain(*itertools.chain(*shares))) != list(range(len(shard.inner_sampler))):
            return None
        elif dealer.is_sanity_check:
            shares = [each[: int(min(self._most_steps, len(each)))] for each in shares]
        return plan.with_even_end(shares) if self._layout == "global" and shard.yields_lists else shares

    def _is_left_to_lightning(self, shard: Shard) -> bool:
        """Return whether stock DDP would share out what the loader's sampler yields."""
        is_distributed = isinstance(shard.inner_sampler, torch.utils.data.DistributedSampler)
        return shards_data(self._loop.trainer) and not is_distributed

    def _runs_rebuilt_sampler(self, part: AssignedLoader, is_sanity_check: bool) -> bool:
        """Stock DDP builds the user's batch sampler anew on each rank. If cut short, that has other samples."""
        shard = part.shard
        if shard is None or shard.sampler is None or shard.is_regular or shard.select is not list:
            return False
        sees_all = part.wanted == sized_len(shard.source) and not shard.drop_last
        return self._loop.is_sequential and (sees_all or is_sanity_check)

    def _draw(self, dealer: Dealer) -> Callable[[], list[Batches]]:
        """Run the sampler, as every rank must for its random numbers to advance. Return what deals the result."""
        shard, loop, steps = dealer.shard, self._loop, self._combined_steps()
        if dealer.follows_stocks_order and steps is None:
            return partial(dealer.in_order, shard.stock_order())
        # Stock DDP's shuffle draws nothing from the global generator, which training goes on with.
        keeps_state = loop.trainer.state.fn == "fit" and shard.sampler is not None and shard.sampler.shuffle
        with torch.random.fork_rng(devices=[], enabled=keeps_state):
            batches = shard.list_all(steps or dealer.wanted, packed=dealer.lengths is not None)
        if steps is None:
            return lambda: dealer.from_batches(batches if shard.select is list else shard.select(batches))
        return partial(dealer.step_by_step, batches, steps, loop.combination == "max_size_cycle")

    def _for_each_rank(self, part: AssignedLoader, shares: list[Batches]) -> list[_Share]:
        assert part.shard is not None
        other_ends: Sequence[OtherEnd | None] = [None] * len(shares)
        shard = part.shard
        if self._layout == "auto" and self._loop.is_sequential and shard.yields_lists and not shard.drop_last:
            padded_batch_size = None if self._loop.trainer.predicting else shard.batch_size
            shares, other_ends = cut_last_batches(shares, part.seen_calls, self.plans_lazily, padded_batch_size)
        starts = list(itertools.accumulate(map(len, shares), initial=0))
        is_even = plan.is_even(shares, shard.yields_lists)
        return [_Share(shares[at], other_ends[at], starts[at], is_even) for at in part.places]

    def _combined_steps(self) -> int | None:
        """Return one device's step count if each step has a batch of every loader, and they must be kept aligned."""
        loop = self._loop
        if loop.is_sequential or not all(each.shard is not None and not each.shard.is_own_share for each in self.parts):
            return None
        dealers = [self._dealer(part, in_a_run=True) for part in self.parts]
        wanted = [each.wanted for each in dealers if each.wanted is not None]
        if len(wanted) < len(dealers) or keeps_loaders_aligned(dealers, loop.combination):
            return None
        return (min if loop.combination == "min_size" else max)(wanted)

    def _set_batches(self, index: int, batches: Batches) -> None:
        part = self.parts[index]
        assert part.shard is not None
        part.shard.batches = batches if math.isinf(self._most_steps) else batches[: self._most_steps]
        if not self._loop.trainer.sanity_checking:
            part.count = len(batches)
            self._show_count(index, part)
        self._loop.recount()

    def _show_count(self, index: int, part: AssignedLoader) -> None:
        # At a count of 0, Lightning would skip the loop and checkpoint at other times than the other ranks.
        if part.count is not None:
            self._loop.batch_counts[index] = max(part.count, int(part.has_batches))


def _own_samples(loader: Any) -> int | None:
    return sized_len(sampler_of(loader)) if is_indexed(loader) else None


def _replica(shard: Shard | None) -> tuple[int, int] | None:
    """Return the rank and the rank count that the user has given torch's sampler."""
    if shard is None or not shard.has_users_sampler:
        return None
    sampler = sampler_of(shard.original)
    return sampler.rank, sampler.num_replicas


def _declared(replicas: Sequence[tuple[int, int] | None]) -> list[int] | None:
    """Return each rank's share, if their samplers together make one whole."""
    given = {each for each in replicas if each is not None}
    is_whole = None not in replicas and given == {(rank, len(given)) for rank in range(len(given))}
    return [each[0] for each in replicas if each is not None] if is_whole else None


def _samples_when_asked(part: AssignedLoader) -> bool:
    is_plain = part.shard is None or type(part.loader).__iter__ is torch.utils.data.DataLoader.__iter__
    return is_plain and part.count is not None
