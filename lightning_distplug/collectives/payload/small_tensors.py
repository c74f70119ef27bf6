"""View CPU tensors through numpy. For a small tensor, each torch operation saved counts for more than its copy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name) for name in ("bool", "uint8", "int32", "int64", "float32", "float64")
}


def as_array(tensor: Tensor) -> np.ndarray | None:
    """Return the tensor as an array, if that takes one operation."""
    is_plain = tensor.dtype in _NUMPY_DTYPES and tensor.is_cpu and not (tensor.requires_grad or tensor.is_neg())
    return tensor.numpy() if is_plain else None


def as_tensor(content: bytearray, dtype: torch.dtype, shape: Sequence[int]) -> Tensor | None:
    """Return a tensor that takes over `content`, if that takes one operation."""
    return torch.from_numpy(np.ndarray(shape, _NUMPY_DTYPES[dtype], content)) if dtype in _NUMPY_DTYPES else None
