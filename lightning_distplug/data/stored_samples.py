"""Tell samples apart by what their datasets store, without loading any.

Loading a sample could open files, which forked workers would then share, and could draw random numbers.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_distplug.adapters.datasets import is_table, stored_rows
from lightning_distplug.adapters.pandas import frame_rows, is_frame
from lightning_distplug.data.digests import digest, spread, stored_columns

_DIGESTED_ROWS = 16  # of each column
_DEPTH = 8  # of datasets inside each other
_ROWS_AT_ONCE = 64  # since a table's row may hold a whole file


class Source(NamedTuple):
    """The samples that a dataset takes from one that is no subset, concatenation or wrapper of another."""

    dataset: Any
    indices: np.ndarray


def content_digest(dataset: Any) -> str | None:
    """Digest some of the rows that a dataset stores, to compare it with the other ranks' datasets.

    Unlike `dataset_digest`, whose values are stored on disk, it also reads data frames and arrays of objects.
    """
    return digest("".join(filter(None, map(_column_digest, stored_columns(dataset, with_frames=True)))) or None)


def _column_digest(column: Any) -> str | None:
    if is_table(column) or is_frame(column) or (isinstance(column, np.ndarray) and column.dtype == object):
        column = _rows(column, spread(len(column), _DIGESTED_ROWS))
    return digest(column)


def sources_of(dataset: Any) -> Iterator[Source]:
    return _sources(dataset, np.arange(sized_len(dataset) or 0), _DEPTH)


def _sources(dataset: Any, indices: np.ndarray, depth: int) -> Iterator[Source]:
    length, attributes = sized_len(dataset), getattr(dataset, "__dict__", {}).values()
    wrapped = [each for each in attributes if isinstance(each, Dataset) and sized_len(each) == length]
    chosen = np.asarray(dataset.indices) if isinstance(dataset, Subset) else None
    if depth and chosen is not None and chosen.dtype.kind in "iu" and chosen.shape == (length,):
        yield from _sources(dataset.dataset, chosen[indices], depth - 1)
    elif depth and isinstance(dataset, ConcatDataset):
        stops = dataset.cumulative_sizes
        for part, start, stop in zip(dataset.datasets, [0, *stops], stops, strict=False):
            yield from _sources(part, indices[(start <= indices) & (indices < stop)] - start, depth - 1)
    elif depth and len(wrapped) == 1:  # such as a class that adds a transform to a subset
        yield from _sources(wrapped[0], indices, depth - 1)
    else:
        yield Source(dataset, indices)


def row_keys(source: Source, most: int) -> list[str]:
    """Return a digest of what is stored for each sample, or for `most` samples that are spread over the source."""
    columns = [
        column
        for column in stored_columns(source.dataset, with_frames=True)
        if len(column) == sized_len(source.dataset) and not _is_sparse(column)
    ]
    indices, keys = source.indices[spread(len(source.indices), most)].tolist(), list[str | None]()
    for start in range(0, len(indices), _ROWS_AT_ONCE):
        chosen = indices[start : start + _ROWS_AT_ONCE]
        keys += map(digest, zip(*(_rows(column, chosen) for column in columns), strict=True))
    return list(filter(None, keys))


def _is_sparse(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and column.layout is not torch.strided


def _rows(column: Any, indices: Sequence[int]) -> list[Any]:
    if is_table(column):
        return stored_rows(column, indices)
    if is_frame(column):
        return frame_rows(column, indices)
    if isinstance(column, np.ndarray) and (column.ndim == 1 or column.dtype == object):
        return column[list(indices)].tolist()
    return [column[index] for index in indices]
