"""LARS (You, Gitman and Ginsburg, 2017), Algorithm 1."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import SGD

from lightning_distplug.optimizations.base import Optimization, require_between
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.layerwise import LayerwiseOptimizer, norm, take_over, trust_ratio


@dataclass(frozen=True, kw_only=True)
class LARS(Optimization):
    """Scale each tensor's SGD step to its weights' norm. The rate, momentum and decay are those of your SGD.

    Args:
        trust_coefficient: The paper's eta. At rate 1, a step moves a tensor by this share of its norm.
        adapt_1d: `False` leaves biases and normalisation weights unscaled, as self-supervised recipes do.
    """

    trust_coefficient: float = 0.001
    adapt_1d: bool = True

    name = "lars"
    stage = "optimizer"

    def __post_init__(self) -> None:
        require_between(self, "trust_coefficient", 0)

    def apply(self, fit: Fit) -> None:
        take_over(fit, self, LarsOptimizer, SGD)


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
