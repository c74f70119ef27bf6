"""What `self.log` collects, with Lightning's own syncing taken out and the raw state laid open."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _METRICS,
    _get_default_dtype,
    _Metadata,
    _Sync,
)
from torch import Tensor
from torchmetrics import Metric

from lightning_distplug.compat.namespaces import extended, from_lightning

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric
else:
    _ResultCollection = _ResultMetric = object  # `extended` supplies the class of the Trainer's namespace

_BORROWED = "borrowed:"
_LOOSE_TERMS = 256  # of a sum, before they are joined into one tensor


class StepKey(NamedTuple):
    """How a value of one step was logged. Unlike the value, it is known on the host."""

    name: str
    step_name: str  # with `_step`, if it has an epoch value too
    reduction: str  # "mean", "sum", "max" or "min"
    members: tuple[int, ...] | None  # of `sync_dist_group`
    to_logger: bool
    to_progress_bar: bool
    double: bool


class StepValue(NamedTuple):
    how: StepKey
    value: Tensor
    batch_size: Any  # as given to `self.log`


class Entry(NamedTuple):
    """One rank's part in one key's epoch value."""

    name: str  # as the logger shows it
    reduction: str
    synced: bool
    members: tuple[int, ...] | None
    loader: int | None  # `None` if it was logged outside the steps and the batch hooks
    metric_attribute: str | None  # set if a torchmetrics object was logged; the numbers are then unused
    value: float
    weight: float | None  # of a mean; `None` if it was logged outside the steps, once and without `batch_size`
    options: _Metadata


class _SettledResult(_ResultMetric):
    """`self.log` moves its result to the value's device each time, and spends most of its time on that."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or "value" not in vars(self) or args != (self.value.device,):
            return super().to(*args, **kwargs)
        self.value.to(*args)  # a metric may have been given rows on another device
        return self


