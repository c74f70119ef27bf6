"""Manual optimisation: the ranks agree at a step's first backward pass that DDP syncs. Making none is a skip."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.lockstep.lending import lend, spare
from lightning_distplug.training.gradients.graph import blank_loss, is_constant
from lightning_distplug.training.gradients.runner import END, RunOn, StepRunner
from lightning_distplug.training.gradients.weights import share_of_step


class ManualRunner(StepRunner):
    _agreed = True
    _backward_passes = 0
    _share = 1.0
    _batch: Any = None

    @property
    def loss_weight(self) -> float:
        return self._share

    def _run(self, run_on: RunOn, batch: Any) -> Any:
        self._agreed, self._backward_passes, self._batch = False, 0, spare(batch)
        self._share = share_of_step(self._expected_weights(), self._rank)
        try:
            output, _ = self._attempt(run_on, batch)
            if not self._agreed and self._meet(at_backward=False):
                self.step.skipped = True
                with self.stand_ins.step():
                    self._attempt(run_on, self._batch)
                if not self._backward_passes and not self._is_sharded:  # a sharded model has a check of its own
                    raise RuntimeError(
                        f"training_step returned on rank {self._rank} before a `manual_backward` that the other ranks "
                        "wait in, and did so again when it was run on a batch that they had accepted. Decide a skip "
                        "from the batch alone, or multiply the loss by 0."
                    )
        finally:
            self._agreed, self._batch, self._share = True, None, 1.0
        if isinstance(output, Mapping) and "num_items" in output:
            rank_zero_warn(
                "`num_items` comes too late for manual optimisation, so it does not count. Scale the loss by this "
                "rank's share of the items yourself."
            )
        self._decisions.agree(END)
        return output

    def before_backward(self, loss: Tensor) -> Tensor:
        is_synced = getattr(self._trainer.strategy.model, "require_backward_grad_sync", False)
        if is_synced and not self._agreed:
            self._meet(at_backward=True)
        self._backward_passes += 1
        if is_synced and self._channel.peers:
            return self._without_constant_losses(loss)
        return self._scaled(loss, self._share)

    def _without_constant_losses(self, loss: Tensor) -> Tensor:
        """Weigh the loss for a mean over the ranks whose losses reach a parameter."""
        trainer = self._trainer
        own = is_constant(loss, trainer.optimizers), self._share
        are_constant, shares = zip(*share(self._channel, "manual_backward", own), strict=True)
        if all(are_constant) or not any(are_constant):
            return self._scaled(loss, self._share)
        if are_constant[self._rank]:  # DDP waits for a backward pass that reaches every parameter
            return loss + blank_loss(trainer.lightning_module, trainer.strategy.root_device, with_zeros=False)
        weights = [0 if constant else theirs for theirs, constant in zip(shares, are_constant, strict=True)]
        return self._scaled(loss, share_of_step(weights, self._rank))

    def _meet(self, at_backward: bool) -> bool:
        """Return whether this rank has left the step before a backward pass that others make."""
        self._agreed, weights = True, self._expected_weights()
        own = at_backward, bool(self._backward_passes or self._calls.count)
        arrived, has_begun = zip(*share(self._channel, "manual_backward", own), strict=True)
        skippers = [rank for rank, theirs in enumerate(arrived) if not theirs]
        if not any(arrived) and not self._backward_passes and len(set(weights)) > 1:
            rank_zero_warn("A step on uneven data made no `self.manual_backward`. Only that weighs a rank's loss.")
        if not skippers or not any(arrived):
            return False
        if late := [rank for rank in skippers if has_begun[rank]]:
            raise CollectiveError(
                f"training_step returned on {name_ranks(late)} before a `manual_backward` that the other ranks make, "
                "but after a collective or an earlier backward pass. Return before those, or multiply the loss by 0."
            )
        lenders = [rank for rank, theirs in enumerate(arrived) if theirs]
        self._batch = lend(self._channel, self._batch, lenders, skippers)
        self._counted = [rank for rank in self._counted if rank in lenders]
        self._share = share_of_step([weight * has for weight, has in zip(weights, arrived, strict=True)], self._rank)
        return not at_backward
