"""Where a fit is, at any moment at which a checkpoint may be saved.

Mostly that is the present moment. In three cases it is an earlier one, which is kept for the purpose:

- the *window*: a step that has not reached its optimizer is run again, and so are the steps whose accumulated
  gradients cannot be stored;
- a *held* place: start hooks and a validation are run again as a whole;
- the *stop*: what Lightning runs to end a fit in mid-epoch is not part of the fit that goes on (`stops.py`).
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import lightning.pytorch as pl
from torch import Tensor
from torchmetrics import Metric

from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.resumed_scores import reset_with, validation_results
from lightning_distplug.compat.resuming import (
    Counters,
    counters_of,
    had_all_batches,
    monitored_values,
    step_is_done,
    steps_begun,
    validates_only_to_stop,
)
from lightning_distplug.compat.training_loops import epoch_is_over, is_accumulating
from lightning_distplug.data.random_state import FrequentRandomState, RandomState, States
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.feeding.positions import LoaderPosition
from lightning_distplug.training.resume.checkpoint import EPOCH_END, START_HOOKS, STEP, STEP_END, VALIDATION, Stage
from lightning_distplug.training.resume.gradients import UnusedGradients
from lightning_distplug.training.resume.hooks import Hooks
from lightning_distplug.training.resume.scores import RankScores, Scores, metrics_of
from lightning_distplug.training.resume.stops import Stop


class Reading(NamedTuple):
    """Where this rank's loaders are."""

    positions: list[LoaderPosition]
    private: list[States | None]  # of split streams
    random: States  # under which the next batch is loaded


class Background(NamedTuple):
    """The part of a place that does not change from step to step."""

    setup_epoch: int = 0  # in which the loaders were made
    at_setup: States = {}  # noqa: RUF012  # the random state then
    at_hooks: States = {}  # noqa: RUF012  # the random state before this epoch's start hooks
    sample_offset: int = 0
    has_validated: bool = False


class Place(NamedTuple):
    """One moment on this rank. `checkpoint.py` describes the fields."""

    stage: Stage
    counters: Counters
    updates: int  # a number that grows with each optimizer step
    reading: Reading
    random: States
    monitored: dict[str, Tensor]
    has_stopped_early: bool
    background: Background
    scores: RankScores | None = None  # `None` in the window, since a copy in each step would cost too much
    gradients: dict[str, Tensor] | None = None  # `None` if no rank can have any that are unused
    stop: Stop | None = None


