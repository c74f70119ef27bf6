"""Have a rank that is still stepping sync now and then, when another needs it to."""

import time

import torch.distributed as dist

from lightning_distplug.lockstep.calls import Calls
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.lockstep.sync_points import AT_ONCE, Phase, SyncPoints

_LOOK_EVERY = 2.0  # seconds
_FIXED_STEPS = 16


class Heartbeat:
    """A rank that is done must not wait into the timeout, and a rank with a signal needs all others to act on it.

    Those ranks ask through the store. But a sync that one rank starts would deadlock with a collective that we do not
    see, so where the steps make those, all ranks sync at fixed steps instead.
    """

    def __init__(self, points: SyncPoints, calls: Calls, signals: Signals, store: dist.Store, timeout: float) -> None:
        self._points, self._calls, self._signals, self._store = points, calls, signals, store
        self._longest_silence = timeout / 4
        self._interval = min(_LOOK_EVERY, timeout / 8)
        self._looked = self._synced = time.monotonic()
        self._rounds = 0

    def before_waiting(self) -> None:
        self._store.set(f"waiting/{self._points.position.loader}", "")

    def between_steps(self) -> None:
        points, now = self._points, time.monotonic()
        if not points.own_steps and not self._calls.sees_raw_calls:
            return
        if self._calls.steps_make_unseen_calls:
            if points.own_steps % _FIXED_STEPS == 0:
                points.sync("heartbeat", position=points.position._replace(phase=Phase.LAST))
            return
        if self._signals.pending:
            self._store.set(f"signal/{points.rounds}", "")
        elif now - self._looked < self._interval or not self._is_wanted(now):
            return
        points.sync("heartbeat", position=AT_ONCE)

    def _is_wanted(self, now: float) -> bool:
        points = self._points
        if points.rounds != self._rounds:
            self._rounds, self._synced = points.rounds, self._looked
        self._looked = now
        overdue = now - self._synced >= self._longest_silence
        return self._store.check([f"signal/{points.rounds}"]) or (
            overdue and self._store.check([f"waiting/{points.position.loader}"])
        )
