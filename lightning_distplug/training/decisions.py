"""The rounds of a fit. Each also carries what one rank alone may have decided, and what it has logged."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.results import LocalResults, publish
from lightning_distplug.compat.training_loops import logger_step, validation_time_is_up
from lightning_distplug.component import Groups
from lightning_distplug.lockstep.rounds import Round
from lightning_distplug.lockstep.signals import TERMINATE, Signals
from lightning_distplug.metrics.step_values import StepValues
from lightning_distplug.training.feeding.split_streams import Reading, require_same_streams


class Decisions:
    """
    Attributes:
        should_stop: As all ranks last agreed, and so are `validation_is_due` (by the clock) and `signals`.
        logged_weight: This rank's in a mean that the running step logs, or `None` if the ranks count alike.
        merged_values: Whether the last round had a step value.
        had_late_values: Whether a hook after `training_step` has ever logged one, on any rank.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        groups: Groups,
        signals: Signals,
        results: LocalResults,
        readings: Callable[[], list[Reading]],
    ) -> None:
        self._readings, self._channel, self._counted = readings, Channel(groups.control), groups.first_peers
        self._trainer, self._signals, self._results = trainer, signals, results
        self.should_stop = self.validation_is_due = self.merged_values = self.had_late_values = False
        self.signals = 0
        self.logged_weight: int | None = None
        self._open: tuple[Round, StepValues] | None = None
        self._late: tuple[StepValues, int | None] | None = None  # with the logger's step, if it took that one

    def agree(self, place: str, value: Any = None) -> list[Any]:
        """Make a whole round, and return each rank's `value`."""
        self.start(place, value=value)
        return self.finish()

    def start(self, place: str, note: Any = None, value: Any = None) -> None:
        trainer, values = self._trainer, self._take_values()
        pending = self._signals.pending | TERMINATE * trainer.received_sigterm
        own = bool(trainer.should_stop), pending, validation_time_is_up(trainer), self._readings(), note
        late = None if self._late is None else (self._late[0].announced, self._late[1])
        self._open = Round(self._channel, place, own, (value, values.announced, late)), values

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def notes(self) -> list[Any]:
        """Wait for each rank's note. Unlike `finish`, any rank may ask at any time."""
        assert self._open is not None
        return [each[-1] for each in self._open[0].notes()]

    def finish(self) -> list[Any]:
        assert self._open is not None
        (current, step_values), self._open = self._open, None
        stops, signals, dues, readings, _ = zip(*current.notes(), strict=True)
        require_same_streams(readings)
        self.should_stop, self.validation_is_due = any(stops), any(dues)
        self.signals = functools.reduce(operator.or_, signals)
        if self.should_stop:
            self._trainer.should_stop = True
        values, logged, late = zip(*current.payloads(), strict=True)
        if any(late):
            self._merge_late({rank: each for rank, each in enumerate(late) if each})
        self.merged_values = any(logged)
        counted = {rank: logged[rank] for rank in self._counted}
        self._results.other_ranks_step_values.update(step_values.merge(self._channel, counted))
        return list(values)

    def defer_values(self) -> None:
        """Leave what late hooks have logged to the next round."""
        if self._results.unmerged_step_values:
            self._late = self._take_values(), logger_step(self._trainer)
            self._late[0].withhold()

    def _merge_late(self, late: dict[int, Any]) -> None:
        own, self._late, self.had_late_values = self._late[0] if self._late else None, None, True
        own = own or StepValues({}, self._results, self._trainer.strategy.root_device)
        counted = {rank: announced for rank, (announced, _) in late.items() if rank in self._counted}
        merged = own.merge(self._channel, counted, in_place=False)
        publish(self._trainer, merged, next(iter(late.values()))[1])

    def _take_values(self) -> StepValues:
        results, device = self._results, self._trainer.strategy.root_device
        return StepValues(results.take_step_values(), results, device, self.logged_weight)
