"""Facts that Lightning keeps but does not publish."""

import signal
import time
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities import apply_func
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.utilities import CombinedLoader

convert_to_tensors = apply_func.convert_to_tensors


def active_loaders(trainer: pl.Trainer) -> tuple[list[Any], bool]:
    """Return the running loop's loaders, and whether they run one after another."""
    assert trainer._active_loop is not None
    combined = trainer._active_loop._combined_loader
    assert isinstance(combined, CombinedLoader)
    return combined.flattened, combined._mode == "sequential"


def in_training_batch(trainer: pl.Trainer) -> bool:
    return trainer.training and trainer._logger_connector._first_loop_iter is not None


def ranks_ended_by_signal(strategy: ParallelStrategy) -> dict[int, signal.Signals]:
    """Return the ranks that this process started and a signal has ended."""
    children = strategy.launcher.procs if isinstance(strategy.launcher, _SubprocessScriptLauncher) else []
    if children:
        time.sleep(0.2)  # a process's connections close just before its status is known
    codes = {strategy.global_rank + 1 + index: child.poll() or 0 for index, child in enumerate(children)}
    return {rank: signal.Signals(-code) for rank, code in codes.items() if code < 0}


def runs_in_child(trainer: pl.Trainer) -> bool:
    """Return whether the ranks are spawned or forked copies of the process that called the trainer."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def shards_data(trainer: pl.Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler
