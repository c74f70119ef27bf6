"""The loss over all ranks, for code that decides something from a loss, and so must decide alike on every rank."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.training.gradients.weights import Count


def loss_over_ranks(data: Channel, loss: Any, weight: Count, device: torch.device) -> Any:
    """Return the ranks' weighted mean, or `loss` if no rank has one. All ranks call this, and wait for their device."""
    own = (float(loss), float(weight)) if loss is not None and weight else (0.0, 0.0)
    parts = share(data, "the loss over all ranks", own)
    if not (total := sum(weight for _, weight in parts)):
        return loss
    mean = sum(value * weight for value, weight in parts) / total
    return torch.tensor(mean, dtype=loss.dtype if isinstance(loss, Tensor) else None, device=device)


def reads_its_loss(optimizer: Optimizer) -> bool:
    """Return whether the optimizer cannot step without a closure, as one that searches along a line cannot."""
    return isinstance(optimizer, LBFGS) or _needs_closure(type(optimizer).step)


@functools.cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
