"""Lightning's calls of hooks in a fit, with our own work around some of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Protocol

import lightning.pytorch as pl

from lightning_distplug.compat.empty_hooks import EmptyHooks
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.patches import Patch

_HOOKS = Patch(
    "Lightning's calls of hooks, and its look at the signature of `training_step`",
    "uneven training",
    "Ranks agree right after some hooks, a step's checkpoint waits for the module's `on_train_batch_end`, and a "
    "checkpoint notes which callbacks its hook has yet to reach. Work that a step does not need is left out.",
)

BATCH_END, VALIDATION_END, EPOCH_END = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"
_SAVING_HOOKS = BATCH_END, VALIDATION_END, EPOCH_END  # those in which `ModelCheckpoint` saves

RunHook = Callable[[], Any]  # calls one hook of the module, and returns its result


class HookTracker(Protocol):
    """`training/resume/hooks.py` describes each member."""

    monitor_classes: tuple[type, ...]

    def in_turn(self, name: str, owners: Iterable[Any]) -> Iterator[Any]: ...
    def excuses(self, error: BaseException) -> bool: ...


class _Resuming(Protocol):
    @property
    def hooks(self) -> HookTracker | None: ...


@contextmanager
def reporting_hooks(
    trainer: pl.Trainer, around: Mapping[str, Callable[[RunHook], Any]], resuming: _Resuming
) -> Iterator[None]:
    """Have each of the module's hooks that `around` names go through its function there."""
    calls, tracker = from_lightning(trainer, "trainer.call"), resuming.hooks
    call_callbacks = calls._call_callback_hooks if tracker is None else partial(_call_callback_hooks, tracker)
    # A checkpoint must have what that hook does, such as the update of a moving average.
    saves_last = from_lightning(trainer, "utilities.model_helpers.is_overridden")(BATCH_END, trainer.lightning_module)
    empty = EmptyHooks(trainer)

    def for_module(stock: Callable[..., Any]) -> Callable[..., Any]:
        def run_hook(name: str, args: Any, kwargs: Any) -> Any:
            response = None
            if tracker is None or name not in _SAVING_HOOKS:
                response = stock(trainer, name, *args, **kwargs)
            else:
                _call_module_hook(tracker, trainer, name, partial(stock, trainer, name, *args, **kwargs))
            if name == BATCH_END and saves_last:
                call_callbacks(trainer, name, *args, monitoring_callbacks=True)
            return response

        def call(caller: pl.Trainer, name: str, *args: Any, **kwargs: Any) -> Any:
            if caller is trainer and name in around:
                return around[name](partial(run_hook, name, args, kwargs))
            if caller is trainer and name in _SAVING_HOOKS:
                return run_hook(name, args, kwargs)
            if caller is trainer and empty.in_module(name):
                return None
            return stock(caller, name, *args, **kwargs)

        return call

    def for_callbacks(stock: Callable[..., None]) -> Callable[..., None]:
        def call(caller: pl.Trainer, name: str, *args: Any, **kwargs: Any) -> None:
            if caller is not trainer or name not in _SAVING_HOOKS:
                if not (caller is trainer and empty.in_all_callbacks(name)):
                    stock(caller, name, *args, **kwargs)
                return
            if name == BATCH_END and saves_last:
                kwargs["monitoring_callbacks"] = False
            call_callbacks(caller, name, *args, **kwargs)

        return call

    with ExitStack() as stack:
        stack.enter_context(_HOOKS.wrap(calls, "_call_lightning_module_hook", for_module))
        stack.enter_context(_HOOKS.wrap(calls, "_call_callback_hooks", for_callbacks))
        # Lightning would inspect the signature of `training_step` anew in every step, and in every `self.log`.
        for path in ("loops.training_epoch_loop", "core.module"):
            stack.enter_context(_HOOKS.wrap(from_lightning(trainer, path), "is_param_in_hook_signature", cache))
        yield


def _call_module_hook(tracker: HookTracker, trainer: pl.Trainer, name: str, run_hook: RunHook) -> None:
    outer_hook = trainer.lightning_module._current_fx_name
    for module in tracker.in_turn(name, [trainer.lightning_module]):
        try:
            run_hook()
        except BaseException as error:
            if not tracker.excuses(error):
                raise
            module._current_fx_name = outer_hook


def _call_callback_hooks(
    tracker: HookTracker, trainer: Any, name: str, *args: Any, monitoring_callbacks: bool | None = None, **kwargs: Any
) -> None:
    """Lightning's function of this name, with `tracker` between the callbacks.

    The stall report finds the running callback by this function's name and its variable `callback`.
    """
    module, callbacks = trainer.lightning_module, trainer.callbacks
    outer_hook, module._current_fx_name = module._current_fx_name, name
    if monitoring_callbacks is not None:
        callbacks = [each for each in callbacks if isinstance(each, tracker.monitor_classes) == monitoring_callbacks]
    for callback in tracker.in_turn(name, callbacks):
        if callable(hook := getattr(callback, name)):
            try:
                with trainer.profiler.profile(f"[Callback]{callback.state_key}.{name}"):
                    hook(trainer, module, *args, **kwargs)
            except BaseException as error:
                if not tracker.excuses(error):
                    raise
    module._current_fx_name = outer_hook


def call_monitors(tracker: HookTracker, trainer: pl.Trainer, name: str) -> None:
    """Call a hook of the checkpoint and early-stopping callbacks, outside Lightning's loops. There is no batch."""
    args = (None, None, trainer.fit_loop.batch_idx) if name == BATCH_END else ()
    _call_callback_hooks(tracker, trainer, name, *args, monitoring_callbacks=True)


def call_module(trainer: pl.Trainer, name: str) -> None:
    from_lightning(trainer, "trainer.call")._call_lightning_module_hook(trainer, name)
