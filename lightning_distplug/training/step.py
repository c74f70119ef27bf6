"""The record of one training step: who has a batch, how the step went on this rank, and what the round said."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lightning_distplug.data.cuts import Pieces
from lightning_distplug.data.random_state import States
from lightning_distplug.lockstep.rounds import Round

# A forecast is what a rank knows of its next batch before fetching it. A stream can promise only `SOME_BATCH`.
NO_BATCH, LAST_BATCH, MORE_BATCHES, SOME_BATCH = range(4)


class Shares(NamedTuple):
    """What each rank brings to a step. It is the same on all ranks."""

    samples: Sequence[int]  # by rank; 0 for a rank that stands in
    is_last: bool  # whether this is the epoch's last step
    is_assumed: bool = False  # whether the ranks did not compare their batches, and each counts as one sample

    @property
    def real_ranks(self) -> list[int]:
        """The ranks whose batches count."""
        return [rank for rank, count in enumerate(self.samples) if count]

    @property
    def is_even(self) -> bool:
        """Whether all ranks are known to have batches of one size."""
        return not self.is_assumed and len(set(self.samples)) == 1


class Piece(NamedTuple):
    """The batch that `training_step` runs on next: the rank's whole batch, or one of its micro-batches."""

    samples: int  # 0 for a stand-in
    is_first: bool = True
    is_last: bool = True


class Outcome(NamedTuple):
    """What one rank tells the others in the step's round."""

    weight: float  # of the rank's samples that have a loss
    has_loss: bool
    items: float | None  # the step's `num_items`; infinite if only the rank's device knows the number
    needs_graphs: bool  # whether every rank may have to run the model, as when the step made collectives
    waits: bool  # whether the rank reads the round before its backward pass
    forecast: int | None


@dataclass
class Step:
    """One step, as this rank knows it. The three groups of fields are filled in their order, by the part named."""

    # Who has a batch (`feeding/`).
    shares: Shares
    samples: int  # in this rank's batch; 0 if the batch is borrowed
    forecast: int | None = None  # of this rank's next batch; `None` if the ranks must ask each other then
    was_asked: bool = False  # whether the ranks have just waited for each other, to learn `shares`
    pieces: Pieces | None = None  # this rank's part of a global batch, under `exact_train`
    random_at_fetch: States | None = None  # only if this rank's loader yielded `None`

    # How the step went on this rank (`gradients/`).
    is_stand_in: bool = field(init=False)
    piece: Piece = field(init=False)
    skipped: bool = False  # whether `training_step` gave no loss that reaches a parameter
    constant_output: Any = None  # what it then returned, unless that was `None`
    mean_loss: Tensor | None = None  # over this rank's micro-batches

    # What the rounds said (`decisions.py`).
    outcomes: Sequence[Outcome] | None = None  # by rank; there are none in manual optimisation
    nothing_to_learn: bool = False  # whether no rank has a loss, so that DDP has no gradients to average
    start_hook_round: Round | None = None  # which ranks' `on_train_batch_start` returned -1
    ends_epoch: bool = False  # whether some rank's did, in this step or an earlier one

    def __post_init__(self) -> None:
        self.is_stand_in = not self.samples
        self.piece = Piece(self.samples)

    @property
    def forecasts(self) -> Sequence[int] | None:
        """Each rank's forecast, or `None` if the ranks must ask each other at the start of the next step.

        A stand-in for a step with collectives needs a batch of that very step, which only asking first can get it.
        """
        if self.outcomes is None or any(each.needs_graphs or each.forecast is None for each in self.outcomes):
            return None
        return [each.forecast for each in self.outcomes if each.forecast is not None]

    @classmethod
    def even(cls, ranks: int) -> "Step":
        """Return a step in which all ranks count alike, for when their batches cannot be seen."""
        return cls(Shares([1] * ranks, is_last=False), samples=1, was_asked=True)
