"""Merge what the ranks passed to `self.log`, whichever of them logged a key."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from torchmetrics import Metric

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import rank
from lightning_distplug.compat.loops import ObservedEvaluationLoop
from lightning_distplug.compat.metrics import forget_results
from lightning_distplug.compat.results import Entry
from lightning_distplug.lockstep.calls import Calls
from lightning_distplug.lockstep.merging import by_key, reduced
from lightning_distplug.lockstep.sync_points import AT_ONCE, Meetings

EPOCH_VALUES = "epoch values"
_STEP_VALUES = "step values"


class LoggedValues:
    def __init__(self, loop: ObservedEvaluationLoop, meetings: Meetings, calls: Calls) -> None:
        self._loop, self._meetings, self._calls = loop, meetings, calls
        self.samples = 0  # that this rank has seen
        meetings.listeners[EPOCH_VALUES] = self._merge_epoch_values
        meetings.listeners[_STEP_VALUES] = self._merge_step_values

    def before_read(self, on_step: bool) -> None:
        if on_step:
            self.sync_step_values()
        elif not self._meetings.in_session and (keys := self._loop.results.unmerged_epoch_keys()):
            self._meetings.meet(EPOCH_VALUES, keys, AT_ONCE)

    def sync_step_values(self) -> None:
        if self._loop.results.unmerged_step_keys:
            here = self._meetings.position
            content = self._loop.logger_step(int(here.loader)), self._loop.results.take_step_entries()
            self._meetings.meet(_STEP_VALUES, content, here._replace(phase=here.phase + 0.5))

    def _merge_step_values(self, present: Mapping[int, tuple[int, dict[str, Entry]]]) -> None:
        own = present[rank()][1] if rank() in present else {}
        lacking = {}
        for key, parts in by_key({sender: entries for sender, (_, entries) in present.items()}, rank()).items():
            entry, value = next(iter(parts.values())), reduced(list(parts.values()))
            if key in own:
                self._loop.results.set_step_value(key, value)
            elif entry.to_logger:
                lacking[entry.name] = value
        if rank() == 0 and not self._loop.trainer.sanity_checking:  # the rank whose logger writes
            self._loop.log_step_values(lacking, next(iter(present.values()))[0])

    def _merge_epoch_values(self, present: Mapping[int, Sequence[str]]) -> None:
        keys = sorted(set().union(*present.values()))
        if not keys:
            return
        channel, results = Channel(), self._loop.results
        entries, samples = zip(*share(channel, "self.log", (results.epoch_entries(keys), self.samples)), strict=True)
        for key, parts in by_key(dict(enumerate(entries)), rank()).items():
            entry, metric = next(iter(parts.values())), None
            if entry.metric_attribute is None:
                value = self._epoch_value(parts, samples)
            else:
                with preparing(channel, "self.log"):
                    metric = self._metric(key, entry)
                forget_results(metric)
                value = metric.compute()
            results.set_epoch_value(key, entry, value, self._loop.trainer.strategy.root_device, metric)

    def _metric(self, key: str, entry: Entry) -> Metric:
        metric: Any = self._loop.results.logged_metric(key)
        if metric is None:
            metric = dict(self._loop.trainer.lightning_module.named_modules()).get(entry.metric_attribute)
        if not isinstance(metric, Metric):
            raise ValueError(
                f"the metric {entry.metric_attribute!r}, logged as {entry.name!r}, does not exist. "
                "Create it in `__init__` or `setup`, so that a rank without data has it too."
            )
        return metric

    def _epoch_value(self, parts: Mapping[int, Entry], samples: Sequence[int]) -> float:
        entry = next(iter(parts.values()))
        # The rank with the most steps took part in every gather, so it holds what was computed from gathered data.
        busiest = parts[max(parts, key=lambda sender: self._meetings.steps[sender])]
        if entry.per_batch:
            already_global = not entry.synced and entry.reduction == "sum" and self._calls.made_in_steps
            return reduced([busiest] if already_global else list(parts.values()))
        with_data = {sender: part for sender, part in parts.items() if samples[sender]} or parts
        value = reduced([busiest])
        differ = not np.allclose([reduced([part]) for part in with_data.values()], value, equal_nan=True)
        if differ and entry.synced and self._calls.missed_in_steps:
            rank_zero_warn(
                f"`self.log({entry.name!r}, ..., sync_dist=True)` merges values that differ between ranks. If they "
                "come from data gathered in steps, ranks with fewer steps missed some: leave out `sync_dist`, or "
                "use GatherOutputs."
            )
        if differ and not entry.synced:
            rank_zero_warn(
                f"`self.log({entry.name!r}, ...)` got different values on different ranks, and all ranks use one "
                "rank's. If each covers its own rank's data, pass `sync_dist=True` to merge them."
            )
        if not entry.synced:
            return value
        if entry.reduction != "mean" or any(part.weight != 1 for part in parts.values()):
            return reduced(list((parts if entry.reduction in ("sum", "mean") else with_data).values()))
        # Logged once, outside the steps and without `batch_size`: a mean over the rank's own samples.
        weights = {sender: samples[sender] or 1 for sender in with_data}
        return reduced([parts[at]._replace(value=parts[at].value * size, weight=size) for at, size in weights.items()])
