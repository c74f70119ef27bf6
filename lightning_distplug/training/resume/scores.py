"""The scores of the running epoch: torchmetrics' states, and the values that steps have logged."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_distplug.compat import resumed_scores
from lightning_distplug.compat.resumed_scores import LogCall, MetricState
from lightning_distplug.training.logged_values import LoggedValues
from lightning_distplug.training.resume.checkpoint import RankPart

_LONGEST_CONTAINER = 1000  # a longer one holds outputs, and is not searched for metrics


class RankScores(NamedTuple):
    """Fields of `RankPart`."""

    logged: dict[str, Any]
    log_calls: dict[str, LogCall]
    metrics: dict[str, MetricState]


class Scores:
    def __init__(self, trainer: pl.Trainer, values: LoggedValues) -> None:
        self._trainer, self._values = trainer, values
        self._results = resumed_scores.training_results(trainer)
        self._earlier_calls: dict[str, LogCall] = {}  # of the resumed epoch, before its checkpoint
        self._keys_of_ours: list[str] = []  # in the results, for those calls
        self._earlier_epoch_end_names: set[str] = set()
        self._needs_fresh_values = self._has_lost_states = False
        self._restored: dict[str, Metric] = {}

    # For a checkpoint.

    def so_far(self, is_in_epoch: bool, without: Collection[Metric] = ()) -> RankScores:
        """Return this rank's scores. Between epochs, only the metrics that Lightning does not reset count."""
        left_out = {*map(id, without), *map(id, () if is_in_epoch else resumed_scores.reset_with(self._results))}
        states = {
            path: resumed_scores.state_of(metric)
            for path, metric in metrics_of(self._trainer).items()
            if metric.update_count and id(metric) not in left_out
        }
        if not is_in_epoch:
            return RankScores({}, {}, states)
        logged, calls = self._values.so_far(), resumed_scores.log_calls(self._results)
        calls = {key: call for key, call in calls.items() if key in logged or call["metric_attribute"]}
        return RankScores(logged, {**self._earlier_calls, **calls}, states)

    def latest(self, on_step: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the step's or the epoch's values for callbacks, and for loggers. The epoch's need all ranks."""
        values = self._results.metrics(on_step)
        return values["callback"], values["log"]

    def epoch_end_names(self) -> set[str]:
        return self._earlier_epoch_end_names | resumed_scores.names_logged_at_epoch_end(self._results)

    # After a resume.

    def restore_metrics(self, parts: Sequence[RankPart], rank: int, ranks: int) -> None:
        """Deal the stored ranks' `parts` out to the present `ranks`, so that each part counts once."""
        for path, metric in metrics_of(self._trainer).items():
            stored = {at: part["metrics"][path] for at, part in enumerate(parts) if path in part["metrics"]}
            if not stored:
                continue
            can_deal = len(parts) <= ranks or resumed_scores.can_join(metric)
            if can_deal and all(resumed_scores.fits(metric, state) for state in stored.values()):
                own = [state for at, state in stored.items() if at % ranks == rank]
                resumed_scores.load_states(metric, own, self._trainer.strategy.root_device)
                self._restored[path] = metric
            else:
                reason = "has changed since the checkpoint" if can_deal else "cannot join the states of several ranks"
                rank_zero_warn(f"The metric {path!r} {reason}, so it counts only the steps after the resume.")

    def reset_restored(self, paths: Collection[str] | None = None) -> None:
        """A hook that has failed for want of steps may have missed a `reset`, which would spoil the next score."""
        for path, metric in self._restored.items():
            if paths is None or path in paths:
                metric.reset()

    def restore_logged(self, parts: Sequence[RankPart]) -> None:
        self._values.go_on_from([part["logged"] for part in parts])
        self._earlier_calls = {key: call for part in parts for key, call in part["log_calls"].items()}

    def restore_epoch_end_names(self, names: Sequence[str]) -> None:
        self._earlier_epoch_end_names = set(names)

    def end_steps(self) -> None:
        """Lightning reports and resets only the keys that it has seen, which after a resume may be none."""
        modules = dict(self._trainer.lightning_module.named_modules()) if self._earlier_calls else {}
        for key, call in self._earlier_calls.items():
            metric = modules.get(call["metric_attribute"] or "")
            metric = metric if isinstance(metric, Metric) else None
            if key not in self._results and (metric is not None or call["metric_attribute"] is None):
                resumed_scores.log_nothing(self._results, call, metric, self._trainer.strategy.root_device)
                self._keys_of_ours.append(key)

    def note_lost_states(self) -> None:
        """The checkpoint lacks what the epoch's earlier steps have added to the metrics. All ranks know this."""
        self._has_lost_states = True

    def after_hook_without_steps(self) -> None:
        """A metric whose state is lost has no value, and Lightning would raise when it computes an empty `AUROC`."""
        for key in resumed_scores.keys_of_empty_metrics(self._results) if self._has_lost_states else ():
            del self._results[key]

    def after_failed_hook(self) -> None:
        """A `compute` that fails leaves its metric synced, and so unable to update."""
        for metric in metrics_of(self._trainer).values():
            resumed_scores.unsync(metric)

    def end_epoch(self) -> None:
        self._has_lost_states = False
        for key in self._keys_of_ours:
            del self._results[key]  # or Lightning would require a later `self.log` to have the stored arguments
        self._earlier_calls, self._keys_of_ours, self._needs_fresh_values = {}, [], False

    def distrust_epoch_end_values(self) -> None:
        """`on_train_epoch_end` is about to run with no step behind it, and may log nothing or the mean of nothing."""
        self._needs_fresh_values = True

    def has_value(self, name: str) -> bool:
        """Return whether the resumed epoch has a value for a callback or scheduler to go by. All ranks call this."""

        def usable_values() -> dict[str, Tensor]:
            value = self._trainer.callback_metrics.get(name)
            if value is not None and self._needs_fresh_values and name in self.epoch_end_names():
                is_fresh = name in resumed_scores.names_logged_at_epoch_end(self._results, in_this_epoch=True)
                value = value if is_fresh and not value.isnan().any() else None
            return {} if value is None else {name: value}

        if not (has_value := name in self._values.monitored(usable_values)):
            rank_zero_warn(
                f"The resumed epoch has ended with no step since its checkpoint, and with no value for {name!r}. The "
                "callbacks and schedulers that monitor this value leave the epoch out."
            )
        return has_value


def metrics_of(trainer: pl.Trainer) -> dict[str, Metric]:
    """Return the metrics of the module and of the callbacks by their paths, also those in plain lists and dicts."""
    module = trainer.lightning_module
    roots = [("", module), *_modules_in(vars(module), "attribute", depth=3)]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        roots += _modules_in(vars(callback), callback.state_key, depth=3)
    found: dict[str, Metric] = {}
    seen: set[nn.Module] = set()
    for prefix, root in roots:
        for path, each in root.named_modules(seen, prefix):
            if isinstance(each, MetricCollection):
                each.values(
                    copy_state=False
                )  # it updates one metric of each group, and this gives the others its states
            elif isinstance(each, Metric):
                found.setdefault(path, each)
    return found


def _modules_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _LONGEST_CONTAINER:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _modules_in(item, f"{path}.{key}", depth - 1)
