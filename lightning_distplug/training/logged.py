"""Merge what the ranks passed to `self.log` in training, by key, whichever of them logged it."""

import math
from collections.abc import Mapping, Sequence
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
from lightning_distplug.compat.training_results import StepKey, StepValue, TrainingResults
from lightning_distplug.lockstep.merging import by_key, reduced

StepKeys = dict[str, tuple[Any, ...]]  # plain tuples, which are pickled faster


class StepValues:
    """The ranks tell each other their keys on the host. The values then meet on the device, in one call."""

    def __init__(self, trainer: pl.Trainer, results: TrainingResults) -> None:
        self._trainer, self._results = trainer, results
        self._own: dict[str, StepValue] = {}

    def announce(self) -> StepKeys:
        self._own = self._results.take_step_values()
        return {key: tuple(each.key) for key, each in self._own.items()}

    def merge(self, announced: Sequence[StepKeys], samples: int | None) -> None:
        """A mean weighs the ranks by their `samples`, or by the `batch_size` that was logged; with `None`, alike."""
        if len(announced) == 1 or not any(announced):
            return
        keys = _all_keys(announced, self._trainer.global_rank)
        own, device = self._own, self._trainer.strategy.root_device
        dtype = torch.float64 if any(how[-1] for each in announced for how in each.values()) else torch.float32

        def scalar(number: Any) -> Tensor:
            if isinstance(number, Tensor):
                return number.detach().reshape(()).to(device, dtype, non_blocking=device.type != "cpu")
            return torch.full((), number, dtype=dtype, device=device)

        def weight(logged: StepValue) -> Any:
            if samples is None or logged.key.reduction != "mean":
                return 1
            return samples if logged.batch_size is None else logged.batch_size

        pairs = [(own[key].value, weight(own[key])) if key in own else (0, 0) for key in keys]
        row = torch.stack([scalar(number) for pair in pairs for number in pair])
        rows = [torch.empty_like(row) for _ in announced]
        dist.all_gather(rows, row)
        merged: dict[Any, Tensor] = {}
        for column, (key, how) in enumerate(keys.items()):
            members = how.members or range(len(rows))
            if self._trainer.global_rank in members and any(key in announced[rank] for rank in members):
                if (kind := (how.reduction, members)) not in merged:
                    merged[kind] = _reduced(torch.stack([rows[rank] for rank in members]), how.reduction)
                self._results.set_merged_step_value(key, how, merged[kind][column], key in own)


def _all_keys(announced: Sequence[StepKeys], own_rank: int) -> dict[str, StepKey]:
    """Return the keys in an order that all ranks share."""
    keys = {}
    for key in sorted(set().union(*announced)):
        ways = {rank: StepKey(*each[key]) for rank, each in enumerate(announced) if key in each}
        kinds = {rank: f"a {how.reduction}" for rank, how in ways.items()}
        require_same(f"self.log: {key}", kinds, "Log a key in the same way on every rank.")
        # Ranks may log one key in several groups.
        keys[key] = max(ways.values(), key=lambda how: how.members is None or own_rank in how.members)
    return keys


def _reduced(table: Tensor, reduction: str) -> Tensor:
    """Reduce over the rows, each of which has a value and a weight for each key."""
    values, weights = table[:, 0::2], table[:, 1::2]
    if reduction == "sum":
        return values.sum(0)
    absent = weights == 0
    highest, lowest = values.masked_fill(absent, -math.inf).amax(0), values.masked_fill(absent, math.inf).amin(0)
    if reduction != "mean":
        return highest if reduction == "max" else lowest
    mean = (values * weights).masked_fill(absent, 0).sum(0) / weights.sum(0)
    return torch.where(highest == lowest, highest, mean)  # a count such as "step" must not be rounded down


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
