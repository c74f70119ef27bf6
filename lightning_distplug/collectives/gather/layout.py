"""Where each rank's piece lies in the one tensor that holds them all."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import Fact

# Along a later dimension a rank's piece of the result has gaps, so it lands in a buffer first. Rounds keep that small.
_ROUNDS = 8
_ONE_ROUND_BYTES = 4 << 20


class Layout(NamedTuple):
    fact: Fact
    shape: tuple[int, ...]
    axis: int
    sizes: tuple[int, ...]
    byte_counts: tuple[int, ...]
    is_end_to_end: bool  # as pieces are along the first axis, and along any if they are not joined

    def piece_shape(self, place: int) -> tuple[int, ...]:
        return self.fact.shape_with(self.sizes[place])

    def element_counts(self) -> list[int]:
        return [count // self.fact.dtype.itemsize for count in self.byte_counts]

    def pieces(self, whole: Tensor) -> Sequence[Tensor]:
        if self.axis == 0 or not self.is_end_to_end:
            return whole.split(self.sizes, self.axis)
        return self._shaped(whole.reshape(-1).split(self.element_counts()))

    def join(self, runs: Sequence[Tensor]) -> Tensor:
        """Return the whole, given each rank's elements in one dimension."""
        if self.is_end_to_end:
            return torch.cat(list(runs)).view(self.shape).detach()
        return torch.cat(self._shaped(runs), self.axis)

    def chunks(self, piece: Tensor) -> Sequence[Tensor]:
        """Cut a piece into what travels in each round. Both ends know its shape, so they cut alike."""
        if self.axis == 0 or sum(self.byte_counts) <= _ONE_ROUND_BYTES:
            return [piece]
        lengths = [min(length, _ROUNDS) for length in piece.shape]
        return piece.tensor_split(_ROUNDS, lengths.index(max(lengths)))

    def _shaped(self, runs: Sequence[Tensor]) -> list[Tensor]:
        return [run.view(self.piece_shape(place)) for place, run in enumerate(runs)]


@functools.lru_cache(256)
def layout_of(fact: Fact, sizes: tuple[int, ...], concat: bool) -> Layout:
    axis = fact.shape.index(None) if fact.shape else 0
    row_bytes = math.prod(fact.shape_with(1)) * fact.dtype.itemsize
    byte_counts = tuple(size * row_bytes for size in sizes)
    return Layout(fact, fact.shape_with(sum(sizes)), axis, sizes, byte_counts, axis == 0 or not concat)