class Places:
    def __init__(self, trainer: pl.Trainer, loaders: Loaders, scores: Scores, hooks: Hooks) -> None:
        self._trainer, self._loaders, self._scores, self._hooks = trainer, loaders, scores, hooks
        self.random = RandomState(trainer.strategy.root_device)
        self._random_in_step = FrequentRandomState(trainer.strategy.root_device)
        self.gradients = UnusedGradients(trainer)
        self.background = Background()
        self.stage = START_HOOKS
        self._trained_at_first: set[tuple[str, bool]] = set()
        self._step_under_way: int | None = None  # the number of this epoch's batches before it
        self._has_no_more_steps = False
        self._updates_before_validation: dict[str, int] = {}  # of each metric
        self._window: Place | None = None
        self._held: Place | None = None
        self._stop: Place | None = None
        self._behind: Reading | None = None  # before the batch that Lightning's fetcher has read ahead

    # The loop's points.

    def start_fit(self, fit: ExitStack) -> None:
        self._trained_at_first = self._trained()
        self.gradients.watch(fit)
        self._forget_epoch()  # Lightning's tuner runs the fit loop several times

    def note(self, **background: Any) -> None:
        self.background = self.background._replace(**background)

    def enter(self, stage: Stage) -> None:
        self.stage, self._held, self._step_under_way = stage, None, None

    def before_epoch(self) -> None:
        self._forget_epoch()
        self._held = self._now()

    def _forget_epoch(self) -> None:
        self.enter(START_HOOKS)
        self._stop = self._window = self._behind = None
        self._has_no_more_steps = False

    def before_step(self, reads_ahead: bool) -> None:
        """This runs in every step, so it takes only what cannot be found out later."""
        counters, window = counters_of(self._trainer), self._window
        self._step_under_way, self._stop = counters.batches, None
        opens_window = window is None or not self._adds_to(window, counters.batches)
        if not (opens_window or reads_ahead):
            return
        random = self._random_in_step.get()
        if opens_window:
            reading = self._behind or self._reading(random, at_start=not counters.batches)
            self._window = self._place(counters, reading, random)
        if reads_ahead:
            self._behind = self._reading(random)

    def _adds_to(self, window: Place, batches: int) -> bool:
        """Return whether the next step's gradients add to some that were made since `window`."""
        if self._trainer.lightning_module.automatic_optimization:
            return batches % self._trainer.accumulate_grad_batches != 0
        return window.updates == self._updates() and bool(self.gradients.by_name())

    def before_validation(self) -> None:
        trainer = self._trainer
        self.enter(VALIDATION)
        self._held = self._now()
        self._updates_before_validation = {path: each.update_count for path, each in metrics_of(trainer).items()}
        if not had_all_batches(trainer) and validates_only_to_stop(trainer):
            self._stop = self._held._replace(stage=STEP_END, stop=Stop.now(trainer))
        is_overridden = from_lightning(trainer, "utilities.model_helpers.is_overridden")
        module = trainer.lightning_module
        if not module.automatic_optimization and not is_overridden("on_validation_model_zero_grad", module):
            self._held = self._held._replace(gradients=None)  # Lightning is about to drop them

    def after_steps(self) -> None:
        """Call this before the loaders are told that the epoch has ended."""
        trainer = self._trainer
        self.enter(STEP)
        if self._stop is None and (epoch_is_over(trainer) or trainer.should_stop) and not had_all_batches(trainer):
            self._stop = self._now()._replace(stop=Stop.now(trainer))
        self._has_no_more_steps = True
        if self._stop is None:
            self._window = self._behind = None

    # For a checkpoint.

    def current(self) -> Place:
        if (kept := self._stop or self._held) is not None:
            return kept
        if self._step_under_way is None or self._window is None:
            return self._now()
        return self._now()._replace(stage=VALIDATION) if self.is_after_update else self._rewound(self._window)

    @property
    def is_after_update(self) -> bool:
        """Whether a step is under way that counts as done, because the weights or the gradients have it."""
        trainer, window = self._trainer, self._window
        if self._step_under_way is None or window is None:
            return False
        was_fetched = counters_of(trainer).batches > self._step_under_way
        return (was_fetched and step_is_done(trainer)) or window.updates != self._updates()

    def without_gradients(self) -> Place:
        """Return the last place that needs no stored gradients, if the weights are still those of that place."""
        place, window = self.current(), self._window
        if place.gradients is None:
            return place
        is_automatic = self._trainer.lightning_module.automatic_optimization
        if window is not None and window.updates == place.updates and (is_automatic or place.gradients):
            return self._rewound(window)._replace(stop=place.stop)
        return place._replace(gradients=None)

    def _rewound(self, window: Place) -> Place:
        if steps_begun(self._trainer) != window.counters.batches:
            return window
        return window._replace(scores=self._scores.so_far(is_in_epoch=True))  # no step has added to them since

    def updated_in_validation(self) -> dict[str, Metric]:
        before = self._updates_before_validation
        return {
            path: each for path, each in metrics_of(self._trainer).items() if each.update_count != before.get(path, 0)
        }

    def frozen_or_unfrozen(self) -> dict[str, bool]:
        return dict(sorted(self._trained() - self._trained_at_first))

    def _trained(self) -> set[tuple[str, bool]]:
        return {(name, each.requires_grad) for name, each in self._trainer.lightning_module.named_parameters()}

    def _now(self) -> Place:
        trainer, counters, random = self._trainer, counters_of(self._trainer), self.random.get()
        counters = counters._replace(is_last_batch=counters.is_last_batch or self._has_no_more_steps)
        is_in_epoch = self.stage not in (START_HOOKS, EPOCH_END)
        if is_in_epoch and counters.is_last_batch:
            reading = self._reading(random, at_end=True)
        else:
            reading = self._behind or self._reading(random, at_start=not (is_in_epoch and counters.batches))
        if trainer.lightning_module.automatic_optimization:
            has_gradients = is_in_epoch and not counters.is_last_batch and is_accumulating(trainer)
        else:
            has_gradients = True
        gradients = self.gradients.by_name() if has_gradients else None
        scores = self._scores.so_far(is_in_epoch, without=self._metrics_about_to_be_reset())
        return self._place(counters, reading, random)._replace(scores=scores, gradients=gradients)

    def _metrics_about_to_be_reset(self) -> list[Metric]:
        """A stored state that the unbroken run drops would spoil the next score, so a doubtful one is left out too."""
        trainer, is_doubtful = self._trainer, self._hooks.is_in_users_hook
        if self.stage == STEP_END and is_doubtful:
            return list(self.updated_in_validation().values())
        if self.stage == STEP_END:
            return reset_with(validation_results(trainer))
        return list(metrics_of(trainer).values()) if self.stage == EPOCH_END and is_doubtful else []

    def _place(self, counters: Counters, reading: Reading, random: States) -> Place:
        monitored, has_stopped = monitored_values(self._trainer).copy(), self._hooks.has_stopped_early
        return Place(self.stage, counters, self._updates(), reading, random, monitored, has_stopped, self.background)

    def _updates(self) -> int:
        return self._trainer.fit_loop.epoch_loop.global_step + self.gradients.manual_updates

    def _reading(self, random: States, at_start: bool = False, at_end: bool = False) -> Reading:
        positions = [each.position(at_start, at_end) for each in self._loaders.plain]
        private = [each.private.states if hasattr(each, "private") else None for each in self._loaders.passes]
        return Reading(positions, private, random if positions else {})
