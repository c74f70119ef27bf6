"""A torchmetrics object that is logged on a step, under `exact_train`: its value is that of the global batch.

By itself such a metric reports the rows of its last call, which are one rank's or one micro-batch's. So we note the
arguments of those calls, hand them all to an empty copy of the metric, and let the copies sync as metrics do.
"""

import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_distplug.collectives.payload.deep_copy import deep_copy
from lightning_distplug.compat.results import LocalResults, StepKey
from lightning_distplug.lockstep.stand_in import is_stand_in

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class LoggedMetric(NamedTuple):
    how: StepKey
    name: str  # of the metric in the module
    calls: list[_Call]  # this rank's, one for each micro-batch


# By the `id` of each watched metric. The hook must not hold this, since it is copied and pickled with the module.
_LAST_CALLS: dict[int, _Call | None] = {}


@torch.compiler.disable
def _note_call(metric: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any) -> None:
    if id(metric) in _LAST_CALLS:
        _LAST_CALLS[id(metric)] = args, kwargs


class StepMetrics:
    """Collects the calls behind the metrics that are logged, until a round takes them."""

    def __init__(self, trainer: pl.Trainer, results: LocalResults) -> None:
        self._trainer, self._results = trainer, results
        self._metrics: dict[str, Metric] = {}
        self._names: dict[int, str] = {}
        self._copies: dict[str, Metric] = {}
        self._logged: dict[str, LoggedMetric] = {}

    def watch(self, fit: ExitStack) -> None:
        for name, metric in self._trainer.lightning_module.named_modules():
            if isinstance(metric, Metric) and not metric.dist_sync_on_step:
                self._metrics[name], self._names[id(metric)], _LAST_CALLS[id(metric)] = metric, name, None
                fit.callback(_LAST_CALLS.pop, id(metric), None)
                fit.enter_context(metric.register_forward_hook(_note_call, with_kwargs=True))
        self._results.on_step_metric = self._note_logged

    def _note_logged(self, key: str, how: StepKey, metric: Metric) -> None:
        if (call := _LAST_CALLS.get(id(metric))) is None or is_stand_in(self._trainer):
            return
        calls = self._logged.setdefault(key, LoggedMetric(how, self._names[id(metric)], [])).calls
        if not calls or calls[-1] is not call:
            calls.append(call)

    @property
    def has_any(self) -> bool:
        return bool(self._logged)

    def take(self) -> dict[str, LoggedMetric]:
        logged, self._logged = self._logged, {}
        return logged

    def value_of(self, name: str, calls: list[_Call]) -> Tensor:
        """Return the metric's value over all ranks' `calls`. All ranks call this."""
        if name not in self._copies:
            self._copies[name] = deep_copy(self._metrics[name], device=None)  # its last value may be part of a graph
        metric = self._copies[name]
        metric.reset()
        with torch.no_grad(), self._trainer.precision_plugin.train_step_context():
            for args, kwargs in calls:
                metric.update(*args, **kwargs)
            if calls:
                return metric.compute()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
                return metric.compute()
