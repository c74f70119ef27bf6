"""How much each rank's loss counts. DDP takes the plain mean over ranks, so the loss is scaled to undo that."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor, nn


def items_in(output: Any) -> float | None:
    """Return the `num_items` that a step has returned."""
    items: Any = output.get("num_items") if isinstance(output, Mapping) else None
    if isinstance(items, Tensor) and items.numel() == 1:
        items = items.item()
    if items is not None and not (isinstance(items, Real) and 0 <= float(items) < math.inf):
        raise ValueError(f"num_items={items!r:.60} is not a count. Return one number from 0, such as `mask.sum()`.")
    return None if items is None else float(items)


def share_of_step(weights: Sequence[float], rank: int) -> float:
    """Return the factor that turns the mean over ranks into the weighted mean.

    >>> [share_of_step([2, 1, 1, 0], rank) for rank in range(4)]
    [2.0, 1.0, 1.0, 0.0]
    """
    return weights[rank] * len(weights) / sum(weights) if weights[rank] else 0.0


class Accumulation:
    """The steps that make up one optimizer step. The gradient is their sum, scaled up for missing losses."""

    def __init__(self) -> None:
        self._present: dict[int, float] = {}  # by step, since LBFGS runs a step several times
        self._step = 0
        self._factor = 1.0  # that the gradients so far carry

    def start(self, step: int, is_first: bool) -> None:
        if is_first or step < max(self._present, default=0):
            self._present = {}
        self._step = step
        self._present.pop(step, None)

    @property
    def is_empty(self) -> bool:
        return not any(self._present.values())

    def rescale(self, module: nn.Module, present: float) -> float:
        """Bring the gradients so far to the factor for this step, 1 on even data, and return that.

        `present` is the fraction of the step's weight that has a loss. Call it again if that turns out otherwise.
        """
        has_gradients = not self.is_empty
        self._present[self._step] = present
        fractions = [each for each in self._present.values() if each]
        factor = len(fractions) / sum(fractions) if fractions else 1.0
        if has_gradients and factor != self._factor:
            for parameter in module.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor / self._factor)
        self._factor = factor
        return factor
