"""Choose rows of a list, an array or a tensor."""

from typing import Any

import numpy as np
import torch

from lightning_distplug.collectives.payload.words import word_dtype


def take(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, list | tuple):
        return [values[row] for row in rows.tolist()]
    if len(rows) and (np.diff(rows) == 1).all():
        return values[rows[0] : rows[-1] + 1]
    if isinstance(values, torch.Tensor) and _may_lack_indexing(values.dtype):
        return values.view(word_dtype(values.dtype))[rows].view(values.dtype)
    return values[rows]


def _may_lack_indexing(dtype: torch.dtype) -> bool:
    """Some versions of torch cannot index the wider unsigned integers, or floats of one byte."""
    return dtype in (torch.uint16, torch.uint32, torch.uint64) or (dtype.is_floating_point and dtype.itemsize == 1)
