"""One fit, as the techniques see it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_distplug.compat.patches import Patch
from lightning_distplug.optimizations.exchange import Exchange
from lightning_distplug.optimizations.reducer import Reducer

_WHILE_REPLACED = "a fit with `lars`, `lamb` or `sharding`"
_SCHEDULERS = Patch("each scheduler's `optimizer`", _WHILE_REPLACED, "It must steer the optimizer that steps.")
_CALLBACKS = Patch("the Trainer's `callbacks`", "a fit with optimisations", "A technique's own callback comes first.")


class Fit:
    """What `Optimization.apply` acts on.

    Attributes:
        trainer: The Trainer. `trainer.optimizers` is filled from the `"optimizer"` stage on.
        module: The user's module, on its device.
        ddp: Its DDP wrapper, from the `"gradients"` stage until teardown.
        exchange: The way to the other ranks, from the `"gradients"` stage on.
        reducer: What takes the place of DDP's all-reduce, if anything does.
    """

    ddp: DistributedDataParallel
    exchange: Exchange

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.module: LightningModule = trainer.lightning_module
        self.reducer: Reducer | None = None
        self._undo = ExitStack()

    def on_teardown(self, function: Callable[[], object]) -> None:
        """Call `function` when the fit ends or fails. The latest is called first."""
        self._undo.callback(function)

    def enter(self, context: AbstractContextManager[Any]) -> Any:
        """Stay inside `context` until the fit ends or fails, and return what it gives."""
        return self._undo.enter_context(context)

    def set_reducer(self, reducer: Reducer) -> None:
        """Have DDP leave gradients local, and `reducer` exchange them. Call it in the `"gradients"` stage."""
        if self.reducer is not None:
            raise ValueError(
                f"optimizations: {self.reducer.name} and {reducer.name} both exchange gradients, and only one can. "
                "Remove one, or name the other in its `conflicts`."
            )
        self.reducer = reducer
        self.add_callback(reducer)

    def add_callback(self, callback: Callback) -> None:
        """Run `callback` ahead of the user's callbacks, for this fit only."""
        self.enter(_CALLBACKS.first_in(self.trainer, "callbacks", callback))

    def replace_optimizer(self, old: Optimizer, new: Optimizer) -> None:
        """Train with `new`, and move the schedulers of `old` over to it."""
        strategy = self.trainer.strategy
        strategy.optimizers = [new if each is old else each for each in strategy.optimizers]
        new.defaults = old.defaults
        for config in strategy.lr_scheduler_configs:
            for scheduler in _with_children(config.scheduler, seen=set()):
                if scheduler.optimizer is old:
                    self.enter(_SCHEDULERS.set(scheduler, "optimizer", new))
                    _StepWatcher(new)

        # The user may have kept `old`. A rate set through it must count, and a step taken through it must not.
        def share(_: Optimizer) -> None:
            old.param_groups, old.state = new.param_groups, new.state

        def refuse(*_: object) -> None:
            raise RuntimeError(
                f"optimizations: the {type(old).__name__} from configure_optimizers was replaced, and then stepped. "
                "Step the one from self.optimizers()."
            )

        share(new)
        for handle in (new.register_load_state_dict_post_hook(share), old.register_step_pre_hook(refuse)):
            self.on_teardown(handle.remove)

    def close(self) -> None:
        """Undo what the techniques changed. The strategy calls this."""
        self._undo.close()
        vars(self).pop("ddp", None)  # a live wrapper keeps its hooks on the parameters


class _StepWatcher(LRScheduler):
    """Building a scheduler makes torch watch the optimizer's `step`. Without that, the moved ones would warn."""

    def step(self, epoch: int | None = None) -> None:
        pass


def _with_children(scheduler: Any, seen: set[int]) -> Iterator[Any]:
    """Yield a scheduler and those it holds, as `SequentialLR` and most warm-up wrappers do."""
    if id(scheduler) in seen or not isinstance(getattr(scheduler, "optimizer", None), Optimizer):
        return
    seen.add(id(scheduler))
    yield scheduler
    for value in list(vars(scheduler).values()):
        for child in value if isinstance(value, list | tuple) else [value]:
            yield from _with_children(child, seen)
