"""Facts that Lightning keeps but does not publish."""

import signal
import time
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.fabric.utilities import apply_func

from lightning_distplug.collectives.group import ALONE, Group
from lightning_distplug.collectives.transport.planes import own_store
from lightning_distplug.compat.namespaces import is_lightning

convert_to_tensors = apply_func.convert_to_tensors


def group_of(trainer: pl.Trainer) -> Group:
    """Return the Trainer's ranks. Lightning runs several on the default group, and one apart from any group."""
    return ALONE if trainer.world_size == 1 else None


def active_loaders(trainer: pl.Trainer) -> tuple[list[Any], str]:
    """Return the running loop's loaders, and the mode in which they are combined."""
    assert trainer._active_loop is not None
    combined: Any = trainer._active_loop._combined_loader
    return combined.flattened, combined._mode


def in_training_batch(trainer: pl.Trainer) -> bool:
    return trainer.training and trainer._logger_connector._first_loop_iter is not None


def ranks_ended_by_signal(trainer: pl.Trainer) -> dict[int, signal.Signals]:
    """Return the ranks that this process started and a signal has ended."""
    launcher: Any = trainer.strategy.launcher
    children = launcher.procs if is_lightning(launcher, "_SubprocessScriptLauncher") else []
    if children:
        time.sleep(0.2)  # a process's connections close just before its status is known
    codes = {trainer.global_rank + 1 + index: child.poll() or 0 for index, child in enumerate(children)}
    return {rank: signal.Signals(-code) for rank, code in codes.items() if code < 0}


def runs_in_child(trainer: pl.Trainer) -> bool:
    """Return whether the ranks are spawned or forked copies of the process that called the trainer."""
    return is_lightning(trainer.strategy.launcher, "_MultiProcessingLauncher")


def shards_data(trainer: pl.Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def strategy_timeout(trainer: pl.Trainer) -> timedelta:
    return getattr(trainer.strategy, "_timeout", None) or dist.default_pg_timeout


def run_store(trainer: pl.Trainer, name: str) -> dist.Store:
    """Return keys of the default group's store that only this call's counterparts on the other ranks share."""
    store = own_store(dist.group.WORLD)  # type: ignore[arg-type]
    return dist.PrefixStore(f"{name}/{store.add(f'{name}/rank{trainer.global_rank}', 1)}", store)
