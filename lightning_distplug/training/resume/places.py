"""Where a fit is, at any moment at which a checkpoint may be saved."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from lightning_distplug.collectives.agreement import preparing, send_each, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.compat.loaders import index_sampler, is_indexed, pads
from lightning_distplug.compat.resuming import (
    Counters,
    counters_of,
    had_all_batches,
    monitored_values,
    step_is_done,
)
from lightning_distplug.compat.sharded import holds_gradients_back, is_dtensor, whole
from lightning_distplug.compat.training_loops import epoch_is_over, is_accumulating
from lightning_distplug.data.random_state import RandomState, States, without_arrays
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.feeding.passes import LoaderPosition
from lightning_distplug.training.logged_values import LoggedValues

# What is to happen next. These names are stored.
START_HOOKS, STEP, VALIDATION, STEP_END, EPOCH_END = "start hooks", "step", "validation", "step end", "epoch end"

_CALL = "save_checkpoint"


class _Reading(NamedTuple):
    """Where the loaders are."""

    positions: list[LoaderPosition]
    private: list[States | None]  # of split streams
    random: States  # under which the next batch is loaded


class _Place(NamedTuple):
    stage: str
    counters: Counters
    global_step: int
    reading: _Reading
    random: States
    at_setup: tuple[int, States]  # the epoch, and the random state, in which the loaders were made
    at_hooks: States
    logged: dict[str, Any]
    monitored: dict[str, Tensor]
    has_gradients: bool


class Places:
    """
    Attributes:
        sample_offset: By how many samples this epoch is ahead of its steps, after a resume on another rank count.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        channel: Channel,
        data: Channel,
        loaders: Loaders,
        values: LoggedValues,
        accumulation: Callable[[], dict[str, Any]],
    ) -> None:
        self._trainer, self._channel, self._data, self._loaders = trainer, channel, data, loaders
        self._values, self._accumulation = values, accumulation
        self.random = RandomState(trainer.strategy.root_device)
        self.at_setup: tuple[int, States] = 0, {}
        self.at_hooks: States = {}
        self.sample_offset = self._batches_before = 0
        self.has_started = self.has_validated = False
        self._trained_at_first: set[tuple[str, bool]] = set()
        self._stage, self._is_in_step = START_HOOKS, False
        self._held: _Place | None = None  # stands for the place while hooks run that would be run again
        self._window: _Place | None = None  # before the first step whose gradients are not used up
        self._behind: _Reading | None = None  # if the fetcher has read a batch ahead
        self._gathered: dict[str, Any] | None = None

    def start_fit(self) -> None:
        self._trained_at_first = self._trained()
        self.enter(START_HOOKS)

    def _trained(self) -> set[tuple[str, bool]]:
        return {(name, each.requires_grad) for name, each in self._trainer.lightning_module.named_parameters()}

    def enter(self, stage: str, holds: bool = False) -> None:
        self._stage, self._held, self._gathered, self._is_in_step = stage, None, None, False
        if holds:
            self._held = self._now()

    def start_steps(self) -> None:
        self.has_started = True
        self.enter(STEP)
        self._window = self._behind = None

    def before_fetch(self, reads_ahead: bool) -> None:
        trainer = self._trainer
        self._batches_before = counters_of(trainer).batches
        if self._window is None or self._batches_before % trainer.accumulate_grad_batches == 0:
            self._window = self._now(is_light=True)
        self._is_in_step = True
        if reads_ahead:
            self._behind = self._reading(self.random.get())

    def end_steps(self) -> None:
        """An epoch that a limit or a stop has cut short goes on, if a later run allows for that."""
        trainer = self._trainer
        was_stopped = (epoch_is_over(trainer) or trainer.should_stop) and not had_all_batches(trainer)
        self.enter(STEP)
        self._held = self._now(is_over=not was_stopped)
        self._window = self._behind = None

    def end_epoch(self, stage: str) -> None:
        if self._held is None or self._held.counters.is_last_batch:
            self.enter(stage)

    def note_epoch_values(self) -> None:
        """Plateau schedulers step after an epoch's checkpoint, and Lightning computes their values only when asked."""
        monitored_values(self._trainer).update(self._trainer.callback_metrics)

    def gather_ahead(self) -> None:
        """A signal ends the fit with an exception, after which the ranks cannot ask each other."""
        self._gathered = self._state(self._without_gradients(), together=True)

    def gather_at_end(self) -> None:
        self._gathered = self._state(self._current(), together=True)

    def state(self, together: bool) -> dict[str, Any]:
        """Return, on rank 0, what a checkpoint needs. If the ranks are `together`, all must call this."""
        if not together and self._gathered is not None:
            return self._gathered
        if together and self._stage == EPOCH_END:
            self.note_epoch_values()
        together |= not self._channel.peers
        has_gradients = together and not holds_gradients_back(self._trainer.lightning_module)
        return self._state(self._current() if has_gradients else self._without_gradients(), together)

    def _without_gradients(self) -> _Place:
        place = self._current()
        return (self._window or place)._replace(has_gradients=False) if place.has_gradients else place

    def _current(self) -> _Place:
        if self._held is not None:
            return self._held
        trainer, window = self._trainer, self._window
        if not self._is_in_step:
            return self._now()
        assert window is not None
        is_done = step_is_done(trainer) and counters_of(trainer).batches > self._batches_before
        if is_done or trainer.global_step != window.global_step:
            return self._now()._replace(stage=VALIDATION)
        return window

    def _now(self, is_light: bool = False, is_over: bool = False) -> _Place:
        trainer, counters = self._trainer, counters_of(self._trainer)
        counters = counters._replace(is_last_batch=counters.is_last_batch or is_over)
        random = self.random.get()
        is_in_epoch = self._stage not in (START_HOOKS, EPOCH_END)
        if is_in_epoch and counters.is_last_batch:
            reading = self._reading(random)
            reading = reading._replace(positions=[each._replace(ended=True) for each in reading.positions])
        else:
            reading = self._behind or self._reading(random, at_start=not (is_in_epoch and counters.batches))
        return _Place(
            self._stage,
            counters,
            trainer.global_step,
            reading,
            random,
            self.at_setup,
            self.at_hooks,
            {} if is_light or not is_in_epoch else self._values.so_far(),
            dict(monitored_values(trainer)),
            not (is_light or is_over) and is_in_epoch and self._has_unused_gradients(),
        )

    def _reading(self, random: States, at_start: bool = False) -> _Reading:
        loaders = self._loaders
        private = [
            each.private.states if split else None
            for each, split in zip(loaders.passes, loaders.are_split, strict=True)
        ]
        positions = [each.position(at_start) for each in loaders.plain]
        return _Reading(positions, private, random if positions else {})

    def _has_unused_gradients(self) -> bool:
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return is_accumulating(trainer)
        return self._window is not None and self._window.global_step == trainer.global_step

    def _state(self, place: _Place, together: bool) -> dict[str, Any]:
        channel, reading = self._channel, place.reading
        own = {
            "random": without_arrays(place.random),
            "at_setup": without_arrays(place.at_setup[1]),
            "at_hooks": without_arrays(place.at_hooks),
            "at_fetch": without_arrays(reading.random),
            "private": list(map(without_arrays, reading.private)),
            "positions": [_plain(each) for each in reading.positions],
            "logged": place.logged if together else {},
        }
        ranks = [own]
        if together and channel.peers:
            with preparing(channel, _CALL):
                messages = [pickled(own, "a loader's state")] + [b""] * (channel.size - 1)
            received = send_each(channel, _CALL, messages)
            ranks = [] if channel.me else _each_once([pickle.loads(each) for each in received])
        state = {
            "stage": place.stage,
            "counters": list(place.counters),
            "rank_count": [channel.size, self._data.size],
            "setup_epoch": place.at_setup[0],
            "sample_offset": self.sample_offset,
            "are_split": self._loaders.are_split,
            "shapes": [shape_of(each.loader) for each in self._loaders.plain],
            "has_validated": self.has_validated,
            "monitored": {
                name: each.detach().cpu() for name, each in place.monitored.items() if isinstance(each, Tensor)
            },
            "requires_grad": dict(sorted(self._trained() - self._trained_at_first)),  # as hooks have changed it
            "ranks": ranks,
        }
        if place.has_gradients:
            state.update(gradients=self._mean_gradients(), accumulation=self._accumulation())
        return state

    def _mean_gradients(self) -> dict[str, Tensor]:
        """DDP will average them in the end, so their mean serves every rank, on any rank count."""
        parameters, data = dict(self._trainer.lightning_module.named_parameters()), self._data
        own = {name: each.grad.is_sparse for name, each in parameters.items() if each.grad is not None}
        are_sparse = {name: kind for each in share(data, _CALL, own) for name, kind in each.items()}
        means = {}
        for name in sorted(are_sparse):
            gradient = parameters[name].grad
            gradient = torch.zeros_like(parameters[name]) if gradient is None else gradient.detach()
            mean = whole(gradient) if is_dtensor(gradient) else gradient.to_dense() / data.size
            if data.peers and not is_dtensor(gradient):
                dist.all_reduce(mean, group=data.group)
            if self._channel.me == 0:
                means[name] = mean.cpu().to_sparse(1) if are_sparse[name] else mean.cpu()
        return means


def shape_of(loader: Any) -> list[int | None]:
    """Return the dataset's size, the batch size, and among how many ranks a DistributedSampler deals single samples."""
    source = index_sampler(loader) if is_indexed(loader) else None
    sampler: Any = getattr(source, "sampler", None)
    is_dealt = pads(sampler) and type(source).__name__ == "BatchSampler"
    batch_size = getattr(loader if source is None else source, "batch_size", None)
    samples = sized_len(sampler.dataset if is_dealt else getattr(loader, "dataset", loader))
    return [samples, batch_size if isinstance(batch_size, int) else None, sampler.num_replicas if is_dealt else None]


def _plain(position: LoaderPosition) -> dict[str, Any]:
    starts = list(map(without_arrays, position.starts))
    return position._replace(starts=starts, generators=without_arrays(position.generators))._asdict()


def _each_once(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Make equal random states one object, which a checkpoint then holds once."""
    known: dict[Any, Any] = {}
    for each in ranks:
        starts = (states for position in each["positions"] for states in position["starts"])
        for states in (each["random"], each["at_setup"], each["at_hooks"], each["at_fetch"], *starts):
            for name, state in states.items():
                key = state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)
                states[name] = known.setdefault(key, state)
    return ranks
