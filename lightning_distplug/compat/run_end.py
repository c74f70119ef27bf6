"""Undo what a run changed, also when an `on_exception` hook raises and Lightning skips all teardown."""

import sys
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.namespaces import extended
from lightning_distplug.compat.patches import Patch

_STATE = Patch(
    "the class of the Trainer's `state`",
    "a run",
    "Its status tells of an exception before any hook does, and of the end after the last one.",
)


class _WatchedState:
    stacks: tuple[ExitStack, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "status" and value in ("interrupted", "finished"):
            # Lightning sets the first while it handles the exception.
            failure = sys.exc_info() if value == "interrupted" else (None, None, None)
            with ExitStack() as everything:
                for stack in self.stacks:
                    everything.callback(stack.__exit__, *failure)


def _watched(cls: type) -> type:
    return extended(cls, _WatchedState)


def until_run_ends(trainer: pl.Trainer) -> ExitStack:
    """Return a stack that closes after the run's last hook, unless its owner closes it sooner.

    If the run fails, the stack exits with that exception, before any of the user's `on_exception` hooks.
    """
    stack = ExitStack()
    stack.enter_context(_STATE.wrap(trainer.state, "__class__", _watched))
    stack.enter_context(_STATE.wrap(trainer.state, "stacks", lambda others: (*others, stack)))
    return stack
