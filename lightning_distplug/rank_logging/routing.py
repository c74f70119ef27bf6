"""Sends one process's log records, warnings and prints to their usual place, to the rank's file, or nowhere."""

import contextlib
import copy
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO


def open_rank_file(log_dir: Path, rank: int) -> logging.Handler:
    """Open a rank's own file for appending, so that a later stage or run adds to it."""
    log_dir.mkdir(parents=True, exist_ok=True)
    file = logging.FileHandler(log_dir / f"rank_{rank}.log", encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    return file


def _is_muted(logger: logging.Logger) -> bool:
    """Libraries send their debug chatter to a logger that leads nowhere, and it would swamp the file."""
    if (logger.propagate and logger.parent) or logger is logging.root or not logger.handlers:
        return False
    return all(isinstance(handler, logging.NullHandler) for handler in logger.handlers)


class _Thread(threading.local):
    delivering = False


class Router:
    """Takes over the channels that its `route_*` methods name, until `close`.

    Args:
        rank: This process's rank.
        chosen: Whether all of this rank's output is shown.
        others_level: If not, the lowest level that still is.
        prefix: Whether to start what is shown with the rank.
        file: Gets everything, shown or not.
    """

    def __init__(self, rank: int, chosen: bool, others_level: int, prefix: bool, file: logging.Handler | None) -> None:
        self.chosen = chosen
        self.file = file
        self.closed = False
        # What a handler does with a record (print it, hand it to another logger) must not be routed a second time.
        self.thread = _Thread()
        self._rank = rank
        self._lowest_shown = 0 if chosen else others_level
        self._prefix = f"[rank {rank}] " if prefix else ""
        self._undo = contextlib.ExitStack()

    def route_records(self) -> None:
        # A filter on a logger misses its children's records, and one on a handler misses handlers made later.
        # Every record of every logger goes through this one method.
        call_handlers = logging.Logger.callHandlers

        def route(logger: logging.Logger, record: logging.LogRecord) -> None:
            if self.closed or self.thread.delivering:
                return call_handlers(logger, record)
            if self.file is not None and not _is_muted(logger):
                self.file.handle(record)
            if record.levelno >= self._lowest_shown or (record.exc_info and record.levelno >= logging.ERROR):
                self._deliver(call_handlers, logger, self._with_rank(record))

        self._replace(logging.Logger, "callHandlers", route)

    def route_warnings(self) -> None:
        show = warnings.showwarning

        def route(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
            if self.closed:
                return show(message, category, filename, lineno, file, line)
            self.write("py.warnings", logging.WARNING, f"{filename}:{lineno}: {category.__name__}: {message}")
            if self._lowest_shown <= logging.WARNING:
                shown = f"{self._prefix}{message}" if self._prefix else message
                self._deliver(show, shown, category, filename, lineno, file, line)

        self._replace(warnings, "showwarning", route)

    def route_prints(self) -> None:
        # stderr is left alone, because a crash's traceback goes there.
        if sys.stdout is not None and (self.file is not None or not self.chosen):
            stdout = _RoutedStdout(sys.stdout, self)
            self._replace(sys, "stdout", stdout)
            self._undo.callback(stdout.finish_line)

    def write(self, name: str, level: int, text: str, exc_info: Any = None) -> None:
        """Add to the rank's file alone."""
        if self.file is not None:
            self.file.handle(logging.LogRecord(name, level, "", 0, text, None, exc_info))

    def close(self) -> None:
        self._undo.close()
        self.closed = True
        if self.file is not None:
            self.file.close()

    def _replace(self, owner: object, name: str, replacement: object) -> None:
        original = getattr(owner, name)
        setattr(owner, name, replacement)

        def restore() -> None:
            # If another library has since wrapped ours, its wrapper stays, and ours passes all through once closed.
            if getattr(owner, name) is replacement:
                setattr(owner, name, original)

        self._undo.callback(restore)

    def _deliver(self, send: Callable[..., None], *args: Any) -> None:
        before, self.thread.delivering = self.thread.delivering, True
        try:
            send(*args)
        finally:
            self.thread.delivering = before

    def _with_rank(self, record: logging.LogRecord) -> logging.LogRecord:
        if not self._prefix:
            return record
        record = copy.copy(record)
        # The prefix holds no % or brace, and the message is not formatted here, so neither can be misread.
        if isinstance(record.msg, dict):  # structured loggers need it to stay one
            record.msg = {"rank": self._rank, **record.msg}
        else:
            with contextlib.suppress(Exception):  # a broken __str__ is for the handler to report, not to raise here
                record.msg = self._prefix + str(record.msg)
        return record


class _RoutedStdout:
    """Stands in for `sys.stdout`. A handler made meanwhile keeps it, so it passes all through once closed."""

    def __init__(self, stream: TextIO, router: Router) -> None:
        self._stream = stream
        self._router = router
        self._line: list[str] = []

    def write(self, text: str) -> int:
        router = self._router
        if router.closed or router.thread.delivering:
            return self._stream.write(text)
        if router.file is not None:
            *ended, rest = text.split("\n")
            for piece in ended:
                self._line.append(piece.removesuffix("\r"))
                self.finish_line()
            self._line.append(rest)
            if "\r" in rest and router.chosen:  # a progress bar, which draws over its last state
                self._line = [rest.rpartition("\r")[2]]
        return self._stream.write(text) if router.chosen else len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def finish_line(self) -> None:
        line, self._line = "".join(self._line), []
        if line.strip():
            self._router.write("stdout", logging.INFO, line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
