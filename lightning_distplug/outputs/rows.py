"""Choose rows of a list, an array or a tensor."""

from typing import Any

import numpy as np
import torch

# Indexing does not take these in every version of torch.
_SAME_WIDTH = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, list | tuple):
        return [values[row] for row in rows.tolist()]
    if len(rows) and (np.diff(rows) == 1).all():
        return values[rows[0] : rows[-1] + 1]
    if isinstance(values, torch.Tensor) and (words := _words_for(values.dtype)):
        return values.view(words)[rows].view(values.dtype)
    return values[rows]


def _words_for(dtype: torch.dtype) -> torch.dtype | None:
    return torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else _SAME_WIDTH.get(dtype)
