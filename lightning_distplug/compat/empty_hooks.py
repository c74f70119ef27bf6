"""Tell which of a training step's hooks nobody has filled in. Lightning's way of calling one has a cost."""

from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.namespaces import from_lightning

# Lightning's own versions of these do nothing, in a module and in a callback.
NAMES = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


class EmptyHooks:
    """It looks at each call, since a hook may be set, or a callback added, while a fit runs."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer: Any = trainer
        self._functions: dict[str, list[Any]] = {}
        if type(trainer.profiler) is from_lightning(trainer, "profilers.PassThroughProfiler"):  # type: ignore[attr-defined]
            bases = [from_lightning(trainer, name) for name in ("LightningModule", "Callback")]
            self._functions = {name: [getattr(base, name) for base in bases if _is_own(base, name)] for name in NAMES}

    def in_module(self, name: str) -> bool:
        return name in self._functions and self._is_empty(self._trainer.lightning_module, name)

    def in_all_callbacks(self, name: str) -> bool:
        return name in self._functions and all(self._is_empty(each, name) for each in self._trainer.callbacks)

    def _is_empty(self, owner: Any, name: str) -> bool:
        return getattr(getattr(owner, name), "__func__", None) in self._functions[name]


def _is_own(base: type, name: str) -> bool:
    """Return false if another library has put a function of its own into Lightning's class."""
    code = getattr(getattr(base, name), "__code__", None)
    return code is not None and code.co_name == name and not code.co_names and not code.co_freevars
