"""Automatic optimisation: one round, started after the forward pass and awaited after the backward pass.

The backward pass runs with the weights that were expected. If some rank turns out to have had no loss, the gradients
are scaled up afterwards. Only a rank whose step was unusual waits for the round at once.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.compat.training_loops import is_accumulating
from lightning_distplug.lockstep.lending import lend, spare
from lightning_distplug.training.batch_norm import buffers_kept
from lightning_distplug.training.gradients.graph import blank_loss, has_python_nodes, is_constant
from lightning_distplug.training.gradients.runner import END, RunOn, StepRunner
from lightning_distplug.training.gradients.weighing import Weighing
from lightning_distplug.training.gradients.weights import Count, loss_in
from lightning_distplug.training.step import Outcome

_SKIP_ADVICE = "Skip before a step's first collective or after its last, or multiply the loss by 0."


class AutomaticRunner(StepRunner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.weighing = Weighing(self._trainer, self._data, self._gradients, by_samples=self._exact)
        self._fewest_collectives = math.inf  # in any step that returned a loss
        self._good_batch: Any = None  # of the last such step, to stand in on after a skip
        self._static_graph_has_python: bool | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.weighing.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weighing.load_state_dict(state)
        self.keeps_gradients = True

    @property
    def loss_weight(self) -> Count:
        own = self.weighing.own
        return own.weight if own.items is None else own.items

    def _run(self, run_on: RunOn, batch: Any) -> Any:
        step, weighing = self.step, self.weighing
        self.after_backward()  # LBFGS runs a step several times, and the last run may have had no backward pass
        if step.piece.is_first:
            weighing.start_step(self.keeps_gradients)
            self.keeps_gradients = False
        output, batch = self._attempt_for_all(run_on, batch)
        counts = step.piece.samples and not (step.is_stand_in or step.skipped)
        with preparing(self._channel, END):
            weighing.own.add(output if counts else None, step.piece.samples if self._exact else 1)
        if step.piece.is_last:
            output = self._start_round(run_on, batch, output)
            step.skipped &= not weighing.own.weight
            step.mean_loss = None if step.piece.is_first else weighing.own.mean()
        else:
            weighing.weigh(self._expected_weights(), None)
            step.nothing_to_learn = output is None
        if output is None:  # DDP waits for a backward pass that reaches every parameter
            trainer = self._trainer
            return blank_loss(trainer.lightning_module, trainer.strategy.root_device, with_zeros=self._is_static)
        return output

    def _attempt_for_all(self, run_on: RunOn, batch: Any) -> tuple[Any, Any]:
        """Run the step, and set `step.skipped`. After a skip, the output may be a stand-in's."""
        output, batch = self._attempt(run_on, batch)
        output = self._unless_constant(output)
        self.step.skipped = output is None
        if output is not None:
            self._fewest_collectives = min(self._fewest_collectives, self._calls.count)
            self._good_batch = batch if self._calls.count else None
        elif self._channel.peers:
            output = self._catch_up(run_on)
        return output, batch

    def _unless_constant(self, output: Any) -> Any:
        """A loss that reaches no parameter gives the other ranks no gradient, so for them it is a skip."""
        loss = loss_in(output)
        if not (self._channel.peers and isinstance(loss, Tensor) and is_constant(loss, self._trainer.optimizers)):
            return output
        self.step.constant_output = output
        return None

    def _start_round(self, run_on: RunOn, batch: Any, output: Any) -> Any:
        """Tell the others how the step went, and return what this rank's backward pass is to start from."""
        weighing, own = self.weighing, self.weighing.own
        made_collectives = self._calls.count > 0
        needs_graphs = made_collectives or self._needs_its_static_graph(output)
        waits = not own.weight or needs_graphs or own.items is not None or weighing.expects_items
        outcome = Outcome(own.weight, not self.step.skipped, own.items_on_host, needs_graphs, waits, self.step.forecast)
        self._decisions.start(END, tuple(outcome))
        outcomes = self._outcomes() if waits else None
        # A rank that did not wait has started its backward pass as expected, so then all must go by what was expected.
        known = outcomes if outcomes and all(each.waits for each in outcomes) else None
        weighing.weigh(self._expected_weights(), known)
        if known and weighing.expects_items:
            weighing.add_up_items(known)
        if not weighing.present:
            self.step.nothing_to_learn = self._leave_out_backward()
            return None
        if known and any(each.needs_graphs for each in known) and not all(each.has_loss for each in known):
            return self._with_graph_on_all_ranks(run_on, batch, output)
        return output

    def _outcomes(self) -> list[Outcome]:
        outcomes = [Outcome(*each) for each in self._decisions.notes()]
        self.weighing.require_items_from_all_or_none(outcomes)
        return outcomes

    def before_backward(self, loss: Tensor) -> Tensor:
        step = self.step
        if step.nothing_to_learn:  # this is the user's own constant loss, and DDP is not listening
            return loss
        weighted = self._scaled(loss, self.weighing.factor())
        if step.constant_output is None:
            return weighted
        # It may reach tensors of the user's own, which get their gradients as they would on one device.
        return weighted + loss_in(step.constant_output) / self._trainer.accumulate_grad_batches

    def in_backward(self) -> AbstractContextManager[None]:
        """Activation checkpointing runs the forward pass again in there."""
        return self._withholding()

    def after_backward(self) -> None:
        self._guard.raise_if_beyond_repair()
        if self._decisions.is_open:
            self.step.outcomes = self._outcomes()
            self.weighing.correct(self._expected_weights(), self.step.outcomes)
            self._decisions.finish()

    def _gradients(self) -> Iterator[Tensor]:
        return (each.grad for each in self._trainer.lightning_module.parameters() if each.grad is not None)

    # The rest is for steps that some rank skips.

    def _leave_out_backward(self) -> bool:
        """No rank has a loss. Return false if gradients that earlier steps accumulated still have to be averaged."""
        if is_needless := self.weighing.accumulation.is_empty or is_accumulating(self._trainer) or self._is_static:
            self._trainer.strategy.model.require_backward_grad_sync = False  # type: ignore[union-attr,assignment]
        return is_needless

    @property
    def _is_static(self) -> bool:
        """With `static_graph`, DDP averages in every step, and gives no gradient to a rank that has brought none."""
        return getattr(self._trainer.strategy.model, "static_graph", False)

    def _needs_its_static_graph(self, output: Any) -> bool:
        """With `static_graph`, DDP counts how often each parameter gets a gradient, and expects that in every step.

        Under reentrant checkpointing that may be more than once, which a blank loss cannot imitate.
        """
        if self._static_graph_has_python is None and isinstance(loss := loss_in(output), Tensor):
            self._static_graph_has_python = self._is_static and has_python_nodes(loss)
        return bool(self._static_graph_has_python)

    def _catch_up(self, run_on: RunOn) -> Any:
        """Make the collectives that a skipped step has left out, in which the other ranks wait."""
        made, expected = self._calls.count, self._fewest_collectives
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
        own = output is not None, not self.step.skipped and has_python_nodes(loss_in(output))
        has_graph, may_communicate = zip(*share(self._channel, "a skipped step", own), strict=True)
        if all(has_graph) or not any(may_communicate):
            return output
        lenders = _ranks_with(may_communicate)
        batch = lend(self._channel, batch, lenders, set(range(len(has_graph))) - set(lenders))
        self._counted = [rank for rank in self._counted if rank in lenders]
        with self.stand_ins.step(), buffers_kept(self._trainer.lightning_module):
            output, _ = self._attempt(run_on, batch)
        if output is None:
            raise RuntimeError(f"training_step returned None for a batch that it had just accepted. {_SKIP_ADVICE}")
        return output


def _ranks_with(flags: Sequence[bool]) -> list[int]:
    return [rank for rank, flag in enumerate(flags) if flag]
