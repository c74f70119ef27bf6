"""The scores of a running epoch as plain data: torchmetrics' states, and what `self.log` has been given."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import lightning.pytorch as pl
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from lightning_distplug.compat.hook_calls import EPOCH_END
from lightning_distplug.compat.loops import LOOPS
from lightning_distplug.compat.results import LocalResults

_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}


class MetricState(TypedDict):
    """One rank's part in one metric."""

    kind: str  # the name of its class
    updates: int
    states: dict[str, Any]
    concatenated: list[str]  # the names of the states whose reduction is "cat"
    on_device: list[str]  # a metric in a plain dict stays on the CPU, but its rows need not


class LogCall(TypedDict):
    """The arguments of a `self.log`, by the names that Lightning's results take."""

    fx: str
    name: str
    prog_bar: bool
    logger: bool
    on_step: bool
    on_epoch: bool
    reduce_fx: Literal["mean", "sum", "max", "min"]
    sync_dist: bool
    metric_attribute: str | None


def state_of(metric: Metric) -> MetricState:
    """Return a copy that later updates leave alone. They add to a tensor in place, but only append to a list."""
    own = metric._cache if metric._is_synced and metric._cache else metric.metric_state
    states = {name: state.detach().clone() if isinstance(state, Tensor) else list(state) for name, state in own.items()}
    last_rows = {name: state[-1] if isinstance(state, list) and state else state for name, state in states.items()}
    return MetricState(
        kind=type(metric).__name__,
        updates=metric.update_count,
        states=states,
        concatenated=[name for name, reduction in metric._reductions.items() if reduction is dim_zero_cat],
        on_device=[name for name, row in last_rows.items() if isinstance(row, Tensor) and not row.is_cpu],
    )


def compact_copy(state: MetricState) -> MetricState:
    """Return `state` on the CPU. Rows that torchmetrics would concatenate are joined, since each costs to send."""
    states = apply_to_collection(state["states"], Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
    for name in state["concatenated"]:
        rows = states[name]
        are_tensors = isinstance(rows, list) and all(isinstance(row, Tensor) for row in rows)
        if are_tensors and len({row.shape[1:] for row in rows}) == 1:
            states[name] = [dim_zero_cat(rows)]
    return {**state, "states": states}


def fits(metric: Metric, stored: MetricState) -> bool:
    """A state that starts as one number may take any shape later, and one that is concatenated grows."""
    if stored["kind"] != type(metric).__name__ or stored["states"].keys() != metric._defaults.keys():
        return False
    return all(
        getattr(stored["states"][name], "shape", None) == default.shape
        for name, default in metric._defaults.items()
        if isinstance(default, Tensor) and default.numel() > 1 and metric._reductions[name] is not dim_zero_cat
    )


def can_join(metric: Metric) -> bool:
    """Return whether several ranks' states of `metric` can be made one rank's."""
    known = dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum
    return all(isinstance(metric._defaults[name], list) or how in known for name, how in metric._reductions.items())


def load_states(metric: Metric, parts: Sequence[MetricState], root_device: torch.device) -> None:
    """Give `metric` what all of `parts` have counted."""
    metric.reset()
    counts = [part["updates"] for part in parts]
    for name, reduction in metric._reductions.items() if parts else ():
        state = _joined([part["states"][name] for part in parts], counts, reduction)
        device = "cpu" if metric.compute_on_cpu and isinstance(state, list) else metric.device
        device = root_device if name in parts[0]["on_device"] else device
        setattr(metric, name, apply_to_collection(state, Tensor, Tensor.to, device, copy=True))
    metric._update_count = sum(counts)


def _joined(states: list[Any], counts: list[int], reduction: Any) -> Any:
    if len(states) == 1:
        return states[0]
    if isinstance(states[0], list):
        return [row for state in states for row in state]
    if reduction is dim_zero_cat:
        return dim_zero_cat(states)
    if reduction is dim_zero_mean:
        return sum(state * count for state, count in zip(states, counts, strict=True)) / sum(counts)
    return reduction(torch.stack(torch.broadcast_tensors(*states))).to(states[0].dtype)


def training_results(trainer: pl.Trainer) -> LocalResults:
    results = trainer.fit_loop.epoch_loop._results
    assert isinstance(results, LocalResults)
    return results


def validation_results(trainer: pl.Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop._results


def reset_with(results: Any) -> list[Metric]:
    """Return the metrics that Lightning resets when the loop of these results ends."""
    logged = (result.value for result in results.values() if not result.is_tensor)
    return [each for metric in logged for each in metric.modules() if isinstance(each, Metric)]


def keys_of_empty_metrics(results: LocalResults) -> list[str]:
    """Return the keys of the logged metrics that have had no update, in themselves or in a metric that they wrap."""
    logged = {key: result.value for key, result in results.items() if not result.is_tensor}
    return [
        key
        for key, metric in logged.items()
        if not any(each.update_count for each in metric.modules() if isinstance(each, Metric))
    ]


def unsync(metric: Metric) -> None:
    if metric._is_synced:
        metric.unsync()


def log_calls(results: LocalResults) -> dict[str, LogCall]:
    """Return how each key of this epoch was logged."""
    return {
        key: LogCall(
            fx=meta.fx,
            name=meta.name,
            prog_bar=meta.prog_bar,
            logger=meta.logger,
            on_step=meta.on_step,
            on_epoch=meta.on_epoch,
            reduce_fx=meta.reduce_fx.__name__,
            sync_dist=meta.sync.should,
            metric_attribute=None if result.is_tensor else meta.metric_attribute,
        )
        for key, result in results.valid_items()
        if key == f"{(meta := result.meta).fx}.{meta.name}"  # and is not another rank's, which has a prefix
    }


def log_nothing(results: LocalResults, call: LogCall, metric: Metric | None, device: torch.device) -> None:
    """Make a key a part of the epoch's results, without adding to its value."""
    options: Any = dict(call)
    value = torch.tensor(_NEUTRAL[call["reduce_fx"]], device=device) if metric is None else metric
    results.log(options.pop("fx"), options.pop("name"), value, batch_size=0, **options)
    results.unmerged_step_values.pop(f"{call['fx']}.{call['name']}", None)


def names_logged_at_epoch_end(results: LocalResults, in_this_epoch: bool = False) -> set[str]:
    found = (result for result in results.values() if result.meta.fx == EPOCH_END)
    return {result.meta.name for result in found if not (in_this_epoch and result.has_reset)}


def log_row(trainer: pl.Trainer, row: Mapping[str, Tensor], is_of_epoch: bool) -> None:
    """Give the loggers a row as Lightning does, which puts an epoch's row at the number of its last step."""
    loop = trainer.fit_loop.epoch_loop
    with LOOPS.assign(loop, "_batches_that_stepped", loop._batches_that_stepped - is_of_epoch):
        trainer._logger_connector.log_metrics(dict(row))
