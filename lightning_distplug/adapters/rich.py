"""Rich's log handler, whose markup would take `[rank 1]` for a style and drop it."""

import importlib
import importlib.util
import logging
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning_distplug.compat.patches import Patch

_RENDER = Patch(
    "`RichHandler.render_message`",
    "`RankLogging` is active",
    "The rank's prefix must be escaped for this handler's markup, and for no other handler.",
)
_PREFIX = re.compile(r"(?<!\\)\[rank \d+\] ")


def prefix_kept_in_markup() -> AbstractContextManager[None]:
    if importlib.util.find_spec("rich") is None:
        return nullcontext()
    return _RENDER.wrap(importlib.import_module("rich.logging").RichHandler, "render_message", _escaping)


def _escaping(render: Callable[..., Any]) -> Callable[..., Any]:
    def render_message(handler: Any, record: logging.LogRecord, message: str) -> Any:
        if getattr(record, "markup", handler.markup):
            message = _PREFIX.sub(r"\\\g<0>", message, count=1)
        return render(handler, record, message)

    return render_message
