"""Get between DDP's forward pass and `training_step`, where DDP has yet to see what the step returned."""

from collections.abc import Callable
from typing import Any


def step_through_ddp(strategy: Any, around: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As `DDPStrategy.training_step`, but `around` is called with the module's `training_step` and its arguments."""
    ddp, module, redirection = strategy.model, strategy.lightning_module, strategy._forward_redirection
    forward, syncs = module.forward, ddp.require_backward_grad_sync

    def step(*args: Any, **kwargs: Any) -> Any:
        module.forward = forward
        output = around(module.training_step, *args, **kwargs)
        redirection.on_after_inner_forward(ddp, module)
        return output

    module.forward = step
    try:
        with strategy.precision_plugin.train_step_context():
            output = ddp(*args, **kwargs)
    finally:
        module.forward = forward
        ddp.require_backward_grad_sync = syncs  # `around` turns it off for a step that has no backward pass
    redirection.on_after_outer_forward(ddp, module)
    return output
