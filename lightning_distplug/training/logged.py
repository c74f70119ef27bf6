"""Merge what the ranks passed to `self.log` in training, by key, whichever of them logged it."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from lightning_distplug.collectives.agreement import preparing, require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group
from lightning_distplug.compat.metrics import forget_results
from lightning_distplug.compat.results import Entry
from lightning_distplug.compat.training_results import StepKey, TrainingResults
from lightning_distplug.lockstep.merging import by_key, reduced

# For each key: how it was logged, and its value and weight if they are on the host. Plain tuples are pickled fastest.
StepKeys = dict[str, tuple[tuple[Any, ...], tuple[float, float] | None]]


class StepValues:
    """The ranks tell each other their keys on the host. Values that are on a device meet there, in one call."""

    def __init__(self, trainer: pl.Trainer, results: TrainingResults) -> None:
        self._trainer, self._results = trainer, results
        self._own: dict[str, tuple[Tensor, Any]] = {}
        self._on_host = trainer.strategy.root_device.type == "cpu"

    def announce(self, samples: int | None) -> StepKeys:
        """A mean weighs the ranks by their `samples`, or by the `batch_size` that was logged; with `None`, alike."""
        announced: StepKeys = {}
        self._own = {}
        for key, (how, value, batch_size) in self._results.take_step_values().items():
            weight = 1 if samples is None or how.reduction != "mean" else samples if batch_size is None else batch_size
            self._own[key] = value, weight
            announced[key] = tuple(how), (value.item(), float(weight)) if self._on_host else None
        return announced

    def merge(self, announced: Sequence[StepKeys]) -> None:
        if len(announced) == 1 or not any(announced):
            return
        rank = self._trainer.global_rank
        keys = _all_keys(announced, rank)
        is_double = any(StepKey(*how).double for each in announced for how, _ in each.values())
        dtype = torch.float64 if is_double else torch.float32
        table = None if self._on_host else self._table(len(announced), keys, dtype)
        merged: dict[Any, Tensor] = {}
        for column, (key, how) in enumerate(keys.items()):
            members = how.members or range(len(announced))
            parts: list[Any] = [announced[member][key][1] for member in members if key in announced[member]]
            if rank not in members or not parts:
                continue
            if table is None:
                value = torch.tensor(_reduced_on_host(parts, how.reduction), dtype=dtype, device="cpu")
            else:
                if (kind := (how.reduction, how.members)) not in merged:
                    rows = table if how.members is None else torch.stack([table[member] for member in members])
                    merged[kind] = _reduced(rows, how.reduction)
                value = merged[kind][column]
            self._results.set_merged_step_value(key, how, value, key in self._own)

    def _table(self, ranks: int, keys: Collection[str], dtype: torch.dtype) -> Tensor:
        """Return a row for each rank, with a value and a weight for each key."""
        device = self._trainer.strategy.root_device

        def scalar(number: Any) -> Tensor:
            if isinstance(number, Tensor):
                return number.detach().reshape(()).to(device, dtype, non_blocking=True)
            return torch.full((), number, dtype=dtype, device=device)

        row = torch.stack([scalar(number) for key in keys for number in self._own.get(key, (0, 0))])
        rows = [torch.empty_like(row) for _ in range(ranks)]
        dist.all_gather(rows, row)
        return torch.stack(rows)


def _all_keys(announced: Sequence[StepKeys], own_rank: int) -> dict[str, StepKey]:
    """Return the keys in an order that all ranks share."""
    keys = {}
    for key in sorted(set().union(*announced)):
        ways = {rank: StepKey(*each[key][0]) for rank, each in enumerate(announced) if key in each}
        kinds = {rank: f"a {how.reduction}" for rank, how in ways.items()}
        require_same(f"self.log: {key}", kinds, "Log a key in the same way on every rank.")
        # Ranks may log one key in several groups.
        keys[key] = max(ways.values(), key=lambda how: how.members is None or own_rank in how.members)
    return keys


def _reduced(table: Tensor, reduction: str) -> Tensor:
    values, weights = table[:, 0::2], table[:, 1::2]
    if reduction == "sum":
        return values.sum(0)
    absent = weights == 0
    highest, lowest = values.masked_fill(absent, -math.inf).amax(0), values.masked_fill(absent, math.inf).amin(0)
    if reduction != "mean":
        return highest if reduction == "max" else lowest
    mean = (values * weights).masked_fill(absent, 0).sum(0) / weights.sum(0)
    return torch.where(highest == lowest, highest, mean)  # a count such as "step" must not be rounded down


def _reduced_on_host(parts: Sequence[tuple[float, float]], reduction: str) -> float:
    """`_reduced` for one key. For so few numbers, torch's operations would cost more than the ranks' agreement."""
    if reduction == "sum":
        return sum(value for value, _ in parts)
    values = [value for value, weight in parts if weight]
    if not values or any(map(math.isnan, values)):
        return math.nan
    if reduction != "mean" or min(values) == max(values):
        return min(values) if reduction == "min" else max(values)
    return sum(value * weight for value, weight in parts if weight) / sum(weight for _, weight in parts)


class EpochValues:
    def __init__(self, trainer: pl.Trainer, group: Group, results: TrainingResults) -> None:
        self._trainer, self._group, self._results = trainer, group, results
        self.share_of_data = 0  # this rank's weight in a mean that is logged once, at the epoch's end
        self._merging = False
        results.before_read = self._before_read

    def merge(self) -> None:
        """All ranks call this. Until all have, it also serves those that read their values earlier."""
        while not self._merge_once(waits=True):
            pass

    def _before_read(self, on_step: bool) -> None:
        if not on_step and not self._merging and self._results.unmerged_epoch_keys():
            self._merge_once(waits=False)

    def _merge_once(self, waits: bool) -> bool:
        """Return whether all ranks wait."""
        channel, results = Channel(self._group), self._results
        notes = share(channel, "the merging of logged epoch values", (waits, results.unmerged_epoch_keys()))
        if keys := sorted(set().union(*(theirs for _, theirs in notes))):
            self._merging = True
            try:
                self._merge(channel, keys)
            finally:
                self._merging = False
        return all(theirs for theirs, _ in notes)

    def _merge(self, channel: Channel, keys: list[str]) -> None:
        own = self._results.epoch_entries(keys), self.share_of_data
        entries, shares = zip(*share(channel, "self.log", own), strict=True)
        for key, parts in by_key(dict(enumerate(entries)), self._trainer.global_rank).items():
            entry, metric = next(iter(parts.values())), None
            if entry.metric_attribute is None:
                value = _epoch_value(parts, shares)
            else:
                with preparing(channel, "self.log"):
                    metric = self._metric(key, entry)
                share(channel, "self.log", None)
                forget_results(metric)
                value = metric.compute()
            self._results.set_epoch_value(key, entry, value, self._trainer.strategy.root_device, metric)

    def _metric(self, key: str, entry: Entry) -> Metric:
        metric: Any = self._results.logged_metric(key)
        if metric is None:
            metric = dict(self._trainer.lightning_module.named_modules()).get(entry.metric_attribute)
        if not isinstance(metric, Metric):
            raise ValueError(
                f"the metric {entry.metric_attribute!r}, logged as {entry.name!r}, does not exist. "
                "Create it in `__init__` or `setup`, so that a rank without data has it too."
            )
        return metric


def _epoch_value(parts: Mapping[int, Entry], shares: Sequence[int]) -> float:
    once = all(not part.per_batch and part.reduction == "mean" and part.weight == 1 for part in parts.values())
    if once and any(shares[rank] for rank in parts):  # each is a mean over the rank's own batches
        parts = {at: part._replace(value=part.value * shares[at], weight=shares[at]) for at, part in parts.items()}
    return reduced(list(parts.values()))
