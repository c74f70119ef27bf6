"""Apply a plan of optimisations at the strategy's methods."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_distplug.compat.ddp_order import ahead_of_ddp
from lightning_distplug.compat.training import ddp_options, skip_next_buffer_broadcast, wrap_without_hook
from lightning_distplug.component import Component, Groups
from lightning_distplug.lockstep.unfrozen import Unfrozen
from lightning_distplug.optimizations.checkpoint import Checkpointer, require_known_version
from lightning_distplug.optimizations.exchange import Exchange
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.flags import strategy_flags, trainer_flags
from lightning_distplug.optimizations.hook import register_hook
from lightning_distplug.optimizations.optimization import Inapplicable, Request, resolve
from lightning_distplug.optimizations.plan import decide, warn_about
from lightning_distplug.optimizations.synced_parameters import SyncedParameters


class Planner:
    """What the user asked for, and its plan under the flags that are known so far."""

    def __init__(self, request: Request, on_conflict: str, strategy: DDPStrategy) -> None:
        self.asked = resolve(request)
        self._on_conflict = on_conflict
        self.plan = decide(self.asked, on_conflict, strategy_flags(strategy))
        warn_about(self.plan)

    def take_in(self, trainer: Trainer) -> None:
        self.plan = decide(self.asked, self._on_conflict, trainer_flags(trainer))
        if self.asked and trainer.is_global_zero:
            rank_zero_info(f"Optimizations:\n{self.plan}")
            warn_about(self.plan)

    def drop(self, name: str, error: Inapplicable) -> None:
        if self._on_conflict != "drop":
            raise error
        self.plan = self.plan.without(name, str(error))
        rank_zero_warn(f"optimizations: dropped {name}. {error}")


class Optimizations(Component):
    """One fit's optimisations."""

    def __init__(self, trainer: Trainer, groups: Groups, planner: Planner, unfrozen: Unfrozen) -> None:
        super().__init__(trainer, groups)
        self._planner, self._unfrozen = planner, unfrozen
        self._fit = Fit(trainer)
        self._checkpointer: Checkpointer | None = None
        self._synced: SyncedParameters | None = None

    def start(self, run: ExitStack) -> None:
        run.callback(self._fit.close)
        run.callback(setattr, self, "_synced", None)

    def setup(self, proceed: Callable[[Trainer], None], trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            self._planner.take_in(trainer)
        proceed(trainer)
        if trainer.state.fn == "fit":
            self._checkpointer = Checkpointer(self._fit, self.group, self._planner.plan.applied)

    def teardown(self, proceed: Callable[[], None]) -> None:
        # Not with the rest in `start`: a checkpoint that is saved on an exception comes after that.
        if self._fit.reducer is not None:
            self._fit.reducer.release()
        proceed()

    def configure_ddp(self, proceed: Callable[[], None]) -> None:
        strategy: Any = self.trainer.strategy
        self._apply("module")
        strategy.model = self._fit.ddp = wrap_without_hook(strategy)
        self._fit.exchange = Exchange(self.trainer, self._fit.ddp)
        self._apply("gradients")
        register_hook(self._fit, ddp_options(strategy))
        if self._fit.exchange.world_size > 1:
            self._synced = SyncedParameters(self._fit, self._wrap_anew, self._unfrozen)

    def _wrap_anew(self) -> None:
        strategy: Any = self.trainer.strategy
        strategy.model = self._fit.ddp = wrap_without_hook(strategy)
        self._fit.exchange.name_parameters()
        register_hook(self._fit, ddp_options(strategy))

    def on_train_batch_start(self, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._synced is not None:
            self._synced.before_step()
        proceed(*args, **kwargs)

    def backward(self, proceed: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self._synced is None or not self.trainer.training:
            return proceed(*args, **kwargs)
        return self._synced.backward(proceed, *args, **kwargs)

    def all_gather(
        self, proceed: Callable[..., Tensor], tensor: Tensor, group: Any = None, sync_grads: bool = False
    ) -> Tensor:
        return proceed(ahead_of_ddp(tensor) if sync_grads else tensor, group, sync_grads)

    def common_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that must be equal on all ranks now, because their gradients are averaged."""
        fit = self._fit
        options = ddp_options(self.trainer.strategy)  # type: ignore[arg-type]
        # An optimizer with an `averager` is torch's local SGD, whose module takes long to import.
        averages = options.averaging_period or any(hasattr(each, "averager") for each in self.trainer.optimizers)
        is_apart = averages or fit.exchange.world_size < self.trainer.world_size or (fit.reducer and fit.reducer.apart)
        if is_apart or self._synced is None:
            return {}
        # With `max_norm`, a lookup shortens its rows in place. Another rank does so only when it needs those rows.
        tables = (each for each in fit.module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        common = self._synced.with_gradients() - {table.weight for table in tables if table.max_norm is not None}
        return {name: parameter for name, parameter in fit.module.named_parameters() if parameter in common}

    def setup_optimizers(self, proceed: Callable[[Trainer], None], trainer: Trainer) -> None:
        proceed(trainer)
        self._apply("optimizer")
        if self._fit.reducer is not None:
            for optimizer in trainer.optimizers:
                self._fit.enter(self._fit.reducer.guarding(optimizer))

    def _apply(self, stage: str) -> None:
        for optimization in self._planner.plan.optimizations:
            if optimization.stage == stage:
                try:
                    optimization.apply(self._fit)
                except Inapplicable as error:
                    self._planner.drop(optimization.name, error)

    @contextmanager
    def block_backward_sync(self, proceed: Callable[[], Any]) -> Iterator[None]:
        model = self.trainer.strategy.model
        if isinstance(model, DistributedDataParallel) and model.static_graph:
            yield  # DDP asserts if a static graph meets `no_sync`
            skip_next_buffer_broadcast(model)  # as `no_sync` would have
        else:
            with proceed():
                yield

    def optimizer_step(
        self, proceed: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._fit.reducer is None:
            return proceed(optimizer, closure, *args, **kwargs)
        with self._fit.reducer.step(optimizer, closure) as reducing:
            return proceed(optimizer, reducing, *args, **kwargs)

    def why_not_save_alone(self) -> str | None:
        """Return why one rank's state is not a whole checkpoint, if it is not. `Preemptible` asks after a failure."""
        if self._fit.reducer is not None:
            return f"{self._fit.reducer.name} keeps a state of its own on each rank"
        # ZeRO optimizers, ours and torch's, and torch's local SGD.
        marks = "shard_state_dict", "consolidate_state_dict", "averager"
        if any(hasattr(optimizer, mark) for optimizer in self.trainer.optimizers for mark in marks):
            return "each rank has its own part of the optimizer's state"
        return None

    def lightning_module_state_dict(self, proceed: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if self._checkpointer is not None:
            self._checkpointer.before_weights()
        return proceed()

    def optimizer_state(self, proceed: Callable[[Optimizer], dict[str, Any]], optimizer: Optimizer) -> dict[str, Any]:
        if self._checkpointer is not None and hasattr(optimizer, "shard_state_dict"):
            return self._checkpointer.merge_shards(optimizer.shard_state_dict())
        return proceed(optimizer)

    def save_checkpoint(
        self, proceed: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        if self._checkpointer is not None:
            self._checkpointer.add_to(checkpoint)
        proceed(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, proceed: Callable[..., None], checkpoint: Mapping[str, Any]) -> None:
        require_known_version(checkpoint)
        proceed(checkpoint)
        if self._checkpointer is not None:
            self._checkpointer.restore(checkpoint)
