"""With `exact_predict`, `trainer.predict` returns its list under the spawn, fork and notebook launchers too.

Lightning returns `None` there. It passes a rank's result through a pipe that is read only after the ranks have ended,
so a long list would block them for ever. We pass the list through a temporary file.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.ddp_strategy import keep_predictions
from lightning_distplug.compat.namespaces import extended
from lightning_distplug.component import Component
from lightning_distplug.outputs.parent_process import ResultForParent


class ReturnsPredictions:
    """Stands before Lightning's launcher of spawned and forked ranks."""

    is_returning = False  # whether the caller of the running `trainer.predict` gets the list

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        launch = partial(super().launch, trainer=trainer)  # type: ignore[misc]
        self.is_returning = False
        if trainer is None or trainer.state.fn != "predict" or not trainer.strategy.exact_predict:
            return launch(function, *args, **kwargs)
        call = inspect.signature(function).bind(*args, **kwargs)
        asked = call.arguments.get("return_predictions")
        self.is_returning = asked is None or bool(asked)
        call.arguments["return_predictions"] = False  # Lightning refuses True, so `KeptPredictions` turns it on later
        result = ResultForParent()
        launch(partial(_predict_in_rank, function, trainer, result), *call.args, **call.kwargs)
        return result.collect(None)

    def __reduce__(self) -> tuple[Any, ...]:
        # `extended` makes this object's class at run time, so a spawned rank cannot import it.
        return _new_launcher, (type(self).__bases__[1],), self.__getstate__()


def _new_launcher(stock_class: type) -> Any:
    return object.__new__(extended(stock_class, ReturnsPredictions))


def _predict_in_rank(
    predict: Callable[..., Any], trainer: pl.Trainer, result: ResultForParent, *args: Any, **kwargs: Any
) -> None:
    predictions = predict(*args, **kwargs)
    if predictions is not None and trainer.local_rank == 0:  # each node's parent gets the whole list
        result.leave(predictions)


class KeptPredictions(Component):
    """Turns `return_predictions` on in a rank whose parent waits for the list."""

    def start(self, run: ExitStack) -> None:
        if getattr(self.trainer.strategy.launcher, "is_returning", False):
            keep_predictions(self.trainer)
