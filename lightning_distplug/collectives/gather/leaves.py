"""How each kind of leaf is described, packed and joined in a gather."""

import functools
import itertools
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import Fact, Parcel, array_fact
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.payload.copies import moved
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.payload.tensor_bytes import (
    Bytes,
    as_dense_tensor,
    host_bytes,
    is_numeric_array,
    on,
    wrap_bytes,
)
from lightning_distplug.collectives.transport.allocation import allocate

Queue = list[tuple[int, Tensor]]
Rounds = dict[int, tuple[Queue, Queue]]  # the sends and receives of each transfer

# Along a later dimension a rank's piece of the result has gaps, so it lands in a buffer first. Rounds keep that small.
_ROUNDS = 8
_ONE_ROUND_BYTES = 4 << 20


def _axis(path: str, shape: Sequence[int], dim: int) -> int:
    if dim == 0 or tuple(shape) in ((), (0,)):
        return 0
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{path} has shape {tuple(shape)}, so dim={dim} is out of range. Gather it by itself.")
    return dim % len(shape)


class Layout(NamedTuple):
    """Where each rank's piece lies in the one tensor that holds them all."""

    shape: tuple[int, ...]
    axis: int
    sizes: tuple[int, ...]
    byte_counts: tuple[int, ...]
    shapes_if_apart: list[tuple[int, ...]] | None  # pieces that are not joined lie end to end, whatever the axis

    def pieces(self, whole: Tensor) -> Sequence[Tensor]:
        if self.shapes_if_apart is None:
            return whole.split(self.sizes, self.axis)
        runs = whole.reshape(-1).split([math.prod(shape) for shape in self.shapes_if_apart])
        return [run.view(shape) for run, shape in zip(runs, self.shapes_if_apart, strict=True)]

    def chunks(self, piece: Tensor) -> Sequence[Tensor]:
        """Cut a piece into what travels in each round. Both ends know its shape, so they cut alike."""
        if self.axis == 0 or sum(self.byte_counts) <= _ONE_ROUND_BYTES:
            return [piece]
        lengths = [min(length, _ROUNDS) for length in piece.shape]
        return piece.tensor_split(_ROUNDS, lengths.index(max(lengths)))


@functools.lru_cache(1024)
def _layout(fact: Fact, sizes: tuple[int, ...], concat: bool) -> Layout:
    axis = fact.shape.index(None) if fact.shape else 0
    row_bytes = math.prod(fact.shape_with(1)) * fact.dtype.itemsize
    apart = list(map(fact.shape_with, sizes)) if axis and not concat else None
    return Layout(fact.shape_with(sum(sizes)), axis, sizes, tuple(size * row_bytes for size in sizes), apart)


