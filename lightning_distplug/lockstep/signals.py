"""Act on SIGTERM and on SLURM's requeue signal at a point that all ranks agree on."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from lightning_distplug.compat.signal_handlers import deferred_signals, raise_sigterm, requeue, sheltered_workers
from lightning_distplug.component import Component

TERMINATE, REQUEUE = 1, 2


class Signals(Component):
    """Lightning's handlers start collectives wherever the signal lands. These only take note.

    A loop runs inside `deferred()`. Now and then its ranks combine their `pending` with a bitwise or, and each
    calls `act` with the result.
    """

    pending = 0
    _loops = 0

    def start(self, run: ExitStack) -> None:
        if self.trainer.world_size > 1 or self.trainer.state.fn == "fit":
            run.enter_context(deferred_signals(self.trainer, self._on_terminate, self._on_requeue))
        if dist.is_torchelastic_launched():
            run.enter_context(sheltered_workers())

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._loops += 1
        try:
            yield
        finally:
            self._loops -= 1

    def act(self, agreed: int) -> None:
        self.pending &= ~agreed
        if agreed & REQUEUE:
            requeue(self.trainer)
        if agreed & TERMINATE:
            raise_sigterm(self.trainer)

    def _on_terminate(self, number: signal.Signals) -> bool:
        if self._loops and not self.pending & TERMINATE and (launcher := self.trainer.strategy.launcher):
            launcher.kill(number)  # passes it on to the ranks that this process started
        return self._take(TERMINATE)

    def _on_requeue(self, number: signal.Signals) -> bool:
        return self._take(REQUEUE)

    def _take(self, which: int) -> bool:
        if self._loops:
            self.pending |= which
        return self._loops > 0
