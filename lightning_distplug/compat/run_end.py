"""Undo what a run changed, also when an `on_exception` hook raises and Lightning skips all teardown."""

from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.patches import Patch

_FIRST_CALLBACK = Patch("the Trainer's `callbacks`", "a run", "One more comes first, to undo the rest on an exception.")


class _FirstOnException(pl.Callback):
    def __init__(self) -> None:
        self.stacks: list[ExitStack] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"stacks": []}

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        with ExitStack() as everything:
            for stack in list(self.stacks):
                everything.callback(stack.__exit__, type(exception), exception, exception.__traceback__)


# Lightning skips a hook that is not callable, so this callback costs a step nothing.
for _hook in vars(pl.Callback):
    if _hook.startswith("on_") and _hook != "on_exception" and not _hook.endswith("_checkpoint"):
        setattr(_FirstOnException, _hook, None)


def until_run_ends(trainer: Any) -> ExitStack:
    """Return a stack for its owner to close at teardown.

    If the run fails, the stack exits with that exception, before any of the user's `on_exception` hooks.
    """
    first = next((each for each in trainer.callbacks if isinstance(each, _FirstOnException)), None)
    if first is None:
        first = _FirstOnException()
        trainer.callbacks = [first, *trainer.callbacks]
    stack = ExitStack()
    first.stacks.append(stack)

    @stack.callback
    def leave() -> None:
        first.stacks.remove(stack)
        if not first.stacks:
            trainer.callbacks = [each for each in trainer.callbacks if each is not first]

    return stack
