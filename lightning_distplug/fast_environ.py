"""Read environment variables as cheaply as a dict, for code that runs on every log record.

`os.environ.get` raises and catches a KeyError for each unset name, which can cost half as much as the whole record.
"""

import os
from collections.abc import Callable
from typing import Any

lookup: Callable[[Any], Any] = os.environ._data.get  # type: ignore[attr-defined]  # noqa: SLF001


def keys_of(*names: str) -> tuple[Any, ...]:
    """Return what `lookup` takes. Its values are bytes or text, as the platform has them.

    >>> os.fsdecode(lookup(*keys_of("PATH"))) == os.environ["PATH"]
    True
    """
    return tuple(map(os.environ.encodekey, names))
