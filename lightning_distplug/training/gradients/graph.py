"""What a loss's graph reaches, and backward passes that teach nothing but make every collective of a real one."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

_NODE = operator.itemgetter(0)  # of an edge
_ARITHMETIC = tuple(f"{name}Backward" for name in ("Add", "Sub", "Neg", "Mul", "Div", "Sum", "Mean", "ToCopy"))


def blank_loss(module: nn.Module, device: torch.device, with_zeros: bool) -> Tensor:
    """Return a zero whose backward pass reaches every parameter. It allocates gradients only `with_zeros`."""
    sparse = {id(each.weight) for each in module.modules() if _has_sparse_gradients(each)}
    parameters = [each for each in module.parameters() if each.requires_grad]
    # DDP takes a missing gradient for zeros, unless it expects a sparse one.
    gradients = [
        _no_rows(each) if id(each) in sparse else torch.zeros_like(each) if with_zeros else None for each in parameters
    ]
    return _Blank.apply(device, gradients, *parameters)


def _has_sparse_gradients(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse


class _Blank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, device: torch.device, gradients: list[Tensor | None], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients


def _no_rows(weight: Tensor) -> Tensor:
    rows = weight.new_zeros(1, 0, dtype=torch.long)
    return torch.sparse_coo_tensor(rows, weight.new_zeros(0, *weight.shape[1:]), weight.shape, check_invariants=False)


def has_python_nodes(loss: Tensor) -> bool:
    """Return whether the backward pass runs Python code, as those of SyncBatchNorm, gathers and checkpointing do."""
    return any(isinstance(node, BackwardCFunction) for node in _nodes(loss))


def is_constant(loss: Tensor, optimizers: Sequence[Optimizer]) -> bool:
    """Return whether `loss` has a gradient, but none for anything that is trained."""
    if not loss.requires_grad:
        return False
    leaves = {loss}
    for node in _nodes(loss):
        if isinstance(node, BackwardCFunction):  # it may hide parameters
            return False
        if (leaf := getattr(node, "variable", None)) is not None:
            if isinstance(leaf, nn.Parameter):
                return False
            leaves.add(leaf)
    trained = (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
    return leaves.isdisjoint(trained)


def parameters_reached(loss: Tensor) -> list[Tensor]:
    return [node.variable for node in _nodes(loss) if hasattr(node, "variable")]


def unused_parameters(ddp: Any, loss: Tensor) -> list[str]:
    """Return the names of the parameters that the loss's graph does not reach, the likeliest causes first."""
    reached = set(parameters_reached(loss))
    shared = {name: each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
    unused = [name for name, each in shared.items() if each.requires_grad and each not in reached]
    # Reentrant checkpointing hides parameters from the graph, but gives them gradients.
    return [name for name in unused if shared[name].grad is None] or unused


def missing_gradients_error(ddp: Any, loss: Tensor, rank: int) -> RuntimeError:
    """Other ranks would wait for ever in an all-reduce that this one has not started."""
    unused = unused_parameters(ddp, loss)
    named = ", ".join(unused[:5]) or "a parameter that the step froze, as `toggle_optimizer` does"
    return RuntimeError(
        f"On rank {rank}, the loss does not depend on {named}"
        f"{f' and {len(unused) - 5} more' * (len(unused) > 5)}, so DDP cannot average the gradients. "
        'Set strategy="distplug_find_unused_parameters_true", or `DistPlugStrategy(find_unused_parameters=True)`'
        f"{' in the place of `static_graph`' * ddp.static_graph}."
    )


def drop_nans(loss: Tensor) -> None:
    """Keep 0 times NaN out of the backward pass. Gradients that other ranks send through this graph still flow."""

    def cleaned(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(
            each if each is None or each.is_sparse else each.nan_to_num(0, math.inf, -math.inf) for each in gradients
        )

    for node in _nodes(loss):
        if node.next_functions:  # a parameter's own node outlives the step
            node.register_hook(cleaned)


def drop_nans_of_empty_mean(loss: Tensor, is_empty: Tensor) -> None:
    """The same if only the device knows whether `loss` is a mean over nothing. Only its last arithmetic is cleaned."""

    def cleaned(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None else each.masked_fill(is_empty, 0) for each in gradients)

    for node in _nodes(loss, lambda node: node.name().startswith(_ARITHMETIC)):
        if node.name().startswith(("MulBackward", "DivBackward")):
            node.register_hook(cleaned)


def _nodes(loss: Tensor, is_wanted: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and (is_wanted is None or is_wanted(node)):
            seen.add(node)
            yield node
            waiting += map(_NODE, node.next_functions)
