"""What one rank has logged for a step since the last round: plain numbers, and torchmetrics objects."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.results import LocalResults, StepKey
from lightning_distplug.metrics.step_values import StepValues
from lightning_distplug.training.step_metrics import LoggedMetric, StepMetrics


class LoggedInStep:
    """
    Attributes:
        announced: What the round tells the other ranks. It is `None` if nothing was logged.
    """

    def __init__(
        self, numbers: StepValues, own_metrics: dict[str, LoggedMetric], results: LocalResults, metrics: StepMetrics
    ) -> None:
        self._numbers, self._own_metrics, self._results, self._metrics = numbers, own_metrics, results, metrics
        names = {key: (tuple(each.how), each.name) for key, each in self._own_metrics.items()}
        self.announced = (self._numbers.announced, names) if self._numbers.announced or names else None

    def withhold(self) -> None:
        """Keep this rank's own values from being shown in the place of the merged ones, which come later."""
        self._numbers.withhold()
        for key in self._own_metrics:
            self._results.set_step_value(key, None)

    def merge(self, channel: Channel, announced: Mapping[int, Any], in_place: bool = True) -> dict[StepKey, Tensor]:
        """Put the merged values `in_place` of this rank's own, and return the others. All ranks call this."""
        announced = {rank: each for rank, each in announced.items() if each is not None}
        others = self._numbers.merge(channel, {rank: numbers for rank, (numbers, _) in announced.items()}, in_place)
        metrics = {key: each for _, theirs in announced.values() for key, each in theirs.items()}
        for key, (how, name) in metrics.items():
            own = self._own_metrics.get(key)
            value = self._metrics.value_of(name, [] if own is None else own.calls)
            if in_place and own is not None:
                self._results.set_step_value(key, value)
            else:
                others[StepKey(*how)] = value
        return others
