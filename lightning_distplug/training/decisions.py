"""The rounds of a fit, in which the hosts tell each other what one rank alone may have decided or logged.

A round is one small message from every rank to every other. An ordinary step has one.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import lightning.pytorch as pl

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.results import LocalResults, StepValue, publish
from lightning_distplug.compat.training_loops import logger_step, validation_time_is_up
from lightning_distplug.component import Groups
from lightning_distplug.lockstep.rounds import Round
from lightning_distplug.lockstep.signals import TERMINATE, Signals
from lightning_distplug.metrics.step_values import StepValues
from lightning_distplug.training.logged_in_step import LoggedInStep
from lightning_distplug.training.step_metrics import LoggedMetric, StepMetrics


class Verdict(NamedTuple):
    """What all ranks agreed on in the latest round."""

    should_stop: bool = False
    validation_is_due: bool = False  # by a `val_check_interval` in time
    signals: int = 0  # that some rank has received, and nobody has acted on
    hooks_log_late: bool = False  # whether a hook after `training_step` has ever logged a value that is merged


class Rider(Protocol):
    """Sends a few numbers of its own with every round, at no extra message."""

    def note(self) -> Any:
        """Return what this rank tells the others."""

    def hear(self, notes: Sequence[Any]) -> None:
        """Take each rank's note. All ranks do so at the same point."""


class Decisions:
    """
    Attributes:
        verdict: That of the last round that was finished.
        logged_weight: This rank's weight in a mean that the running step logs, or `None` if the ranks count alike.
    """

    def __init__(
        self, trainer: pl.Trainer, groups: Groups, signals: Signals, results: LocalResults, riders: Sequence[Rider]
    ) -> None:
        self._riders, self._channel, self._counted = riders, Channel(groups.control), groups.first_peers
        self._trainer, self._signals, self._results = trainer, signals, results
        self.verdict, self.step_metrics = Verdict(), StepMetrics(trainer, results)
        self.logged_weight: int | None = None
        self._nothing_logged = self._logged({}, {})
        self._open: tuple[Round, LoggedInStep] | None = None
        self._late: tuple[LoggedInStep, int | None] | None = None  # with the logger's step, if it took that one

    def agree(self, place: str, value: Any = None) -> list[Any]:
        """Make a whole round, and return each rank's `value`."""
        self.start(place, value=value)
        return self.finish()

    def start(self, place: str, note: Any = None, value: Any = None) -> None:
        """Send this rank's message, and do not wait. `note` is a few numbers, and `value` anything."""
        trainer, logged = self._trainer, self._take_logged()
        pending = self._signals.pending | TERMINATE * trainer.received_sigterm
        riding = [rider.note() for rider in self._riders]
        own = bool(trainer.should_stop), pending, validation_time_is_up(trainer), riding, note
        late = None if self._late is None else (self._late[0].announced, self._late[1])
        self._open = Round(self._channel, place, own, (value, logged.announced, late)), logged

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def notes(self) -> list[Any]:
        """Wait for each rank's note. Unlike `finish`, any rank may ask at any time."""
        assert self._open is not None
        return [each[-1] for each in self._open[0].notes()]

    def listen_for(self, rider: Rider) -> Callable[[], list[Any]] | None:
        """If a round is open, return what waits for each rank's note of `rider`."""
        if self._open is None:
            return None
        current, place = self._open[0], self._riders.index(rider)
        return lambda: [riding[place] for _, _, _, riding, _ in current.notes()]

    def finish(self, is_after_hooks: bool = False) -> list[Any]:
        """Set the verdict, merge the logged values, and return each rank's `value`. All ranks call this together."""
        assert self._open is not None
        (current, own_logged), self._open = self._open, None
        stops, signals, dues, riding, _ = zip(*current.notes(), strict=True)
        for rider, notes in zip(self._riders, zip(*riding, strict=True), strict=True):
            rider.hear(notes)
        if any(stops):
            self._trainer.should_stop = True
        values, logged, late = zip(*current.payloads(), strict=True)
        logs_late = self.verdict.hooks_log_late or any(late) or (is_after_hooks and any(logged))
        self.verdict = Verdict(any(stops), any(dues), functools.reduce(operator.or_, signals), logs_late)
        if any(late):
            self._merge_late({rank: each for rank, each in enumerate(late) if each})
        if any(logged):
            counted = {rank: logged[rank] for rank in self._counted}
            self._results.other_ranks_step_values.update(own_logged.merge(self._channel, counted))
        return list(values)

    def agree_after_hooks(self, value: Any) -> list[Any]:
        """Make a round behind a step's last hook, for the values that hooks have logged since the step's own round."""
        self.start("the end of a training step", value=value)
        return self.finish(is_after_hooks=True)

    def defer_logged_values(self) -> None:
        """Make no such round, and leave those values, if there are any, to the next one."""
        if self._has_logged:
            self._late = self._take_logged(), logger_step(self._trainer)
            self._late[0].withhold()

    def stop(self) -> None:
        """All ranks have learned in another way that they wish to stop."""
        self.verdict = self.verdict._replace(should_stop=True)

    def take_signals(self) -> int:
        signals, self.verdict = self.verdict.signals, self.verdict._replace(signals=0)
        return signals

    def postpone_timed_validation(self) -> None:
        """Lightning validates only after a step, and that step's round will ask the clocks again."""
        self.verdict = self.verdict._replace(validation_is_due=False)

    def _merge_late(self, late: dict[int, Any]) -> None:
        own, self._late = self._nothing_logged if self._late is None else self._late[0], None
        counted = {rank: announced for rank, (announced, _) in late.items() if rank in self._counted}
        merged = own.merge(self._channel, counted, in_place=False)
        publish(self._trainer, merged, next(iter(late.values()))[1])

    @property
    def _has_logged(self) -> bool:
        """Whether this rank has step values that no round has taken."""
        return bool(self._results.unmerged_step_values) or self.step_metrics.has_any

    def _take_logged(self) -> LoggedInStep:
        if not self._has_logged:
            return self._nothing_logged
        return self._logged(self._results.take_step_values(), self.step_metrics.take())

    def _logged(self, numbers: dict[str, StepValue], metrics: dict[str, LoggedMetric]) -> LoggedInStep:
        own_numbers = StepValues(numbers, self._results, self._trainer.strategy.root_device, self.logged_weight)
        return LoggedInStep(own_numbers, metrics, self._results, self.step_metrics)
