"""The folder of `Preemptible`, as one rank sees it, on a disk or on an object store."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

# A further ending marks a file that is still being written, or a rank's claim to write one.
_NAME = re.compile(r"step-(\d+)-save-(\d+)\.ckpt(\.partial-\w+|\.claim)?")
_CLAIM_PATIENCE = 60.0  # seconds to wait for another rank's save, since that rank may have died too


class Save(NamedTuple):
    """Names a checkpoint. Later ones sort higher, which the clocks of different nodes could not promise."""

    step: int
    number: int  # counts the job's saves, since several may be of one step


class Folder:
    def __init__(self, url: str) -> None:
        self._files, self._root = url_to_fs(url)
        self.is_local = isinstance(self._files, LocalFileSystem)
        self.url = self._root if self.is_local else url.rstrip("/")

    def path_of(self, save: Save) -> str:
        return f"{self.url}/step-{save.step}-save-{save.number}.ckpt"

    def newest(self) -> Save | None:
        return max((save for save, is_whole in self._entries().values() if is_whole), default=None)

    def next_number(self) -> int:
        """Return a number that nothing here has, not even what a killed rank has left behind."""
        return 1 + max((save.number for save, _ in self._entries().values()), default=0)

    def remove_older_than(self, kept: Save) -> None:
        for path, (save, _) in self._entries().items():
            if save < kept:
                with suppress(FileNotFoundError):  # another node may be doing the same on a shared disk
                    shutil.rmtree(path) if self.is_local and os.path.isdir(path) else self._files.rm_file(path)

    @contextmanager
    def claiming(self, save: Save) -> Iterator[bool]:
        """Yield whether this rank is the one to write `save`, among those that share the folder and cannot talk.

        The others first wait for the writer, because a launcher ends all ranks once one has exited.
        """
        claim = f"{self.path_of(save)}.claim"
        try:
            with self._files.open(claim, "xb") as file:
                file.write(b"\n")
        except FileExistsError:
            end = time.monotonic() + _CLAIM_PATIENCE
            while self._files.exists(claim) and time.monotonic() < end:
                time.sleep(0.05)
                self._files.invalidate_cache()
        else:
            try:
                yield True
            finally:
                with suppress(FileNotFoundError):
                    self._files.rm_file(claim)
            return
        yield False

    def _entries(self) -> dict[str, tuple[Save, bool]]:
        """Return, for the path of each file of ours, its save and whether it is a whole checkpoint."""
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._root, detail=False)
        except FileNotFoundError:
            return {}
        matches = {path: _NAME.fullmatch(os.path.basename(path)) for path in paths}
        return {path: (Save(int(name[1]), int(name[2])), not name[3]) for path, name in matches.items() if name}


@contextmanager
def atomically(path: str) -> Iterator[str]:
    """Yield where to write a file that is to appear at `path` whole, or not at all."""
    if not isinstance(url_to_fs(path)[0], LocalFileSystem):
        yield path  # an object store shows a file only once all of it has arrived
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = f"{path}.partial-{uuid.uuid4().hex}"
    try:
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())  # or a machine that loses power could keep the name without the content
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)
