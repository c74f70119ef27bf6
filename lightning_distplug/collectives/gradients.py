"""Tie tensors that came from other ranks into this rank's autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.payload.tensor_bytes import with_memory
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.ddp_order import anchor_ahead_of_ddp

SendBack = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def with_gradients(inputs: Sequence[Tensor], outputs: Sequence[Tensor], send_back: SendBack) -> Sequence[Tensor]:
    """Return `outputs` as functions of `inputs`, whose gradients `send_back` makes from the outputs' gradients.

    All of them share one node, so the ranks cannot send them back in different orders.
    """
    # With the anchor, a rank whose own inputs need no gradient still passes on the gradients of the others.
    return _Received.apply(send_back, list(outputs), anchor_ahead_of_ddp(), *inputs)


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, send_back: SendBack, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.send_back, ctx.devices = send_back, [tensor.device for tensor in inputs[1:]]
        return tuple(output.detach() for output in outputs)

    @staticmethod
    @untraced
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(map(with_memory, gradients))
        returned = zip(ctx.send_back(gradients), ctx.devices, ctx.needs_input_grad[3:], strict=True)
        return None, None, None, *(gradient.to(device) if needed else None for gradient, device, needed in returned)
