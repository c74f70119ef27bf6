"""Lightning's signal handlers."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import lightning.pytorch as pl

from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.patches import Patch

_HANDLERS = Patch(
    "the Trainer's handlers of SIGTERM and SLURM's requeue signal",
    "a run",
    "They start collectives at whatever point the signal finds each rank.",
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
