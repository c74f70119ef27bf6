"""Exact evaluation at the strategy's methods: its steps, and the collectives that must take uneven data."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_distplug.adapters.monai import exact_monai_metrics
from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.group import world_size
from lightning_distplug.collectives.participants import PARTICIPANTS
from lightning_distplug.compat.loops import observing
from lightning_distplug.compat.metrics import exact_metrics
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.trainer_state import convert_to_tensors, in_training_batch
from lightning_distplug.component import Component, Groups
from lightning_distplug.evaluation.all_gather import all_gather, all_gather_in_step
from lightning_distplug.evaluation.run import EvaluationOptions, ExactEvaluation
from lightning_distplug.lockstep.calls import Calls
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.lockstep.stand_in import is_stand_in

_REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "mean": torch.sum, "avg": torch.sum}
_ALL_GATHER = Patch(
    "the module's `all_gather`",
    "exact evaluation",
    "Lightning's makes a call for each tensor, and lists of per-step results differ in length.",
)

Proceed = Callable[..., Any]


class Evaluation(Component):
    def __init__(self, trainer: pl.Trainer, groups: Groups, signals: Signals, options: EvaluationOptions) -> None:
        super().__init__(trainer, groups)
        self._signals, self._options = signals, options
        self._evaluation: ExactEvaluation | None = None

    def start(self, run: ExitStack) -> None:
        self._run = run

    def setup(self, proceed: Proceed, trainer: pl.Trainer) -> None:
        enter = self._run.enter_context
        self._evaluation = enter(
            observing(trainer, partial(ExactEvaluation, self.groups, self._signals, self._options))
        )
        self._run.callback(self._evaluation.close)
        self._run.callback(setattr, self, "_evaluation", None)
        enter(exact_metrics(self.group))
        enter(exact_monai_metrics())
        enter(_ALL_GATHER.wrap(from_lightning(trainer, "LightningModule"), "all_gather", _whole_structures))
        proceed(trainer)

    def on_train_start(self, proceed: Proceed) -> None:
        if self._evaluation is not None:  # a sanity check sets up its data before there is any training data
            self._evaluation.checks.require_no_leak(self.trainer)
        proceed()

    def validation_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return proceed(*args, **kwargs)
        # Not through DDP's forward, whose broadcast a rank without data would miss.
        with self.trainer.precision_plugin.val_step_context():
            return self.test_step(self.trainer.lightning_module.validation_step, *args, **kwargs)

    def test_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        output = proceed(*args, **kwargs)
        if self._evaluation is not None:
            self._evaluation.after_step_method()
        return output

    predict_step = test_step

    def all_gather(self, proceed: Proceed, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self.takes_uneven_data():
            return proceed(tensor, group, sync_grads)
        group, device = group or self.group, self.trainer.strategy.root_device
        is_everyone = world_size(group) == self.trainer.world_size
        if self._among_steps and is_everyone and isinstance(calls := PARTICIPANTS.get(), Calls):
            return all_gather_in_step(calls, group, tensor, device, sync_grads)
        return all_gather(Channel.open(group), tensor, device, sync_grads, is_stand_in(self.trainer))

    def reduce(
        self, proceed: Proceed, tensor: Tensor, group: Any = None, reduce_op: ReduceOp | str | None = "mean"
    ) -> Tensor:
        name = str(getattr(reduce_op, "name", reduce_op)).lower()
        if not (self._among_steps and isinstance(tensor, Tensor) and name in _REDUCTIONS):
            return proceed(tensor, group, reduce_op)
        stacked = self._from_all(tensor.as_subclass(Tensor).unsqueeze(0), group)
        reduced = _REDUCTIONS[name](stacked, 0)  # type: ignore[operator]
        return tensor.copy_(reduced / len(stacked) if name in ("mean", "avg") else reduced)

    def reduce_boolean_decision(self, proceed: Proceed, decision: bool, all: bool = True) -> bool:
        if not self._among_steps:
            return proceed(decision, all)
        return (min if all else max)(self._from_all([bool(decision)]))

    def barrier(self, proceed: Proceed, *args: Any, **kwargs: Any) -> None:
        if not self._among_steps:
            proceed(*args, **kwargs)
        else:
            Channel.open(self.group, "barrier")

    def broadcast(self, proceed: Proceed, obj: Any, src: int = 0) -> Any:
        if not self._among_steps:
            return proceed(obj, src)
        if sent := self._from_all([obj] if self.trainer.global_rank == src else []):
            return sent[0]
        if is_stand_in(self.trainer):
            return obj
        raise CollectiveError(
            f"broadcast: rank {src} has no such evaluation step. Broadcast before the steps, or set "
            "`DistPlugStrategy(exact_eval=False)` to pad the data as stock DDP does."
        )

    def _from_all(self, own: Any, group: Any = None) -> Any:
        return gather_over(Channel.open(group or self.group, "reduce"), own, keep_subclasses=True)

    @property
    def _among_steps(self) -> bool:
        return self._evaluation is not None and self._evaluation.among_steps

    def takes_uneven_data(self) -> bool:
        # Training batches are even, and checking their sizes would make the host wait for the GPU.
        return self._evaluation is not None and not in_training_batch(self.trainer)


def _whole_structures(stock: Proceed) -> Proceed:
    def module_all_gather(module: pl.LightningModule, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        strategy = module.trainer.strategy
        if not any(
            isinstance(each, Evaluation) and each.takes_uneven_data() for each in getattr(strategy, "components", ())
        ):
            return stock(module, data, group, sync_grads)
        return strategy.all_gather(convert_to_tensors(data, module.device), group, sync_grads)

    return module_all_gather
