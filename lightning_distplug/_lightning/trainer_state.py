"""Facts that Lightning keeps but does not publish."""

from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.apply_func import convert_to_tensors
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities import CombinedLoader

__all__ = ["active_loaders", "convert_to_tensors", "in_training_batch", "runs_in_child", "shards_data"]


def active_loaders(trainer: pl.Trainer) -> tuple[list[Any], bool]:
    """Return the running loop's loaders, and whether they run one after another."""
    assert trainer._active_loop is not None
    combined = trainer._active_loop._combined_loader
    assert isinstance(combined, CombinedLoader)
    return combined.flattened, combined._mode == "sequential"


def in_training_batch(trainer: pl.Trainer) -> bool:
    return trainer.training and trainer._logger_connector._first_loop_iter is not None


def runs_in_child(trainer: pl.Trainer) -> bool:
    """Return whether the ranks are spawned or forked copies of the process that called the trainer."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def shards_data(trainer: pl.Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler
