"""Arrays that torch cannot view: of text, objects, dates or records, or with a mask. They travel as pickles."""

from collections.abc import Sequence

import numpy as np


def dtype_name(array: np.ndarray) -> str:
    """Name what ranks must agree on. The width of a text dtype follows its longest string, so it may differ."""
    name = array.dtype.type.__name__ if array.dtype.kind in "SU" else str(array.dtype)
    return f"masked {name}" if isinstance(array, np.ma.MaskedArray) else name


def concatenated(arrays: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    first = arrays[0]
    if isinstance(first, np.ma.MaskedArray):
        masked = np.ma.concatenate(arrays, axis)
        masked.fill_value = first.fill_value
        return masked
    # Numpy would make the byte order native, and take the padding out of records.
    return np.concatenate(arrays, axis, dtype=None if first.dtype.kind in "SU" else first.dtype)
