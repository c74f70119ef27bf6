"""Get between DDP's forward pass and `training_step`, where DDP has yet to see what the step returned."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch import nn

from lightning_distplug.compat.patches import Patch

_REDIRECTION = Patch(
    "the strategy's call of `training_step` through DDP",
    "a fit with `uneven_train`",
    "DDP must see a loss also from a step that returned `None`.",
)

Around = Callable[..., Any]  # gets the module's `training_step`, and its arguments


def around_training_step(trainer: pl.Trainer, around: Around) -> AbstractContextManager[None]:
    return _REDIRECTION.wrap(trainer.strategy, "_forward_redirection", partial(_Redirection, around))


class _Redirection:
    def __init__(self, around: Around, stock: Any) -> None:
        self._around, self._stock = around, stock

    def __call__(self, ddp: Any, module: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "training_step":
            return self._stock(ddp, module, method, *args, **kwargs)
        forward, syncs = module.forward, ddp.require_backward_grad_sync

        def step(*args: Any, **kwargs: Any) -> Any:
            module.forward = forward  # type: ignore[method-assign]
            output = self._around(module.training_step, *args, **kwargs)
            self._stock.on_after_inner_forward(ddp, module)
            return output

        module.forward = step  # type: ignore[method-assign]
        try:
            output = ddp(*args, **kwargs)
        finally:
            ddp.require_backward_grad_sync = syncs  # `around` turns it off for a step that has no backward pass
        self._stock.on_after_outer_forward(ddp, module)
        return output
