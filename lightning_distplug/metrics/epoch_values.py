"""The values of an epoch, or of one loader in an evaluation."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
from torch import Tensor
from torchmetrics import Metric

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.copies import without_copies
from lightning_distplug.compat.metrics import forget_results
from lightning_distplug.compat.results import Entry, LocalResults
from lightning_distplug.metrics.reduction import by_key, reduced
from lightning_distplug.warn_once import WarnOnce

_CALL = "self.log"


class Tally:
    """What one rank's steps have done so far."""

    def __init__(self) -> None:
        self.samples: Counter[int] = Counter()  # by loader
        self.steps = 0
        self.exchanged_data = False
        self.gathered_unevenly = False  # whether some rank had no batch for a step that gathered

    def add_step(self, loader: int, samples: int) -> None:
        self.samples[loader] += samples
        self.steps += 1


class _Report(NamedTuple):
    entries: dict[str, Entry]
    tally: Tally
    fingerprints: dict[int | None, Hashable]  # by `Entry.loader`


class EpochValues:
    """
    Args:
        fingerprint: Of this rank's samples in one loader, or in all. It is `None` if no other rank can have them.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        results: LocalResults,
        channel: Channel,
        warn: WarnOnce,
        fingerprint: Callable[[int | None], Hashable] = lambda loader: None,
    ) -> None:
        self._trainer, self._results, self._channel = trainer, results, channel
        self._warn, self._fingerprint = warn, fingerprint
        self.tally = Tally()
        # From before a resume: each key's name, reduction, and values with their weights.
        self.earlier: dict[str, tuple[str, str, list[tuple[float, float]]]] = {}

    def merge(self, keys_by_rank: Sequence[Sequence[str]]) -> None:
        """All ranks call this, with the keys that each has yet to merge."""
        if not (keys := set[str]().union(*keys_by_rank)):
            return
        channel, results = self._channel, self._results
        entries = results.epoch_entries(keys)
        fingerprints = {entry.loader: self._fingerprint(entry.loader) for entry in entries.values()}
        reports = share(channel, _CALL, _Report(entries, self.tally, fingerprints))
        merged = by_key({rank: each.entries for rank, each in enumerate(reports)}, channel.me)
        merged = {key: parts for key, parts in merged.items() if parts}
        metrics = self._metrics({key: next(iter(parts.values())) for key, parts in merged.items()})
        for key, parts in merged.items():
            if (metric := metrics.get(key)) is not None:
                forget_results(metric)
            value = self._value(key, parts, reports) if metric is None else metric.compute()
            results.set_epoch_value(key, next(iter(parts.values())), value, self._trainer.strategy.root_device, metric)

    def _metrics(self, entries: Mapping[str, Entry]) -> dict[str, Metric]:
        metrics: dict[str, Any] = {}
        with preparing(self._channel, _CALL):
            for key, entry in entries.items():
                if entry.metric_attribute is None:
                    continue
                if (metric := self._results.logged_metric(key)) is None:
                    metric = dict(self._trainer.lightning_module.named_modules()).get(entry.metric_attribute)
                if not isinstance(metric, Metric):
                    raise ValueError(
                        f"the metric {entry.metric_attribute!r}, logged as {entry.name!r}, does not exist. "
                        "Create it in `__init__` or `setup`, so that a rank without data has it too."
                    )
                metrics[key] = metric
        if metrics:
            share(self._channel, _CALL, None)
        return metrics

    def _value(self, key: str, parts: Mapping[int, Entry], reports: Sequence[_Report]) -> Tensor:
        parts = self._once(parts, reports)
        tallies = {rank: reports[rank].tally for rank in parts}
        # The rank with the most steps took part in every gather, so it holds what was computed from gathered data.
        busiest = parts[max(parts, key=lambda rank: tallies[rank].steps)]
        if busiest.loader is None:
            return self._from_hook(busiest, parts, tallies)
        if len(parts) > 1 and busiest.first_terms and any(each.exchanged_data for each in tallies.values()):
            terms = zip(*(part.first_terms for part in parts.values()), strict=False)
            if all(np.allclose(step, step[0]) for step in terms):
                self._warn(
                    f"`self.log({busiest.name!r}, ..., reduce_fx='sum')` has the same value on all ranks in each step, "
                    "and the steps exchange data, so it may be global already. It is one rank's sum, as under stock "
                    "DDP. Pass `sync_dist=True` to add up the ranks' own, or `rank_zero_only=True` if it is global."
                )
                return _reduced([busiest])
        return _reduced(list(parts.values()), self.earlier[key][2] if key in self.earlier else ())

    def _once(self, parts: Mapping[int, Entry], reports: Sequence[_Report]) -> Mapping[int, Entry]:
        """Leave out ranks that hold another's samples, unless they made something else of them."""
        entry = next(iter(parts.values()))

        def synced_values(rank: int) -> dict[str, float]:
            entries = reports[rank].entries.items()
            return {key: each.value for key, each in entries if each.synced and each.loader == entry.loader}

        def agree(first: int, second: int) -> bool:
            ours, theirs = synced_values(first), synced_values(second)
            if not entry.synced or (ours.keys() == theirs.keys() and all(_close(ours[k], theirs[k]) for k in ours)):
                return True
            if entry.reduction == "sum":
                self._warn(
                    f"Several ranks hold the same samples but log different values, so {entry.name!r} adds up all of "
                    "them. If it should count each sample once, shard the data or leave out `sync_dist`."
                )
            return False

        counted = without_copies({rank: reports[rank].fingerprints[entry.loader] for rank in parts}, agree)
        return {rank: parts[rank] for rank in counted}

    def _from_hook(self, busiest: Entry, parts: Mapping[int, Entry], tallies: Mapping[int, Tally]) -> Tensor:
        with_data = {rank: part for rank, part in parts.items() if tallies[rank].steps} or parts
        differ = not all(_close(part.value, busiest.value) for part in with_data.values())
        call = f"`self.log({busiest.name!r}, ...)`"
        if not busiest.synced:
            if differ:
                self._warn(
                    f"{call} got different values on different ranks, and all ranks use one rank's. If each covers its "
                    "own rank's data, pass `sync_dist=True` to merge them."
                )
            return _reduced([busiest])
        if differ and any(each.gathered_unevenly for each in tallies.values()):
            self._warn(
                f"{call} merges values that differ between ranks. If they come from data gathered in steps, a rank "
                "that had no batch for a step may hold repeats, or lack rows. Leave out `sync_dist`, which takes the "
                "value of a rank that holds each row once, or use `GatherOutputs`."
            )
        if any(part.weight is not None for part in parts.values()):
            return _reduced(list((parts if busiest.reduction in ("sum", "mean") else with_data).values()))
        if differ and any(each.samples != tallies[min(tallies)].samples for each in tallies.values()):
            self._warn(
                f"{call} weights each rank by its samples, which differ in number. That is one device's value for a "
                "mean over all of them; pass this rank's count as `batch_size` to say so. For a mean of batch means, "
                "log in the step. For any other score, use torchmetrics or `GatherOutputs`."
            )
        return _reduced([part._replace(weight=tallies[rank].samples.total() or 1) for rank, part in with_data.items()])


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-8) or (math.isnan(first) and math.isnan(second))


def _reduced(parts: Sequence[Entry], earlier: Sequence[tuple[float, float]] = ()) -> Tensor:
    rows = [(part.value, 1 if part.weight is None else part.weight) for part in parts]
    return reduced([*rows, *earlier], parts[0].reduction)
