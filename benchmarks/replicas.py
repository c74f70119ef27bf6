"""What the comparison of the ranks' weights costs one rank among many. The other ranks' messages are played back."""

import time
from collections.abc import Sequence

import torch

from lightning_distplug.training.gradients.replicas import first_difference

TENSORS = 300  # about as many as a transformer of 24 layers has


class PlayedBack:
    """Stands for a channel on which one peer says what it said `before`, and all others what this rank says."""

    def __init__(self, me: int, size: int, before: Sequence[bytes] = ()) -> None:
        self.me, self.size, self.peers = me, size, [rank for rank in range(size) if rank != me]
        self.sent: list[bytes] = []
        self.received_bytes = 0
        self._before = iter(before)

    def swap(self, messages: Sequence[bytes]) -> list[bytes]:
        self.sent.append(own := messages[self.me])
        replies = [own] * self.size
        replies[self.peers[0]] = next(self._before, own)
        self.received_bytes += sum(map(len, replies))
        return replies


def comparison_cost(ranks: int) -> tuple[float, int]:
    """Return the seconds that one comparison takes on a rank other than 0, and the bytes that the rank receives.

    This is the costly case, in which rank 0's weights differ from the others' by rounding.
    """
    tensors = {f"layers.{index}.weight": torch.full((64, 64), float(index)) for index in range(TENSORS)}
    rounded = {name: each * (1 + 1e-6) for name, each in tensors.items()}
    first_difference(other := PlayedBack(1, 2), "weights", tensors)
    first_difference(first := PlayedBack(0, 2, other.sent), "weights", rounded)
    channel, start = PlayedBack(1, ranks, first.sent), time.perf_counter()
    assert first_difference(channel, "weights", tensors) is None
    return time.perf_counter() - start, channel.received_bytes
