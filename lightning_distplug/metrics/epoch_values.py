"""Merge the ranks' logged values of an epoch, or of one loader in an evaluation."""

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
from lightning_distplug.compat.namespaces import is_ours
from lightning_distplug.compat.results import Entry, LocalResults
from lightning_distplug.metrics.reduction import by_key, reduced
from lightning_distplug.warn_once import WarnOnce

_CALL = "self.log"


class Tally:
    """What one rank's steps have done so far."""

    def __init__(self) -> None:
        self.samples: Counter[int] = Counter()  # by loader
        self.own_shares: set[int] = set()  # the loaders of which stock DDP would not give all ranks equally much
        self.steps = 0
        self.exchanged_data = False
        self.gathered_unevenly = False  # whether some rank had no batch for a step that gathered

    def add_step(self, loader: int, samples: int, is_own_share: bool) -> None:
        self.samples[loader] += samples
        if is_own_share:
            self.own_shares.add(loader)
        self.steps += 1


class _Report(NamedTuple):
    entries: dict[str, Entry]
    tally: Tally
    keys_of_copies: dict[int | None, Hashable]  # both by `Entry.loader`
    keys_of_batches: dict[int | None, Hashable]


RankKey = Callable[[int | None], Hashable]  # from a loader's index, or from `None` for all loaders


