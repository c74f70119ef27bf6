"""One progress bar for all ranks. They report through the store from a thread, so a step never waits for it."""

import contextlib
import sys
import threading

import torch.distributed as dist
from tqdm.auto import tqdm  # type: ignore[import-untyped]

_INTERVAL = 0.5  # seconds


class JobProgress:
    """Counts samples. Rank 0 draws the sum.

    Attributes:
        count: This rank's samples so far.
    """

    def __init__(self, store: dist.Store | None, draws: bool, start: int, total: int | None) -> None:
        self.count = 0
        self._store, self._start, self._reported = store, start, 0
        self._bar = None
        if draws:
            options = {"unit": " samples", "dynamic_ncols": True, "smoothing": 0}
            self._bar = tqdm(desc="Predicting", initial=start, total=total, file=sys.stdout, **options)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_reporting, name="distplug progress", daemon=True)
        self._thread.start()

    def close(self, final: int | None = None) -> None:
        """Stop, and show the `final` sum if it is known."""
        self._ended.set()
        self._thread.join(_INTERVAL)  # a lost store must not hold up the run's own error
        if final is not None:
            self._draw(final)
        if self._bar is not None:
            self._bar.close()

    def _keep_reporting(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store ends with rank 0
            while not self._ended.wait(_INTERVAL):
                count = self.count
                if self._store is None:
                    self._draw(count)
                elif count > self._reported or self._bar is not None:
                    self._draw(self._store.add("samples", count - self._reported))
                self._reported = count

    def _draw(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(self._start + count - self._bar.n)
