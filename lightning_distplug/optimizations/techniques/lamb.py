"""LAMB (You et al., 2020), Algorithm 2."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW

from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization
from lightning_distplug.optimizations.techniques.layerwise import (
    LayerwiseOptimizer,
    norm,
    take_over,
    trust_ratio,
    warn_about_the_rest,
)


@dataclass(frozen=True, kw_only=True)
class LAMB(Optimization):
    """Scale each tensor's Adam step to its weights' norm. All other settings are those of your Adam or AdamW.

    Weight decay is decoupled, as in the paper, also on Adam. Gradients are clipped only if the Trainer clips them.

    Args:
        adapt_1d: `False` leaves biases and normalisation weights unscaled, as BERT's recipe does.
    """

    adapt_1d: bool = True

    name = "lamb"
    stage = "optimizer"
    after = ("lars",)

    def apply(self, fit: Fit) -> None:
        take_over(fit, self, LambOptimizer, Adam, AdamW)
        warn_about_the_rest(fit)


class LambOptimizer(LayerwiseOptimizer):
    """Keeps Adam's state under Adam's names, so that either resumes from the other's checkpoint."""

    def update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
        if not state:
            state.update(step=torch.tensor(0.0, dtype=torch.float32, device="cpu"))
            moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
            state.update({name: torch.zeros_like(weight) for name in moments})
        beta1, beta2 = group["betas"]
        state["step"] = state["step"].cpu() + 1  # fused Adam's checkpoints put it on the GPU
        step = state["step"].item()
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].clamp_(min=square)
        spread = (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
        direction = (mean / (1 - beta1**step)).div_(spread).add_(weight, alpha=group["weight_decay"])
        if self.adapts(weight):
            direction.mul_(trust_ratio(norm(weight), norm(direction)))
        weight.sub_(direction.mul_(group["lr"]))
