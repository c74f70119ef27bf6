"""Pass a result from a spawned or forked rank to the process that started it."""

import os
import tempfile
import uuid
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import torch


class ResultForParent:
    """Made in the parent, whose ranks get copies of it. Lightning itself returns only weights and metrics."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"distplug-{uuid.uuid4().hex}")
        self._in_child = False
        weakref.finalize(self, _remove, self._path, os.getpid())

    def start_run(self, in_child: bool, replaces: bool) -> None:
        self._in_child = in_child
        if replaces:
            self._path.unlink(missing_ok=True)  # an earlier run's, which nobody read

    def leave(self, result: Any) -> None:
        with open(self._path, "wb", opener=partial(os.open, mode=0o600)) as file:
            torch.save(result, file)

    def collect(self, otherwise: Any) -> Any:
        """Return what a rank has left since the last call, if this is the parent."""
        if self._in_child or not self._path.exists():
            return otherwise
        result = torch.load(self._path, map_location="cpu", weights_only=False)
        self._path.unlink()
        return result


def _remove(path: Path, parent: int) -> None:
    if os.getpid() == parent:
        path.unlink(missing_ok=True)