class LocalResults(_ResultCollection):
    """Never communicates. It calls `before_read(on_step)`, which may put merged values in place."""

    merges_every_step_value = False  # also without `sync_dist`

    def __init__(self, training: bool) -> None:
        super().__init__(training)
        self.before_read: Callable[[bool], None] | None = None
        self.on_step_metric: Callable[[str, StepKey, Metric], None] | None = None  # hears of one logged on a step
        self.muted = False
        self.unmerged_step_values: dict[str, StepValue] = {}
        self.other_ranks_step_values: dict[StepKey, Tensor] = {}
        self._given_batch_size: Any = None
        self._merged: set[str] = set()
        self._with_batch_size: set[str] = set()
        self._terms: dict[str, list[Tensor]] = {}  # of each sum without `sync_dist`

    def __bool__(self) -> bool:
        return True  # Lightning does not read empty results, which may hold other ranks' values

    def __setitem__(self, key: str, result: _ResultMetric) -> None:
        if not isinstance(result, _SettledResult):
            result.__class__ = extended(type(result), _SettledResult)
        super().__setitem__(key, result)

    @torch.compiler.disable
    def log(self, *args: Any, **kwargs: Any) -> None:
        if not self.muted:
            self._given_batch_size = kwargs.get("batch_size")
            super().log(*args, **{**kwargs, "sync_dist_fn": _Sync.no_op})

    def update_metrics(self, key: str, value: Any, batch_size: Any) -> None:
        result = self[key]
        meta = result.meta
        self._merged.discard(key)
        if result.is_tensor and meta.is_mean_reduction and self._given_batch_size is not None:
            self._with_batch_size.add(key)
            # A mean over no items is NaN, which a weight of 0 would not keep out.
            if isinstance(batch_size, Tensor):
                value = torch.where(batch_size.to(value.device) == 0, 0, value)
            elif batch_size == 0:
                value = torch.zeros_like(value)
        if result.is_tensor and meta.is_sum_reduction and not meta.sync.should:
            self._keep_term(key, value, is_first=result.has_reset)
        super().update_metrics(key, value, batch_size)
        if self._is_merged_in_each_step(result):
            cached = result._forward_cache
            self.unmerged_step_values[key] = StepValue(self._step_key(result), cached, self._given_batch_size)
        elif self.on_step_metric is not None and not result.is_tensor and meta.on_step and not meta.sync.rank_zero_only:
            self.on_step_metric(key, self._step_key(result), value)

    def _step_key(self, result: _ResultMetric) -> StepKey:
        meta, (name, step_name) = result.meta, self._forked_name(result, True)
        double = getattr(result._forward_cache, "dtype", None) == torch.float64
        return StepKey(name, step_name, meta.reduce_fx.__name__, _members(meta), meta.logger, meta.prog_bar, double)

    def _keep_term(self, key: str, value: Tensor, is_first: bool) -> None:
        terms = self._terms[key] = [] if is_first else self._terms.get(key, [])
        terms.append(value.detach().reshape(1).to(terms[0].device if terms else value.device, copy=True))
        if len(terms) > _LOOSE_TERMS:
            terms[:] = [torch.cat(terms)]

    def terms_of_sum(self, key: str) -> np.ndarray:
        """Return each value that this rank has logged in this epoch for a sum without `sync_dist`."""
        return torch.cat(self._terms[key]).cpu().double().numpy()

    def metrics(self, on_step: bool) -> _METRICS:
        if self.before_read is not None:
            self.before_read(on_step)
        for key in () if on_step else self.unmerged_epoch_keys():
            self[key].compute()  # this rank's own for now; Lightning would advise `sync_dist`
        metrics = super().metrics(on_step)
        if on_step:
            _add(metrics, self.other_ranks_step_values, self.training)
        return metrics

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        super().reset(metrics, fx)
        if metrics is None:
            for key in [key for key in self if key.startswith(_BORROWED)]:
                del self[key]

    def start_step(self, is_stand_in: bool = False) -> None:
        """Lightning would log a value again in each step that lacks it, beside the other ranks' fresh one."""
        self.other_ranks_step_values = {}
        for result in self.values():
            if is_stand_in or (not self.training and self._is_merged_in_each_step(result)):
                result._forward_cache = None

    def take_step_values(self) -> dict[str, StepValue]:
        values, self.unmerged_step_values = self.unmerged_step_values, {}
        return values

    def set_step_value(self, key: str, value: Tensor | None) -> None:
        own = self[key]._forward_cache
        self[key]._forward_cache = value if value is None or own is None else value.to(own)

    def unmerged_epoch_keys(self) -> list[str]:
        return [key for key, result in self.valid_items() if key not in self._merged and self._is_merged(result)]

    def stock_would_sync(self) -> bool:
        """Return whether reading the epoch's values would be a collective under stock DDP too."""
        return any(self[key].meta.sync.should or not self[key].is_tensor for key in self.unmerged_epoch_keys())

    def epoch_entries(self, keys: Collection[str]) -> dict[str, Entry]:
        return {key: self._entry(key) for key in keys if key in self and not self[key].has_reset}

    def entries_from_steps(self) -> dict[str, Entry]:
        chosen = (key for key, each in self.valid_items() if each.is_tensor and _is_per_batch(each.meta))
        return self.epoch_entries([key for key in chosen if self._is_merged(self[key]) and _BORROWED not in key])

    def start_batch(self, batch: Any) -> None:
        """`self.log` takes its `batch_size` from this, if it is given none."""
        self.batch, self.batch_size = batch, None

    def logged_metric(self, key: str) -> Metric | None:
        return self[key].value if key in self else None

    def set_epoch_value(self, key: str, like: Entry, value: Tensor, device: torch.device, metric: Any) -> None:
        """Make `value` the result of `key`. A rank that never logged it borrows another rank's entry, `like`."""
        self.pop(_BORROWED + key, None)
        if key not in self or self[key].has_reset:
            # Under another key, so that Lightning does not compare it with the options of a later `self.log`.
            key = _BORROWED + key
            result_class = from_lightning(self, "trainer.connectors.logger_connector.result._ResultMetric")
            self[key] = result_class(like.options, is_tensor=metric is None)
            if metric is not None:
                self[key].value = metric  # so that Lightning resets it here too
        if metric is None:
            dtype = self[key].value.dtype if self[key].value.is_floating_point() else _get_default_dtype()
            value = value.to(dtype).to(device)
        self[key]._computed = value
        self._merged.add(key)

    def _is_merged(self, result: _ResultMetric) -> bool:
        meta = result.meta
        if not meta.on_epoch or meta.sync.rank_zero_only:
            return False
        if not result.is_tensor:
            return result.value.sync_on_compute
        return meta.sync.should or _is_per_batch(meta) or not self.training

    def _is_merged_in_each_step(self, result: _ResultMetric) -> bool:
        meta = result.meta
        is_wanted = meta.sync.should or self.merges_every_step_value
        return result.is_tensor and meta.on_step and is_wanted and not meta.sync.rank_zero_only

    def _entry(self, key: str) -> Entry:
        result, value = self[key], 0.0
        meta = result.meta
        weight: float | None = 1
        if result.is_tensor and meta.is_mean_reduction:
            total, weight = floats([result.value, result.cumulated_batch_size])
            value = total / weight if weight else float("nan")
            if weight == 1 and not _is_per_batch(meta) and key not in self._with_batch_size:
                weight = None
        elif result.is_tensor:
            value = result.value.item()
        return Entry(
            name=self._forked_name(result, False)[1],
            reduction=meta.reduce_fx.__name__,
            synced=meta.sync.should,
            members=_members(meta),
            loader=(meta.dataloader_idx or 0) if _is_per_batch(meta) else None,
            metric_attribute=None if result.is_tensor else meta.metric_attribute,
            value=value,
            weight=weight,
            options=dataclasses.replace(meta, _sync=_Sync(_should=True)),
        )


