"""What `self.log` collects in training, with its step values left on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.compat.namespaces import extended
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.results import LocalResults

_RESULTS = Patch(
    "the training loop's logged results",
    "a fit with `uneven_train`",
    "Lightning syncs each logged key by itself, and waits for ever for a rank that does not log it.",
)


class StepKey(NamedTuple):
    """How a value of one step was logged. Unlike the value, it is known on the host."""

    name: str
    step_name: str  # with `_step`, if it has an epoch value too
    reduction: str
    members: tuple[int, ...] | None  # of `sync_dist_group`
    to_logger: bool
    to_progress_bar: bool
    double: bool


class StepValue(NamedTuple):
    key: StepKey
    value: Tensor
    batch_size: Any  # as given to `self.log`


class TrainingResults(LocalResults):
    merges_all = False  # whether values from batches are merged without `sync_dist` too

    def __init__(self, training: bool) -> None:
        super().__init__(training)
        self._given_batch_size: Any = None
        self._unmerged: dict[str, StepValue] = {}
        self._borrowed: dict[StepKey, Tensor] = {}

    def __bool__(self) -> bool:
        return True  # Lightning does not read empty results, which may hold other ranks' values

    @torch.compiler.disable
    def log(self, *args: Any, **kwargs: Any) -> None:
        self._given_batch_size = kwargs.get("batch_size")
        super().log(*args, **kwargs)

    def update_metrics(self, key: str, value: Any, batch_size: Any) -> None:
        result = self[key]
        meta = result.meta
        if self.merges_all and result.is_tensor and meta.is_mean_reduction:
            # A mean over no items is NaN, which a weight of 0 would not keep out.
            if isinstance(batch_size, Tensor):
                value = torch.where(batch_size == 0, 0, value)
            elif batch_size == 0:
                value = torch.zeros_like(value)
        super().update_metrics(key, value, batch_size)
        if result.is_tensor and meta.on_step and self._is_merged(result):
            members = None if meta.sync.group is None else tuple(dist.get_process_group_ranks(meta.sync.group))
            cached = result._forward_cache
            name, step_name = self._forked_name(result, True)
            double = cached.dtype == torch.float64
            how = StepKey(name, step_name, meta.reduce_fx.__name__, members, meta.logger, meta.prog_bar, double)
            self._unmerged[key] = StepValue(how, cached, self._given_batch_size)

    def _is_merged(self, result: Any) -> bool:
        meta = result.meta
        if not result.is_tensor:
            return result.value.sync_on_compute and not meta.sync.rank_zero_only
        from_batch = "_step" in meta.fx or "_batch_" in meta.fx or "_backward" in meta.fx
        return (meta.sync.should or (self.merges_all and from_batch)) and not meta.sync.rank_zero_only

    def unmerged_epoch_keys(self) -> list[str]:
        return [key for key in super().unmerged_epoch_keys() if self._is_merged(self[key])]

    def start_step(self, is_real: bool) -> None:
        self._borrowed = {}
        if not is_real:  # Lightning would log this rank's last values again
            for result in self.values():
                result._forward_cache = None

    def take_step_values(self) -> dict[str, StepValue]:
        values, self._unmerged = self._unmerged, {}
        return values

    def set_merged_step_value(self, key: str, how: StepKey, value: Tensor, was_logged_here: bool) -> None:
        if was_logged_here:
            self[key]._forward_cache = value.to(self[key]._forward_cache.dtype)
        else:
            self._borrowed[how] = value

    def metrics(self, on_step: bool) -> Any:
        metrics = super().metrics(on_step)
        for how, value in self._borrowed.items() if on_step else ():
            metrics["callback"].update({how.name: value, how.step_name: value})
            if how.to_logger:
                metrics["log"][how.step_name] = value
            if how.to_progress_bar:
                metrics["pbar"][how.step_name] = value.item()
        return metrics


@contextmanager
def training_results(trainer: pl.Trainer, merges_all: bool) -> Iterator[TrainingResults]:
    loop = trainer.fit_loop.epoch_loop
    results = extended(type(loop._results), TrainingResults)(training=True)
    results.merges_all = merges_all
    with _RESULTS.set(loop, "_results", results):
        yield results
