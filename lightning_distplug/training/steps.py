"""Run `training_step` so that all ranks make the same collectives, whichever of them stand in or skip."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, preparing, require_same, share
from lightning_distplug.collectives.attendance import taking_roll
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group, name_ranks
from lightning_distplug.compat.training_loops import is_accumulating
from lightning_distplug.lockstep.stand_in import is_stand_in, standing_in
from lightning_distplug.training.batch_norm import buffers_kept, rows_withheld
from lightning_distplug.training.feed import Lineup, lend
from lightning_distplug.training.graph import blank_loss, drop_nans, may_communicate
from lightning_distplug.training.logged import StepKeys, StepValues
from lightning_distplug.training.step_calls import StepCalls
from lightning_distplug.training.weights import Accumulation, items_in, share_of_step

Step = Callable[[Any], Any]  # from a batch to what `training_step` returns
Agree = Callable[[str, Any], list[Any]]  # from a place and this rank's value to each rank's

_END = "the end of training_step"
_SKIP_ADVICE = "Skip before a step's first collective or after its last, or multiply the loss by 0."


class _Outcome(NamedTuple):
    """How one rank's step went."""

    has_loss: bool
    items: float | None
    calls: int
    logged: StepKeys


class Steps:
    """What both kinds of optimisation share."""

    def __init__(self, trainer: pl.Trainer, group: Group, exact: bool, values: StepValues, agree: Agree) -> None:
        self._trainer, self._group, self._exact, self._values = trainer, group, exact, values
        self._agree = agree
        self._rank = trainer.global_rank
        self.lineup = Lineup([1] * trainer.world_size, False)
        self.skipped = False  # the last step, on this rank
        self.nothing_to_learn = False  # from the last step, on any rank
        self._calls = StepCalls(None, False)
        self._counted: Sequence[int] = ()  # the ranks whose rows count

    def __call__(self, training_step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.skipped = self.nothing_to_learn = False
        self._counted = self.lineup.real_ranks
        return self._run(lambda each: training_step(each, *args, **kwargs), batch)

    def _run(self, step: Step, batch: Any) -> Any:
        raise NotImplementedError

    def before_backward(self, loss: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def logged_weight(self) -> int | None:
        return self.lineup.samples[self._rank] if self._exact else None

    def _attempt(self, step: Step, batch: Any) -> Any:
        leaves_out = self._exact and len(self._counted) < len(self.lineup.samples)
        sizes_differ = self._exact and len({max(count, 1) for count in self.lineup.samples}) > 1
        self._calls = StepCalls(self._counted if leaves_out else None, sizes_differ)
        with taking_roll(self._calls):
            if self._rank in self._counted:
                return step(batch)
            with rows_withheld(self._trainer.lightning_module):
                return step(batch)

    @contextmanager
    def _uncounted(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not is_stand_in(self._trainer):
                stack.enter_context(standing_in(self._trainer))
            yield

    def _weights(self, has_loss: Sequence[bool]) -> list[float]:
        counts = self.lineup.samples if self._exact else map(bool, self.lineup.samples)
        return [count * has for count, has in zip(counts, has_loss, strict=True)]

    def _scaled(self, loss: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return loss
        scaled = loss * factor
        if factor == 0 and not loss.isfinite().all():  # only a rank that has nothing to do waits for its device
            drop_nans(scaled)
        return scaled


class AutomaticSteps(Steps):
    """The ranks agree between the forward pass and the backward pass."""

    def __init__(self, trainer: pl.Trainer, group: Group, exact: bool, values: StepValues, agree: Agree) -> None:
        super().__init__(trainer, group, exact, values, agree)
        self._accumulation = Accumulation()
        self._share = 0.0
        self._fewest_calls = math.inf  # in a step that returned a loss
        self._good_batch: Any = None

    def _run(self, step: Step, batch: Any) -> Any:
        trainer: Any = self._trainer
        output = self._attempt(step, batch)
        self.skipped = output is None
        if output is not None:
            self._fewest_calls = min(self._fewest_calls, self._calls.count)
            self._good_batch = batch if self._calls.count else None
        elif trainer.world_size > 1:
            output = self._catch_up(step)

        items = None
        if self._exact:
            with preparing(Channel(self._group), _END):
                items = items_in(output)
        own = not self.skipped, items, self._calls.count, self._values.announce(self.logged_weight)
        outcomes = [_Outcome(*each) for each in self._agree(_END, own)]
        self._values.merge([each.logged for each in outcomes])
        weights = self._weights([each.has_loss for each in outcomes])
        if self._exact:
            weights = _by_items(weights, outcomes)
        self._share = share_of_step(weights, self._rank)
        index = trainer.fit_loop.batch_idx
        self._accumulation.add(index, sum(map(bool, weights)), index % trainer.accumulate_grad_batches == 0)

        if not any(weights):
            # The gradients that earlier steps have accumulated still have to be averaged.
            self.nothing_to_learn = self._accumulation.is_empty or is_accumulating(trainer)
            if self.nothing_to_learn:
                trainer.strategy.model.require_backward_grad_sync = False
            output = None
        elif not all(each.has_loss for each in outcomes) and any(each.calls for each in outcomes):
            output = self._with_graph_on_all_ranks(step, batch, output)
        return blank_loss(trainer.lightning_module, trainer.strategy.root_device) if output is None else output

    def _catch_up(self, step: Step) -> Any:
        """Make the collectives that a skipped step has left out, in which the other ranks wait."""
        made, expected = self._calls.count, self._fewest_calls
        if math.isinf(expected):  # no step has got to its end yet
            layers = self._trainer.lightning_module.modules()
            expected = any(isinstance(each, torch.nn.SyncBatchNorm) and each.training for each in layers)
        if made >= expected:
            return None
        if not made and self._good_batch is not None:
            with self._uncounted(), ExitStack() as stack:
                if self._rank in self._counted:  # the others' gathers count on this rank, but SyncBatchNorm need not
                    stack.enter_context(rows_withheld(self._trainer.lightning_module))
                output = self._attempt(step, self._good_batch)
            if output is not None:
                return output
        raise RuntimeError(
            f"training_step returned None on rank {self._rank} without making collectives that the other ranks wait "
            f"in, and {'it is too late' if made else 'no earlier batch serves'} to make up for them. {_SKIP_ADVICE}"
        )

    def _with_graph_on_all_ranks(self, step: Step, batch: Any, output: Any) -> Any:
        """If the backward pass has collectives, a rank without a graph would miss them. Then all run the step again."""
        own = output is not None, not self.skipped and may_communicate(_loss(output))
        has_graph, communicates = zip(*share(Channel(self._group), "a skipped step", own), strict=True)
        if all(has_graph) or not any(communicates):
            return output
        lenders = [rank for rank, theirs in enumerate(communicates) if theirs]
        batch = lend(self._group, batch, lenders, set(range(len(has_graph))) - set(lenders))
        self._counted = [rank for rank in self._counted if rank in lenders]
        with self._uncounted(), buffers_kept(self._trainer.lightning_module):
            output = self._attempt(step, batch)
        if output is None:
            raise RuntimeError(f"training_step returned None for a batch that it had just accepted. {_SKIP_ADVICE}")
        return output

    def before_backward(self, loss: Tensor) -> Tensor:
        if self._exact:
            return self._scaled(loss, self._share)
        factor = self._accumulation.rescale(self._trainer.lightning_module, self._trainer.world_size)
        return self._scaled(loss, factor if self._share else 0.0)


def _loss(output: Any) -> Tensor:
    return output["loss"] if isinstance(output, Mapping) else output


def _by_items(weights: list[float], outcomes: Sequence[_Outcome]) -> list[float]:
    given = {rank: outcomes[rank].items for rank, weight in enumerate(weights) if weight}
    if all(items is None for items in given.values()):
        return weights
    kinds = {rank: "missing" if items is None else "returned" for rank, items in given.items()}
    require_same("num_items", kinds, "Return it from every step, with 0 if there are none.")
    return [given.get(rank) or 0 for rank in range(len(weights))]


class ManualSteps(Steps):
    """The ranks agree at a step's first backward pass that DDP syncs. A rank that makes none has skipped the step."""

    _agreed = True
    _backward_passes = 0
    _share = 1.0
    _batch: Any = None

    def _run(self, step: Step, batch: Any) -> Any:
        self._agreed, self._backward_passes, self._batch = False, 0, batch
        self._share = share_of_step(self._weights([True] * len(self.lineup.samples)), self._rank)
        try:
            output = self._attempt(step, batch)
            if not self._agreed and self._meet(at_backward=False):
                self.skipped = True
                with self._uncounted():
                    self._attempt(step, self._batch)
        finally:
            self._agreed, self._batch, self._share = True, None, 1.0
        if self._exact and isinstance(output, Mapping) and "num_items" in output:
            rank_zero_warn(
                "exact_train weighs ranks by their samples: `num_items` comes too late for manual optimisation. Scale "
                "the loss by this rank's share of the items yourself."
            )
        self._values.merge(self._agree(_END, self._values.announce(self.logged_weight)))
        return output

    def before_backward(self, loss: Tensor) -> Tensor:
        if not self._agreed and getattr(self._trainer.strategy.model, "require_backward_grad_sync", False):
            self._meet(at_backward=True)
        self._backward_passes += 1
        return self._scaled(loss, self._share)

    def _meet(self, at_backward: bool) -> bool:
        """Return whether this rank has left the step before a backward pass that others make."""
        self._agreed = True
        own = at_backward, bool(self._backward_passes or self._calls.count)
        arrived, has_begun = zip(*share(Channel(self._group), "manual_backward", own), strict=True)
        skippers = [rank for rank, theirs in enumerate(arrived) if not theirs]
        if not any(arrived) and not self._backward_passes and len(set(self._weights([True] * len(arrived)))) > 1:
            rank_zero_warn("A step on uneven data made no `self.manual_backward`. Only that weighs a rank's loss.")
        if not skippers or not any(arrived):
            return False
        if late := [rank for rank in skippers if has_begun[rank]]:
            raise CollectiveError(
                f"training_step returned on {name_ranks(late)} before a `manual_backward` that the other ranks make, "
                "but after a collective or an earlier backward pass. Return before those, or multiply the loss by 0."
            )
        lenders = [rank for rank, theirs in enumerate(arrived) if theirs]
        self._batch = lend(self._group, self._batch, lenders, skippers)
        self._counted = [rank for rank in self._counted if rank in lenders]
        self._share = share_of_step(self._weights(arrived), self._rank)
        return not at_backward