def local_results(like: Any) -> LocalResults:
    """Return empty results to take the place of Lightning's own, `like`."""
    return extended(type(like), LocalResults)(like.training)


def log_shared_values(trainer: pl.Trainer, values: Mapping[str, float]) -> None:
    """Log, in an epoch-end hook, numbers that all ranks have. Lightning 2.5's `self.log` refuses a loader's suffix."""
    results, hook = trainer._results, trainer.lightning_module._current_fx_name
    assert results is not None and hook is not None
    for name, value in values.items():
        tensor = torch.tensor(value, dtype=_get_default_dtype(), device=trainer.strategy.root_device)
        results.log(hook, name, tensor, reduce_fx=torch.max, sync_dist=True)  # unlike a mean, free of rounding


def publish(trainer: pl.Trainer, values: Mapping[StepKey, Tensor], logger_step: int | None) -> None:
    """Show values of a step that is not running on this rank. The logger gets them if it took that step's."""
    connector, metrics = trainer._logger_connector, _METRICS(callback={}, log={}, pbar={})
    _add(metrics, values, trainer.training)
    connector._callback_metrics.update(metrics["callback"])
    connector._progress_bar_metrics.update(metrics["pbar"])
    if logger_step is not None:
        connector.log_metrics(metrics["log"], logger_step)


def floats(scalars: list[Tensor]) -> list[float]:
    """Read all with one wait for the GPU."""
    if all(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    return torch.stack([each.detach().reshape(()).to(scalars[0].device, torch.float64) for each in scalars]).tolist()


def _add(metrics: _METRICS, values: Mapping[StepKey, Tensor], training: bool) -> None:
    for how, value in values.items():
        if training:
            metrics["callback"].update({how.name: value, how.step_name: value})
        if how.to_logger:
            metrics["log"][how.step_name] = value
        if how.to_progress_bar:
            metrics["pbar"][how.step_name] = value.item()


def _members(meta: _Metadata) -> tuple[int, ...] | None:
    return None if meta.sync.group is None else tuple(dist.get_process_group_ranks(meta.sync.group))


def _is_per_batch(meta: _Metadata) -> bool:
    return any(word in meta.fx for word in ("_step", "_batch_", "backward", "zero_grad"))


@contextmanager
def unlogged(trainer: pl.Trainer) -> Iterator[None]:
    """Have the running loop's results, which must be `LocalResults` if it has any, ignore `self.log`."""
    results = trainer._results
    if not isinstance(results, LocalResults):
        yield
        return
    results.muted = True
    try:
        yield
    finally:
        results.muted = False
