"""Training at the strategy's methods."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import world_size
from lightning_distplug.compat.metrics import exact_metrics
from lightning_distplug.compat.monitor_hooks import common_monitors
from lightning_distplug.compat.training_loops import (
    loader_states,
    local_training_results,
    observing_fit,
    validation_is_unfinished,
)
from lightning_distplug.compat.training_step import step_through_ddp
from lightning_distplug.component import Component, Groups
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.training import checkpoint as checkpoints
from lightning_distplug.training.exact import GlobalBatchFeed
from lightning_distplug.training.graph import require_all_gradients
from lightning_distplug.training.run import Lockstep
from lightning_distplug.training.step_calls import uneven_all_gather

Proceed = Callable[..., Any]


class Training(Component):
    def __init__(
        self,
        trainer: pl.Trainer,
        groups: Groups,
        signals: Signals,
        exact: bool,
        common_parameters: Callable[[], dict[str, Tensor]],
    ) -> None:
        super().__init__(trainer, groups)
        self._signals, self._common_parameters = signals, common_parameters
        self._feed = GlobalBatchFeed(trainer, groups.data) if exact else None
        self._lockstep: Lockstep | None = None
        self._positions_at_signal: tuple[int, list[Any]] | None = None
        self._failed_in_validation = False

    def start(self, run: ExitStack) -> None:
        trainer, enter = self.trainer, run.enter_context
        run.callback(self._note_end)
        if trainer.world_size == 1 and self._feed is None:
            return
        results = enter(local_training_results(trainer))
        results.merges_every_step_value = self._feed is not None
        lockstep = self._lockstep = Lockstep(
            trainer, Channel(self.group), self._signals, results, self._feed, self._common_parameters
        )
        lockstep.before_signal = self._keep_positions
        enter(observing_fit(trainer, lockstep))
        if trainer.world_size > 1:
            enter(exact_metrics())
            enter(common_monitors(trainer, lockstep.values.monitored))

    def _note_end(self) -> None:
        self._failed_in_validation = validation_is_unfinished(self.trainer)

    def on_train_start(self, proceed: Proceed) -> None:
        validation = self.trainer.fit_loop.epoch_loop.val_loop
        if validation.restarted_mid_evaluation:
            validation.batch_progress.reset()  # Lightning has taken note; later checkpoints must not look the same
        proceed()

    def training_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        if self._lockstep is None:
            return proceed(*args, **kwargs)
        return step_through_ddp(self.trainer.strategy, self._lockstep.steps, *args, **kwargs)

    def backward(self, proceed: Proceed, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._lockstep is None or not self.trainer.training:
            return proceed(loss, *args, **kwargs)
        with self._lockstep.steps.in_backward():
            result = proceed(self._lockstep.steps.before_backward(loss), *args, **kwargs)
        if self.trainer.lightning_module.automatic_optimization:
            require_all_gradients(self.trainer.strategy.model, loss, self.trainer.global_rank)
        self._lockstep.steps.after_backward()
        return result

    def all_gather(self, proceed: Proceed, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._lockstep is not None and self._lockstep.uneven_step:
            return uneven_all_gather(tensor, group or self.group, sync_grads)
        gathered = proceed(tensor, group, sync_grads)
        if gathered.grad_fn is not None:  # torch's backward pass mixes up the elements of a transposed gradient
            gathered.register_hook(lambda gradient: gradient if gradient is None else gradient.contiguous())
        return gathered

    def save_checkpoint(self, proceed: Proceed, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        state: dict[str, Any] = {}
        if self._lockstep is not None and self._lockstep.is_fitting and "pytorch-lightning_version" in checkpoint:
            self._lockstep.require_one_model("save_checkpoint")
        if "optimizer_states" in checkpoint:
            if self._feed is not None and self._feed.splits:
                state["order"] = dict(vars(self._feed.order))
                checkpoints.drop_loader_states(checkpoint)
            elif positions := self._positions(checkpoints.own_loader_states(checkpoint)):
                state["loaders"] = positions
            if self._failed_in_validation or validation_is_unfinished(self.trainer):
                state["validating"] = True
        if state:
            checkpoint[checkpoints.KEY] = {"version": checkpoints.VERSION, **state}
        proceed(checkpoint, *args, **kwargs)

    def _positions(self, own: list[Any]) -> list[Any] | None:
        """Return each rank's states of its loaders, if any has one and all ranks can be asked."""
        trainer = self.trainer
        if self._lockstep is not None and self._lockstep.loader_position is not None:
            own = self._lockstep.loader_position
        if trainer.world_size == 1:
            return [own] if own else None
        if trainer.interrupted:  # the other ranks may be deep in another collective
            step, positions = self._positions_at_signal or (None, None)
            return positions if step == trainer.fit_loop.total_batch_idx else None
        if self._lockstep is None or not self._lockstep.has_stateful_loaders or world_size() != trainer.world_size:
            return None
        return share(Channel.open(self.group), "a checkpoint of the loaders' positions", own)

    def _keep_positions(self) -> None:
        """A signal ends the fit with an exception, but at a point where all ranks are together."""
        assert self._lockstep is not None
        if self._lockstep.has_stateful_loaders and (positions := self._positions(loader_states(self.trainer))):
            self._positions_at_signal = self.trainer.fit_loop.total_batch_idx, positions

    def load_checkpoint(self, proceed: Proceed, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = proceed(*args, **kwargs)
        order = checkpoints.saved_state(checkpoint).get("order")
        if self._feed is not None and order is not None:
            vars(self._feed.order).update(order)
            self._feed.restored = True
        checkpoints.choose_loader_states(checkpoint, self.trainer)
        checkpoints.rerun_unfinished_validation(checkpoint)
        return checkpoint
