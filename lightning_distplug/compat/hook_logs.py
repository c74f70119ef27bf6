"""Read and show what a hook has logged, without the sync that comes with reading the Trainer's metrics."""

from collections.abc import Mapping
from typing import NamedTuple

import lightning.pytorch as pl
import torch


class Logged(NamedTuple):
    value: float
    to_bar: bool


def logged_in_hook(trainer: pl.Trainer) -> dict[str, Logged]:
    """Return this rank's numbers by name. Metric objects are left out, and in predict nothing can be logged."""
    hook, logged = trainer.lightning_module._current_fx_name, {}
    for _, result in () if trainer._results is None else trainer._results.valid_items():
        if result.meta.fx == hook and result.is_tensor:
            value = result.value / result.cumulated_batch_size if result.meta.is_mean_reduction else result.value
            logged[result.meta.name] = Logged(value.item(), result.meta.prog_bar)
    return logged


def show(trainer: pl.Trainer, logged: Mapping[str, Logged]) -> None:
    """Put numbers that another rank may have logged into this rank's `callback_metrics` and progress bar."""
    connector = trainer._logger_connector
    connector._callback_metrics.update({name: torch.tensor(each.value) for name, each in logged.items()})
    connector._progress_bar_metrics.update({name: each.value for name, each in logged.items() if each.to_bar})
