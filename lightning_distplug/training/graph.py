"""Backward passes that teach nothing, but make every collective of a real one."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction


def blank_loss(module: nn.Module, device: torch.device) -> Tensor:
    """Return a zero whose backward pass reaches every parameter, and allocates no gradient."""
    sparse = {id(each.weight) for each in module.modules() if _has_sparse_gradients(each)}
    parameters = [each for each in module.parameters() if each.requires_grad]
    return _Blank.apply(device, [each if id(each) in sparse else None for each in parameters], *parameters)


def _has_sparse_gradients(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse


class _Blank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, device: torch.device, sparse: list[Tensor | None], *_: Tensor) -> Tensor:
        ctx.sparse = sparse
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # DDP takes a missing gradient for zeros, unless it expects a sparse one.
        return None, None, *(None if weight is None else _no_rows(weight) for weight in ctx.sparse)


def _no_rows(weight: Tensor) -> Tensor:
    rows = weight.new_zeros(1, 0, dtype=torch.long)
    return torch.sparse_coo_tensor(rows, weight.new_zeros(0, *weight.shape[1:]), weight.shape, check_invariants=False)


def may_communicate(loss: Tensor) -> bool:
    """Return whether the backward pass has Python code in it, as those of SyncBatchNorm and of any gather have."""
    return any(isinstance(node, BackwardCFunction) for node in _nodes(loss))


def drop_nans(loss: Tensor) -> None:
    """Keep 0 times NaN out of the backward pass. Gradients that other ranks send through this graph still flow."""

    def cleaned(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(
            each if each is None or each.is_sparse else each.nan_to_num(0, math.inf, -math.inf) for each in gradients
        )

    for node in _nodes(loss):
        if node.next_functions:  # a parameter's own node outlives the step
            node.register_hook(cleaned)


def _nodes(loss: Tensor) -> Iterator[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            yield node
