"""Tell whether ranks have loaded the same samples, in whatever order and however they were batched.

Checkpoints and output folders store these fingerprints, so the value for any given batch must never change.
"""

import pickle
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.payload.tree import open_container

_ELEMENTS = 1024  # of a sample's tensor; of a larger one, so many are spread over it
_PLAIN = (str, bytes, int, float, type(None))


class Fingerprint:
    """
    >>> first, second = Fingerprint(), Fingerprint()
    >>> first.add({"x": torch.tensor([1, 2]), "name": ["a", "b"]})
    >>> second.add({"x": torch.tensor([2, 1]), "name": ["b", "a"]})
    >>> first.value == second.value
    True
    """

    def __init__(self) -> None:
        self.rows = self.checksum = 0
        self.is_readable = True

    @property
    def value(self) -> Hashable:
        """`None` if there is nothing to compare."""
        return (self.rows, self.checksum) if self.rows and self.is_readable else None

    def add(self, batch: Any) -> None:
        if self.is_readable:
            try:
                self._add(batch)
            except Exception:  # a batch may be any object
                self.is_readable = False

    def merge(self, other: "Fingerprint") -> None:
        self.rows, self.checksum = self.rows + other.rows, self.checksum + other.checksum
        self.is_readable &= other.is_readable

    def _add(self, batch: Any) -> None:
        checksums: dict[int, list[int]] = {}  # leaves of one length are taken for fields of the same samples
        for rows in _leaves(batch):
            checksums[len(rows)] = list(map(zlib.crc32, rows, checksums.get(len(rows)) or [0] * len(rows)))
        self.rows += sum(checksums)
        self.checksum += sum(map(sum, checksums.values()))


def fingerprint_of(batches: Iterable[Any]) -> Hashable:
    fingerprint = Fingerprint()
    for batch in batches:
        fingerprint.add(batch)
    return fingerprint.value


def _leaves(node: Any) -> Iterator[Sequence[Any]]:
    """Yield the bytes of each row of each leaf."""
    if isinstance(node, Tensor) or (isinstance(node, np.ndarray) and not node.dtype.hasobject):
        yield _rows(node.detach().as_subclass(Tensor) if isinstance(node, Tensor) else np.asarray(node))
    elif isinstance(node, list | tuple) and all(isinstance(each, _PLAIN) for each in node):
        yield [repr(each).encode(errors="backslashreplace") for each in node]
    elif hasattr(node, "num_graphs"):  # a batch of PyG
        yield from _leaves(node.to_dict())
    elif opened := open_container(node):
        for _, child in sorted(opened[1], key=lambda entry: str(entry[0])):
            yield from _leaves(child)
    else:
        yield [pickle.dumps(node)]


def _rows(array: Any) -> Sequence[Any]:
    if 0 in array.shape:
        return []
    table = array.reshape(array.shape[0] if array.ndim else 1, -1)
    table = table[:, :: table.shape[1] // _ELEMENTS | 1]  # an odd step meets every channel
    if isinstance(table, Tensor):
        # A plain clone of a single element keeps its stride, and then cannot be viewed as bytes.
        elements = table.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        table = elements.view(torch.uint8).view(len(table), -1).numpy()
    return list(np.ascontiguousarray(table).view(np.uint8))
