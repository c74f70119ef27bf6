"""What surrounds a fit, a validation, a test or a prediction on each rank."""

import inspect
import signal
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.namespaces import from_lightning, is_lightning
from lightning_distplug.compat.restarting import choosing_checkpoint_late
from lightning_distplug.compat.trainer_state import runs_in_child
from lightning_distplug.restarts.choice import chosen_checkpoint
from lightning_distplug.restarts.component import CKPT_PATH, saver_of

_ENDED_BY_SIGTERM = 128 + signal.SIGTERM  # the code that a shell reports for it


def run_on_rank(trainer: pl.Trainer, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    asked = given.get("ckpt_path")
    # Without a `ckpt_path`, Lightning takes "best" for a run that is given no model, and "last" for this callback.
    resumes_unasked = any(is_lightning(each, "OnExceptionCheckpoint") for each in trainer.callbacks)  # type: ignore[attr-defined]
    may_load = asked is not None or given.get("model") is None or resumes_unasked
    earlier = CKPT_PATH.set(str(asked))
    try:
        with choosing_checkpoint_late(trainer, partial(chosen_checkpoint, trainer)) if may_load else nullcontext():
            return function(*args, **kwargs)
    except BaseException as error:
        if isinstance(error, SystemExit) and is_lightning(error, "SIGTERMException") and error.code is None:
            error.code = _ENDED_BY_SIGTERM  # without a code the process exits with 0, and its job counts as done
        if runs_in_child(trainer) and (saver := saver_of(trainer)) is not None and saver.is_training:
            # Lightning calls `on_exception` only in the parent of spawned ranks, which has none of their state.
            trainer.state.status = from_lightning(trainer, "trainer.states.TrainerStatus").INTERRUPTED
            saver.save_alone()
        raise
    finally:
        CKPT_PATH.reset(earlier)