class EpochValues:
    """
    Args:
        key_of_copies: Ranks with equal keys are proved to be copies, and count once. `None` equals no other key.
        key_of_batches: The same, for ranks that have loaded the same batches, whatever they made of them.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        results: LocalResults,
        channel: Channel,
        warn: WarnOnce,
        key_of_copies: RankKey,
        key_of_batches: RankKey | None = None,
    ) -> None:
        self._trainer, self._results, self._channel, self._warn = trainer, results, channel, warn
        self._key_of_copies, self._key_of_batches = key_of_copies, key_of_batches or key_of_copies
        self._added_up_unasked: list[str] = []  # the names of sums without `sync_dist` that cover several ranks
        self.tally = Tally()
        # From before a resume: each key's name, reduction, and values with their weights.
        self.earlier: dict[str, tuple[str, str, list[tuple[float, float]]]] = {}

    def merge(self, keys_by_rank: Sequence[Sequence[str]]) -> None:
        """All ranks call this, with the keys that each has yet to merge."""
        if not (keys := set[str]().union(*keys_by_rank)):
            return
        channel, results = self._channel, self._results
        entries = results.epoch_entries(keys)
        loaders = {entry.loader for entry in entries.values()}
        rank_keys = ({loader: key(loader) for loader in loaders} for key in (self._key_of_copies, self._key_of_batches))
        reports = share(channel, _CALL, _Report(entries, self.tally, *rank_keys))
        alike = self._ranks_with_equal_terms(reports)
        merged = by_key({rank: each.entries for rank, each in enumerate(reports)}, channel.me)
        merged = {key: parts for key, parts in merged.items() if parts}
        metrics = self._metrics({key: next(iter(parts.values())) for key, parts in merged.items()})
        for key, parts in merged.items():
            if (metric := metrics.get(key)) is not None:
                forget_results(metric)
            value = self._value(key, parts, reports, alike.get(key, set())) if metric is None else metric.compute()
            results.set_epoch_value(key, next(iter(parts.values())), value, self._trainer.strategy.root_device, metric)

    def warn_of_reducing_again(self) -> None:
        """Call this if an epoch-end hook has both read the logged values and made a collective."""
        for name in self._added_up_unasked:
            self._warn(
                f"`self.log({name!r}, ..., reduce_fx='sum')` is added up over all ranks already when an epoch-end hook "
                "reads it, unlike under stock DDP. If the hook reduces it again, take that out. Pass `sync_dist=True` "
                "to say that you expect the total."
            )

    def _ranks_with_equal_terms(self, reports: Sequence[_Report]) -> dict[str, set[int]]:
        """For each sum that may be global already, return the ranks that logged one rank's value in every step.

        A sum can only be global if the steps have exchanged data. One step in which ranks differ proves that it is not.
        """
        if not (self._channel.peers and any(report.tally.exchanged_data for report in reports)):
            return {}
        by_steps = sorted(enumerate(reports), key=lambda pair: pair[1].tally.steps)
        busiest = {
            key: rank for rank, report in by_steps for key, entry in report.entries.items() if _is_unsynced_sum(entry)
        }
        if not busiest:
            return {}
        channel, entries = self._channel, reports[self._channel.me].entries
        terms = {key: self._results.terms_of_sum(key) for key, entry in entries.items() if _is_unsynced_sum(entry)}
        references = share(channel, _CALL, {key: terms[key] for key in terms if busiest[key] == channel.me})
        equal = share(channel, _CALL, {key for key in terms if _start_alike(terms[key], references[busiest[key]][key])})
        return {key: {rank for rank, keys in enumerate(equal) if key in keys} for key in busiest}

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

    def _value(self, key: str, parts: Mapping[int, Entry], reports: Sequence[_Report], alike: set[int]) -> Tensor:
        parts = self._without_copies(parts, reports)
        tallies = {rank: reports[rank].tally for rank in parts}
        # The rank with the most steps had a batch in every gather, so it holds each gathered row once.
        busiest = parts[max(parts, key=lambda rank: tallies[rank].steps)]
        if busiest.loader is None:
            return self._from_hook(busiest, parts, tallies)
        if len(parts) > 1 and parts.keys() <= alike:
            self._warn(
                f"`self.log({busiest.name!r}, ..., reduce_fx='sum')` has the same value on all ranks in each step, "
                "and the steps exchange data, so it may be global already. It is one rank's sum, as under stock "
                "DDP. Pass `sync_dist=True` to add up the ranks' own, or `rank_zero_only=True` if it is global."
            )
            return _reduced([busiest])
        if len(parts) > 1 and _is_unsynced_sum(busiest) and busiest.name not in self._added_up_unasked:
            self._added_up_unasked.append(busiest.name)
        return _reduced(list(parts.values()), self.earlier[key][2] if key in self.earlier else ())

    def _without_copies(self, parts: Mapping[int, Entry], reports: Sequence[_Report]) -> Mapping[int, Entry]:
        """Leave out the ranks that repeat another's work."""
        entry = next(iter(parts.values()))
        batches = {rank: reports[rank].keys_of_batches[entry.loader] for rank in parts}
        with_own_batches = without_copies(batches, lambda first, second: True)
        if not entry.synced:  # stock DDP reports rank 0's value, which then covers all the batches
            return {rank: parts[rank] for rank in with_own_batches}

        def synced_values(rank: int) -> dict[str, float]:
            entries = reports[rank].entries.items()
            return {key: each.value for key, each in entries if each.synced and each.loader == entry.loader}

        def agree(first: int, second: int) -> bool:
            ours, theirs = synced_values(first), synced_values(second)
            return ours.keys() == theirs.keys() and all(_close(ours[key], theirs[key]) for key in ours)

        counted = without_copies({rank: reports[rank].keys_of_copies[entry.loader] for rank in parts}, agree)
        if entry.reduction == "sum" and len(counted) > len(with_own_batches):
            self._warn(
                f"Several ranks hold the same samples, and {entry.name!r} adds up all of them, as under stock DDP. "
                "They count once only if they come from a DataLoader and all results are the same on every rank. If it "
                "should count each sample once, shard the data, as `shard_streams=True` does for a stream, or leave "
                "out `sync_dist`."
            )
        return {rank: parts[rank] for rank in counted}

    def _from_hook(self, busiest: Entry, parts: Mapping[int, Entry], tallies: Mapping[int, Tally]) -> Tensor:
        """Merge a value that an epoch hook has logged."""
        with_data = {rank: part for rank, part in parts.items() if tallies[rank].steps} or parts
        differ = not all(_close(part.value, busiest.value) for part in with_data.values())
        gathered_unevenly = any(tally.gathered_unevenly for tally in tallies.values())
        call = f"`self.log({busiest.name!r}, ...)`"
        if not busiest.synced:
            if differ:
                self._warn(
                    f"{call} got different values on different ranks, and all ranks use one rank's. If it is computed "
                    "from lists that the steps fill with their own rank's data, add the callback `GatherLists` with "
                    "their names. For a mean or a sum of that data, you can instead pass `sync_dist=True`."
                )
            return _reduced([busiest if gathered_unevenly else with_data[min(with_data)]])
        has_gathered_lists = any(is_ours(each, "GatherLists") for each in self._trainer.callbacks)  # type: ignore[attr-defined]
        if has_gathered_lists and busiest.reduction == "sum" and len(parts) > 1 and not differ:
            self._warn(
                f"{call} adds up a value that is the same on all ranks. If it is computed from lists that "
                "`GatherLists` has gathered, it is global already, and the result is too large: leave out `sync_dist`."
            )
        if differ and gathered_unevenly:
            self._warn(
                f"{call} merges values that differ between ranks. If they come from data gathered in steps, a rank "
                "that had no batch for a step may hold repeats, or lack rows. Leave out `sync_dist`, which takes the "
                "value of a rank that holds each row once, or use `GatherOutputs`."
            )
        if any(part.weight is not None for part in parts.values()):
            return _reduced(list((parts if busiest.reduction in ("sum", "mean") else with_data).values()))
        return self._without_weights(call, with_data, tallies, differ)

    def _without_weights(
        self, call: str, parts: Mapping[int, Entry], tallies: Mapping[int, Tally], differ: bool
    ) -> Tensor:
        """Merge a synced value for which no rank has passed a `batch_size`.

        Stock DDP takes the plain mean. Where it gives all ranks equally many samples, each sample thus has the same
        weight, and we keep that when we take out the padding. What unequal shares of the user's own should weigh, only
        the user knows.
        """
        counts = [tallies[rank].samples for rank in parts]
        uneven = {loader for loader in set().union(*counts) if len({each[loader] for each in counts}) > 1}
        is_users_choice = any(uneven & tally.own_shares for tally in tallies.values())
        if differ and uneven:
            what = (
                "counts all ranks alike, as under stock DDP, but their numbers of samples differ. For a mean over all "
                "samples, pass this rank's count as `batch_size`. To count the ranks alike, pass `batch_size=1`."
                if is_users_choice
                else "weights each rank by its samples, which differ in number. That is one device's value for a mean "
                "over all of them; pass this rank's count as `batch_size` to say so."
            )
            self._warn(
                f"{call} {what} For a mean of batch means, log in the step. For any other score, use torchmetrics or "
                "`GatherLists`."
            )
        weights = [1 if is_users_choice else each.total() or 1 for each in counts]
        return _reduced([part._replace(weight=weight) for part, weight in zip(parts.values(), weights, strict=True)])


def _is_unsynced_sum(entry: Entry) -> bool:
    """Return whether `entry` is a sum over steps that was logged without `sync_dist`."""
    is_from_steps = entry.loader is not None and entry.metric_attribute is None
    return is_from_steps and entry.reduction == "sum" and not entry.synced


def _start_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare the terms of the steps that both ranks have run. Ranks may round a global value differently."""
    steps = min(len(first), len(second))
    return np.allclose(first[:steps], second[:steps], equal_nan=True)


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-8) or (math.isnan(first) and math.isnan(second))


def _reduced(parts: Sequence[Entry], earlier: Sequence[tuple[float, float]] = ()) -> Tensor:
    rows = [(part.value, 1 if part.weight is None else part.weight) for part in parts]
    return reduced([*rows, *earlier], parts[0].reduction)
