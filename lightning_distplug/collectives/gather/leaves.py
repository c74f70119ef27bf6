"""How each kind of leaf is described, packed and joined in a gather."""

import functools
import operator
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import Fact, Reader, array_fact
from lightning_distplug.collectives.gather.layout import layout_of
from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.payload.containers import refilled
from lightning_distplug.collectives.payload.copies import moved
from lightning_distplug.collectives.payload.object_arrays import concatenated, dtype_name
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.payload.subclasses import plain
from lightning_distplug.collectives.payload.tensor_bytes import (
    Bytes,
    as_dense_tensor,
    host_bytes,
    is_numeric_array,
)


def _axis(path: str, shape: Sequence[int], dim: int) -> int:
    if dim == 0 or tuple(shape) in ((), (0,)):
        return 0
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{path} has shape {tuple(shape)}, so dim={dim} is out of range. Gather it by itself.")
    return dim % len(shape)


class TensorLeaf:
    """A tensor or numeric array."""

    gathered: Any  # all ranks' parts, on a rank that gets them

    def __init__(self, path: str, value: Any, dim: int) -> None:
        tensor = as_dense_tensor(value, path)
        shape = tensor.shape
        axis = self.axis = _axis(path, shape, dim)
        self.is_array = not isinstance(value, Tensor)
        self.fact = array_fact("an array" if self.is_array else "a tensor", tensor.dtype, shape, axis)
        self.part, self.size = (tensor, shape[axis]) if shape else (tensor.unsqueeze(0), 1)
        self.rows = self.size if shape else None

    def pack(self, limit: int) -> Bytes:
        return host_bytes(self.part) if 0 < self.part.nbytes <= limit else b""

    def settle(self, fact: Fact, sizes: tuple[int, ...], concat: bool) -> None:
        """Take in what the ranks agreed on."""
        if self.fact.is_placeholder and fact != self.fact:
            # `reshape` and `to` keep an empty rank's own graph attached.
            self.part = self.part.reshape(fact.shape_with(0)).to(fact.dtype)
        self.fact, self.layout = fact, layout_of(fact, sizes, concat)

    def joined(self, device: torch.device | None, places: Sequence[int]) -> Any:
        whole = self._placed(device)
        if len(places) < len(self.layout.sizes):
            pieces = self.layout.pieces(whole)
            whole = torch.cat([pieces[place] for place in places], self.layout.axis)
        return self._restored(whole)

    def by_rank(self, device: torch.device | None) -> list[Any]:
        was_scalar = self.fact.shape == ()
        pieces = self.layout.pieces(self._placed(device))
        return [self._restored(piece[0] if was_scalar and len(piece) else piece) for piece in pieces]

    def _placed(self, device: torch.device | None) -> Tensor:
        target = CPU if self.is_array else device or self.part.device
        return self.gathered if self.gathered.device == target else self.gathered.to(target)

    def _restored(self, tensor: Tensor) -> Any:
        return tensor.numpy() if self.is_array else tensor


class ObjectLeaf:
    """A list of rows, an array of text or objects, or any single object. It travels as a pickle."""

    def __init__(self, path: str, value: Any, dim: int, refuse_gradients: bool) -> None:
        value = plain(value) if isinstance(value, np.ndarray) else value
        self._path, self._value, self._refuse_gradients = path, value, refuse_gradients
        self.size = self.axis = 0
        self.rows = len(value) if isinstance(value, list) else None
        self.fact = Fact("a list" if isinstance(value, list) else "a single object")
        if isinstance(value, np.ndarray):
            self.axis = _axis(path, value.shape, dim)
            self.rows = value.shape[self.axis] if value.shape else None
            self.fact = array_fact("an array of objects", dtype_name(value), value.shape, self.axis)

    def pack(self) -> Bytes:
        content = pickled(self._value, self._path, refuse_gradients=self._refuse_gradients)
        self.size = len(content)
        return content

    def keep_own(self, device: torch.device | None) -> None:
        """Copy this rank's value, as the others' arrive as copies."""
        self._own = moved(self._value, device, self._path)

    def take(self, readers: Sequence[Reader], sizes: Sequence[int], me: int) -> None:
        self._pickles: list[memoryview | None] = list(map(Reader.take, readers, sizes))
        self._pickles[me] = None

    def by_rank(self, device: torch.device | None) -> list[Any]:
        return [self._own if content is None else _loaded(content, device) for content in self._pickles]

    def joined(self, device: torch.device | None, places: Sequence[int]) -> Any:
        values = list(map(self.by_rank(device).__getitem__, places))
        if isinstance(self._value, list):
            rows: list[Any] = functools.reduce(operator.iadd, values, [])
            return rows if type(self._value) is list else refilled(self._own, rows)
        if isinstance(self._value, np.ndarray):
            filled = [value for value in values if value.shape != (0,)] or values
            return concatenated([np.atleast_1d(value) for value in filled], self.axis)
        return None if all(value is None for value in values) else values


def _loaded(content: memoryview, device: torch.device | None) -> Any:
    value = pickle.loads(content)
    return value if device is None else moved(value, device)


def make_leaf(path: str, value: Any, dim: int, sync_grads: bool) -> TensorLeaf | ObjectLeaf:
    if isinstance(value, Tensor) or is_numeric_array(value):
        return TensorLeaf(path, value, dim)
    return ObjectLeaf(path, value, dim, sync_grads)
