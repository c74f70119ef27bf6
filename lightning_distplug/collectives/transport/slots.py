"""The buffers of a swap's all-to-all: a slot of one size for each rank, with a label and a message in it."""

import functools
import struct
import threading
from collections.abc import Sequence

import numpy as np
import torch

from lightning_distplug.collectives.payload.tensor_bytes import Bytes, from_buffer

_LABEL = struct.Struct("qq")  # the length of the slot's message, and of its sender's longest
_LEAST_SLOT_BYTES = 240  # however many ranks there are, a training step's note must fit
_MOST_BYTES = 1 << 20  # in a round; beyond, the copies cost more than a second round


def slot_bytes(ranks: int, expected: int = 0) -> int:
    """Return the room for each rank, given the length of message to expect.

    >>> slot_bytes(2), slot_bytes(64), slot_bytes(4096), slot_bytes(2, 100_000), slot_bytes(2, 1_000_000)
    (16384, 1024, 240, 114688, 16384)
    """
    least = max(_LEAST_SLOT_BYTES, min(16 << 10, (64 << 10) // ranks // _LABEL.size * _LABEL.size))
    if expected + _LABEL.size <= least:
        return least
    grown = least * ((expected + expected // 8 + _LABEL.size) // least + 1)
    return grown if grown * ranks <= max(_MOST_BYTES, 4096 * ranks) else least


class Slots:
    """Outgoing and incoming slots. Of a message that is longer than `room`, only the label travels.

    Attributes:
        lengths: By rank, the length of its message to us. The next swap overwrites it.
        longest: By rank, the length of its longest message to anyone.
    """

    def __init__(self, ranks: int, size: int) -> None:
        self.room = size - _LABEL.size
        self._starts = range(_LABEL.size, ranks * size + 1, size)
        self._outgoing, self._incoming = memoryview(bytearray(size * ranks)), bytearray(size * ranks)
        words = memoryview(self._incoming).cast("q")
        self.lengths, self.longest = words[:: size // 8], words[1 :: size // 8]
        with torch.inference_mode(False):  # they are used outside it too
            self.outbox, self.inbox = from_buffer(self._outgoing), from_buffer(self._incoming)
            # Without a second owner, gloo's thread enters Python to let go of them, after the call has returned. If a
            # loader forks just then, its worker never starts: a deadlock in older builds of Python 3.10 and 3.11.
            self._second_owners = self.outbox.view(-1), self.inbox.view(-1)

    def write(self, messages: Sequence[Bytes], longest: int) -> None:
        for start, message in zip(self._starts, messages, strict=True):
            _LABEL.pack_into(self._outgoing, start - _LABEL.size, len(message), longest)
            if len(message) <= self.room:
                self._outgoing[start : start + len(message)] = message

    def write_many(self, messages: Sequence[Bytes], longest: int) -> None:
        """`write`, with no Python for each rank. Among many ranks, slots are short and most get the same message."""
        keys = list(map(id, messages))
        slots = {key: self._slot(message, longest) for key, message in dict(zip(keys, messages, strict=True)).items()}
        self._outgoing[:] = b"".join(map(slots.__getitem__, keys))

    def read(self, lengths: Sequence[int]) -> list[Bytes]:
        """Return each message, or a blank of its length if it did not fit."""
        incoming, room = self._incoming, self.room
        return [
            incoming[start : start + length] if length <= room else np.empty(length, np.uint8).data
            for start, length in zip(self._starts, lengths, strict=True)
        ]

    def _slot(self, message: Bytes, longest: int) -> bytes:
        content = message if len(message) <= self.room else b""
        return b"".join([_LABEL.pack(len(message), longest), content, bytes(self.room - len(content))])


def slots_for(ranks: int, expected: int, use: str = "") -> Slots:
    return _slots(ranks, slot_bytes(ranks, expected), threading.get_ident(), use)


@functools.lru_cache(24)
def _slots(ranks: int, size: int, thread: int, use: str) -> Slots:
    return Slots(ranks, size)
