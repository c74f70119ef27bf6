"""Tell a list of samples from a list of parts, such as `[prediction, target]`."""

import enum
from typing import Any

import numpy as np
from torch import Tensor

from lightning_distplug.collectives.payload.tree import open_container
from lightning_distplug.data.streams import sample_count
from lightning_distplug.outputs.sample_order import Origin

_ARRAYS = (Tensor, np.ndarray)
_PLAIN = {str, bytes, int, float, bool, type(None)}

AMBIGUOUS = (
    "is a list with as many entries as the batch has samples, each of that length too, so they could be samples or "
    "parts of the batch. Return parts, such as a prediction and a target, in a tuple or a dict. Return samples "
    "stacked, or each in a dict."
)
TAKEN_FOR_SAMPLES = (
    "is a list with as many entries as the batch has samples, and their tensors have that length too. Each entry is "
    "taken for one sample. If the entries are parts of the batch, return them in a tuple or a dict."
)


class Reading(enum.Enum):
    ROWS = enum.auto()
    PARTS = enum.auto()
    EITHER = enum.auto()
    RATHER_ROWS = enum.auto()  # either, but dicts that are alike are nearly always samples


def is_rows(node: Any) -> bool:
    """Lists are rows, and so is the tuple that a DataLoader collates strings into."""
    if type(node) is tuple:
        return len(node) > 0 and all(isinstance(each, str) for each in node)
    return isinstance(node, list)


def has_rows(value: Any) -> bool:
    return value.ndim > 0 if isinstance(value, _ARRAYS) else is_rows(value)


def count_rows(value: Any) -> int:
    if isinstance(value, Tensor) and value.is_nested:
        return value.size(0)
    return len(value) if has_rows(value) else 1


def known_samples(origin: Origin | None, batch: Any) -> int | None:
    """Return how many samples a batch has, unless only the batch tells and it may be a list of samples itself."""
    if origin is not None and origin.size is not None and not origin.streamed:
        return origin.size
    node = batch
    while not isinstance(node, _ARRAYS) and (children := (open_container(node) or ("", []))[1]):
        if isinstance(node, (list, tuple)) and len({_likeness(child) for _, child in children}) == 1:
            return len(node) if type(node[0]) in _PLAIN else None
        node = children[0][1]
    return sample_count(batch)


def read_list(entries: list[Any], samples: int | None) -> Reading:
    """Say what one batch shows about a list.

    >>> [read_list([np.zeros(size), np.ones(size)], samples).name for size, samples in [(3, 2), (3, 3), (2, 2)]]
    ['ROWS', 'PARTS', 'EITHER']
    """
    if samples is None or len(entries) < 2 or set(map(type, entries)) <= _PLAIN or not _batched(entries, samples):
        return Reading.ROWS
    if len(entries) != samples or len({_likeness(entry) for entry in entries if entry is not None}) > 1:
        return Reading.PARTS
    return Reading.EITHER if all(isinstance(entry, _ARRAYS) for entry in entries) else Reading.RATHER_ROWS


def _likeness(entry: Any) -> Any:
    return (entry.dtype, entry.ndim) if isinstance(entry, _ARRAYS) else type(entry)


def _batched(nodes: list[Any], samples: int) -> int | None:
    """Count the arrays that have a row for each sample, or return `None` if anything has other rows."""
    total = 0
    for node in nodes:
        found: int | None
        if has_rows(node) and count_rows(node) == samples:
            found = int(isinstance(node, _ARRAYS))
        elif isinstance(node, list):
            found = _batched(node, samples) if node and isinstance(node[0], _ARRAYS) else None
        elif has_rows(node):
            found = None
        else:
            found = _batched([child for _, child in (open_container(node) or ("", []))[1]], samples)
        if found is None:
            return None
        total += found
    return total
