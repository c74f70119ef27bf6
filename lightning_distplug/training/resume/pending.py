"""Go on from a checkpoint's place, as the unbroken run would."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.loaders import drawn_order, index_sampler, with_own_generator
from lightning_distplug.compat.resuming import (
    Counters,
    as_in_epoch,
    had_all_batches,
    monitored_values,
    set_counters,
    stamp_of,
    step_plateau_schedulers,
    validation_loaders,
)
from lightning_distplug.compat.sharded import laid_out_like
from lightning_distplug.compat.training_loops import forget_loader_states
from lightning_distplug.data.plan import as_stock
from lightning_distplug.data.shard import unpadded
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.feeding.passes import LoaderPass, LoaderPosition, Rest
from lightning_distplug.training.resume.places import EPOCH_END, START_HOOKS, Places, shape_of

_LIGHTNINGS = "`DistPlugStrategy(exact_resume=False)` resumes as Lightning does, which repeats some samples"


class PendingResume:
    """One checkpoint's place, from its loading until the first epoch's steps start.

    Attributes:
        stage: What is to happen next.
    """

    def __init__(
        self,
        saved: dict[str, Any],
        trainer: pl.Trainer,
        channel: Channel,
        data: Channel,
        loaders: Loaders,
        places: Places,
    ) -> None:
        self.saved, self._trainer, self._channel, self._data = saved, trainer, channel, data
        self._loaders, self._places = loaders, places
        self.stage, self._counters = saved["stage"], Counters(*saved["counters"])
        self._has_same_ranks = saved["rank_count"] == [channel.size, data.size]
        self._is_whole = self._has_same_ranks and len(saved["ranks"]) == channel.size

    @property
    def fits(self) -> bool:
        """Whether Lightning has restored the progress that was saved with this place."""
        return stamp_of(self._trainer) == self.saved["stamp"]

    @property
    def is_in_epoch(self) -> bool:
        return self.stage != START_HOOKS

    @property
    def known_splits(self) -> Sequence[bool] | None:
        return self.saved["are_split"] if self.saved["rank_count"][1] > 1 or self._has_same_ranks else None

    @functools.cached_property
    def _source(self) -> dict[str, Any] | None:
        """The stored rank whose random states this one takes. Ranks that are seeded alike stay alike."""
        ranks, me = self.saved["ranks"], self._channel.me
        if not self._is_whole and self._are_alike(self._places.random.checksums()):
            return ranks[0]
        return ranks[me] if me < len(ranks) else None

    def _are_alike(self, checksums: Any) -> bool:
        return all(each == checksums for each in share(self._channel, "a resume", checksums))

    def _restore_random(self, moment: str) -> None:
        self._places.random.set({} if self._source is None else self._source[moment])

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Make the loaders as they were made, but start none."""
        forget_loader_states(self._trainer)
        with self._places.random.kept(), as_in_epoch(self._trainer, self.saved["setup_epoch"]):
            self._restore_random("at_setup")
            yield

    def start(self, fit: ExitStack) -> None:
        trainer, counters = self._trainer, self._counters
        set_counters(trainer, counters)
        trainer.fit_loop.setup_data()
        for name, parameter in trainer.lightning_module.named_parameters():
            parameter.requires_grad_(self.saved["requires_grad"].get(name, parameter.requires_grad))
        device = trainer.strategy.root_device
        monitored_values(trainer).update({name: each.to(device) for name, each in self.saved["monitored"].items()})
        self._places.has_validated = self.saved["has_validated"]
        for loader in validation_loaders(trainer) if self.saved["has_validated"] else ():
            if getattr(loader, "persistent_workers", False) and loader.generator is None:
                fit.enter_context(with_own_generator(loader))
        if self.stage == EPOCH_END:
            if counters.is_last_batch or had_all_batches(trainer):
                step_plateau_schedulers(trainer)
            self.stage, self._counters = START_HOOKS, counters._replace(epoch=counters.epoch + 1)
        self._resumes = self._plan()
        set_counters(trainer, self._counters)

    def before_epoch(self) -> None:
        loaders, first = self._loaders, self.saved["ranks"][0]
        loaders.release()
        for each, (at, rest) in zip(loaders.plain, self._resumes, strict=False):
            each.resume(at, self.is_in_epoch, rest)
        for each, is_split, states in zip(loaders.passes, loaders.are_split, first["private"], strict=False):
            if is_split and states is not None:
                each.private.states = states
        self._restore_random("at_hooks" if self.is_in_epoch else "random")

    @contextmanager
    def starting_loaders(self) -> Iterator[None]:
        if not self.is_in_epoch:
            yield
            return
        ranks, me, random = self.saved["ranks"], self._channel.me, self._places.random
        # Under exact_train, each rank has noise of its own.
        own = self._source if self._loaders.exact is None else ranks[me] if me < len(ranks) else None
        random.set({} if own is None else own["at_fetch"])
        yield
        random.set({} if own is None else own["random"])
        parameters = dict(self._trainer.lightning_module.named_parameters())
        for name, gradient in self.saved.get("gradients", {}).items():
            parameters[name].grad = laid_out_like(gradient, parameters[name])

    def _plan(self) -> list[tuple[LoaderPosition, Rest | None]]:
        """Return where each loader goes on. All ranks come to the same verdict."""
        passes, saved, counters = self._loaders.plain, self.saved, self._counters
        is_under_way = self.is_in_epoch and counters.batches > 0 and not counters.is_last_batch
        shapes = [shape_of(each.loader) for each in passes]
        shapes = share(self._channel, "a resume", shapes)[0]
        if [each[0] for each in shapes] != [each[0] for each in saved["shapes"]] and not self._has_own_shares(shapes):
            if is_under_way and passes:
                rank_zero_warn(
                    "The training data has changed since the checkpoint, so the rest of this epoch starts with its "
                    "first batch."
                )
            return []
        are_alike = self._is_whole or self._are_alike([each.random.checksums() for each in passes])
        positions = [self._position(index, each, are_alike) for index, each in enumerate(passes)]
        if not is_under_way or not passes:
            return [(at, None) for at in positions]
        is_dealt = len(passes) == 1 and None not in (*shapes[0], *saved["shapes"][0])
        if is_dealt and (shapes != saved["shapes"] or saved["sample_offset"]):
            return [self._dealt_anew(passes[0], positions[0], shapes[0])]
        is_split = all(
            flags == [True] or (len(flags) == ranks == 1)
            for flags, ranks in (
                (self._loaders.are_split, self._data.size),
                (saved["are_split"], saved["rank_count"][1]),
            )
        )
        if is_split and shapes == saved["shapes"]:
            step = getattr(self._loaders.passes[0], "ranks", 1)
            if not self._has_same_ranks and (length := sized_len(passes[0])) is not None:
                self._end_after(math.ceil((min(length, self._most_steps * step) - positions[0].batches) / step))
        elif self._has_same_ranks and [each[1:] for each in shapes] == [each[1:] for each in saved["shapes"]]:
            self._require_all_positions(are_alike or all(each[2] for each in shapes))
        elif shapes != saved["shapes"] or saved["rank_count"][1] != self._data.size or any(map(_is_own, shapes)):
            raise CollectiveError(
                f"The checkpoint has the loaders' positions of {saved['rank_count'][1]} ranks in mid-epoch, which do "
                f"not say what is left for {self._data.size} with these loaders. Resume with that run's ranks and "
                f"batch size, or from a checkpoint of an epoch's end. {_LIGHTNINGS}."
            )
        return [(at, None) for at in positions]

    def _has_own_shares(self, shapes: list[Any]) -> bool:
        """Those change their size with the rank count."""
        return not self._has_same_ranks and len(shapes) == len(self.saved["shapes"]) and any(map(_is_own, shapes))

    def _position(self, index: int, own: LoaderPass, are_alike: bool) -> LoaderPosition:
        ranks, me = self.saved["ranks"], self._channel.me
        if self._is_whole or (self._has_same_ranks and me < len(ranks)):
            return LoaderPosition(**ranks[me]["positions"][index])
        at = LoaderPosition(**ranks[0]["positions"][index])
        if self._loaders.are_split[index] or (self._data.size == 1 and self.saved["are_split"][index]):
            return at
        if not are_alike and me:
            at = at._replace(starts=[own.random.get()], generators={})
        is_over = not self.is_in_epoch or self._counters.is_last_batch
        batches = at.batches if at.cycled else self._counters.batches * self.is_in_epoch
        return at._replace(batches=batches, ended=at.ended and is_over, first=None, state=None)

    def _require_all_positions(self, order_is_known: bool) -> None:
        if self._is_whole:
            return
        problem = "The checkpoint was saved after an exception, and has only rank 0's place in the training data."
        if any(each["state"] is not None for each in self.saved["ranks"][0]["positions"]):
            raise CollectiveError(f"{problem} Resume from one that `ModelCheckpoint` saved earlier. {_LIGHTNINGS}.")
        if not order_is_known:
            rank_zero_warn(
                f"{problem} The ranks are not seeded alike, so if their order is random, this epoch repeats some "
                "samples and misses others. A checkpoint that `ModelCheckpoint` saved earlier has all places."
            )

    @property
    def _most_steps(self) -> Any:
        return self._trainer.num_training_batches

    def _end_after(self, steps: int) -> None:
        """Number the steps that are left so that they end where Lightning expects the epoch to."""
        steps = max(steps, 0)
        self._counters = self._counters._replace(batches=self._most_steps - steps, is_last_batch=not steps)

    def _dealt_anew(self, own: LoaderPass, at: LoaderPosition, shape: Any) -> tuple[LoaderPosition, Rest]:
        """A DistributedSampler's order is the same for any rank count, and the steps so far have had its start."""
        (samples, batch_size, ranks), (_, size_before, ranks_before) = shape, self.saved["shapes"][0]
        source = index_sampler(own.loader)
        start = self.saved["sample_offset"] + self._counters.batches * size_before * ranks_before
        left = max(0, min(samples, self._most_steps * batch_size * ranks) - start)
        left -= left % batch_size * source.drop_last
        self._end_after(math.ceil(left / (batch_size * ranks)))
        self._places.sample_offset = start - self._counters.batches * batch_size * ranks

        def rest(every: Iterator[Any]) -> Iterator[Any]:
            next(every, None)
            order = list(itertools.islice(drawn_order(unpadded(source.sampler, 0, 1)), start, start + left))
            return iter(as_stock(order, ranks, batch_size, source.drop_last)[source.sampler.rank])

        # All ranks must draw one order, so all go by the same random states.
        starts = self.saved["ranks"][0]["positions"][0]["starts"]
        return at._replace(batches=self._counters.batches, starts=starts, ended=False, state=None), rest


def _is_own(shape: Sequence[int | None]) -> bool:
    return shape[2] is None
