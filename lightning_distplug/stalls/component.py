"""The stall report, from the start of a run until its last hook."""

import atexit
import threading
from contextlib import ExitStack

import lightning.pytorch as pl

from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.run_progress import BatchCount
from lightning_distplug.compat.trainer_state import run_store
from lightning_distplug.component import Component, Groups
from lightning_distplug.stalls.inquiry import StoreClient
from lightning_distplug.stalls.progress import Progress
from lightning_distplug.stalls.watch import Watch


class StallReport(Component):
    def __init__(self, trainer: pl.Trainer, groups: Groups, stall_after: float) -> None:
        super().__init__(trainer, groups)
        self._stall_after = stall_after

    def start(self, run: ExitStack) -> None:
        trainer, stop, loaders = self.trainer, threading.Event(), BatchCount()
        exchange = None
        if trainer.world_size > 1:
            exchange = StoreClient(run_store(trainer, "stalls"), trainer.global_rank, trainer.world_size, stop)
        watch = Watch(Progress(trainer, loaders), exchange, self._stall_after, stop)
        # Not `run`, which closes before `on_fit_end` and the `teardown` hooks.
        stack = until_run_ends(trainer)
        stack.enter_context(loaders.counting())
        watch.start()
        stack.push(lambda kind, *_: watch.close(failed=kind is not None))
        # A spawned rank that fails calls no hook, and a thread that returns from torch while Python exits aborts it.
        at_exit = atexit.register(lambda: watch.close(failed=True))
        stack.callback(atexit.unregister, at_exit)
