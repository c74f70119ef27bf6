"""The buffers of a swap's all-to-all: a slot of one size for each rank, with a label and a message in it."""

import functools
import struct
import threading
from collections.abc import Sequence

import torch

from lightning_distplug.collectives.payload.tensor_bytes import Bytes, from_buffer

_LABEL = struct.Struct("<qq")  # the length of the slot's message, and of its sender's longest
_MOST_BYTES = 1 << 20  # in a round; beyond, the copies cost more than a second round


def slot_bytes(ranks: int, expected: int = 0) -> int:
    """Return the room for each rank, given the length of message to expect.

    >>> slot_bytes(2), slot_bytes(64), slot_bytes(2, 100_000), slot_bytes(2, 1_000_000)
    (16384, 1024, 114688, 16384)
    """
    least = max(128, min(16 << 10, (64 << 10) // ranks))
    if expected + _LABEL.size <= least:
        return least
    grown = least * ((expected + expected // 8 + _LABEL.size) // least + 1)
    return grown if grown * ranks <= max(_MOST_BYTES, 4096 * ranks) else least


class Slots:
    """Outgoing and incoming slots. Of a message that is longer than `room`, only the label travels."""

    def __init__(self, ranks: int, size: int) -> None:
        self.room = size - _LABEL.size
        self._starts = range(_LABEL.size, ranks * size + 1, size)
        self._labels = struct.Struct(f"{_LABEL.format}{self.room}x")
        self._outgoing, self._incoming = memoryview(bytearray(size * ranks)), bytearray(size * ranks)
        with torch.inference_mode(False):  # they are used outside it too
            self.outbox, self.inbox = from_buffer(self._outgoing), from_buffer(self._incoming)

    def write(self, messages: Sequence[Bytes], longest: int) -> None:
        outgoing, room, label, label_size = self._outgoing, self.room, _LABEL.pack_into, _LABEL.size
        for start, message in zip(self._starts, messages, strict=True):
            label(outgoing, start - label_size, length := len(message), longest)
            if length <= room:
                outgoing[start : start + length] = message

    def labels(self) -> tuple[Sequence[int], int]:
        """Return the length of each rank's message to us, and of the longest between any two."""
        lengths, longest = zip(*self._labels.iter_unpack(self._incoming), strict=True)
        return lengths, max(longest)

    def read(self, lengths: Sequence[int]) -> list[bytearray]:
        """Return each message, or a blank of its length if it did not fit."""
        incoming, room = self._incoming, self.room
        return [
            incoming[start : start + length] if length <= room else bytearray(length)
            for start, length in zip(self._starts, lengths, strict=True)
        ]


def slots_for(ranks: int, expected: int) -> Slots:
    return _slots(ranks, slot_bytes(ranks, expected), threading.get_ident())


@functools.lru_cache(8)
def _slots(ranks: int, size: int, thread: int) -> Slots:
    return Slots(ranks, size)
