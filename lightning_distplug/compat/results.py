"""What `self.log` collects in evaluation, with Lightning's own syncing taken out and the raw state laid open."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _METRICS,
    _get_default_dtype,
    _Metadata,
    _ResultMetric,
    _Sync,
)
from torch import Tensor
from torchmetrics import Metric

from lightning_distplug.compat.namespaces import extended, from_lightning

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
else:
    _ResultCollection = object  # `extended` supplies the class of the Trainer's namespace

_BORROWED = "borrowed:"
_FIRST_TERMS = 32


class Entry(NamedTuple):
    """One rank's part in one logged key."""

    name: str  # as the logger shows it
    reduction: str  # "mean", "sum", "max" or "min"
    synced: bool
    members: tuple[int, ...] | None  # of `sync_dist_group`
    per_batch: bool  # logged in a step or a batch hook
    to_logger: bool
    metric_attribute: str | None  # set if a torchmetrics object was logged; the numbers are then unused
    value: float  # of an epoch's mean: its weighted sum
    weight: float
    options: _Metadata
    first_terms: tuple[float, ...] = ()  # of a sum over evaluation steps without `sync_dist`


class LocalResults(_ResultCollection):
    """Never communicates. It calls `before_read(on_step)`, which must leave merged values in place."""

    def __init__(self, training: bool) -> None:
        super().__init__(training)
        self.before_read: Callable[[bool], None] | None = None
        self.unmerged_step_keys: set[str] = set()
        self.muted = False
        self._first_terms: dict[str, list[Tensor]] = {}

    @torch.compiler.disable
    def log(self, *args: Any, **kwargs: Any) -> None:
        if not self.muted:
            super().log(*args, **{**kwargs, "sync_dist_fn": _Sync.no_op})

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        meta = self[key].meta
        if meta.is_sum_reduction and not (self.training or meta.sync.should) and self[key].is_tensor:
            terms = self._first_terms.setdefault(key, [])
            if self[key].has_reset:
                terms.clear()
            if len(terms) < _FIRST_TERMS:
                terms.append(value)
        super().update_metrics(key, value, batch_size)
        if _syncs_each_step(self[key]):
            self.unmerged_step_keys.add(key)

    def metrics(self, on_step: bool) -> _METRICS:
        if self.before_read is not None:
            self.before_read(on_step)
        return super().metrics(on_step)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        super().reset(metrics, fx)
        if metrics is None:
            for key in [key for key in self if key.startswith(_BORROWED)]:
                del self[key]

    def forget_steps(self) -> None:
        for key in [key for key, result in self.items() if _is_per_batch(result.meta)]:
            del self[key]
        self.unmerged_step_keys, self._first_terms = set(), {}

    def forget_step_values(self) -> None:
        """Lightning would log a value again in each step that lacks it, beside the other ranks' fresh one."""
        for result in filter(_syncs_each_step, self.values()):
            result._forward_cache = None

    def take_step_entries(self) -> dict[str, Entry]:
        keys, self.unmerged_step_keys = sorted(self.unmerged_step_keys), set()
        values = _floats([self[key]._forward_cache for key in keys])
        return {key: self._entry(key, True, value, 1) for key, value in zip(keys, values, strict=True)}

    def set_step_value(self, key: str, value: float) -> None:
        self[key]._forward_cache = torch.full_like(self[key]._forward_cache, value)

    def unmerged_epoch_keys(self) -> list[str]:
        return [
            key
            for key, result in self.valid_items()
            if result.meta.on_epoch and result._computed is None and not result.meta.sync.rank_zero_only
        ]

    def epoch_entries(self, keys: Collection[str]) -> dict[str, Entry]:
        live = [key for key in keys if key in self and not self[key].has_reset]
        plain = [key for key in live if self[key].is_tensor]
        values = dict(zip(plain, _floats([self[key].value for key in plain]), strict=True))
        means = [key for key in plain if self[key].meta.is_mean_reduction]
        weights = dict(zip(means, _floats([self[key].cumulated_batch_size for key in means]), strict=True))
        return {key: self._entry(key, False, values.get(key, 0), weights.get(key, 1)) for key in live}

    def logged_metric(self, key: str) -> Metric | None:
        return self[key].value if key in self else None

    def set_epoch_value(self, key: str, like: Entry, value: float | Tensor, device: torch.device, metric: Any) -> None:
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
            value = torch.tensor(value, dtype=dtype, device=device)
        self[key]._computed = value

    def _entry(self, key: str, on_step: bool, value: float, weight: float) -> Entry:
        result = self[key]
        meta, group = result.meta, result.meta.sync.group
        return Entry(
            name=self._forked_name(result, on_step)[1],
            reduction=meta.reduce_fx.__name__,
            synced=meta.sync.should,
            members=None if group is None else tuple(dist.get_process_group_ranks(group)),
            per_batch=_is_per_batch(meta),
            to_logger=meta.logger,
            metric_attribute=None if result.is_tensor else meta.metric_attribute,
            value=value,
            weight=weight,
            options=dataclasses.replace(meta, _sync=_Sync(_should=True)),
            first_terms=() if on_step else tuple(_floats(self._first_terms.get(key, []))),
        )


def local_results(like: Any) -> LocalResults:
    """Return empty results to stand in for Lightning's own, `like`."""
    return extended(type(like), LocalResults)(like.training)


def log_shared_values(trainer: pl.Trainer, values: Mapping[str, float]) -> None:
    """Log, in an epoch-end hook, numbers that all ranks have. Lightning 2.5's `self.log` refuses a loader's suffix."""
    results, hook = trainer._results, trainer.lightning_module._current_fx_name
    assert results is not None and hook is not None
    for name, value in values.items():
        tensor = torch.tensor(value, dtype=_get_default_dtype(), device=trainer.strategy.root_device)
        results.log(hook, name, tensor, reduce_fx=torch.max, sync_dist=True)  # unlike a mean, free of rounding


def _is_per_batch(meta: _Metadata) -> bool:
    return "_step" in meta.fx or "_batch_" in meta.fx


def _syncs_each_step(result: _ResultMetric) -> bool:
    meta = result.meta
    return result.is_tensor and meta.on_step and meta.sync.should and not meta.sync.rank_zero_only


def _floats(scalars: list[Tensor]) -> list[float]:
    """Read all with one wait for the GPU."""
    if not scalars:
        return []
    return torch.stack([scalar.detach().to(scalars[0].device, torch.float64) for scalar in scalars]).tolist()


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
