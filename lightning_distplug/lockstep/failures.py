"""Once a rank has failed, it must show its error and leave, though the others are in some other collective."""

import atexit
import contextlib
import logging
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch.distributed as dist

from lightning_distplug.collectives.group import membership
from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.compat.process_groups import abort_groups, collective_count
from lightning_distplug.compat.trainer_state import ranks_ended_by_signal, run_store, strategy_timeout
from lightning_distplug.component import Component

_log = logging.getLogger(__name__)

_PATIENCE = 3.0  # seconds for rank 0 to fail too


class Failures(Component):
    """It talks through the store, which works however far apart the ranks are."""

    _store: dist.Store | None = None
    _error: BaseException | None = None
    _barriers = 0

    def start(self, run: ExitStack) -> None:
        if self.trainer.world_size > 1:
            self._store = run_store(self.trainer, "failures")
            run.push(self._note)
            _prepare_exit(failed=False)

    def _note(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or self._store is None:
            return
        self._error, rank = error, self.trainer.global_rank
        _prepare_exit(failed=True)
        with contextlib.suppress(RuntimeError):  # the store ends with rank 0
            self._store.set(f"failed/{rank}", "")
            if isinstance(error, Exception):
                own = f"{rank} {''.join(traceback.format_exception(error))}".encode(errors="backslashreplace")
                first, _space, text = self._store.compare_set("first", "", own).decode().partition(" ")  # type: ignore[arg-type]
                if int(first) != rank and not text.endswith("".join(traceback.format_exception_only(error))):
                    _log.error("Rank %s failed first, with:\n%s", first, text)
                elif int(first) == rank and any(map(_saves_on_exception, self.trainer.callbacks)):  # type: ignore[attr-defined]
                    # Python shows it only after the save, by when another rank's closed connection may have been shown.
                    _log.error("Rank %d failed, with:\n%s", rank, text)

    def barrier(self, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """After a failure, this is the barrier behind a checkpoint: wait only for a rank 0 that is writing one."""
        if self._error is None or self._store is None:
            return proceed(*args, **kwargs)
        self._barriers += 1
        self._wait_for_rank_zero(self._store, f"written/{self._barriers}")

    def _wait_for_rank_zero(self, store: dist.Store, point: str) -> None:
        """Wait until rank 0 has reached `point` too, but only briefly if it has not failed."""
        start = time.monotonic()
        with contextlib.suppress(RuntimeError):
            if self.trainer.is_global_zero:
                store.set(point, "")
            while not store.check([point]):
                limit = strategy_timeout(self.trainer).total_seconds() if store.check(["failed/0"]) else _PATIENCE
                if time.monotonic() - start > limit:
                    break
                time.sleep(0.05)

    def on_exception(self, proceed: Callable[[BaseException], None], exception: BaseException) -> None:
        proceed(exception)
        if self._error is not None:
            _prepare_exit(failed=True)  # the hooks may have made collectives
        if self._store is not None and is_lightning(exception, "SIGTERMException"):
            # Once a rank exits with an error code, its launcher kills rank 0, whose hooks may still be saving.
            self._wait_for_rank_zero(self._store, "hooks have run")
        # A killed rank says nothing, and the others report only a closed connection.
        for rank, cause in ranks_ended_by_signal(self.trainer).items():
            hint = " The system does that when it runs out of memory." if cause.name == "SIGKILL" else ""
            _log.error("Rank %d was ended by %s.%s", rank, cause.name, hint)


def _saves_on_exception(callback: object) -> bool:
    return is_lightning(callback, "OnExceptionCheckpoint") or getattr(callback, "save_on_exception", False)


def _prepare_exit(failed: bool) -> None:
    """At exit Lightning destroys NCCL's groups, which waits for the other ranks. A later handler runs first."""
    atexit.unregister(_abort_after_failure)
    atexit.register(_abort_after_failure, collective_count() if failed else None)


def _abort_after_failure(collectives_at_failure: int | None) -> None:
    """A program that has caught the error and gone on with the others must let its last collectives finish."""
    uncaught = hasattr(sys, "last_value")
    if membership().device_backends and (uncaught or collective_count() == collectives_at_failure):
        abort_groups()
