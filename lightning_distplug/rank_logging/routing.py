"""Sends one process's log records, warnings and prints to their usual place, to the rank's file, or nowhere."""

import contextlib
import copy
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from lightning_distplug.adapters.loguru import routed_loguru
from lightning_distplug.adapters.rich import prefix_kept_in_markup
from lightning_distplug.compat.patches import Patch

_RECORDS = Patch(
    "`logging.Logger.callHandlers`",
    "`RankLogging` is active",
    "A filter on a logger misses its children's records, and one on a handler misses handlers made later.",
)
_WARNINGS = Patch("`warnings.showwarning`", "`RankLogging` is active", "Warnings are filtered as records are.")
_PRINTS = Patch("`sys.stdout`", "`RankLogging(prints=True)` is active", "The other ranks' prints are hidden.")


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
        self.prefix = f"[rank {rank}] " if prefix else ""
        self.unfinished_line: list[str] = []  # of stdout
        self._undo = contextlib.ExitStack()

    def route_records(self) -> None:
        def wrapper(call_handlers: Callable[..., None]) -> Callable[..., None]:
            def route(logger: logging.Logger, record: logging.LogRecord) -> None:
                if self.is_bypassed():
                    return call_handlers(logger, record)
                if self.file is not None and not _is_muted(logger):
                    self.file.handle(record)
                if self.shows(record.levelno, bool(record.exc_info)):
                    self.deliver(call_handlers, logger, self._with_rank(record))

            return route

        self._undo.enter_context(_RECORDS.wrap(logging.Logger, "callHandlers", wrapper))
        self._undo.enter_context(routed_loguru(self))
        if self.prefix:
            self._undo.enter_context(prefix_kept_in_markup())

    def route_warnings(self) -> None:
        def wrapper(show: Callable[..., None]) -> Callable[..., None]:
            def route(
                message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
            ) -> None:
                if self.closed:
                    return show(message, category, filename, lineno, file, line)
                self.write("py.warnings", logging.WARNING, f"{filename}:{lineno}: {category.__name__}: {message}")
                if self.shows(logging.WARNING, False):
                    shown = f"{self.prefix}{message}" if self.prefix else message
                    self.deliver(show, shown, category, filename, lineno, file, line)

            return route

        self._undo.enter_context(_WARNINGS.wrap(warnings, "showwarning", wrapper))

    def route_prints(self) -> None:
        # stderr is left alone, because a crash's traceback goes there.
        if sys.stdout is not None and (self.file is not None or not self.chosen):
            self._undo.enter_context(_PRINTS.wrap(sys, "stdout", lambda stream: _RoutedStdout(stream, self)))
            self._undo.callback(self.finish_line)

    def is_bypassed(self) -> bool:
        # If another library has since wrapped ours, its wrapper stays, so ours passes all through once closed.
        return self.closed or self.thread.delivering

    def shows(self, level: int, has_traceback: bool) -> bool:
        return level >= self._lowest_shown or (has_traceback and level >= logging.ERROR)

    def keep(self, record: logging.LogRecord) -> None:
        """Add to the rank's file alone."""
        if self.file is not None:
            self.file.handle(record)

    def write(self, name: str, level: int, text: str, exc_info: Any = None) -> None:
        self.keep(logging.LogRecord(name, level, "", 0, text, None, exc_info))

    def finish_line(self) -> None:
        line, self.unfinished_line = "".join(self.unfinished_line), []
        if line.strip():
            self.write("stdout", logging.INFO, line)

    def deliver(self, send: Callable[..., None], *args: Any) -> None:
        before, self.thread.delivering = self.thread.delivering, True
        try:
            send(*args)
        finally:
            self.thread.delivering = before

    def close(self) -> None:
        self._undo.close()
        self.closed = True
        if self.file is not None:
            self.file.close()

    def _with_rank(self, record: logging.LogRecord) -> logging.LogRecord:
        if not self.prefix:
            return record
        record = copy.copy(record)
        # The prefix holds no % or brace, and the message is not formatted here, so neither can be misread.
        if isinstance(record.msg, dict):  # structured loggers need it to stay one
            record.msg = {"rank": self._rank, **record.msg}
        else:
            with contextlib.suppress(Exception):  # a broken __str__ is for the handler to report, not to raise here
                record.msg = self.prefix + str(record.msg)
        return record


class _RoutedStdout:
    """Stands in for `sys.stdout`. A handler made meanwhile keeps it, so it passes all through once closed."""

    def __init__(self, stream: TextIO, router: Router) -> None:
        self._stream = stream
        self._router = router

    def write(self, text: str) -> int:
        router = self._router
        if router.is_bypassed():
            return self._stream.write(text)
        if router.file is not None:
            *ended, rest = text.split("\n")
            for piece in ended:
                router.unfinished_line.append(piece.removesuffix("\r"))
                router.finish_line()
            router.unfinished_line.append(rest)
            if "\r" in rest and router.chosen:  # a progress bar, which draws over its last state
                router.unfinished_line = [rest.rpartition("\r")[2]]
        return self._stream.write(text) if router.chosen else len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
