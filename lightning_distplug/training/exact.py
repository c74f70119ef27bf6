"""Exact training: rank 0 draws the global batches, a little ahead of the loaders, and each rank gets its part."""

import itertools
import math
import pickle
import random
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from lightning_distplug.collectives.agreement import preparing, require_same, send_each, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group, world_size
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.loaders import with_attributes, with_index_sampler
from lightning_distplug.compat.trainer_state import shards_data
from lightning_distplug.compat.training_loops import forget_loader_states
from lightning_distplug.data.global_batches import GlobalBatches, OwnParts, obstacle
from lightning_distplug.data.plan import even_runs, parts_of
from lightning_distplug.data.shard import original_of

_CALL = "exact_train"
_STEPS_AT_ONCE = 32
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout


class _Part(NamedTuple):
    """One rank's part in one step."""

    indices: Sequence[Sequence[Any] | None]  # for each loader
    samples: int  # of the global batch
    ranks: int  # that have a part of it; the others stand in
    checksum: int  # of the epoch's global batches, up to this one


class Order:
    """Where a run is in its data. Nothing in it depends on the rank count, so a checkpoint resumes on any."""

    def __init__(self) -> None:
        self.seed: int | None = None  # rank 0's
        self.sampler_seeds: list[int | None] = []  # of generators that the samplers were given
        self.epoch = self.epoch_offset = self.steps = self.checksum = 0


