"""Automatic optimisation: one round, started after the forward pass and awaited after the backward pass.

The backward pass runs with the weights that were expected. If some rank turns out to have had no loss, the gradients
are scaled up afterwards. Only a rank whose step was unusual waits for the round at once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, preparing, require_same, share
from lightning_distplug.compat.training_loops import is_accumulating
from lightning_distplug.lockstep.lending import lend, spare
from lightning_distplug.metrics.reduction import weighted_mean
from lightning_distplug.training.batch_norm import buffers_kept
from lightning_distplug.training.gradients.graph import blank_loss, is_constant, may_communicate
from lightning_distplug.training.gradients.runner import END, RunOn, StepRunner
from lightning_distplug.training.gradients.weights import Accumulation, Count, Items, items_in, loss_in
from lightning_distplug.training.step import Outcome

_ITEMS_ADVICE = "Return it from every step, with 0 if there are none."
_SKIP_ADVICE = "Skip before a step's first collective or after its last, or multiply the loss by 0."


class AutomaticRunner(StepRunner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._accumulation = Accumulation(self._gradients)
        self.items = Items(self._trainer.strategy.root_device, self._data, self._gradients)
        self._share = self._present = 1.0
        self._fewest_calls = math.inf  # in a step that returned a loss
        self._good_batch: Any = None
        self._counts_items = True  # until a step shows otherwise
        self._window_counts_items: bool | None = None
        self._losses: list[tuple[Tensor, Count]] = []  # of the step's micro-batches, with their weights
        self._weight = 0.0  # of these
        self._own_weight = 0.0  # of the running one
        self._own_items: Count | None = None  # in the running batch
        self._step_items: Count | None = None  # in this rank's batches of the step
        self._all_items: Count | None = None  # in all ranks'

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._accumulation.state_dict(), "items": self.items.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accumulation.load_state_dict(state["steps"])
        self.items.load_state_dict(state["items"])
        self.keeps_gradients = True

    def _run(self, run_on: RunOn, batch: Any) -> Any:
        trainer: Any = self._trainer
        self.after_backward()
        if self.step.piece.is_first:
            self._start_step()
        output, batch = self._attempt_for_all(run_on, batch)
        self._count(output if not self.step.is_stand_in and self.step.piece.samples and not self.step.skipped else None)
        if self.step.piece.is_last:
            output = self._agree(run_on, batch, output)
            self.step.skipped &= not self._weight
        else:
            self._weigh(None)
            self.step.nothing_to_learn = output is None
        if output is None:
            return blank_loss(trainer.lightning_module, trainer.strategy.root_device, with_zeros=self._is_static)
        return output

    def _gradients(self) -> Iterator[Tensor]:
        return (each.grad for each in self._trainer.lightning_module.parameters() if each.grad is not None)

    def _attempt_for_all(self, run_on: RunOn, batch: Any) -> tuple[Any, Any]:
        """Run the step, and set `skipped`. After a skip, the output may be a stand-in's."""
        output, batch = self._attempt(run_on, batch)
        output = self._unless_constant(output)
        self.step.skipped = output is None
        if output is not None:
            self._fewest_calls = min(self._fewest_calls, self._calls.count)
            self._good_batch = batch if self._calls.count else None
        elif self._channel.peers:
            output = self._catch_up(run_on)
        return output, batch

    def _unless_constant(self, output: Any) -> Any:
        """A loss that depends on no parameter is a skip, but the hooks still get it."""
        trainer, loss = self._trainer, loss_in(output)
        if not (self._channel.peers and isinstance(loss, Tensor) and is_constant(loss, trainer.optimizers)):
            return output
        extras = output if isinstance(output, Mapping) else {}
        self.step.skipped_output = {**extras, "loss": loss.detach() / trainer.accumulate_grad_batches}
        return None

    def _start_step(self) -> None:
        index = self._trainer.fit_loop.batch_idx
        is_first = index % self._trainer.accumulate_grad_batches == 0 and not self.keeps_gradients
        self._accumulation.start(index, is_first)
        if is_first:
            self.items.start_window()
            self._window_counts_items = None
        self._losses, self._weight, self._step_items, self._all_items = [], 0.0, None, None
        self.keeps_gradients = False

    def _count(self, output: Any) -> None:
        """Note the running batch, if it has the `output` of a loss that counts."""
        with preparing(self._channel, END):
            items = self._own_items = items_in(output)
            if output is not None and self._weight and (items is None) != (self._step_items is None):
                raise ValueError(f"only some micro-batches return `num_items`. {_ITEMS_ADVICE}")
        if output is None:
            self._own_weight = 0.0
            return
        self._own_weight = self.step.piece.samples if self._exact else 1
        self._weight += self._own_weight
        if items is not None:
            self._step_items = items if self._step_items is None else self._step_items + items
        loss = loss_in(output)
        if not (self.step.piece.is_first and self.step.piece.is_last) and isinstance(loss, Tensor):
            self._losses.append((loss.detach(), self._own_weight if items is None else items))

    def _agree(self, run_on: RunOn, batch: Any, output: Any) -> Any:
        """Start the step's round, and return what this rank's backward pass is to start from."""
        items = math.inf if isinstance(self._step_items, Tensor) else self._step_items
        made_calls = self._calls.count > 0
        waits = not self._weight or made_calls or items is not None or self._counts_items
        self._decisions.start(END, (self._weight, not self.step.skipped, items, made_calls, waits, self.step.forecast))
        self.step.mean_loss = weighted_mean(self._losses) if self._losses else None
        outcomes = self._outcomes() if waits else None
        known = outcomes if outcomes and all(each.waits for each in outcomes) else None
        self._weigh(known)
        if known and self._counts_items:
            total = sum(each.items or 0 for each in known) * self._data.size / self._channel.size
            own = 0.0 if self._step_items is None else self._step_items
            self._all_items = self.items.sum_on_device(own) if math.isinf(total) else total
        if not self._present:
            self.step.nothing_to_learn = self._leave_out_backward()
            return None
        return self._with_graph_on_all_ranks(run_on, batch, output) if known and _may_miss_calls(known) else output

    def _leave_out_backward(self) -> bool:
        """Return false if the gradients that earlier steps have accumulated still have to be averaged."""
        if is_needless := self._accumulation.is_empty or is_accumulating(self._trainer) or self._is_static:
            self._trainer.strategy.model.require_backward_grad_sync = False  # type: ignore[union-attr,assignment]
        return is_needless

    @property
    def _is_static(self) -> bool:
        """Then DDP averages in every step, and gives no gradient to a rank that has brought none."""
        return getattr(self._trainer.strategy.model, "static_graph", False)

    def _outcomes(self) -> list[Outcome]:
        outcomes = [Outcome(*each) for each in self._decisions.notes()]
        given = {rank: each.items is not None for rank, each in enumerate(outcomes) if each.weight}
        require_same(
            "num_items", {rank: "returned" if has else "missing" for rank, has in given.items()}, _ITEMS_ADVICE
        )
        self._counts_items = any(given.values())
        if given and self._window_counts_items not in (None, self._counts_items):
            raise CollectiveError(f"Only some batches of an optimizer step return `num_items`. {_ITEMS_ADVICE}")
        if given:
            self._window_counts_items = self._counts_items
        return outcomes

    def _weigh(self, known: Sequence[Outcome] | None) -> None:
        """Set this batch's share, and the fraction of the step that has a loss, from what every rank knows."""
        weights = self._weights()
        whole = (sum(weights) if self._exact else len(weights)) or 1
        self._present = sum(weights if known is None else [each.weight for each in known]) / whole
        self._share = self._own_weight * len(weights) / whole
        if self._step_items is not None or (known and self._counts_items):
            self._present = float(self._present > 0)  # the items' total makes up for what is missing

    def before_backward(self, loss: Tensor) -> Tensor:
        own = self._own_items
        factor: Count = self._accumulation.rescale(self._present) * self._share
        if self._all_items is not None:
            factor, self._all_items = self.items.last_weight(0.0 if own is None else own, self._all_items), None
        elif own is not None:
            factor = self.items.early_weight(own)
        else:
            return self._scaled(loss, factor)
        # DDP divides by the rank count, and Lightning by the batches of an optimizer step.
        return self._scaled(
            loss, 0.0 if own is None else factor * (self._data.size * self._trainer.accumulate_grad_batches)
        )

    def in_backward(self) -> AbstractContextManager[None]:
        """Activation checkpointing runs the forward pass again in there."""
        return self._withholding()

    def after_backward(self) -> None:
        if not self._decisions.is_open:
            return
        outcomes, expected = self._outcomes(), self._present
        self._weigh(outcomes)
        if self._present != expected:
            self._accumulation.rescale(self._present)
        self._decisions.finish()
        self.step.outcomes = outcomes

    def _catch_up(self, run_on: RunOn) -> Any:
        """Make the collectives that a skipped step has left out, in which the other ranks wait."""
        made, expected = self._calls.count, self._fewest_calls
        if math.isinf(expected):  # no step has got to its end yet
            layers = self._trainer.lightning_module.modules()
            expected = any(isinstance(each, torch.nn.SyncBatchNorm) and each.training for each in layers)
        if made >= expected:
            return None
        if not made and self._good_batch is not None:
            with self.stand_ins.step():  # the others' gathers count on this rank, but SyncBatchNorm need not
                output, _ = self._attempt(run_on, spare(self._good_batch), is_repeat=True)
            if output is not None:
                return output
        raise RuntimeError(
            f"training_step returned None on rank {self._rank} without making collectives that the other ranks wait "
            f"in, and {'it is too late' if made else 'no earlier batch serves'} to make up for them. {_SKIP_ADVICE}"
        )

    def _with_graph_on_all_ranks(self, run_on: RunOn, batch: Any, output: Any) -> Any:
        """If the backward pass has collectives, a rank without a graph would miss them. Then all run the step again."""
        loss = output["loss"] if isinstance(output, Mapping) else output
        own = output is not None, not self.step.skipped and may_communicate(loss)
        has_graph, communicates = zip(*share(self._channel, "a skipped step", own), strict=True)
        if all(has_graph) or not any(communicates):
            return output
        lenders = [rank for rank, theirs in enumerate(communicates) if theirs]
        batch = lend(self._channel, batch, lenders, set(range(len(has_graph))) - set(lenders))
        self._counted = [rank for rank in self._counted if rank in lenders]
        with self.stand_ins.step(), buffers_kept(self._trainer.lightning_module):
            output, _ = self._attempt(run_on, batch)
        if output is None:
            raise RuntimeError(f"training_step returned None for a batch that it had just accepted. {_SKIP_ADVICE}")
        return output


def _may_miss_calls(outcomes: Sequence[Outcome]) -> bool:
    return not all(each.has_loss for each in outcomes) and any(each.made_collectives for each in outcomes)
