"""The weight of each loss in automatic optimisation, so that DDP's plain mean over ranks is the mean that is wanted.

That is the mean over the ranks' batches, or over their samples under `exact_train`, or over `num_items` if the step
returns that. A rank without a loss has no part in it.
"""

import math
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, require_same
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.metrics.reduction import weighted_mean
from lightning_distplug.training.gradients.weights import Accumulation, Count, Gradients, Items, items_in, loss_in
from lightning_distplug.training.step import Outcome

_ITEMS_ADVICE = "Return it from every step, with 0 if there are none."


class OwnLosses:
    """This rank's losses in one step. There is one for each micro-batch that was not skipped.

    Attributes:
        weight: Of all of them: their samples under `exact_train`, and otherwise 1 for the batch.
        items: Their `num_items`, added up.
        latest_weight: Of the micro-batch whose backward pass comes next. It is 0 if that one has no loss.
        latest_items: Its `num_items`.
    """

    def __init__(self) -> None:
        self.weight = self.latest_weight = 0.0
        self.items: Count | None = None
        self.latest_items: Count | None = None
        self._values: list[tuple[Tensor, Count]] = []

    def add(self, output: Any, weight: float) -> None:
        """Note what `training_step` returned. Pass `None` if it does not count."""
        self.latest_items, self.latest_weight = items_in(output), 0.0 if output is None else weight
        if output is None:
            return
        if self.weight and (self.latest_items is None) != (self.items is None):
            raise ValueError(f"only some micro-batches return `num_items`. {_ITEMS_ADVICE}")
        self.weight += weight
        if self.latest_items is not None:
            self.items = self.latest_items if self.items is None else self.items + self.latest_items
        if isinstance(loss := loss_in(output), Tensor):
            self._values.append((loss.detach(), weight if self.latest_items is None else self.latest_items))

    @property
    def items_on_host(self) -> float | None:
        """Infinite if only the device knows the number."""
        return math.inf if isinstance(self.items, Tensor) else self.items

    def mean(self) -> Tensor | None:
        return weighted_mean(self._values) if self._values else None


class Weighing:
    """
    Attributes:
        own: This rank's losses in the running step.
        expects_items: Whether the last step returned `num_items`. It is true at first, until a step shows otherwise.
        present: The fraction of the running step's weight that has a loss, as far as this rank knows.
    """

    def __init__(self, trainer: pl.Trainer, data: Channel, gradients: Gradients, by_samples: bool) -> None:
        self._trainer, self._data, self._by_samples = trainer, data, by_samples
        self.accumulation = Accumulation(gradients)
        self.items = Items(trainer.strategy.root_device, data, gradients)
        self.own = OwnLosses()
        self.expects_items = True
        self.present = self._share = 1.0
        self._window_has_items: bool | None = None  # a window is the steps that make up one optimizer step
        self._items_of_all_ranks: Count | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.accumulation.state_dict(), "items": self.items.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.accumulation.load_state_dict(state["steps"])
        self.items.load_state_dict(state["items"])

    def start_step(self, keeps_gradients: bool) -> None:
        index = self._trainer.fit_loop.batch_idx
        starts_window = index % self._trainer.accumulate_grad_batches == 0 and not keeps_gradients
        self.accumulation.start(index, starts_window)
        if starts_window:
            self.items.start_window()
            self._window_has_items = None
        self.own, self._items_of_all_ranks = OwnLosses(), None

    def require_items_from_all_or_none(self, outcomes: Sequence[Outcome]) -> None:
        has_items = {rank: each.items is not None for rank, each in enumerate(outcomes) if each.weight}
        answers = {rank: "returned" if has else "missing" for rank, has in has_items.items()}
        require_same("num_items", answers, _ITEMS_ADVICE)
        self.expects_items = any(has_items.values())
        if has_items and self._window_has_items not in (None, self.expects_items):
            raise CollectiveError(f"Only some batches of an optimizer step return `num_items`. {_ITEMS_ADVICE}")
        if has_items:
            self._window_has_items = self.expects_items

    def weigh(self, expected: Sequence[float], outcomes: Sequence[Outcome] | None) -> None:
        """Go by each rank's `expected` weight, or by the `outcomes` if every rank knows those."""
        whole = (sum(expected) if self._by_samples else len(expected)) or 1
        self.present = sum(expected if outcomes is None else [each.weight for each in outcomes]) / whole
        self._share = self.own.latest_weight * len(expected) / whole
        if self.own.items is not None or (outcomes and self.expects_items):
            self.present = float(self.present > 0)  # the items' total makes up for what is missing

    def add_up_items(self, outcomes: Sequence[Outcome]) -> None:
        """All ranks call this, before the step's last backward pass."""
        total = sum(each.items or 0 for each in outcomes) * self._data.size / len(outcomes)  # peers count once
        own = 0.0 if self.own.items is None else self.own.items
        self._items_of_all_ranks = self.items.sum_on_device(own) if math.isinf(total) else total

    def factor(self) -> Count:
        """Return what the next backward pass multiplies its loss by, and rescale the gradients so far to match."""
        own_items = self.own.latest_items
        factor: Count = self.accumulation.rescale(self.present) * self._share
        if self._items_of_all_ranks is not None:
            total, self._items_of_all_ranks = self._items_of_all_ranks, None
            factor = self.items.last_weight(0.0 if own_items is None else own_items, total)
        elif own_items is not None:
            factor = self.items.early_weight(own_items)
        else:
            return factor
        # DDP divides by the rank count, and Lightning by the batches of an optimizer step.
        return 0.0 if own_items is None else factor * (self._data.size * self._trainer.accumulate_grad_batches)

    def correct(self, expected: Sequence[float], outcomes: Sequence[Outcome]) -> None:
        """Rescale the gradients, if the backward pass counted on a loss that some rank did not have."""
        assumed = self.present
        self.weigh(expected, outcomes)
        if self.present != assumed:
            self.accumulation.rescale(self.present)
