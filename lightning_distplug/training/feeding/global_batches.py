"""Exact training on loaders that have indices.

Rank 0 draws the indices of the global batches, some steps ahead of the loaders. It cuts each batch into pieces
(`data/cuts.py`), and *deals* them: it sends every rank the indices of that rank's pieces. A rank loads only those.
"""

import itertools
import math
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.collectives.agreement import preparing, require_same, send_each, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.loaders import with_attributes, with_index_sampler
from lightning_distplug.compat.trainer_state import shards_data
from lightning_distplug.compat.training import batch_norms
from lightning_distplug.compat.training_loops import forget_loader_states
from lightning_distplug.data.cuts import Cut, Cutter, Pieces
from lightning_distplug.data.global_batches import GlobalBatches, OwnParts, obstacle
from lightning_distplug.data.lengths import lengths_of
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.data.seeded import SeededDataset, SeededKeys
from lightning_distplug.data.shard import original_of
from lightning_distplug.training.feeding.passes import BasePass
from lightning_distplug.training.feeding.stored_steps import steps_to_run
from lightning_distplug.training.feeding.worker_draws import KeysWithSeed
from lightning_distplug.training.options import TrainingOptions

_CALL = "exact_train"
_STEPS_AT_ONCE = 32
_STEPS_AT_ONCE_IN_BALANCE = 4  # a step that is dealt cannot follow a change in a rank's speed any more


class _RankPart(NamedTuple):
    """One rank's part in one step."""

    cut: Cut
    keys: Sequence[Sequence[Any] | None]  # by loader, and then by piece: the dataset's keys to load
    checksum: int  # of the epoch's global batches, up to this one


class Order:
    """Where a run is in its data. Nothing in it depends on the rank count, so a checkpoint resumes on any."""

    def __init__(self) -> None:
        self.seed: int | None = None  # rank 0's
        self.sampler_seeds: list[int | None] = []  # of generators that the samplers were given
        self.epoch = self.steps = 0  # the running epoch, and the steps that it has had
        self.epoch_offset = 0  # how far Lightning's count of epochs is ahead of `epoch`
        self.checksum = 0  # of the global batches of those steps

    def seed_of_step(self, batch_idx: int) -> int:
        return derive_seed(self.seed, self.epoch, batch_idx)


class _Queue(deque[Any]):
    """An index sampler that is filled as training goes on."""

    def __iter__(self) -> Iterator[Any]:
        while self:
            yield self.popleft()


class DealtPass(BasePass):
    """Loads the pieces that this rank is dealt, with a copy of one training loader."""

    def __init__(self, view: Any, source: GlobalBatches, is_seeded: bool) -> None:
        self._source, self._keys, self._steps = source, _Queue(), deque[tuple[_RankPart, int]]()
        self._seeds_workers, self._epoch_seed = bool(view.num_workers) and not is_seeded, 0
        dataset = SeededDataset(view.dataset) if is_seeded else view.dataset
        self.loader = with_attributes(
            with_index_sampler(view, self._keys), dataset=dataset, generator=torch.Generator()
        )

    def __len__(self) -> int:
        return len(self._source.source)

    def batches(self) -> Iterator[Pieces]:
        # Lightning starts an iterator before it knows the epoch and the step.
        return self._loaded(iter(self.loader)) if self._steps else iter(())

    def start_epoch(self, seed: int, first_step: int) -> None:
        self._keys.clear()
        self._steps.clear()
        self._epoch_seed = seed
        self.loader.generator.manual_seed(derive_seed(seed, first_step))

    def deal(self, part: _RankPart, keys: Sequence[Any]) -> None:
        if self._seeds_workers:  # a resumed pass then draws what the unbroken one does
            keys = [KeysWithSeed(piece, derive_seed(self._epoch_seed, part.checksum)) for piece in keys]
        self._keys.extend(keys)
        self._steps.append((part, len(keys)))

    def _loaded(self, batches: Iterator[Any]) -> Iterator[Pieces]:
        is_first = True
        while self._steps:
            part, count = self._steps.popleft()
            loaded = list(itertools.islice(batches, count))
            if is_first and len(self._keys) > sum(count for _, count in self._steps):
                raise ValueError(
                    "exact_train: the training loader does not draw from its `batch_sampler` when it is iterated, so "
                    "every rank would load the whole batch. Use a plain DataLoader."
                )
            is_first = False
            yield Pieces(part.cut, loaded, part.checksum)


