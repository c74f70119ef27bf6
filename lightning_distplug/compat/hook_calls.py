"""Lightning's calls of hooks in a fit, with our own work around some of them."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import lightning.pytorch as pl

from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.results import unlogged

_HOOKS = Patch(
    "Lightning's calls of hooks",
    "uneven training",
    "Ranks agree right after some hooks, and a step's checkpoint waits for the module's `on_train_batch_end`.",
)


_BATCH_END, _EPOCH_END = "on_train_batch_end", "on_train_epoch_end"


RunHook = Callable[[], Any]  # calls one hook of the module, and returns its result


class ResumedHooks(Protocol):
    has_had_no_step: bool


@contextmanager
def reporting_hooks(
    trainer: pl.Trainer, around: Mapping[str, Callable[[RunHook], Any]], resuming: ResumedHooks
) -> Iterator[None]:
    """Have each of the module's hooks that `around` names go through its function there."""
    calls = from_lightning(trainer, "trainer.call")
    call_callbacks = calls._call_callback_hooks
    # A checkpoint must have what that hook does, such as the update of a moving average.
    saves_last = from_lightning(trainer, "utilities.model_helpers.is_overridden")(_BATCH_END, trainer.lightning_module)

    def guarded(name: str) -> AbstractContextManager[None]:
        return _without_steps(trainer) if name == _EPOCH_END and resuming.has_had_no_step else nullcontext()

    def for_module(stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(caller: pl.Trainer, name: str, *args: Any, **kwargs: Any) -> Any:
            if caller is not trainer or name not in around:
                return stock(caller, name, *args, **kwargs)

            def run_hook() -> Any:
                response = None
                with guarded(name):
                    response = stock(caller, name, *args, **kwargs)
                if name == _BATCH_END and saves_last:
                    call_callbacks(trainer, name, *args, monitoring_callbacks=True)
                return response

            return around[name](run_hook)

        return call

    def for_callbacks(stock: Callable[..., None]) -> Callable[..., None]:
        def call(caller: pl.Trainer, name: str, *args: Any, **kwargs: Any) -> None:
            if caller is trainer and name == _BATCH_END and saves_last:
                kwargs["monitoring_callbacks"] = False
            with guarded(name if caller is trainer else ""):
                stock(caller, name, *args, **kwargs)

        return call

    with ExitStack() as stack:
        stack.enter_context(_HOOKS.wrap(calls, "_call_lightning_module_hook", for_module))
        stack.enter_context(_HOOKS.wrap(calls, "_call_callback_hooks", for_callbacks))
        yield


@contextmanager
def _without_steps(trainer: pl.Trainer) -> Iterator[None]:
    """Such a hook may step a scheduler, so it must run. It may also average a list that the steps would have filled."""
    try:
        with unlogged(trainer):
            yield
    except Exception as error:
        warnings.warn(
            "The checkpoint is from an epoch's last step, so `on_train_epoch_end` ran with no step before it, and "
            f"raised {type(error).__name__}: {error}. Training goes on with the next epoch.",
            stacklevel=1,
        )
