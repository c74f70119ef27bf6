"""How much each rank's loss counts. DDP takes the plain mean over ranks, so the loss is scaled to undo that."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.channel import Channel

Count = float | Tensor  # a tensor is on a device, for which nothing waits
Gradients = Callable[[], Iterable[Tensor]]  # returns this rank's, as they are now

_NO_COUNT = "is not a count. Return one number from 0, such as `mask.sum()`."


def loss_in(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def items_in(output: Any) -> Count | None:
    """Return the `num_items` that a step has returned."""
    items: Any = output.get("num_items") if isinstance(output, Mapping) else None
    if isinstance(items, Tensor) and items.numel() == 1:
        if not items.is_cpu:
            return items.detach().reshape(()).double()
        items = items.item()
    if items is not None and not (isinstance(items, Real) and 0 <= float(items) < math.inf):
        raise ValueError(f"num_items={items!r:.60} {_NO_COUNT}")
    return None if items is None else float(items)


def share_of_step(weights: Sequence[float], rank: int) -> float:
    """Return the factor that turns the mean over ranks into the weighted mean.

    >>> [share_of_step([2, 1, 1, 0], rank) for rank in range(4)]
    [2.0, 1.0, 1.0, 0.0]
    """
    return weights[rank] * len(weights) / sum(weights) if weights[rank] else 0.0


class Accumulation:
    """The steps that make up one optimizer step. The gradient is their sum, scaled up for missing losses."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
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

    def rescale(self, present: float) -> float:
        """Bring the gradients so far to the factor for this step, 1 on even data, and return that.

        `present` is the fraction of the step's weight that has a loss. Call it again if that turns out otherwise.
        """
        has_gradients = not self.is_empty
        self._present[self._step] = present
        fractions = [each for each in self._present.values() if each]
        factor = len(fractions) / sum(fractions) if fractions else 1.0
        if has_gradients and factor != self._factor:
            _scale(self._gradients, factor / self._factor)
        self._factor = factor
        return factor

    def state_dict(self) -> dict[str, Any]:
        return {"present": dict(self._present), "factor": self._factor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._present, self._factor = dict(state["present"]), state["factor"]


class Items:
    """The `num_items` of one optimizer step. The gradients so far are their sum over items, divided by `_divisor`.

    Attributes:
        is_shared: Whether every backward pass mixes the ranks' gradients, so that all need one divisor.
    """

    def __init__(self, device: torch.device, data: Channel, gradients: Gradients) -> None:
        self._device, self._data, self._gradients = device, data, gradients
        self.is_shared = False
        self._total: Count = 0.0
        self._divisor: Count | None = None
        self._last_divisor: Count = 1.0
        self._is_bad: Tensor | None = None

    def start_window(self) -> None:
        self._total, self._divisor = 0.0, self._last_divisor if self.is_shared else None

    def early_weight(self, own: Count) -> Count:
        """Weigh a micro-batch before the step's total is known. The guess only keeps 16-bit gradients in range."""
        if self._divisor is None:
            self._divisor = own * self._data.size + self._last_divisor
        return own / self._divisor

    def sum_on_device(self, own: Count) -> Tensor:
        """All ranks call this."""
        count = own if isinstance(own, Tensor) else torch.full((), own, dtype=torch.float64, device=self._device)
        sums = torch.stack([count, (~(count.isfinite() & (count >= 0))).double()])
        if self._data.peers:
            dist.all_reduce(sums, group=self._data.group)
        self._is_bad = sums[1] if self._is_bad is None else self._is_bad + sums[1]
        return sums[0]

    def last_weight(self, own: Count, step_total: Count) -> Count:
        """Bring the gradients so far to the new total, and weigh the step's last batch."""
        self._total = self._total + step_total
        divisor = self._last_divisor = self._total + (self._total == 0)
        if self._divisor is not None:
            _scale(self._gradients, self._divisor / divisor)
        self._divisor = divisor
        return own / divisor

    def require_counts(self) -> None:
        """This waits for the device, so call it where something else does."""
        is_bad, self._is_bad = self._is_bad, None
        if is_bad is not None and is_bad.item():
            raise CollectiveError(f"A step has returned a negative, infinite or NaN `num_items`, which {_NO_COUNT}")

    def state_dict(self) -> dict[str, Any]:
        return {"total": float(self._total), "divisor": None if self._divisor is None else float(self._divisor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._total, self._divisor = state["total"], state["divisor"]


def _scale(gradients: Gradients, factor: Count) -> None:
    for each in gradients():
        each.mul_(factor)