class GlobalBatchFeed:
    """Deals the global batches of a fit's loaders.

    Attributes:
        restored: Whether `order` comes from a checkpoint, and has not been used yet.
        obstacle: Why the loaders' batches cannot be dealt by their indices.
    """

    def __init__(self, trainer: pl.Trainer, channel: Channel, data: Channel, options: TrainingOptions) -> None:
        self._trainer, self._channel, self._data, self._options = trainer, channel, data, options
        self.order = Order()
        self.restored = False
        self.obstacle: str | None = None
        self._sources: list[GlobalBatches] = []
        self._views: list[OwnParts] = []
        self._passes: list[DealtPass] = []
        self._lengths: Any = None
        self._combination = ""
        self._lookahead = 0  # the steps that must be dealt in advance, since loader workers draw their keys early
        self._unfetched = 0  # the steps that are dealt, and not yet fetched
        self._seconds: list[float] | None = None
        self._has_dealt = False
        self._upcoming: Iterator[list[_RankPart]] | None = None

    @property
    def deals(self) -> bool:
        return bool(self._sources)

    def prepare_loaders(self, given: list[Any], combination: str) -> list[Any] | None:
        """Return the loaders that the user is to see, or `None` if they must be left to Lightning."""
        loaders = [original_of(each) for each in given]
        self._sources, self._views, self._passes, self._combination = [], [], [], combination
        own_obstacle = self._obstacle(loaders)
        sizes = "" if own_obstacle else ", ".join(f"{sized_len(each.dataset)} samples" for each in loaders)
        ahead = 0 if own_obstacle else max(each.num_workers * (each.prefetch_factor or 0) for each in loaders)
        notes = share(self._channel, _CALL, (own_obstacle, sizes, ahead, torch.initial_seed()))
        if self.order.seed is None:
            self.order.seed = notes[0][3]
        self.obstacle = next(filter(None, (note[0] for note in notes)), None)
        if self.obstacle:
            return None
        require_same(
            "The training data",
            dict(enumerate(note[1] for note in notes)),
            "Give all ranks the same loaders, or set `use_distributed_sampler=False` if each has its own share.",
        )
        self._lookahead = max(note[2] for note in notes) + 3
        self._lengths = lengths_of(loaders[0]) if self._options.cuts_by_length(loaders) else None
        forget_loader_states(self._trainer)
        self._sources = [GlobalBatches(each) for each in loaders]
        self._views = [OwnParts(each, self._data.me, self._data.size) for each in self._sources]
        return [
            with_attributes(with_index_sampler(loader, view), _distplug_original=loader)
            for loader, view in zip(loaders, self._views, strict=True)
        ]

    def _obstacle(self, loaders: list[Any]) -> str | None:
        if reason := next(filter(None, map(obstacle, loaders)), None):
            return reason
        if not shards_data(self._trainer) and self._data.peers:
            return "`use_distributed_sampler=False` says that each rank has its own share"
        if self._trainer.overfit_batches:  # type: ignore[attr-defined]
            return "`overfit_batches` replaces its sampler"
        if len(loaders) > 1 and None in map(sized_len, loaders):
            return "it combines loaders of unknown length"
        return None

    def passes_for(self, views: list[Any]) -> list[DealtPass]:
        is_seeded = self._options.micro_batch_size is not None
        self._passes = [DealtPass(*each, is_seeded) for each in zip(views, self._sources, strict=True)]
        return self._passes

    def cutter(self, batch_size: int | None) -> Cutter:
        """Return what cuts the batches of a loader with this `batch_size`."""
        # BatchNorm fails on a part of one sample. Without BatchNorm we still avoid such parts in a short last batch,
        # if a full batch's parts have two samples, which proves that two fit into memory.
        ranks, layers = self._data.size, batch_norms(self._trainer.lightning_module).values()
        needs_two = any(not isinstance(each, torch.nn.SyncBatchNorm) and each.training for each in layers)
        least = 2 if needs_two or (batch_size or 0) >= 2 * ranks else 1
        options = self._options
        return Cutter(ranks, options.micro_batch_size, bool(options.micro_batch_modules), least, options.is_sharded)

    def balance(self, seconds: list[float] | None) -> None:
        """Deal the coming steps by the `seconds` that each rank needs for a unit of work, or evenly."""
        self._seconds = seconds

    def start_epoch(self) -> None:
        """Deal from the step that Lightning's counters name."""
        trainer, order = self._trainer, self.order
        start = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        expected = (order.steps, order.checksum) if start and self.restored and self.deals else None
        if expected:  # after `max_steps`, Lightning counts an epoch as over that goes on here
            order.epoch_offset = trainer.current_epoch - order.epoch
        elif start and self.deals:
            rank_zero_warn("exact_train resumes in mid-epoch from a run without it, so the epoch's batches are others.")
        order.epoch, order.steps, self.restored = trainer.current_epoch - order.epoch_offset, start, False
        if not self.deals:
            return
        own = [None if each.generator is None else each.generator.initial_seed() for each in self._sources]
        if len(order.sampler_seeds) != len(own):
            order.sampler_seeds = share(self._channel, _CALL, own)[0]
        seeds = [derive_seed(order.seed if seed is None else seed, at) for at, seed in enumerate(order.sampler_seeds)]
        self._upcoming, self._unfetched = self._steps(seeds, start, expected), 0
        for view, each, seed in zip(self._views, self._passes, seeds, strict=True):
            view.epoch_and_seed = order.epoch, seed
            each.start_epoch(derive_seed(seed, self._data.me, order.epoch), start)
        self._deal()

    def follow_lightnings_resume(self) -> None:
        """Mend the counters that Lightning has restored by itself."""
        trainer, order = self._trainer, self.order
        loop = trainer.fit_loop.epoch_loop
        progress = loop.batch_progress
        if self.restored and progress.is_last_batch and trainer.current_epoch > order.epoch + order.epoch_offset:
            # Saved between epochs, with the last one's counts. Lightning would take them for this one's.
            progress.reset_on_run()
            loop.restarting = False
        if progress.current.ready < trainer.num_training_batches and not progress.is_last_batch:
            # Its checkpoint has no gradients, so the steps that had only accumulated are run again.
            progress.increment_by(-(progress.current.ready % trainer.accumulate_grad_batches))

    def before_fetch(self) -> None:
        if self._upcoming is not None and self._unfetched < self._lookahead:
            self._deal()

    def after_fetch(self, checksum: int) -> None:
        self._unfetched -= 1
        self.order.steps, self.order.checksum = self.order.steps + 1, checksum

    def _deal(self) -> None:
        """Send every rank its keys for the next steps. All ranks call this."""
        assert self._upcoming is not None
        channel, count = self._data, self._lookahead + _STEPS_AT_ONCE
        if self._options.balance:
            count = self._lookahead - self._unfetched + _STEPS_AT_ONCE_IN_BALANCE
        with preparing(channel, _CALL):
            steps = list(itertools.islice(self._upcoming, count)) if channel.me == 0 else []
            messages = [pickled([step[rank] for step in steps], "an index") for rank in range(channel.size)]
        parts: list[_RankPart] = pickle.loads(send_each(channel, _CALL, messages)[0])
        if len(parts) < count:
            self._upcoming = None
        self._unfetched += len(parts)
        for part in parts:
            for each, keys in zip(self._passes, part.keys, strict=True):
                if keys is not None:
                    each.deal(part, keys)

    def _steps(self, seeds: list[int], start: int, expected: tuple[int, int] | None) -> Iterator[list[_RankPart]]:
        """Yield each rank's part of each step of the epoch, after the first `start`."""
        cycles = self._combination == "max_size_cycle" and len(self._sources) > 1
        batches = [
            each.of_epoch(self.order.epoch, seed, cycles) for each, seed in zip(self._sources, seeds, strict=True)
        ]
        steps = itertools.zip_longest(*batches) if self._combination == "max_size" else zip(*batches, strict=False)
        limit = self._trainer.num_training_batches
        rest = steps_to_run(steps, start, expected)
        cutter = self.cutter(min(getattr(each.source, "batch_size", None) or 0 for each in self._sources))
        rest = itertools.islice(rest, max(0, int(limit) - start) if math.isfinite(limit) else None)
        for batch_idx, (step, checksum) in enumerate(rest, start):
            if self._options.balance:
                cutter = cutter._replace(seconds=self._seconds)
                self._warn_if_nothing_to_balance(cutter, step)
            yield parts_of(step, cutter, self._lengths, self.order.seed_of_step(batch_idx), checksum)

    def _warn_if_nothing_to_balance(self, cutter: Cutter, step: Sequence[Any]) -> None:
        """This is no error, since a job's rank count may grow when it restarts."""
        if self._has_dealt or not self._data.peers:
            return
        self._has_dealt = True
        if (pieces := cutter.count_pieces([len(batch) for batch in step if batch is not None])) <= cutter.ranks:
            rank_zero_warn(
                f"balance=True has nothing to move: a step has {pieces} micro-batches for {cutter.ranks} ranks, and no "
                "rank gives up its only one. Choose a smaller `micro_batch_size`, or a larger batch."
            )

    @contextmanager
    def own_random_draws(self) -> Iterator[None]:
        """Give each rank its own noise for an epoch's steps. Outside them, ranks that were seeded alike stay alike."""
        trainer = self._trainer
        with (random := RandomState(trainer.strategy.root_device)).kept():
            random.seed(derive_seed(torch.initial_seed(), self._data.me, trainer.current_epoch, trainer.global_step))
            yield


