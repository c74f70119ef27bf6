"""The stall report, from the start of a run until its last hook."""

import atexit
import threading
from collections.abc import Callable
from contextlib import ExitStack

import lightning.pytorch as pl

from lightning_distplug.collectives.group import Group
from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.run_progress import BatchCount, after_last_hook
from lightning_distplug.compat.trainer_state import run_store
from lightning_distplug.component import Component
from lightning_distplug.stalls.inquiry import Exchange
from lightning_distplug.stalls.progress import Progress
from lightning_distplug.stalls.watch import Watch


class StallReport(Component):
    def __init__(self, trainer: pl.Trainer, group: Group, stall_after: float) -> None:
        super().__init__(trainer, group)
        self._stall_after = stall_after
        self._watching: ExitStack | None = None

    def start(self, run: ExitStack) -> None:
        trainer, stop, loaders = self.trainer, threading.Event(), BatchCount()
        exchange = None
        if trainer.world_size > 1:
            exchange = Exchange(run_store(trainer, "stalls"), trainer.global_rank, trainer.world_size, stop)
        watch = Watch(Progress(trainer, loaders), exchange, self._stall_after, stop)
        # Not `run`, which closes before `on_fit_end` and the `teardown` hooks.
        stack = self._watching = until_run_ends(trainer)
        stack.callback(setattr, self, "_watching", None)
        stack.enter_context(after_last_hook(trainer, stack.close))
        stack.enter_context(loaders.counting())
        watch.start()
        stack.push(lambda kind, *_: watch.close(failed=kind is not None))
        # A spawned rank that fails calls no hook, and a thread that returns from torch while Python exits aborts it.
        at_exit = atexit.register(lambda: watch.close(failed=True))
        stack.callback(atexit.unregister, at_exit)

    def teardown(self, proceed: Callable[[], None]) -> None:
        if self._watching is not None:  # once more, since a hook may have replaced the profiler
            self._watching.enter_context(after_last_hook(self.trainer, self._watching.close))
        proceed()
