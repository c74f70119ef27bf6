"""Give a backward pass's collectives one order on all ranks. It needs torch alone, as the collectives do.

With `find_unused_parameters`, DDP starts a bucket's all-reduce earlier on a rank that has not used its parameters. It
may then come before a gather's backward pass on one rank, and after it on another. On one communicator the two would
pair up, and on two NCCL can deadlock.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def anchor_ahead_of_ddp() -> Tensor:
    """Return an empty tensor that needs a gradient, and that holds DDP back as `ahead_of_ddp` does.

    It is on the model's device, because autograd runs a node on the thread of its tensors' device. On the CPU it would
    release DDP's all-reduces from the calling thread, in a race with the collectives of the device's thread, such as
    SyncBatchNorm's.
    """
    ddp = DistributedDataParallel._get_active_ddp_module()
    return ahead_of_ddp(torch.empty(0, device="cpu" if ddp is None else ddp.device, requires_grad=True))


def ahead_of_ddp(tensor: Tensor) -> Tensor:
    """Return `tensor`, such that DDP starts no all-reduce before its gradient is there.

    It becomes a function of every parameter, so autograd holds back their gradients. It adds none, so DDP still knows
    which were unused.
    """
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or not ddp.find_unused_parameters or ddp.static_graph or not tensor.requires_grad:
        return tensor
    return _Held.apply(tensor, *(each for each in ddp._module_parameters if each.requires_grad))


class _Held(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *parameters: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.parameters = parameters
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        for hooks in filter(None, (each._backward_hooks for each in ctx.parameters)):
            _spare_from_none(hooks)
        return gradient, *[None] * len(ctx.parameters)


def _spare_from_none(hooks: dict[int, Callable[[Tensor], Any]]) -> None:
    """The hooks of an unused parameter now run, with `None`, which those of loggers such as wandb do not expect."""

    def once(key: int, hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
        if key in hooks:
            hooks[key] = hook
        return None if gradient is None else hook(gradient)

    for key, hook in hooks.items():
        if not isinstance(hook, _Once):
            hooks[key] = _Once(once, key, hook)


class _Once(partial):  # type: ignore[type-arg]
    """Stands in for a hook until its next call."""
