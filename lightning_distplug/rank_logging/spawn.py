"""Carries the main process's logging set-up into spawned ranks, which never run `if __name__ == "__main__":`."""

import contextlib
import functools
import logging
import multiprocessing
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from lightning_distplug.rank_logging.files import LogFile


@dataclass(frozen=True)
class _Handler:
    """A handler's description, since open streams cannot be pickled."""

    label: str
    recipe: bytes | None  # pickled apart, so that one that cannot be loaded costs only that handler


@dataclass(frozen=True)
class _Logger:
    name: str
    level: int
    propagate: bool
    handlers: tuple[_Handler, ...]


class LoggingSetup:
    """Every logger's level and its console and file handlers, as they are now."""

    def __init__(self) -> None:
        self._process = os.getpid()
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        self._loggers = [
            _Logger(logger.name, logger.level, logger.propagate, tuple(_describe(each) for each in _handlers(logger)))
            for logger in loggers
            if isinstance(logger, logging.Logger) and (logger.level or not logger.propagate or _handlers(logger))
        ]

    def restore(self, undo: contextlib.ExitStack) -> None:
        """In a child of the process that made this, add what its own imports have not set up."""
        parent = multiprocessing.parent_process()
        if parent is None or parent.pid != self._process:
            return
        built: dict[_Handler, logging.Handler | None] = {}  # loggers may share a handler
        for saved in self._loggers:
            imported = saved.name == "root" or saved.name in logging.root.manager.loggerDict
            logger = logging.getLogger(saved.name)
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(saved.level)
            logger.propagate = saved.propagate
            for described in () if _handlers(logger) else saved.handlers:
                if described not in built:
                    built[described] = _build(described)
                if (handler := built[described]) is not None:
                    logger.addHandler(handler)
                    undo.callback(handler.close)
                    undo.callback(logger.removeHandler, handler)
                elif imported:
                    warnings.warn(
                        f"RankLogging cannot carry {described.label} of logger {saved.name!r} into spawned ranks. "
                        "Add it at the top level of a module, or in the LightningModule's setup().",
                        stacklevel=2,
                    )


def _handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]


def _describe(handler: logging.Handler) -> _Handler:
    make: Callable[[], logging.Handler]
    if type(handler) is logging.FileHandler:
        # Always appending: ranks that each opened it with mode="w" would write over one another.
        make = functools.partial(LogFile, handler.baseFilename, encoding=handler.encoding, delay=True)
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.__stdout__):
        make = functools.partial(_console_handler, "stdout")
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stderr, sys.__stderr__):
        make = functools.partial(_console_handler, "stderr")
    else:
        return _Handler(repr(handler), None)
    try:
        return _Handler(repr(handler), pickle.dumps((make, handler.level, handler.formatter, handler.filters)))
    except (pickle.PicklingError, AttributeError, TypeError):  # such as a lambda among its filters
        return _Handler(repr(handler), None)


def _console_handler(stream: str) -> logging.Handler:
    return logging.StreamHandler(getattr(sys, stream))


def _build(described: _Handler) -> logging.Handler | None:
    if described.recipe is None:
        return None
    try:
        make, level, formatter, filters = pickle.loads(described.recipe)
    except (AttributeError, ImportError):  # a class defined under the main guard
        return None
    handler = make()
    handler.setLevel(level)
    handler.setFormatter(formatter)
    handler.filters.extend(filters)
    return handler
