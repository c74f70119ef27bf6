"""Act on SIGTERM, on SLURM's requeue signal and on a checkpoint's timer at a point that all ranks agree on."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from lightning_distplug.compat.signal_handlers import deferred_signals, raise_sigterm, requeue, sheltered_workers
from lightning_distplug.component import Component

TERMINATE, REQUEUE, SAVE = 1, 2, 4


class Signals(Component):
    """Lightning's handlers start collectives wherever the signal lands. Ours only take note of it.

    A loop runs inside `deferred()`. Now and then its ranks combine their `pending` with a bitwise or, and each
    calls `act` with the result.
    """

    _received = 0
    _loops = 0
    _has_failed = False
    _save: Callable[[], None] | None = None
    _save_is_due_at = math.inf

    def start(self, run: ExitStack) -> None:
        if self.trainer.world_size > 1 or self.trainer.state.fn == "fit":
            run.enter_context(deferred_signals(self.trainer, self._on_terminate, self._on_requeue))
        if dist.is_torchelastic_launched():
            run.enter_context(sheltered_workers())

    def save_at(self, moment: float, save: Callable[[], None] | None) -> None:
        """Have all ranks call `save` once any rank's `time.monotonic()` passes `moment`, or a signal is acted on."""
        self._save_is_due_at, self._save = moment, save

    @property
    def pending(self) -> int:
        # A validation adds nothing that is worth a timed save, so that waits for the next training step.
        is_due = time.monotonic() >= self._save_is_due_at and self.trainer.training
        return self._received | (SAVE if is_due else 0)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._loops += 1
        try:
            yield
        except BaseException:
            # A launcher sends SIGTERM when a rank dies. Lightning's handler would then wait for that rank or raise,
            # in the middle of the checkpoint that this one is saving.
            self._has_failed = True
            raise
        finally:
            self._loops -= 1

    def act(self, agreed: int) -> None:
        if agreed and self._save is not None:
            self._save()
        self._received &= ~agreed
        if agreed & REQUEUE:
            requeue(self.trainer)
        if agreed & TERMINATE:
            raise_sigterm(self.trainer)

    def _on_terminate(self, number: signal.Signals) -> bool:
        if self._loops and not self._received & TERMINATE and (launcher := self.trainer.strategy.launcher):
            launcher.kill(number)  # passes it on to the ranks that this process started
        return self._take(TERMINATE)

    def _on_requeue(self, number: signal.Signals) -> bool:
        return self._take(REQUEUE)

    def _take(self, which: int) -> bool:
        """Return whether the signal is ours to deal with, and not Lightning's."""
        if self._loops:
            self._received |= which
        return self._loops > 0 or self._has_failed
