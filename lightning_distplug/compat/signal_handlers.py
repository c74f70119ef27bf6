"""Lightning's signal handlers, and the loader workers that a signal would reach too."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.patches import Patch

_HANDLERS = Patch(
    "the Trainer's handlers of SIGTERM and SLURM's requeue signal",
    "a run",
    "They start collectives at whatever point the signal finds each rank.",
)
_WORKERS = Patch(
    "the `worker_init_fn` of DataLoader iterators",
    "a run under torchrun",
    "torchrun signals a rank's whole process group, and a step cannot end without its workers.",
)

Taker = Callable[[signal.Signals], bool]  # returns whether it has taken the signal from Lightning


@contextmanager
def deferred_signals(trainer: pl.Trainer, on_terminate: Taker, on_requeue: Taker) -> Iterator[None]:
    """Enter this before the Trainer registers its handlers."""

    def first(taker: Taker, stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda number, frame: taker(number) or stock(number, frame)

    connector = trainer._signal_connector
    with (
        _HANDLERS.wrap(connector, "_sigterm_notifier_fn", partial(first, on_terminate)),
        _HANDLERS.wrap(connector, "_slurm_sigusr_handler_fn", partial(first, on_requeue)),
    ):
        yield


def requeue(trainer: pl.Trainer) -> None:
    """Save a checkpoint and have SLURM requeue the job, as Lightning's handler does."""
    connector, environment = trainer._signal_connector, trainer._accelerator_connector.cluster_environment
    type(connector)._slurm_sigusr_handler_fn(connector, getattr(environment, "requeue_signal", 0), None)  # type: ignore[arg-type]


def raise_sigterm(trainer: pl.Trainer) -> NoReturn:
    trainer._signal_connector.received_sigterm = True
    raise from_lightning(trainer, "utilities.exceptions.SIGTERMException")


def sheltered_workers() -> AbstractContextManager[None]:
    """Have loader workers, torchdata's too, leave this process group and end with this process."""
    return _WORKERS.wrap(_BaseDataLoaderIter, "_worker_init_fn", _sheltering)


def _sheltering(_: None) -> property:
    def read(iterator: Any) -> Any:
        own = vars(iterator)["_worker_init_fn"]
        # Linux ends a worker with the thread that started it.
        can_tie = sys.platform == "linux" and threading.current_thread() is threading.main_thread()
        return partial(_start_worker, own) if can_tie else own

    return property(read, lambda iterator, own: vars(iterator).update(_worker_init_fn=own))


def _start_worker(own: Callable[[int], None] | None, worker: int) -> None:
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid == os.getppid() and os.getpgrp() != os.getpid():
        os.setsid()  # in a mere group of its own, a terminal would stop a decoder that touches it
    if own is not None:
        own(worker)
