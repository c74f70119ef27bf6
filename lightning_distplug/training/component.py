"""Training at the strategy's methods."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from torch import Tensor
from torch.optim import Optimizer

from lightning_distplug.compat.fit_loaders import observing_loaders
from lightning_distplug.compat.fit_loops import observing_fit
from lightning_distplug.compat.hook_calls import reporting_hooks
from lightning_distplug.compat.metrics import exact_metrics, fingerprinted_metrics
from lightning_distplug.compat.monitor_hooks import common_monitors
from lightning_distplug.compat.optimization_loop import observing_optimization
from lightning_distplug.compat.resuming import resuming_epochs
from lightning_distplug.compat.training_loops import (
    local_training_results,
)
from lightning_distplug.compat.training_step import step_through_ddp
from lightning_distplug.component import Component, Groups
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.lockstep.unfrozen import Unfrozen
from lightning_distplug.training.gradients.common_loss import reads_its_loss
from lightning_distplug.training.gradients.step_calls import uneven_all_gather
from lightning_distplug.training.loop import Loop
from lightning_distplug.training.options import TrainingOptions
from lightning_distplug.training.pace.stopwatch import WAITING
from lightning_distplug.training.resume import checkpoint as checkpoints

Proceed = Callable[..., Any]


class Training(Component):
    """Sets `loop.py` to work on Lightning's loops, and passes it the strategy's calls."""

    def __init__(
        self,
        trainer: pl.Trainer,
        groups: Groups,
        signals: Signals,
        options: TrainingOptions,
        common_parameters: Callable[[], dict[str, Tensor]],
        unfrozen: Unfrozen,
    ) -> None:
        super().__init__(trainer, groups)
        self._signals, self.options, self._common_parameters = signals, options, common_parameters
        self._unfrozen = unfrozen

    @property
    def cuts_global_batches(self) -> bool:
        return self._loop.loaders.is_cut

    def start(self, run: ExitStack) -> None:
        trainer, enter = self.trainer, run.enter_context
        results = enter(local_training_results(trainer))
        results.merges_every_step_value = self.options.exact
        loop = self._loop = Loop(
            trainer, self.groups, self._signals, results, self.options, self._common_parameters, self._unfrozen
        )
        self.resuming = loop.resuming
        run.callback(loop.resuming.after_run)
        enter(observing_loaders(trainer, loop.loaders, loop.resuming.setting_up_loaders))
        enter(observing_fit(trainer, loop))
        enter(observing_optimization(trainer, loop))
        enter(resuming_epochs(trainer, loop.resuming, lambda: loop.loaders.is_dealt))
        enter(reporting_hooks(trainer, loop.module_hooks, loop.resuming))
        if trainer.world_size > 1:
            enter(exact_metrics())
            enter(fingerprinted_metrics(lambda metric: self.groups.place))
            enter(common_monitors(trainer, loop.values.monitored))

    def on_train_start(self, proceed: Proceed) -> None:
        validation = self.trainer.fit_loop.epoch_loop.val_loop
        if validation.restarted_mid_evaluation:
            validation.batch_progress.reset()  # Lightning has taken note; later checkpoints must not look the same
        proceed()

    def batch_to_device(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        batch = proceed(*args, **kwargs)
        if self._loop.micro is not None:
            self._loop.micro.after_transfer(batch)
        return batch

    def training_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        trainer, run_step = self.trainer, self._loop.run_training_step
        if not self.groups.is_sharded:
            self._loop.pace.stopwatch.switch(WAITING)  # DDP first broadcasts the buffers
            return step_through_ddp(trainer.strategy, run_step, *args, **kwargs)
        with trainer.precision_plugin.train_step_context():
            return run_step(trainer.lightning_module.training_step, *args, **kwargs)

    def backward(self, proceed: Proceed, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (self._loop.is_fitting and self.trainer.training):
            return proceed(loss, *args, **kwargs)
        return self._loop.run_backward(lambda weighted: proceed(weighted, *args, **kwargs), loss)

    def optimizer_step(
        self, proceed: Proceed, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not (self._loop.is_in_step and reads_its_loss(optimizer)):
            return proceed(optimizer, closure, *args, **kwargs)
        # With its own loss, each rank would search differently, and run the step another number of times.
        return proceed(optimizer, lambda: self._loop.loss_over_ranks(closure()), *args, **kwargs)

    def all_gather(self, proceed: Proceed, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._loop.is_in_step and not self._loop.current.shares.is_even and self.trainer.world_size > 1:
            # Code for stock DDP counts on an entry for each rank, which exact_train cannot give it anyway.
            return uneven_all_gather(tensor, group or self.group, sync_grads, with_stand_ins=not self.options.exact)
        gathered = proceed(tensor, group, sync_grads)
        if gathered.grad_fn is not None:  # torch's backward pass mixes up the elements of a transposed gradient
            gathered.register_hook(lambda gradient: gradient if gradient is None else gradient.contiguous())
        return gathered

    def save_checkpoint(self, proceed: Proceed, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        loop = self._loop
        if loop.is_fitting and "pytorch-lightning_version" in checkpoint:
            loop.require_one_model("save_checkpoint")
        if "optimizer_states" in checkpoint:
            checkpoints.add_entry(checkpoint, loop.resuming.state_dict(checkpoint, loop.is_fitting))
        proceed(checkpoint, *args, **kwargs)

    def why_not_save_alone(self) -> str | None:
        return self.resuming.why_not_save_alone()

    def load_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = proceed(*args, **kwargs)
        self._loop.resuming.load_state_dict(checkpoints.saved_state(checkpoint), checkpoint, self._loop.is_fitting)
        return checkpoint
