"""A stand-in step: a rank with no batch runs the step on another one, only so that every collective finds it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakSet

import lightning.pytorch as pl

from lightning_distplug.compat.muted_metrics import muted
from lightning_distplug.compat.namespaces import is_ours
from lightning_distplug.compat.results import unlogged

_STANDING_IN: "WeakSet[pl.Trainer]" = WeakSet()


def is_stand_in(trainer: pl.Trainer) -> bool:
    """Return whether the running step is a stand-in, whose batch is a repeat and counts for nothing.

    Ask it to keep such a batch out of state of your own, such as a queue of keys. Make every collective as usual.
    """
    return trainer in _STANDING_IN


class StandIns:
    """The stand-in steps of one epoch or one evaluation."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer

    @contextmanager
    def step(self) -> Iterator[None]:
        """Run a stand-in step. Its logged values and metric updates do not happen, and our callbacks ignore it."""
        trainer = self._trainer
        if is_stand_in(trainer):
            yield
            return
        _STANDING_IN.add(trainer)
        try:
            with unlogged(trainer), muted(), ExitStack() as stack:
                for callback in trainer.callbacks:  # type: ignore[attr-defined]
                    if is_ours(callback, "GatherLists"):
                        stack.enter_context(callback.around_stand_in())
                yield
        finally:
            _STANDING_IN.discard(trainer)
