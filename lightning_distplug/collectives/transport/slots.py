"""The buffers of a swap's first round: a slot of one size for each peer."""

import functools
import struct
import threading
from collections.abc import Sequence

import torch

from lightning_distplug.collectives.payload.tensor_bytes import from_buffer

LABEL = struct.Struct("<qq")  # the length of the slot's message, and of its sender's longest
_MOST_BYTES = 1 << 20  # in a round; beyond, the copies cost more than a second round


def slot_bytes(ranks: int, expected: int = 0) -> int:
    """Return the room for each peer, given the length of message to expect.

    >>> slot_bytes(2), slot_bytes(64), slot_bytes(2, 100_000), slot_bytes(2, 1_000_000)
    (16384, 1024, 114688, 16384)
    """
    least = max(128, min(16 << 10, (64 << 10) // ranks))
    if expected + LABEL.size <= least:
        return least
    grown = least * ((expected + expected // 8 + LABEL.size) // least + 1)
    return grown if grown * ranks <= _MOST_BYTES else least


class Slots:
    """Outgoing and incoming slots, as bytes and as tensors."""

    def __init__(self, ranks: int, size: int) -> None:
        self.size = size
        self.outbox, self.inbox = (memoryview(bytearray(size * ranks)) for _ in range(2))
        with torch.inference_mode(False):  # they are used outside it too
            self.out_tensor, self.in_tensor = from_buffer(self.outbox), from_buffer(self.inbox)


def slots_after(ranks: int, longest_messages: Sequence[int]) -> Slots:
    """Return the next swap's slots. They grow only while long messages repeat, so little room is sent empty."""
    return _slots(ranks, slot_bytes(ranks, min(longest_messages)), threading.get_ident())


@functools.lru_cache(8)
def _slots(ranks: int, size: int, thread: int) -> Slots:
    return Slots(ranks, size)
