"""With `exact_predict`, `trainer.predict` returns its list under the spawn, fork and notebook launchers too.

Lightning returns `None` there. It passes a rank's result through a pipe that is read only after the ranks have ended,
so a long list would block them for ever. We pass the list through a temporary file.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.strategy_overrides import keep_predictions
from lightning_distplug.compat.trainer_state import runs_in_child
from lightning_distplug.component import Component
from lightning_distplug.evaluation.predictions import LocalClasses
from lightning_distplug.outputs.parent_process import ResultForParent

Call = Callable[..., Any]

# In a spawned or forked rank: the Trainer whose predictions the parent process waits for.
_AWAITED: ContextVar[pl.Trainer | None] = ContextVar("awaited", default=None)


def returning_predictions(launch: Call, function: Call, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
    """Stand around a launcher's `launch`, which runs the Trainer's `function` on each rank."""
    is_predict = trainer is not None and trainer.state.fn == "predict"
    if is_predict and trainer.strategy.exact_predict and runs_in_child(trainer):
        call = inspect.signature(function).bind(*args, **kwargs)
        if call.arguments.get("return_predictions") in (None, True):
            call.arguments["return_predictions"] = False  # Lightning refuses True, so `KeptPredictions` sets it later
            result = ResultForParent()
            in_rank = partial(_predict_in_rank, function, trainer, result)
            update_wrapper(in_rank, function, assigned=(), updated=())  # `run_on_rank` reads its signature
            launch(in_rank, *call.args, trainer=trainer, **call.kwargs)
            return LocalClasses().unpack(result.collect(None))
    return launch(function, *args, trainer=trainer, **kwargs)


def _predict_in_rank(predict: Call, trainer: pl.Trainer, result: ResultForParent, *args: Any, **kwargs: Any) -> None:
    _AWAITED.set(trainer)  # the process ends with this call
    predictions = predict(*args, **kwargs)
    if trainer.local_rank == 0:  # each node's parent gets the whole list
        result.leave(LocalClasses().pack(predictions))


class KeptPredictions(Component):
    """Turns `return_predictions` on in a rank whose parent waits for the list."""

    def start(self, run: ExitStack) -> None:
        if _AWAITED.get() is self.trainer:
            keep_predictions(self.trainer)
