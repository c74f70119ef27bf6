"""Loguru's lines, which do not pass through `logging`."""

import importlib
import importlib.util
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from lightning_distplug.compat.patches import Patch

_EMIT = Patch(
    "`emit` of loguru's handlers",
    "`RankLogging` is active",
    "Loguru has no filter that covers every sink, those added later too.",
)


class Routes(Protocol):
    prefix: str

    def is_bypassed(self) -> bool: ...
    def keep(self, record: logging.LogRecord) -> None: ...
    def shows(self, level: int, has_traceback: bool) -> bool: ...
    def deliver(self, send: Callable[..., None], *args: Any) -> None: ...


def routed_loguru(routes: Routes) -> AbstractContextManager[None]:
    if importlib.util.find_spec("loguru") is None:
        return nullcontext()
    kept = f"kept_by_{id(routes)}"  # each sink gets the same line

    def wrapper(emit: Callable[..., None]) -> Callable[..., None]:
        def route(handler: Any, line: dict[str, Any], *args: Any) -> None:
            if routes.is_bypassed():
                return emit(handler, line, *args)
            if kept not in line:
                line[kept] = True
                routes.keep(_as_record(line))
            if routes.shows(line["level"].no, line["exception"] is not None):
                routes.deliver(emit, handler, {**line, "message": f"{routes.prefix}{line['message']}"}, *args)

        return route

    return _EMIT.wrap(importlib.import_module("loguru._handler").Handler, "emit", wrapper)


def _as_record(line: dict[str, Any]) -> logging.LogRecord:
    level, exception = line["level"], line["exception"]
    record = logging.LogRecord(line["name"], level.no, "", 0, line["message"], None, exception and tuple(exception))
    record.levelname = level.name
    return record
