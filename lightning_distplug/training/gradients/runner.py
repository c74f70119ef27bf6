"""Run `training_step` so that all ranks make the same collectives, whichever of them stand in or skip."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.participants import among
from lightning_distplug.compat.process_groups import collective_count
from lightning_distplug.compat.sharded import own_collective_count
from lightning_distplug.component import Groups
from lightning_distplug.lockstep.lending import spare
from lightning_distplug.lockstep.stand_in import StandIns
from lightning_distplug.training.batch_norm import rows_withheld
from lightning_distplug.training.decisions import Decisions
from lightning_distplug.training.gradients.failed_backward import BackwardGuard
from lightning_distplug.training.gradients.graph import drop_nans, drop_nans_of_empty_mean
from lightning_distplug.training.gradients.step_calls import StepCalls
from lightning_distplug.training.gradients.weights import Count
from lightning_distplug.training.step import Step

RunOn = Callable[[Any], Any]  # from a batch to what `training_step` returns

END = "the end of training_step"


class StepRunner:
    """What automatic and manual optimisation share.

    Attributes:
        step: The record of the running step, which the loop sets.
        keeps_gradients: Whether the next step adds to the gradients that a checkpoint has brought.
        has_made_collectives: Whether `training_step` has, in any step so far.
    """

    def __init__(
        self, trainer: pl.Trainer, groups: Groups, exact: bool, decisions: Decisions, guard: BackwardGuard
    ) -> None:
        channel = self._channel = Channel(groups.control)
        self._trainer, self._data = trainer, Channel(groups.data)
        count = partial(own_collective_count, groups.peers) if groups.is_sharded else collective_count
        self._torchs_calls = lambda: count() - guard.collectives  # a manual step has DDP's in it too
        self._exact, self._decisions, self._guard = exact, decisions, guard
        self._rank, self._is_sharded = channel.me, groups.is_sharded
        self.step, self.stand_ins = Step.even(channel.size), StandIns(trainer)
        self.keeps_gradients = self.has_made_collectives = False
        self._withholds = False  # whether this rank's rows stay out of gathers and of SyncBatchNorm
        self._calls = StepCalls(None, True, False, self._torchs_calls, self._before_call)
        self._counted: Sequence[int] = ()  # the ranks whose rows count

    @property
    def sizes_differ(self) -> bool:
        return self._exact and len(set(self.step.shares.samples)) > 1

    def run(self, training_step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.step.skipped = self.step.nothing_to_learn = False
        self.step.constant_output = None
        self._counted = self.step.shares.real_ranks
        return self._run(lambda each: training_step(each, *args, **kwargs), batch)

    @property
    def collective_count(self) -> int:
        """The collectives that the last run of `training_step` made."""
        return self._calls.count

    @property
    def loss_weight(self) -> Count:
        """The weight of this rank's loss in the step's mean. It is 0 for a stand-in and after a skip."""
        raise NotImplementedError

    def _run(self, run_on: RunOn, batch: Any) -> Any:
        raise NotImplementedError

    def before_backward(self, loss: Tensor) -> Tensor:
        raise NotImplementedError

    def in_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def after_backward(self) -> None:
        """Also called after a step that had none."""

    def _before_call(self) -> None:
        """The step is about to make one of our collectives."""

    def _attempt(self, run_on: RunOn, batch: Any, is_repeat: bool = False) -> tuple[Any, Any]:
        """Return the step's output, and the batch as it was before the step."""
        present = self._counted if self._exact and len(self._counted) < self._channel.size else None
        self._withholds = is_repeat or self.step.is_stand_in or self._rank not in self._counted
        self._calls = StepCalls(present, not self._withholds, self.sizes_differ, self._torchs_calls, self._before_call)
        before = spare(batch)
        with among(self._calls), self._withholding():
            output = run_on(batch)
        self._calls.close()
        self._guard.raise_if_beyond_repair()
        self.has_made_collectives |= self._calls.count > 0
        return output, before

    def _withholding(self) -> AbstractContextManager[None]:
        return rows_withheld(self._trainer.lightning_module) if self._withholds else nullcontext()

    def _expected_weights(self) -> list[float]:
        """Return the weight that each rank has in this step, unless it skips."""
        return [count if self._exact else min(count, 1) for count in self.step.shares.samples]

    def _scaled(self, loss: Tensor, factor: float | Tensor) -> Tensor:
        if isinstance(factor, Tensor):
            drop_nans_of_empty_mean(loss, factor == 0)
            return loss * factor
        if factor == 1:
            return loss
        scaled = loss * factor
        if factor == 0 and not loss.isfinite().all():  # only a rank that has nothing to do waits for its device
            drop_nans(scaled)
        return scaled
