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
    """The steps that make up one optimizer step. Their batches count alike, though their number is known only last."""

    def __init__(self) -> None:
        self._batches: dict[int, int] = {}  # by step, since LBFGS runs a step several times
        self._in_gradients = 1.0  # the factor that the gradients so far carry

    def add(self, step: int, batches: int, is_first: bool) -> None:
        if is_first or step < max(self._batches, default=0):
            self._batches = {}
        self._batches[step] = batches

    @property
    def is_empty(self) -> bool:
        return not any(self._batches.values())

    def rescale(self, module: nn.Module, ranks: int) -> float:
        """Return the factor for a batch of the last step, 1 on even data, and bring the gradients so far to it."""
        counts = [count for count in self._batches.values() if count]
        factor = len(counts) * ranks / sum(counts) if counts else 1.0
        if len(counts) > 1 and factor != self._in_gradients:
            for parameter in module.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor / self._in_gradients)
        self._in_gradients = factor
        return factor
