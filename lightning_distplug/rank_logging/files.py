"""Log files whose failure never becomes the run's."""

import contextlib
import logging
import sys
from pathlib import Path


class LogFile(logging.FileHandler):
    """On a full disk it says so once, loses lines, and goes on when there is room again."""

    _has_complained = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError as error:  # from opening the file, which `handleError` does not get
            self._complain(error)

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(error := sys.exc_info()[1], OSError):
            self._complain(error)
        else:
            super().handleError(record)

    def close(self) -> None:
        try:
            super().close()
        except OSError as error:
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        if not self._has_complained:
            self._has_complained = True
            with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is full too, closed or None
                sys.stderr.write(
                    f"RankLogging cannot write {self.baseFilename} ({error}), so lines are missing there.\n"
                )


def open_rank_file(log_dir: Path, rank: int) -> logging.Handler:
    """Open a rank's own file for appending, so that a later stage or run adds to it."""
    log_dir.mkdir(parents=True, exist_ok=True)
    file = LogFile(log_dir / f"rank_{rank}.log", encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    return file
