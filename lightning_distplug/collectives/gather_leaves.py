"""How each kind of leaf is described, packed and joined in a gather."""

import itertools
import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import Fact, Parcel
from lightning_distplug.collectives.allocation import allocate
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.packing import (
    Bytes,
    as_bytes,
    as_dense_tensor,
    from_buffer,
    host_bytes,
    is_numeric_array,
    moved,
    on,
    pickled,
    wrap_bytes,
)

Queue = list[tuple[int, Tensor]]


def _axis(path: str, shape: Sequence[int], dim: int) -> int:
    if dim == 0 or tuple(shape) in ((), (0,)):
        return 0
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{path} has shape {tuple(shape)}, so dim={dim} is out of range. Gather it by itself.")
    return dim % len(shape)


class TensorLeaf:
    """A tensor or numeric array. It travels as rows: the gathered dimension comes first."""

    def __init__(self, path: str, value: Any, dim: int) -> None:
        tensor = as_dense_tensor(value, path)
        axis = _axis(path, tensor.shape, dim)
        self.is_array = not isinstance(value, Tensor)
        self.fact = Fact.of_tensor(tensor, "an array" if self.is_array else "a tensor", axis)
        self.rows = tensor.unsqueeze(0) if tensor.ndim == 0 else tensor.movedim(axis, 0) if axis else tensor
        self.size = self.rows.shape[0]

    def pack(self, channel: Channel) -> Bytes:
        return host_bytes(self.rows) if 0 < self.rows.nbytes <= channel.inline_limit else b""

    def settle(self, fact: Fact, sizes: list[int], wire: torch.device) -> None:
        """Take in what the ranks agreed on: each one's row count, and the device that rows travel on."""
        if self.fact.vacant and fact != self.fact:
            # `reshape` and `to` keep an empty rank's own graph attached.
            self.rows = self.rows.reshape(0, *fact.row_shape).to(fact.dtype)
        self.fact, self.sizes, self.wire = fact, sizes, wire
        self._row_bytes = math.prod(fact.row_shape) * fact.dtype.itemsize

    def queue_send(self, channel: Channel, receivers: Sequence[int], sends: Queue) -> None:
        if self.rows.nbytes > channel.inline_limit:
            rows = self.rows.detach().to(self.wire)
            rows = rows.contiguous() if len(receivers) > 2 else rows  # once, not for each peer
            sends.extend((place, rows) for place in receivers)

    def queue_receive(self, channel: Channel, parcels: Sequence[Parcel], receives: Queue) -> None:
        """Make the result, fill in what is here already, and have the rest land straight in it."""
        shape, dtype = (sum(self.sizes), *self.fact.row_shape), self.fact.dtype
        byte_counts = [size * self._row_bytes for size in self.sizes]
        if self.wire == CPU and 0 < max(byte_counts) <= channel.inline_limit:
            self.gathered = wrap_bytes(bytearray().join(map(Parcel.take, parcels, byte_counts)), dtype, shape)
            return
        self.gathered = allocate(shape, dtype, self.wire)
        for place, (piece, count) in enumerate(zip(self.gathered.split(self.sizes), byte_counts, strict=True)):
            if count > channel.inline_limit:
                receives.append((place, piece))
            elif count:
                as_bytes(piece).copy_(from_buffer(parcels[place].take(count)))

    def joined(self, device: torch.device | None) -> Any:
        return self._restored(self.gathered, device)

    def by_rank(self, device: torch.device | None) -> list[Any]:
        was_scalar = self.fact.shape == ()
        pieces = self.gathered.split(self.sizes)
        return [self._restored(rows[0] if was_scalar and len(rows) else rows, device) for rows in pieces]

    def _restored(self, rows: Tensor, device: torch.device | None) -> Any:
        if self.fact.shape and self.fact.shape[0] is not None:
            rows = rows.movedim(0, self.fact.shape.index(None)).contiguous()
        return rows.cpu().numpy() if self.is_array else on(rows, device or self.rows.device)


class ObjectLeaf:
    """A list of rows, an array of text or objects, or any single object. It travels as a pickle."""

    def __init__(self, path: str, value: Any, dim: int, refuse_gradients: bool) -> None:
        self._path, self._value, self._refuse_gradients = path, value, refuse_gradients
        self.size = 0
        self.fact = Fact("a list" if isinstance(value, list) else "a single object")
        if isinstance(value, np.ndarray):
            self._axis = _axis(path, value.shape, dim)
            # The width of a text dtype follows its longest string, so it may differ.
            dtype = value.dtype.type.__name__ if value.dtype.kind in "SU" else str(value.dtype)
            self.fact = Fact.of_shape("an array of objects", dtype, value.shape, self._axis)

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