class TensorLeaf:
    """A tensor or numeric array."""

    _own_piece: Tensor | None = None  # of the result

    def __init__(self, path: str, value: Any, dim: int) -> None:
        tensor = as_dense_tensor(value, path)
        shape = tensor.shape
        axis = _axis(path, shape, dim)
        self.is_array = not isinstance(value, Tensor)
        self.fact = array_fact("an array" if self.is_array else "a tensor", tensor.dtype, shape, axis)
        self.part, self.size = (tensor, shape[axis]) if shape else (tensor.unsqueeze(0), 1)
        self.rows = self.size if shape else None

    def pack(self, channel: Channel) -> Bytes:
        return host_bytes(self.part) if 0 < self.part.nbytes <= channel.inline_limit else b""

    def settle(self, fact: Fact, sizes: tuple[int, ...], wire: torch.device, concat: bool) -> None:
        """Take in what the ranks agreed on: each one's size, and the device that the pieces travel on."""
        if self.fact.vacant and fact != self.fact:
            # `reshape` and `to` keep an empty rank's own graph attached.
            self.part = self.part.reshape(fact.shape_with(0)).to(fact.dtype)
        self.fact, self.wire, self.layout = fact, wire, _layout(fact, sizes, concat)

    def queue_receive(self, channel: Channel, parcels: Sequence[Parcel], rounds: Rounds) -> None:
        """Make the result, fill in what is here already, and have the rest land in it."""
        layout, dtype, limit = self.layout, self.fact.dtype, channel.inline_limit
        if not layout.axis and 0 < max(layout.byte_counts) <= limit and self.wire == CPU:
            content = bytearray().join(map(Parcel.take, parcels, layout.byte_counts))
            self.gathered = wrap_bytes(content, dtype, layout.shape)
            return
        self.gathered = allocate(layout.shape, dtype, self.wire)
        pieces = layout.pieces(self.gathered)
        for place, (piece, count) in enumerate(zip(pieces, layout.byte_counts, strict=True)):
            if 0 < count <= limit:
                piece.copy_(wrap_bytes(bytearray(parcels[place].take(count)), dtype, piece.shape))
            elif count:
                for number, chunk in enumerate(layout.chunks(piece)):
                    rounds[number][1].append((place, chunk))
        self._own_piece = pieces[channel.me]

    def queue_send(self, channel: Channel, receivers: Sequence[int], rounds: Rounds) -> None:
        if self.layout.byte_counts[channel.me] <= channel.inline_limit:
            return
        part = self.part.detach()
        is_ready = part.device == self.wire and part.is_contiguous() and not part.is_conj()
        if not is_ready and self._own_piece is not None and self._own_piece.is_contiguous():
            part = self._own_piece.copy_(part)  # the copy that it needs to travel is then no extra one
        for number, chunk in enumerate(self.layout.chunks(on(part, self.wire))):
            rounds[number][0].extend((place, chunk) for place in receivers)

    def joined(self, device: torch.device | None) -> Any:
        return self._restored(self.gathered, device)

    def by_rank(self, device: torch.device | None) -> list[Any]:
        was_scalar = self.fact.shape == ()
        pieces = self.layout.pieces(self.gathered)
        return [self._restored(piece[0] if was_scalar and len(piece) else piece, device) for piece in pieces]

    def _restored(self, tensor: Tensor, device: torch.device | None) -> Any:
        return tensor.cpu().numpy() if self.is_array else on(tensor, device or self.part.device)


class ObjectLeaf:
    """A list of rows, an array of text or objects, or any single object. It travels as a pickle."""

    def __init__(self, path: str, value: Any, dim: int, refuse_gradients: bool) -> None:
        self._path, self._value, self._refuse_gradients = path, value, refuse_gradients
        self.size = 0
        self.rows = len(value) if isinstance(value, list) else None
        self.fact = Fact("a list" if isinstance(value, list) else "a single object")
        if isinstance(value, np.ndarray):
            self._axis = _axis(path, value.shape, dim)
            self.rows = value.shape[self._axis] if value.shape else None
            # The width of a text dtype follows its longest string, so it may differ.
            dtype = value.dtype.type.__name__ if value.dtype.kind in "SU" else str(value.dtype)
            self.fact = array_fact("an array of objects", dtype, value.shape, self._axis)

    def pack(self, channel: Channel) -> Bytes:
        content = pickled(self._value, self._path, refuse_gradients=self._refuse_gradients)
        self.size = len(content)
        return content

    def take(self, channel: Channel, sizes: Sequence[int], parcels: Sequence[Parcel]) -> None:
        self._pickles: list[memoryview | None] = list(map(Parcel.take, parcels, sizes))
        self._pickles[channel.me] = None

    def by_rank(self, device: torch.device | None) -> list[Any]:
        values = [self._value if content is None else pickle.loads(content) for content in self._pickles]
        return values if device is None else [moved(value, device) for value in values]

    def joined(self, device: torch.device | None) -> Any:
        values = self.by_rank(device)
        if isinstance(self._value, list):
            return list(itertools.chain.from_iterable(values))
        if isinstance(self._value, np.ndarray):
            filled = [value for value in values if value.shape != (0,)] or values
            join = np.ma.concatenate if isinstance(self._value, np.ma.MaskedArray) else np.concatenate
            return join([np.atleast_1d(value) for value in filled], self._axis)
        return None if all(value is None for value in values) else values


def make_leaf(path: str, value: Any, dim: int, sync_grads: bool) -> TensorLeaf | ObjectLeaf:
    if isinstance(value, Tensor) or is_numeric_array(value):
        return TensorLeaf(path, value, dim)
    return ObjectLeaf(path, value, dim, sync_grads)
