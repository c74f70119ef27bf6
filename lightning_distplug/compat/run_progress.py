"""How far a run has come, read from another thread at no cost to a step."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import lightning.pytorch as pl
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_distplug.compat.patches import Patch

_NEXT_BATCH = Patch(
    "`__next__` of DataLoader iterators",
    "a run, unless `stall_after=None`",
    "A hook that works through a loader of its own has not stalled.",
)


def step_counts(trainer: pl.Trainer) -> tuple[int, ...]:
    """Return numbers that change with each epoch, and with each step of any loop."""
    fit = trainer.fit_loop
    loops: Any = fit.epoch_loop, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop
    totals = [fit.epoch_progress.total, *(loop.batch_progress.total for loop in loops)]
    return tuple(total.ready + total.completed for total in totals)


def current_step(trainer: pl.Trainer) -> tuple[int, bool]:
    """Return how many steps the running loop has completed in this epoch, and whether the next is under way."""
    loop: Any = trainer.fit_loop.epoch_loop if trainer.training else trainer._active_loop
    if loop is None:
        return 0, False
    current = loop.batch_progress.current
    return current.completed, current.ready > current.completed


class BatchCount:
    """The batches that the thread which made this has drawn from any DataLoader."""

    def __init__(self) -> None:
        self.batches = 0
        self._thread = threading.get_ident()

    def counting(self) -> AbstractContextManager[None]:
        return _NEXT_BATCH.wrap(_BaseDataLoaderIter, "__next__", self._counted)

    def _counted(self, stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def next_batch(iterator: Any) -> Any:
            batch = stock(iterator)
            if threading.get_ident() == self._thread:
                self.batches += 1
            return batch

        return next_batch