class GlobalBatchFeed:
    def __init__(self, trainer: pl.Trainer, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self.order = Order()
        self.restored = False  # whether `order` comes from a checkpoint, and has not been used yet
        self._sources: list[GlobalBatches] = []
        self._samplers: list[OwnParts] = []
        self._combination = ""
        self._lookahead = 0
        self._upcoming: Iterator[list[_Part]] | None = None
        self._dealt: deque[_Part] = deque()
        self._queues: list[deque[Sequence[Any]]] = []

    @property
    def splits(self) -> bool:
        return bool(self._samplers)

    def prepare_loaders(self, given: list[Any], combination: str) -> list[Any] | None:
        """Return loaders that load this rank's parts, or `None` if they must be left to Lightning."""
        loaders = [original_of(each) for each in given]
        self._sources, self._samplers, self._combination = [], [], combination
        channel = Channel(self._group)
        own_obstacle = self._obstacle(loaders)
        sizes = "" if own_obstacle else ", ".join(f"{sized_len(each.dataset)} samples" for each in loaders)
        ahead = 0 if own_obstacle else max(each.num_workers * (each.prefetch_factor or 0) for each in loaders)
        notes = share(channel, _CALL, (own_obstacle, sizes, ahead, torch.initial_seed()))
        if reason := next(filter(None, (note[0] for note in notes)), None):
            if channel.size > 1:
                rank_zero_warn(
                    f"exact_train cannot split the training loader: {reason}. Each rank loads whole batches, weighted "
                    "by their samples, so the result depends on the rank count, and a resume does not find its place."
                )
            return None
        require_same(
            "The training data",
            dict(enumerate(note[1] for note in notes)),
            "Give all ranks the same loaders, or set `use_distributed_sampler=False` if each has its own share.",
        )
        self._lookahead = max(note[2] for note in notes) + 3
        if self.order.seed is None:
            self.order.seed = notes[0][3]
        forget_loader_states(self._trainer)
        return [self._prepared(loader, channel) for loader in loaders]

    def _obstacle(self, loaders: list[Any]) -> str | None:
        if not shards_data(self._trainer) and self._trainer.world_size > 1:
            return "`use_distributed_sampler=False` says that each rank has its own share"
        if self._trainer.overfit_batches:  # type: ignore[attr-defined]
            return "`overfit_batches` replaces its sampler"
        if reason := next(filter(None, map(obstacle, loaders)), None):
            return reason
        if len(loaders) > 1 and None in map(sized_len, loaders):
            return "it combines loaders of unknown length"
        return None

    def _prepared(self, loader: Any, channel: Channel) -> Any:
        self._sources.append(GlobalBatches(loader))
        self._samplers.append(OwnParts(self._sources[-1], channel.me, channel.size))
        self._samplers[-1].queue = deque()  # Lightning starts an iterator before it knows the epoch and the step
        # A generator that all ranks seeded alike would give their workers the same random draws.
        generator = loader.generator
        if generator is not None:
            generator = torch.Generator(generator.device).manual_seed(derive_seed(generator.initial_seed(), channel.me))
        twin = with_index_sampler(loader, self._samplers[-1])
        return with_attributes(twin, _distplug_original=loader, generator=generator)

    def after_setup(self) -> None:
        for sampler in self._samplers:
            sampler.queue = None

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Deal from the step that Lightning's counters name. The iterators that start meanwhile get the parts."""
        trainer, order = self._trainer, self.order
        loop = trainer.fit_loop.epoch_loop
        progress = loop.batch_progress
        if self.restored and progress.is_last_batch and trainer.current_epoch > order.epoch + order.epoch_offset:
            # Saved between epochs, with the last one's counts. Lightning would take them for this one's.
            progress.reset_on_run()
            loop.restarting = False
        if progress.current.ready < trainer.num_training_batches and not progress.is_last_batch:
            # A checkpoint has no gradients, so the steps that had only accumulated are run again.
            progress.increment_by(-(progress.current.ready % trainer.accumulate_grad_batches))
        start = progress.current.ready
        expected = (order.steps, order.checksum) if start and self.restored else None
        if expected:  # after `max_steps`, Lightning counts an epoch as over that goes on here
            order.epoch_offset = trainer.current_epoch - order.epoch
        elif start:
            rank_zero_warn("exact_train resumes in mid-epoch from a run without it, so the epoch's batches are others.")
        order.epoch, order.steps, self.restored = trainer.current_epoch - order.epoch_offset, start, False
        own = [None if each.generator is None else each.generator.initial_seed() for each in self._sources]
        if len(order.sampler_seeds) != len(own):
            order.sampler_seeds = share(Channel(self._group), _CALL, own)[0]
        seeds = [derive_seed(order.seed if seed is None else seed, at) for at, seed in enumerate(order.sampler_seeds)]
        self._upcoming = itertools.islice(self._steps(seeds, expected), start, None)
        self._dealt, self._queues = deque(), [deque() for _ in self._samplers]
        self._deal()
        for sampler, queue, seed in zip(self._samplers, self._queues, seeds, strict=True):
            sampler.queue, sampler.epoch_and_seed = queue, (order.epoch, seed)
        try:
            yield
        finally:
            self.after_setup()

    def before_fetch(self) -> None:
        if self._upcoming is not None and len(self._dealt) < self._lookahead:
            self._deal()

    def after_fetch(self) -> list[int]:
        """Return each rank's number of samples that count in the batch just fetched."""
        if any(len(queue) >= len(self._dealt) for queue in self._queues):
            raise ValueError(
                "exact_train: the training loader does not draw from its `batch_sampler` when it is iterated, so every "
                "rank would load the whole batch. Use a plain DataLoader."
            )
        part = self._dealt.popleft()
        self.order.steps, self.order.checksum = self.order.steps + 1, part.checksum
        return [*map(len, even_runs(range(part.samples), part.ranks)), *[0] * (world_size(self._group) - part.ranks)]

    def _deal(self) -> None:
        assert self._upcoming is not None
        channel, count = Channel(self._group), self._lookahead + _STEPS_AT_ONCE
        with preparing(channel, _CALL):
            steps = list(itertools.islice(self._upcoming, count)) if channel.me == 0 else []
            messages = [pickled([step[rank] for step in steps], "an index") for rank in range(channel.size)]
        parts: list[_Part] = pickle.loads(send_each(channel, _CALL, messages)[0])
        if len(parts) < count:
            self._upcoming = None
        self._dealt += parts
        for place, queue in enumerate(self._queues):
            queue.extend(indices for part in parts if (indices := part.indices[place]) is not None)

    def _steps(self, seeds: list[int], expected: tuple[int, int] | None) -> Iterator[list[_Part]]:
        """Yield each rank's part of each step of the epoch."""
        cycles = self._combination == "max_size_cycle" and len(self._sources) > 1
        batches = [
            each.of_epoch(self.order.epoch, seed, cycles) for each, seed in zip(self._sources, seeds, strict=True)
        ]
        steps = itertools.zip_longest(*batches) if self._combination == "max_size" else zip(*batches, strict=False)
        limit, ranks, checksum = self._trainer.num_training_batches, world_size(self._group), 0
        for number, step in enumerate(itertools.islice(steps, int(limit) if math.isfinite(limit) else None), 1):
            checksum = zlib.crc32(repr(step).encode(), checksum)
            if expected and number == expected[0] and checksum != expected[1]:
                rank_zero_warn(
                    "exact_train resumes with other batches than the checkpoint's run had, so this epoch repeats some "
                    "samples and misses others. Keep the data and the batch size, and have the sampler's order depend "
                    "only on `set_epoch` and the global random state."
                )
            if not (parts := parts_of(step, ranks)):
                raise ValueError("the batch sampler has yielded an empty batch. Leave such batches out.")
            sizes = [[len(each) for each in part if each is not None] for part in parts]
            if any(
                size[0] * other != sizes[0][0] * own
                for size in sizes
                for other, own in zip(sizes[0], size, strict=True)
            ):
                rank_zero_warn(
                    "exact_train splits the combined loaders' batches in different proportions, which one weight for "
                    "each rank cannot undo. Use equal batch sizes, or multiples of the rank count."
                )
            stand_ins = [[None if each is None else each[:1] for each in step]] * (ranks - len(parts))
            whole = sum(size[0] for size in sizes), len(parts), checksum
            yield [_Part(part, *whole) for part in parts + stand_ins]

    @contextmanager
    def own_random_draws(self) -> Iterator[None]:
        """Give each rank its own noise for an epoch's steps. Outside them, ranks that were seeded alike stay alike."""
        trainer = self._trainer
        with isolate_rng():
            seed = derive_seed(torch.initial_seed(), trainer.global_rank, trainer.current_epoch, trainer.global_step)
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield


def warn_about_layers(module: nn.Module) -> None:
    """Name the layers whose result depends on how a batch is split."""
    layers = [(name, layer) for name, layer in module.named_modules() if layer.training]
    if found := [name for name, layer in layers if isinstance(layer, _BATCH_NORMS)]:
        rank_zero_warn(
            f"exact_train: {found[0]!r} is a BatchNorm, whose statistics cover one rank's part of a batch, so the "
            "result depends on the rank count. Set `Trainer(sync_batchnorm=True)`."
        )
    if found := [name for name, layer in layers if isinstance(layer, _DROPOUTS) and layer.p > 0]:
        rank_zero_warn(
            f"exact_train: {found[0]!r} draws dropout masks on each rank, so runs on different rank counts are alike "
            "in distribution, not in their weights."
        )
