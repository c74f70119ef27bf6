"""What LARS and LAMB share: they take over the user's optimizer, with its groups, settings and state."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_distplug.compat.training import copy_optimizer_hooks
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Inapplicable


class LayerwiseOptimizer(Optimizer):
    """Updates each tensor from its own gradient and state alone, so that sharding cannot change the result."""

    def __init__(self, base: Optimizer, options: Any) -> None:
        super().__init__(base.param_groups, base.defaults)
        self.state = base.state
        self.options = options
        self.base_name = type(base).__name__
        copy_optimizer_hooks(base, self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "options": self.options, "base_name": self.base_name}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is None:
                        continue
                    if weight.grad.is_sparse or weight.is_complex():
                        raise TypeError(
                            f"{self.options.name} takes dense, real gradients. Pass sparse=False to embeddings, "
                            "or give such parameters an optimizer of another kind."
                        )
                    self.update(weight, -weight.grad if group["maximize"] else weight.grad, group, self.state[weight])
        return loss

    def update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
        raise NotImplementedError

    def adapts(self, weight: Tensor) -> bool:
        return self.options.adapt_1d or weight.dim() > 1


def norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))


def trust_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return 1 where the ratio is undefined or zero, or a tensor that starts at zero would never move."""
    return torch.where((numerator > 0) & (denominator > 0), numerator / denominator, 1.0)


def steps_like(optimizer: Optimizer, *bases: type[Optimizer]) -> bool:
    """Tell whether the update rule is one of these; a subclass with its own `step` has another."""
    return any(inspect.unwrap(type(optimizer).step) is inspect.unwrap(base.step) for base in bases)


def take_over(fit: Fit, options: Any, replacement: type[LayerwiseOptimizer], *bases: type[Optimizer]) -> None:
    optimizers = list(fit.trainer.optimizers)
    matching = [each for each in optimizers if steps_like(each, *bases)]
    if not matching:
        names = [each.base_name if isinstance(each, LayerwiseOptimizer) else type(each).__name__ for each in optimizers]
        raise Inapplicable(
            f"{options.name} builds on {' or '.join(f'torch.optim.{base.__name__}' for base in bases)}, but "
            f"configure_optimizers returned {' and '.join(names)}. Use lars with SGD, and lamb with Adam or AdamW."
        )
    for optimizer in matching:
        fit.replace_optimizer(optimizer, replacement(optimizer, options))


def warn_about_the_rest(fit: Fit) -> None:
    if others := [type(each).__name__ for each in fit.trainer.optimizers if not isinstance(each, LayerwiseOptimizer)]:
        rank_zero_warn(
            f"The plan leaves your {' and '.join(others)} unchanged: lars builds on SGD, and lamb on Adam or AdamW."
        )
