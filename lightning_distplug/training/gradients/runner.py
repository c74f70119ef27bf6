"""Run `training_step` so that all ranks make the same collectives, whichever of them stand in or skip."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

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
from lightning_distplug.training.feeding.feed import Shares
from lightning_distplug.training.gradients.graph import drop_nans, drop_nans_of_empty_mean
from lightning_distplug.training.gradients.step_calls import StepCalls

Step = Callable[[Any], Any]  # from a batch to what `training_step` returns

END = "the end of training_step"


class Piece(NamedTuple):
    """The batch that `training_step` is to run on, which may be one of a step's micro-batches."""

    samples: int  # 0 for a stand-in
    is_first: bool
    is_last: bool


class Steps:
    """What both kinds of optimisation share.

    Attributes:
        is_real: Whether this rank's batch counts.
        forecast: This rank's for the next step.
        forecasts: Each rank's, if the step's round has shown that the next one may go by them.
        skipped: Whether the last step was, on this rank.
        skipped_output: What the hooks get of such a step.
        nothing_to_learn: From the last step, on any rank.
        keeps_gradients: Whether the next step adds to those that a checkpoint has brought.
        mean_loss: Of this rank's micro-batches in the last step.
    """

    stand_ins: StandIns
    skipped_output: dict[str, Any]

    def __init__(self, trainer: pl.Trainer, groups: Groups, exact: bool, decisions: Decisions) -> None:
        channel = self._channel = Channel(groups.control)
        self._trainer, self._data = trainer, Channel(groups.data)
        self._torchs_calls = partial(own_collective_count, groups.peers) if groups.is_sharded else collective_count
        self._exact, self._decisions = exact, decisions
        self.keeps_gradients = False
        self.mean_loss: Tensor | None = None
        self._rank = channel.me
        self._withholds = False
        self.made_calls = False  # in any step so far
        self._calls = StepCalls(None, True, False, self._torchs_calls, self._before_call)
        self._counted: Sequence[int] = ()  # the ranks whose rows count
        self.start(Shares([1] * channel.size, False), 1, None)

    def start(self, shares: Shares, samples: int, forecast: int | None) -> None:
        self.shares, self.is_real, self.forecast = shares, samples > 0, forecast
        self.piece = Piece(samples, True, True)
        self.forecasts: Sequence[int] | None = None
        self.skipped = self.nothing_to_learn = False

    @property
    def sizes_differ(self) -> bool:
        return self._exact and len(set(self.shares.samples)) > 1

    def __call__(self, training_step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.skipped = self.nothing_to_learn = False
        self.skipped_output = {}
        self._counted = self.shares.real_ranks
        return self._run(lambda each: training_step(each, *args, **kwargs), batch)

    @property
    def call_count(self) -> int:
        """The collectives that the last run of `training_step` made."""
        return self._calls.count

    def _run(self, step: Step, batch: Any) -> Any:
        raise NotImplementedError

    def before_backward(self, loss: Tensor) -> Tensor:
        raise NotImplementedError

    def in_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def after_backward(self) -> None:
        """Also called after a step that had none."""

    def _before_call(self) -> None:
        """The step is about to make one of our collectives."""

    def _attempt(self, step: Step, batch: Any, is_repeat: bool = False) -> tuple[Any, Any]:
        """Return the step's output, and the batch as it was before the step."""
        present = self._counted if self._exact and len(self._counted) < self._channel.size else None
        self._withholds = is_repeat or not (self.is_real and self._rank in self._counted)
        self._calls = StepCalls(present, not self._withholds, self.sizes_differ, self._torchs_calls, self._before_call)
        before = spare(batch)
        with among(self._calls), self._withholding():
            output = step(batch)
        self._calls.close()
        self.made_calls |= self._calls.count > 0
        return output, before

    def _withholding(self) -> AbstractContextManager[None]:
        return rows_withheld(self._trainer.lightning_module) if self._withholds else nullcontext()

    def _weights(self) -> list[float]:
        """Return each rank's, if it has a loss."""
        return [count if self._exact else min(count, 1) for count in self.shares.samples]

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
