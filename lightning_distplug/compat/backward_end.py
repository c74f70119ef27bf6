"""Learn when a rank's own backward pass is over, which is before DDP waits for the other ranks' gradients."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


def at_end_of_backward(loss: Tensor, callback: Callable[[], None]) -> RemovableHandle:
    """Have a backward pass from `loss` run `callback` once it has computed all gradients.

    Autograd runs its final callbacks in the order in which they were queued. This one is queued at the loss, and so
    ahead of the one in which DDP waits.
    """
    return loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(callback))
