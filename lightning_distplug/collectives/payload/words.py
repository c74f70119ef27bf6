"""Torch cannot index tensors of every dtype, but it can index the same memory viewed as integers."""

import torch

_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def word_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return an integer dtype as wide as `dtype`. An element of complex128 takes two of them."""
    return _BY_SIZE[dtype.itemsize]
