"""What surrounds a fit, a validation, a test or a prediction on each rank."""

import signal
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.namespaces import from_lightning, is_lightning
from lightning_distplug.compat.restarting import choosing_checkpoint_late
from lightning_distplug.compat.trainer_state import runs_in_child
from lightning_distplug.restarts.choice import chosen_checkpoint
from lightning_distplug.restarts.component import saver_of

_ENDED_BY_SIGTERM = 128 + signal.SIGTERM  # the code that a shell reports for it


def run_on_rank(trainer: pl.Trainer, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        with choosing_checkpoint_late(trainer, lambda *request: chosen_checkpoint(trainer, *request)):
            return function(*args, **kwargs)
    except BaseException as error:
        if isinstance(error, SystemExit) and is_lightning(error, "SIGTERMException") and error.code is None:
            error.code = _ENDED_BY_SIGTERM  # without a code the process exits with 0, and its job counts as done
        if runs_in_child(trainer) and (saver := saver_of(trainer)) is not None and saver.is_training:
            # Lightning calls `on_exception` only in the parent of spawned ranks, which has none of their state.
            trainer.state.status = from_lightning(trainer, "trainer.states.TrainerStatus").INTERRUPTED
            saver.save_alone()
        raise
