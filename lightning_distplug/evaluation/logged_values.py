"""Merge what the ranks passed to `self.log`, whichever of them logged a key."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torchmetrics import Metric

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.compat.loops import ObservedEvaluationLoop
from lightning_distplug.compat.metrics import forget_results
from lightning_distplug.compat.results import Entry
from lightning_distplug.evaluation.means import Means
from lightning_distplug.evaluation.warn_once import WarnOnce
from lightning_distplug.lockstep.calls import Calls
from lightning_distplug.lockstep.merging import by_key, reduced
from lightning_distplug.lockstep.sync_points import AT_ONCE, Phase, SyncPoints

EPOCH_VALUES = "epoch values"
_STEP_VALUES = "step values"
_WIDE_SPREAD = 0.02  # of the largest value
_EXACT_INSTEAD = "A torchmetrics object, or `GatherOutputs` with `on_outputs_gathered`, is exact."


class _Report(NamedTuple):
    entries: dict[str, Entry]
    samples: Counter[int]  # by loader
    steps: Counter[int]
    averaged: dict[str, int | None]  # by key: how many numbers the value is a mean of, if that is known


class LoggedValues:
    def __init__(self, loop: ObservedEvaluationLoop, points: SyncPoints, calls: Calls, warn: WarnOnce) -> None:
        self._loop, self._points, self._calls, self._warn = loop, points, calls, warn
        self._rank = points.channel.me
        self.samples: Counter[int] = Counter()
        self.steps: Counter[int] = Counter()
        self.means = Means()
        self.has_odd_batches = False
        points.listeners[EPOCH_VALUES] = self._merge_epoch_values
        points.listeners[_STEP_VALUES] = self._merge_step_values

    def before_read(self, on_step: bool) -> None:
        if self._points.all_together:
            return
        if on_step:
            self.sync_step_values()
        elif keys := self._loop.results.unmerged_epoch_keys():
            self._points.sync(EPOCH_VALUES, keys, AT_ONCE)

    def sync_step_values(self) -> None:
        if self._loop.results.unmerged_step_keys:
            here = self._points.position
            content = self._loop.logger_step(here.loader), self._loop.results.take_step_entries()
            self._points.sync(_STEP_VALUES, content, here._replace(phase=Phase(here.phase + 1)))

    def _merge_step_values(self, present: Mapping[int, tuple[int, dict[str, Entry]]]) -> None:
        own = present[self._rank][1] if self._rank in present else {}
        lacking = {}
        for key, parts in by_key({sender: entries for sender, (_, entries) in present.items()}, self._rank).items():
            entry, value = next(iter(parts.values())), reduced(list(parts.values()))
            if key in own:
                self._loop.results.set_step_value(key, value)
            elif entry.to_logger:
                lacking[entry.name] = value
        if self._rank == 0 and not self._loop.trainer.sanity_checking:  # the rank whose logger writes
            self._loop.log_step_values(lacking, next(iter(present.values()))[0])

    def _merge_epoch_values(self, present: Mapping[int, Sequence[str]]) -> None:
        keys = sorted(set().union(*present.values()))
        if not keys:
            return
        channel, results = self._points.channel, self._loop.results
        entries = results.epoch_entries(keys)
        averaged = {key: self.means.count_of(each.value) for key, each in entries.items() if _is_lone_mean(each)}
        reports = share(channel, "self.log", _Report(entries, self.samples, self.steps, averaged))
        for key, parts in by_key({rank: each.entries for rank, each in enumerate(reports)}, self._rank).items():
            entry, metric = next(iter(parts.values())), None
            if entry.metric_attribute is None:
                value = self._from_steps(parts) if entry.per_batch else self._from_hook(key, parts, reports)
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

    def _busiest(self, parts: Mapping[int, Entry]) -> Entry:
        """The rank with the most steps took part in every gather, so it holds what was computed from gathered data."""
        return parts[max(parts, key=self._points.steps.__getitem__)]

    def _from_steps(self, parts: Mapping[int, Entry]) -> float:
        entry, all_parts = self._busiest(parts), list(parts.values())
        if len(parts) > 1 and entry.first_terms and self._calls.moved_data_in_steps:
            terms = zip(*(part.first_terms for part in all_parts), strict=False)
            if all(np.allclose(step, step[0]) for step in terms):
                self._warn(
                    f"`self.log({entry.name!r}, ..., reduce_fx='sum')` has the same value on all ranks in each step, "
                    "and the steps exchange data, so it may be global already. It is one rank's sum, as under stock "
                    "DDP. Pass `sync_dist=True` to add up the ranks' own, or `rank_zero_only=True` if it is global."
                )
                return entry.value
        return reduced(all_parts)

    def _from_hook(self, key: str, parts: Mapping[int, Entry], reports: Sequence[_Report]) -> float:
        entry = self._busiest(parts)
        with_data = {rank: part for rank, part in parts.items() if reports[rank].steps} or parts
        value, call = reduced([entry]), f"`self.log({entry.name!r}, ...)`"
        differ = not np.allclose([reduced([part]) for part in with_data.values()], value, equal_nan=True)
        if differ and entry.synced and self._calls.missed_in_steps:
            self._warn(
                f"{call} merges values that differ between ranks. If they come from data gathered in steps, ranks "
                "with fewer steps missed some: leave out `sync_dist`, or use GatherOutputs."
            )
        if differ and not entry.synced:
            self._warn(
                f"{call} got different values on different ranks, and all ranks use one rank's. If each covers its "
                "own rank's data, pass `sync_dist=True` to merge them."
            )
        if not entry.synced:
            return value
        if not all(map(_is_lone_mean, parts.values())):
            return reduced(list((parts if entry.reduction in ("sum", "mean") else with_data).values()))
        if not differ:
            return value
        return self._mean_of_means(key, with_data, reports)

    def _mean_of_means(self, key: str, parts: Mapping[int, Entry], reports: Sequence[_Report]) -> float:
        name = next(iter(parts.values())).name
        loaders = sorted({loader for each in reports for loader in each.steps})
        samples = [{rank: reports[rank].samples[loader] for rank in parts} for loader in loaders]
        samples.append({rank: reports[rank].samples.total() or 1 for rank in parts})
        steps = [{rank: reports[rank].steps[loader] for rank in parts} for loader in loaders]
        steps.append({rank: reports[rank].steps.total() for rank in parts})

        def weighted(weights: Mapping[int, int]) -> float:
            return reduced(
                [parts[rank]._replace(value=parts[rank].value * each, weight=each) for rank, each in weights.items()]
            )

        def was_averaged(counts: Mapping[int, int]) -> bool:
            return any(counts.values()) and all(
                not each or each == reports[rank].averaged[key] for rank, each in counts.items()
            )

        if weights := next(filter(was_averaged, samples), None):
            return weighted(weights)
        if weights := next(filter(was_averaged, steps), None):
            if self.has_odd_batches:
                self._warn(
                    f"`self.log({name!r}, ..., sync_dist=True)` is a mean of batch means, and some batches were cut "
                    "small so that no sample repeats. Log it in the step, which weights each batch by its size."
                )
            return weighted(weights)
        if not np.allclose([weighted(each) for each in samples], weighted(samples[-1]), equal_nan=True):
            self._warn(
                f"`self.log({name!r}, ..., sync_dist=True)` may be a mean over any of several loaders, whose shares "
                "differ between ranks. All ranks count alike, as under stock DDP, which is not exact. Pass this rank's "
                f"sample count as `batch_size`. {_EXACT_INSTEAD}"
            )
            return weighted(dict.fromkeys(parts, 1))
        values = np.array([part.value for part in parts.values()])
        if not np.ptp(values) <= _WIDE_SPREAD * np.abs(values).max():
            self._warn(
                f"`self.log({name!r}, ..., sync_dist=True)` averages values that differ widely between ranks. That is "
                "one device's value only for a mean over samples; if it is one, pass this rank's sample count as "
                f"`batch_size`. For a score such as average precision or F1 it is not. {_EXACT_INSTEAD}"
            )
        return weighted(samples[-1])


def _is_lone_mean(entry: Entry) -> bool:
    """Return whether it was logged once, outside the steps and without `batch_size`."""
    return entry.reduction == "mean" and entry.synced and entry.weight == 1 and not entry.per_batch
