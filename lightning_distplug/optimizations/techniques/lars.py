"""LARS (You, Gitman and Ginsburg, 2017), Algorithm 1, and the form that MoCo v3 trains with."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import SGD

from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization, require_between, spelling
from lightning_distplug.optimizations.techniques.layerwise import (
    LayerwiseOptimizer,
    norm,
    take_over,
    trust_ratio,
    warn_about_the_rest,
)

_RECIPES = {"paper": "paper", "mocov3": "moco_v3"}


@dataclass(frozen=True, kw_only=True)
class LARS(Optimization):
    """Scale each tensor's SGD step to its weights' norm. The rate, momentum and decay are those of your SGD.

    Args:
        trust_coefficient: The paper's eta. At rate 1, a step moves a tensor by this share of its norm.
        adapt_1d: `False` leaves biases and normalisation weights unscaled, as self-supervised recipes do. It
            defaults to what `recipe` does: `True` for the paper, `False` for MoCo v3.
        recipe: `"paper"` puts the rate into the momentum, and divides by `norm(g) + decay * norm(w)`. `"moco_v3"`
            applies the rate after the momentum, as torch's SGD does, divides by `norm(g + decay * w)`, and does not
            decay the tensors that it leaves unscaled.
    """

    trust_coefficient: float = 0.001
    adapt_1d: bool | None = None
    recipe: str = "paper"

    name = "lars"
    stage = "optimizer"

    def __post_init__(self) -> None:
        require_between(self, "trust_coefficient", 0)
        recipe = _RECIPES.get(spelling(str(self.recipe)))
        if recipe is None:
            raise ValueError(f"LARS: recipe is {self.recipe!r}. Choose 'paper' or 'moco_v3'.")
        object.__setattr__(self, "recipe", recipe)
        if self.adapt_1d is None:
            object.__setattr__(self, "adapt_1d", recipe == "paper")

    def apply(self, fit: Fit) -> None:
        take_over(fit, self, MocoLarsOptimizer if self.recipe == "moco_v3" else LarsOptimizer, SGD)
        if "lamb" not in fit.trainer.strategy.plan.applied:  # type: ignore[attr-defined]
            warn_about_the_rest(fit)


class LarsOptimizer(LayerwiseOptimizer):
    def update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
        rate, momentum, decay = float(group["lr"]), group["momentum"], group["weight_decay"]
        direction = gradient.add(weight, alpha=decay)
        if self.adapts(weight):
            size = norm(weight)
            direction.mul_(trust_ratio(self.options.trust_coefficient * size, norm(gradient) + decay * size))
        if not momentum:
            weight.sub_(direction, alpha=rate)
            return
        # The paper's velocity has the rate inside it, and SGD's buffer does not. Storing velocity / rate follows
        # the paper and still lets either optimizer resume from the other's checkpoint.
        unit = rate or state.get("momentum_unit", 1.0)
        if not rate:
            direction.zero_()
        buffer = state.get("momentum_buffer")
        if buffer is None:
            buffer = state["momentum_buffer"] = direction.clone()
        else:
            buffer.mul_(momentum * state.get("momentum_unit", unit) / unit)
            buffer.add_(direction, alpha=1 - group["dampening"])
        state["momentum_unit"] = unit
        weight.sub_(direction.add_(buffer, alpha=momentum) if group["nesterov"] else buffer, alpha=unit)


class MocoLarsOptimizer(LayerwiseOptimizer):
    """SGD's own step, on a scaled gradient."""

    def update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
        direction, momentum = gradient, group["momentum"]
        if self.adapts(weight):
            direction = gradient.add(weight, alpha=group["weight_decay"])
            direction.mul_(trust_ratio(self.options.trust_coefficient * norm(weight), norm(direction)))
        if momentum:
            state.pop("momentum_unit", None)  # from a checkpoint of the paper's recipe
            buffer = state.get("momentum_buffer")
            if buffer is None:
                buffer = state["momentum_buffer"] = direction.clone()
            else:
                buffer.mul_(momentum).add_(direction, alpha=1 - group["dampening"])
            direction = direction.add(buffer, alpha=momentum) if group["nesterov"] else buffer
        weight.sub_(direction, alpha=float(group["lr"]))
