"""Training at the strategy's methods."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_distplug.compat.metrics import exact_metrics, fingerprinted_metrics
from lightning_distplug.compat.monitor_hooks import common_monitors
from lightning_distplug.compat.resuming import stamp_of
from lightning_distplug.compat.training_loops import (
    local_training_results,
    observing_fit,
    validation_is_unfinished,
)
from lightning_distplug.compat.training_step import step_through_ddp
from lightning_distplug.component import Component, Groups
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.training.gradients.graph import require_all_gradients
from lightning_distplug.training.gradients.step_calls import uneven_all_gather
from lightning_distplug.training.loop import Lockstep
from lightning_distplug.training.options import TrainingOptions
from lightning_distplug.training.resume import checkpoint as checkpoints

Proceed = Callable[..., Any]


class Training(Component):
    def __init__(
        self,
        trainer: pl.Trainer,
        groups: Groups,
        signals: Signals,
        options: TrainingOptions,
        common_parameters: Callable[[], dict[str, Tensor]],
    ) -> None:
        super().__init__(trainer, groups)
        self._signals, self._options, self._common_parameters = signals, options, common_parameters
        self._failed_in_validation = False

    def start(self, run: ExitStack) -> None:
        trainer, enter = self.trainer, run.enter_context
        run.callback(self._note_end)
        results = enter(local_training_results(trainer))
        results.merges_every_step_value = self._options.exact
        self._lockstep = Lockstep(trainer, self.groups, self._signals, results, self._options, self._common_parameters)
        enter(observing_fit(trainer, self._lockstep))
        if trainer.world_size > 1:
            enter(exact_metrics())
            enter(fingerprinted_metrics(lambda metric: self.groups.place))
            enter(common_monitors(trainer, self._lockstep.values.monitored))

    def _note_end(self) -> None:
        self._failed_in_validation = validation_is_unfinished(self.trainer)

    def on_train_start(self, proceed: Proceed) -> None:
        validation = self.trainer.fit_loop.epoch_loop.val_loop
        if validation.restarted_mid_evaluation:
            validation.batch_progress.reset()  # Lightning has taken note; later checkpoints must not look the same
        proceed()

    def batch_to_device(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        batch = proceed(*args, **kwargs)
        if self._lockstep.micro is not None:
            self._lockstep.micro.after_transfer(batch)
        return batch

    def training_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        trainer, run_step = self.trainer, self._lockstep.run_step
        if not self.groups.is_sharded:
            return step_through_ddp(trainer.strategy, run_step, *args, **kwargs)
        with trainer.precision_plugin.train_step_context():
            return run_step(trainer.lightning_module.training_step, *args, **kwargs)

    def backward(self, proceed: Proceed, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        lockstep, steps = self._lockstep, self._lockstep.steps
        if not (lockstep.is_fitting and self.trainer.training):
            return proceed(loss, *args, **kwargs)
        with steps.in_backward():
            result = proceed(steps.before_backward(loss), *args, **kwargs)
        if not (steps.piece.is_last and self.trainer.lightning_module.automatic_optimization):
            return result
        if not self.groups.is_sharded:
            require_all_gradients(self.trainer.strategy.model, loss, self.trainer.global_rank)
        steps.after_backward()
        if lockstep.micro is not None:
            lockstep.micro.after_backward()
        return result

    def all_gather(self, proceed: Proceed, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._lockstep.uneven_step and self.trainer.world_size > 1:
            # Code for stock DDP counts on an entry for each rank, which exact_train cannot give it anyway.
            return uneven_all_gather(tensor, group or self.group, sync_grads, with_stand_ins=not self._options.exact)
        gathered = proceed(tensor, group, sync_grads)
        if gathered.grad_fn is not None:  # torch's backward pass mixes up the elements of a transposed gradient
            gathered.register_hook(lambda gradient: gradient if gradient is None else gradient.contiguous())
        return gathered

    def save_checkpoint(self, proceed: Proceed, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        lockstep, state = self._lockstep, dict[str, Any]()
        if lockstep.is_fitting and "pytorch-lightning_version" in checkpoint:
            lockstep.require_one_model("save_checkpoint")
        if "optimizer_states" in checkpoint:
            if (exact := lockstep.loaders.exact) is not None and lockstep.loaders.is_cut:
                state["order"] = dict(vars(exact.order))
                checkpoints.drop_loader_states(checkpoint)
            if self._failed_in_validation or validation_is_unfinished(self.trainer):
                state["validating"] = True
            if self._options.exact_resume and (place := self._place()) is not None:
                state["place"] = {**place, "stamp": stamp_of(self.trainer)}
        if state:
            checkpoint[checkpoints.KEY] = {"version": checkpoints.VERSION, **state}
        proceed(checkpoint, *args, **kwargs)

    def _place(self) -> dict[str, Any] | None:
        lockstep = self._lockstep
        if lockstep.resume is not None:  # nothing has happened since
            return lockstep.resume.saved
        if not lockstep.passes or not (lockstep.is_fitting or lockstep.places.has_started):
            return None
        return lockstep.places.state(together=lockstep.is_fitting and not self.trainer.interrupted)

    def load_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint, lockstep = proceed(*args, **kwargs), self._lockstep
        state = checkpoints.saved_state(checkpoint)
        if (exact := lockstep.loaders.exact) is not None and "order" in state:
            vars(exact.order).update(state["order"])
            exact.restored = True
        place = state.get("place") if self._options.exact_resume and not lockstep.is_fitting else None
        lockstep.take_place(place)
        if place is None:
            checkpoints.choose_loader_states(checkpoint, self.trainer)
            checkpoints.rerun_unfinished_validation(checkpoint)
        return checkpoint
