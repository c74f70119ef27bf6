"""The part of the strategy that applies a plan of optimisations."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_distplug._lightning.training import ddp_options, skip_next_buffer_broadcast, wrap_without_hook
from lightning_distplug.collectives.agreement import require_same
from lightning_distplug.optimizations import Fit, Optimization, Plan
from lightning_distplug.optimizations.base import resolve
from lightning_distplug.optimizations.checkpoint import Checkpointer, require_known_version
from lightning_distplug.optimizations.compiler import decide, warn_about
from lightning_distplug.optimizations.flags import strategy_flags, trainer_flags
from lightning_distplug.optimizations.hook import register_hook


class OptimizedStrategy(DDPStrategy):
    """DDP with a compiled plan of optimisations.

    Args:
        optimizations: Names and option objects, in any order.
        on_conflict: `"error"`, or `"drop"` to keep a largest compatible set and warn about the rest.
    """

    def __init__(
        self, *, optimizations: Sequence[str | Optimization] | str = (), on_conflict: str = "error", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._asked = resolve(optimizations)
        self._on_conflict = on_conflict
        self._plan = decide(self._asked, on_conflict, strategy_flags(self))
        warn_about(self._plan)
        # These outlive teardown, because a checkpoint can be saved after the fit.
        self._fit: Fit | None = None
        self._checkpointer: Checkpointer | None = None

    @property
    def plan(self) -> Plan:
        """The compiled plan. It takes in the Trainer's flags when a fit starts."""
        return self._plan

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            self._require_one_request()
            self._plan = decide(self._asked, self._on_conflict, trainer_flags(trainer))
            if self._asked and self.is_global_zero:
                rank_zero_info(f"Optimizations:\n{self._plan}")
                warn_about(self._plan)
            self._fit = Fit(trainer)
            self._checkpointer = Checkpointer(self._fit, self._plan.applied)
        super().setup(trainer)

    def _require_one_request(self) -> None:
        """Ranks with different plans would send messages of different sizes, which aborts the process."""
        requests = [""] * self.world_size
        own = re.sub(r" at 0x\w+", "", str(sorted(map(repr, self._asked))))
        dist.all_gather_object(requests, own)
        require_same("optimizations", dict(enumerate(requests)), "Pass the same on every rank.")

    def configure_ddp(self) -> None:
        assert self._fit is not None
        self._apply("module")
        self.model = self._fit.ddp = wrap_without_hook(self)
        self._apply("gradients")
        register_hook(self._fit, ddp_options(self))

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        self._apply("optimizer")

    def _apply(self, stage: str) -> None:
        for optimization in self._plan.optimizations:
            if optimization.stage == stage and self._fit is not None:
                optimization.apply(self._fit)

    @contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        if isinstance(self.model, DistributedDataParallel) and self.model.static_graph:
            yield  # DDP asserts if a static graph meets `no_sync`
            skip_next_buffer_broadcast(self.model)  # as `no_sync` would have
        else:
            with super().block_backward_sync():
                yield

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if self._fit is None or self._fit._reducer is None:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        with self._fit._reducer.step(optimizer, closure) as reducing:
            return super().optimizer_step(optimizer, reducing, *args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._checkpointer is not None:
            self._checkpointer.before_weights()
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._checkpointer is not None and hasattr(optimizer, "shard_state_dict"):
            return self._checkpointer.merge_shards(optimizer.shard_state_dict())
        return super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._checkpointer is not None:
            self._checkpointer.add_to(checkpoint)
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._checkpointer is not None
        require_known_version(checkpoint)
        super().load_optimizer_state_dict(checkpoint)
        self._checkpointer.restore(checkpoint)

    def teardown(self) -> None:
        if self._fit is not None:
            self._fit._close()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_fit": None, "_checkpointer": None}
