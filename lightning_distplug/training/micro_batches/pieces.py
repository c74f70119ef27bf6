"""Run a step's micro-batches so that no result depends on which rank has which."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.results import LocalResults, StepValue
from lightning_distplug.compat.training import in_place_count, to_device
from lightning_distplug.data.cuts import Pieces
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.data.whole_tensors import tensors_of
from lightning_distplug.lockstep.lending import spare
from lightning_distplug.metrics.reduction import weighted_mean
from lightning_distplug.training.batch_norm import running_statistics_kept
from lightning_distplug.training.gradients.runner import StepRunner
from lightning_distplug.training.micro_batches.modules import MicroModules
from lightning_distplug.training.micro_batches.refusals import MODULES_ADVICE, StateWatch, refuse_conflicts
from lightning_distplug.training.options import TrainingOptions
from lightning_distplug.training.step import Piece

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


class MicroBatches:
    """A draw in a hook follows from the step's seed, and one in a micro-batch from that and its place."""

    def __init__(self, trainer: pl.Trainer, results: LocalResults, modules: MicroModules | None) -> None:
        self._trainer, self._results, self.modules = trainer, results, modules
        self._random = RandomState(trainer.strategy.root_device)
        self._later = ExitStack()
        self._logged: dict[str, list[StepValue]] = {}
        self._from_hooks: dict[str, StepValue] = {}
        self._watch = StateWatch(trainer.lightning_module)
        self._pieces: Pieces | None = None
        self._seed, self._has_joined = 0, False
        self._given: list[tuple[int, int]] | None = None  # the first batch's tensors, as the hooks got them

    def start_step(self, pieces: Pieces, seed: int) -> None:
        """Lightning moves the first batch to the device next."""
        self._pieces, self._seed, self._given = pieces, seed, None
        self._reseed("transfer", pieces.cut.places[0])
        if self.modules is not None:
            self.modules.start_step(pieces.cut, seed)

    def after_transfer(self, batch: Any) -> None:
        if self._pieces is not None and self._given is None:
            self._given = _tensors_in(batch)
            self._reseed("start hooks")

    def after_backward(self) -> None:
        """Activation checkpointing has needed BatchNorm as the forward pass had it."""
        self._later.close()
        self._reseed("end hooks")

    def end_step(self) -> None:
        self._pieces = None
        self._later.close()
        if self.modules is not None:
            self.modules.end_step()

    def each(self, first: Any, runner: StepRunner) -> Iterator[tuple[Any, bool]]:
        """Yield each of this rank's batches, and whether it is the last. The caller then runs the step on it."""
        pieces, results = self._pieces, self._results
        assert pieces is not None
        if self._given and self._given != _tensors_in(first):
            raise RuntimeError(
                "micro_batch_size: `on_train_batch_start` has changed the batch, but it gets only a rank's first "
                "micro-batch. Make the change in `on_after_batch_transfer` or in `collate_fn`, which get them all."
            )
        self._given, self._logged, self._from_hooks = [], {}, results.take_step_values()
        self._later.close()
        cut, self._has_joined = pieces.cut, False
        turns = [*zip(cut.places, cut.sizes, strict=True), *[(cut.places[-1], 0)] * cut.idle]
        batch, repeat = first, None
        for turn, (place, samples) in enumerate(turns):
            is_last = turn + 1 == len(turns)
            if turn and samples:
                self._reseed("transfer", place)
                batch = to_device(self._trainer, pieces.batches[turn])
            if cut.idle:
                repeat = spare(batch) if samples else repeat
                batch = batch if samples else spare(repeat)
            if turn == 1:  # DDP gives all ranks rank 0's, whose first micro-batch is the step's first
                self._later.enter_context(running_statistics_kept(self._trainer.lightning_module))
            results.start_batch(batch)
            runner.step.piece = Piece(samples, turn == 0, is_last)
            self._reseed("step", place)
            yield batch, is_last

    def around(self, runner: StepRunner, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the user's step, inside DDP's forward pass."""
        assert self._pieces is not None
        if self.modules is not None:
            self._reseed("step", self._pieces.cut.places[0])
            with self.modules.watching_first_step():
                return training_step(*args, **kwargs)
        counted = nullcontext() if runner.step.piece.samples else runner.stand_ins.step()
        with self._watch.unchanged(self._trainer.global_step), counted:
            output = training_step(*args, **kwargs)
        if runner.collective_count:
            raise RuntimeError(
                "micro_batch_size: training_step makes a collective, such as a gather or a shuffle, whose result would "
                f"depend on how the batch is cut. {MODULES_ADVICE}"
            )
        if not self._has_joined:  # a sharded model's step may be run again
            self._join_values(runner.step.piece)
        return output

    def _join_values(self, piece: Piece) -> None:
        """Make one step value of each key's, before the step's round takes them."""
        results = self._results
        for key, each in results.take_step_values().items():
            weight = piece.samples if each.batch_size is None else each.batch_size
            self._logged.setdefault(key, []).append(each._replace(batch_size=weight))
        if piece.is_last:
            self._has_joined = True
            results.unmerged_step_values = {
                **self._from_hooks,
                **{key: _joined(each) for key, each in self._logged.items()},
            }

    def _reseed(self, *purpose: object) -> None:
        self._random.seed(derive_seed(self._seed, *purpose))


def micro_batches_for(
    trainer: pl.Trainer, results: LocalResults, options: TrainingOptions, fit: ExitStack
) -> MicroBatches | None:
    """Return what runs a fit's micro-batches, if it has any."""
    if options.micro_batch_size is None:
        return None
    modules = MicroModules(trainer, options.micro_batch_modules, fit) if options.micro_batch_modules else None
    refuse_conflicts(trainer, modules.named if modules else ())
    micro = MicroBatches(trainer, results, modules)
    fit.callback(micro.end_step)
    return micro


def _joined(parts: list[StepValue]) -> StepValue:
    how, values = parts[0].how, [each.value for each in parts]
    if how.reduction != "mean":
        return StepValue(how, _REDUCTIONS[how.reduction](torch.stack(values)), None)
    mean = weighted_mean([(each.value, each.batch_size) for each in parts])
    return StepValue(how, mean, sum(each.batch_size for each in parts))


def _tensors_in(batch: Any) -> list[tuple[int, int]]:
    leaves = tensors_of(batch).leaves.values()
    return [(id(each), in_place_count(each)) for each in leaves if isinstance(each, Tensor) and not each.is_inference()]
