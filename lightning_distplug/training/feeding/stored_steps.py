"""In a resume under `exact_train`, leave out the steps that the checkpoint's run has had, if they are the same."""

import itertools
import pickle
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

_IN_MEMORY_BYTES = 16 << 20


def _with_step(checksum: int, step: Any) -> int:
    """Return the checksum of an epoch's global batches, after one more step."""
    return zlib.crc32(repr(step).encode(), checksum)


def steps_to_run(steps: Iterator[Any], start: int, stored: tuple[int, int] | None) -> Iterator[tuple[Any, int]]:
    """Yield each step that is still to run, with the checksum up to it.

    Args:
        steps: The keys of each step's global batches, as the samplers yield them now.
        start: How many steps of the epoch Lightning counts as done.
        stored: How many steps the checkpoint's run had fetched, and their checksum. Without it, `start` are left out.
    """
    fetched = start if stored is None else stored[0]  # a step that had been fetched may have to run again
    checksums = [0]
    # We learn only afterwards whether these steps must run, and a sampler may not yield them twice. A long epoch's keys
    # would not fit into memory.
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        for step in itertools.islice(steps, fetched):
            checksums.append(_with_step(checksums[-1], step))
            pickle.dump(step, file)
        done = len(checksums) - 1 if stored is None else _count_done(checksums, stored[1], fetched - start)
        file.seek(0)
        replayed = (pickle.load(file) for _ in checksums[1:])
        yield from itertools.islice(zip(replayed, checksums[1:], strict=True), done, None)
    checksum = checksums[-1]
    for step in steps:
        checksum = _with_step(checksum, step)
        yield step, checksum


def _count_done(checksums: list[int], stored_checksum: int, to_repeat: int) -> int:
    # The stored checksum covers fewer steps than were fetched, if an earlier resume has left out none.
    if stored_checksum in checksums:
        return max(0, checksums.index(stored_checksum) - to_repeat)
    rank_zero_warn(
        "exact_train resumes with other batches than the checkpoint's run had, so none are skipped, and the loader "
        "goes on from its own start. That is right for a sampler that finds its own place, and for new data. "
        "Otherwise keep the data and the batch size, and have the sampler's order depend only on `set_epoch` and the "
        "global random state."
    )
    return 0
