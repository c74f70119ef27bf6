"""Automatic optimisation: one round, started after the forward pass and awaited after the backward pass.

The backward pass runs with the weights that were expected. If some rank turns out to have had no loss, the gradients
are scaled up afterwards. Only a rank whose step was unusual waits for the round at once.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import preparing, require_same, share
from lightning_distplug.compat.training_loops import is_accumulating
from lightning_distplug.lockstep.stand_in import lend, spare
from lightning_distplug.training.batch_norm import buffers_kept
from lightning_distplug.training.graph import blank_loss, is_constant, may_communicate
from lightning_distplug.training.steps import END, Step, Steps
from lightning_distplug.training.weights import Accumulation, items_in, share_of_step

_SKIP_ADVICE = "Skip before a step's first collective or after its last, or multiply the loss by 0."


class _Outcome(NamedTuple):
    """How one rank's step went."""

    counts: bool  # it has a loss, of a batch of its own
    has_loss: bool
    items: float | None
    made_calls: bool
    waits: bool
    forecast: int | None


class AutomaticSteps(Steps):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._accumulation = Accumulation()
        self._share = self._present = 1.0
        self._fewest_calls = math.inf  # in a step that returned a loss
        self._good_batch: Any = None
        self._counts_items = self._exact  # until a step shows otherwise

    def _run(self, step: Step, batch: Any) -> Any:
        trainer: Any = self._trainer
        self.after_backward()
        output, batch = self._attempt(step, batch)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._channel.peers and isinstance(loss, Tensor) and is_constant(loss, trainer.optimizers):
            extras = output if isinstance(output, Mapping) else {}
            self.skipped_output, output = {**extras, "loss": loss.detach() / trainer.accumulate_grad_batches}, None
        self.skipped = output is None
        if output is not None:
            self._fewest_calls = min(self._fewest_calls, self._calls.count)
            self._good_batch = batch if self._calls.count else None
        elif self._channel.peers:
            output = self._catch_up(step)

        with preparing(self._channel, END):
            items = items_in(output) if self._exact else None
        counts, made_calls = self.is_real and not self.skipped, self._calls.count > 0
        waits = not counts or made_calls or items is not None or self._counts_items
        self._decisions.start(END, (counts, not self.skipped, items, made_calls, waits, self.forecast))
        index = trainer.fit_loop.batch_idx
        self._accumulation.start(index, index % trainer.accumulate_grad_batches == 0)
        outcomes = self._outcomes() if waits else None
        self._weigh(outcomes if outcomes and all(each.waits for each in outcomes) else None)

        if not self._present:
            # The gradients that earlier steps have accumulated still have to be averaged.
            self.nothing_to_learn = self._accumulation.is_empty or is_accumulating(trainer) or self._is_static
            if self.nothing_to_learn:
                trainer.strategy.model.require_backward_grad_sync = False
            output = None
        elif outcomes and all(each.waits for each in outcomes) and _may_miss_calls(outcomes):
            output = self._with_graph_on_all_ranks(step, batch, output)
        if output is None:
            return blank_loss(trainer.lightning_module, trainer.strategy.root_device, with_zeros=self._is_static)
        return output

    @property
    def _is_static(self) -> bool:
        """Then DDP averages in every step, and gives no gradient to a rank that has brought none."""
        return getattr(self._trainer.strategy.model, "static_graph", False)

    def _outcomes(self) -> list[_Outcome]:
        outcomes = [_Outcome(*each) for each in self._decisions.notes()]
        given = {rank: each.items is not None for rank, each in enumerate(outcomes) if each.counts}
        kinds = {rank: "returned" if has else "missing" for rank, has in given.items()}
        require_same("num_items", kinds, "Return it from every step, with 0 if there are none.")
        self._counts_items = any(given.values())
        return outcomes

    def _weigh(self, known: Sequence[_Outcome] | None) -> None:
        """Set this rank's share, and the fraction of the step that has a loss, from what every rank knows."""
        weights = self._weights()
        counts = [bool(each) for each in weights] if known is None else [each.counts for each in known]
        if known is not None and self._counts_items:
            weights = [(each.items or 0) * each.counts for each in known]
        whole = sum(weights) if self._exact else len(weights)
        self._present = sum(weight * has for weight, has in zip(weights, counts, strict=True)) / (whole or 1)
        own = share_of_step(weights, self._rank) if self._exact else weights[self._rank]
        self._share = own if self.is_real and not self.skipped else 0.0

    def before_backward(self, loss: Tensor) -> Tensor:
        factor = self._accumulation.rescale(self._trainer.lightning_module, self._present)
        return self._scaled(loss, factor * self._share)

    def in_backward(self) -> AbstractContextManager[None]:
        """Activation checkpointing runs the forward pass again in there."""
        return self._withholding()

    def after_backward(self) -> None:
        if not self._decisions.is_open:
            return
        outcomes, expected = self._outcomes(), self._present
        self._weigh(outcomes)
        if self._present != expected:
            self._accumulation.rescale(self._trainer.lightning_module, self._present)
        self._decisions.finish()
        # A stand-in for a step with collectives needs a batch of that very step, which only asking first can get it.
        forecasts: Any = [each.forecast for each in outcomes]
        self.forecasts = None if None in forecasts or any(each.made_calls for each in outcomes) else forecasts

    def _catch_up(self, step: Step) -> Any:
        """Make the collectives that a skipped step has left out, in which the other ranks wait."""
        made, expected = self._calls.count, self._fewest_calls
        if math.isinf(expected):  # no step has got to its end yet
            layers = self._trainer.lightning_module.modules()
            expected = any(isinstance(each, torch.nn.SyncBatchNorm) and each.training for each in layers)
        if made >= expected:
            return None
        if not made and self._good_batch is not None:
            with self.stand_ins.step():  # the others' gathers count on this rank, but SyncBatchNorm need not
                output, _ = self._attempt(step, spare(self._good_batch), is_repeat=True)
            if output is not None:
                return output
        raise RuntimeError(
            f"training_step returned None on rank {self._rank} without making collectives that the other ranks wait "
            f"in, and {'it is too late' if made else 'no earlier batch serves'} to make up for them. {_SKIP_ADVICE}"
        )

    def _with_graph_on_all_ranks(self, step: Step, batch: Any, output: Any) -> Any:
        """If the backward pass has collectives, a rank without a graph would miss them. Then all run the step again."""
        loss = output["loss"] if isinstance(output, Mapping) else output
        own = output is not None, not self.skipped and may_communicate(loss)
        has_graph, communicates = zip(*share(self._channel, "a skipped step", own), strict=True)
        if all(has_graph) or not any(communicates):
            return output
        lenders = [rank for rank, theirs in enumerate(communicates) if theirs]
        batch = lend(self._channel, batch, lenders, set(range(len(has_graph))) - set(lenders))
        self._counted = [rank for rank in self._counted if rank in lenders]
        with self.stand_ins.step(), buffers_kept(self._trainer.lightning_module):
            output, _ = self._attempt(step, batch)
        if output is None:
            raise RuntimeError(f"training_step returned None for a batch that it had just accepted. {_SKIP_ADVICE}")
        return output


def _may_miss_calls(outcomes: Sequence[_Outcome]) -> bool:
    return not all(each.has_loss for each in outcomes) and any(each.made_calls for each in outcomes)