def parts_of(
    step: Sequence[Sequence[Any] | None], cutter: Cutter, lengths: Any, seed: int, checksum: int
) -> list[_RankPart]:
    """Plan one step, which has a global batch or `None` for each loader."""
    places = [place for place, batch in enumerate(step) if batch is not None]
    batches = [batch for batch in step if batch is not None]
    if not all(counts := list(map(len, batches))):
        raise ValueError("the batch sampler has yielded an empty batch. Leave such batches out.")
    cuts = cutter(counts, None if lengths is None else lengths[batches[0]])
    keys: list[Iterable[Any]] = [itertools.repeat(None, len(cuts)) for _ in step]  # by loader, and then by rank
    for at, (place, batch) in enumerate(zip(places, batches, strict=True)):
        key_at, own_seed = batch.__getitem__, derive_seed(seed, place)
        if cutter.micro_batch_size is None:
            keys[place] = [[list(map(key_at, run)) for run in loads[at]] for _, loads in cuts]
        else:
            keys[place] = [
                [SeededKeys(list(map(key_at, run)), run, own_seed) for run in loads[at]] for _, loads in cuts
            ]
    if len(counts) > 1 and cutter.micro_batch_size is None:
        for _, loads in cuts[: cuts[0][0].ranks]:
            _warn_about_proportions([len(runs[0]) for runs in loads], counts)
    return [_RankPart(cut, own, checksum) for (cut, _), own in zip(cuts, zip(*keys, strict=True), strict=True)]


def _warn_about_proportions(sizes: Sequence[int], counts: Sequence[int]) -> None:
    if any(size * counts[0] != sizes[0] * count for size, count in zip(sizes, counts, strict=True)):
        rank_zero_warn(
            "exact_train splits the combined loaders' batches in different proportions, which one weight for "
            "each rank cannot undo. Use equal batch sizes, or multiples of the rank count."
        )
