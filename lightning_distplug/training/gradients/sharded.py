"""Steps on a sharded model. Its passes are collectives, so a rank that skips must run them on another batch.

A skip comes before the step's first layer, where the others wait for this rank's shards, or after its last, where
they go on to the backward pass. The ranks tell each other at both points.
"""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.compat.sharded import Unit, gradients_of, names_in_graphs, watching_gathers
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.lockstep.lending import lend, spare
from lightning_distplug.lockstep.rounds import Round
from lightning_distplug.training.batch_norm import buffers_kept
from lightning_distplug.training.gradients.automatic import AutomaticRunner
from lightning_distplug.training.gradients.graph import parameters_reached
from lightning_distplug.training.gradients.manual import ManualRunner
from lightning_distplug.training.gradients.runner import RunOn
from lightning_distplug.training.gradients.weights import loss_in

_FIRST_LAYER = "the first layer of training_step"
_SKIPPED_AGAIN = (
    "training_step skipped on rank {}, and again on the batch that it then had to run, since a sharded model needs "
    "every rank. Skip only `if not lightning_distplug.is_stand_in(self.trainer)`, or multiply the loss by 0."
)


class ShardedAutomaticRunner(AutomaticRunner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.weighing.items.is_shared = True
        self._random = RandomState(self._trainer.strategy.root_device)
        self._entries: Round | None = None
        self._gathers = 0
        self._names: dict[Tensor, str | None] = {}
        self._batch: Any = None

    def _gradients(self) -> Iterator[Tensor]:
        return gradients_of(self._trainer.lightning_module)

    def _leave_out_backward(self) -> bool:
        return True  # each backward pass so far has averaged its gradients

    def _attempt_for_all(self, run_on: RunOn, batch: Any) -> tuple[Any, Any]:
        """The output has a graph on all ranks, or on none."""
        if not self._channel.peers:
            return super()._attempt_for_all(run_on, batch)
        random, self._entries, self._gathers, self._batch = self._random.get(), None, 0, spare(batch)
        if self.has_made_collectives and self._good_batch is not None:
            self._enter(True)  # a call of `torch.distributed` may come before the first layer
        with watching_gathers(self._before_gather):
            output = self._unless_constant(self._attempt(run_on, batch)[0])
        self.step.skipped, made = output is None, self._gathers + self._calls.count
        if any(self._enter(False).notes()) and self.step.skipped and not made:
            self._batch = self._batch if self._good_batch is None else spare(self._good_batch)
            output = self._stand_in(run_on, is_repeat=True)
        elif not self.step.skipped:
            self._fewest_collectives = min(self._fewest_collectives, made)
        elif 0 < made < self._fewest_collectives < float("inf"):
            raise RuntimeError(
                f"training_step returned None on rank {self._rank} after only some of a sharded model's layers, and "
                "the other ranks wait in the next. Skip before the first layer or after the last."
            )
        has_graph, has_loss = self._compare_graphs(output)
        if any(has_graph) and not all(has_graph):
            del output  # with its activations
            self._borrow(has_graph)
            self._counted = [rank for rank in self._counted if has_loss[rank]]
            output = self._again(run_on, random)
            self._compare_graphs(output)
        batch, self._batch = self._batch, None
        self._good_batch = batch if any(has_graph) else self._good_batch
        return output, batch

    def _compare_graphs(self, output: Any) -> tuple[Sequence[bool], Sequence[bool]]:
        """Return which ranks have one, and which a loss of their own. FSDP pairs gradients by their order alone."""
        loss = loss_in(output)
        reached = parameters_reached(loss) if isinstance(loss, Tensor) else []
        if any(each not in self._names for each in reached):
            self._names = dict.fromkeys(reached) | names_in_graphs(self._trainer.lightning_module)
        names = sorted(filter(None, map(self._names.get, reached)))
        own = output is not None, not self.step.skipped, zlib.crc32(" ".join(names).encode())
        has_graph, has_loss, checksums = zip(*share(self._channel, "a loss", own), strict=True)
        if all(has_graph) and len(set(checksums)) > 1:
            by_rank = list(map(set, share(self._channel, "a loss", names)))
            name = min(set.union(*by_rank) - set.intersection(*by_rank))
            raise CollectiveError(
                f"On {name_ranks(rank for rank, theirs in enumerate(by_rank) if name not in theirs)}, the loss does "
                f"not depend on {name}, but elsewhere it does, so the ranks cannot average a sharded model's "
                "gradients. Run that layer on every rank, and multiply its output by 0 where it does not count."
            )
        return has_graph, has_loss

    def _before_gather(self, unit: Unit) -> None:
        self._gathers += 1
        self._before_call()

    def _before_call(self) -> None:
        self._enter(True)

    def _enter(self, needs_all: bool) -> Round:
        """Nobody waits for this round, once every rank has a batch that has had a loss."""
        if self._entries is None:
            self._entries = Round(self._channel, _FIRST_LAYER, needs_all)
            if self._good_batch is None and any(notes := self._entries.notes()) and not all(notes):
                self._borrow(notes)
        return self._entries

    def _borrow(self, can_lend: Sequence[bool]) -> None:
        lenders = [rank for rank, can in enumerate(can_lend) if can]
        batch = lend(self._channel, self._batch, lenders, set(range(len(can_lend))) - set(lenders))
        if not can_lend[self._rank]:
            self._batch = move_data_to_device(batch, self._trainer.strategy.root_device)

    def _again(self, run_on: RunOn, random: dict[str, Any]) -> Any:
        self._random.set(random)
        with buffers_kept(self._trainer.lightning_module):
            return self._stand_in(run_on, is_repeat=False)

    def _stand_in(self, run_on: RunOn, is_repeat: bool) -> Any:
        shown = self.step.constant_output
        with self.stand_ins.step(), watching_gathers(self._before_gather):
            output = self._unless_constant(self._attempt(run_on, spare(self._batch), is_repeat)[0])
        if output is None:
            raise RuntimeError(_SKIPPED_AGAIN.format(self._rank))
        self.step.constant_output = shown
        return output


class ShardedManualRunner(ManualRunner):
    _has_gathered = False

    def _run(self, run_on: RunOn, batch: Any) -> Any:
        with watching_gathers(self._before_gather):
            return super()._run(partial(self._checked, run_on), batch)

    def _before_gather(self, unit: Unit) -> None:
        self._has_gathered = True
        if not self._agreed:
            self._meet(at_backward=True)

    def _checked(self, run_on: RunOn, batch: Any) -> Any:
        self._has_gathered = False
        output = run_on(batch)
        if self.step.skipped and not (self._has_gathered or self._backward_passes):
            raise RuntimeError(_SKIPPED_AGAIN.format(self._rank))
        if self._agreed and not self._backward_passes:
            self._require_same(at_backward=False)
        return output

    def before_backward(self, loss: Tensor) -> Tensor:
        if not self._agreed:
            self._meet(at_backward=True)
        if not self._backward_passes and self._batch is not None:
            self._require_same(at_backward=True)
        return super().before_backward(loss)

    def _require_same(self, at_backward: bool) -> None:
        arrived = share(self._channel, "a backward pass", at_backward)
        if any(arrived) and not all(arrived):
            late = [rank for rank, theirs in enumerate(arrived) if not theirs]
            raise CollectiveError(
                f"training_step returned on {name_ranks(late)} between a sharded model's forward pass and the "
                "`manual_backward` that other ranks make. Return before the forward pass, or multiply the loss by 0."
            )
