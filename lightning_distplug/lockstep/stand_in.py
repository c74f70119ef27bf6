"""A stand-in step: a rank with no batch runs the step on another one, only so that every collective finds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import lightning.pytorch as pl

from lightning_distplug.compat.metric_updates import uncounted_updates
from lightning_distplug.compat.results import unlogged

_STANDING_IN: "WeakSet[pl.Trainer]" = WeakSet()


def is_stand_in(trainer: pl.Trainer) -> bool:
    """Return whether the running step is a stand-in, whose batch is a repeat and counts for nothing.

    Ask it to keep such a batch out of state of your own, such as a queue of keys. Make every collective as usual.
    """
    return trainer in _STANDING_IN


@contextmanager
def standing_in(trainer: pl.Trainer) -> Iterator[None]:
    """Run a step whose logged values and metric updates count for nothing."""
    _STANDING_IN.add(trainer)
    try:
        with unlogged(trainer), uncounted_updates():
            yield
    finally:
        _STANDING_IN.discard(trainer)
