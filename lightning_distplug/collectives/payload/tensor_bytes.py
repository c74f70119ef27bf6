"""Turn tensors and arrays into bytes, and back. Moving bytes lets every backend carry every dtype."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.payload.subclasses import is_pending, is_wrapper, plain

Bytes = bytes | bytearray | memoryview

_TORCH_READABLE = {np.dtype(code) for code in "?bBhHiIlLefdFD"}
_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name) for name in ("bool", "uint8", "int32", "int64", "float32", "float64")
}
_Memory = ctypes.c_char * sys.maxsize


def with_memory(tensor: Tensor) -> Tensor:
    """Autograd gives some gradients, such as that of `sgn`, as zeros that have no memory. Their clones have some."""
    starts_at_null = tensor.layout is torch.strided and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
    return tensor.clone() if starts_at_null else tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes in one dimension: a view if it is contiguous, else a copy."""
    tensor = with_memory(tensor)
    if tensor.dtype is torch.uint8 and tensor.stride() == (1,):
        return tensor
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element counts as contiguous at any stride, and `view` wants a stride of 1.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def host_bytes(tensor: Tensor) -> memoryview:
    """Return the tensor's bytes on the host: a view if it is contiguous and on the CPU, else a copy."""
    tensor = with_memory(tensor)
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = as_bytes(tensor).cpu()
    # By address, because `numpy()` forbids resizing the caller's tensor ever after.
    memory: Any = _Memory.from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")[: tensor.nbytes]


def row_bytes(tensor: Tensor) -> int:
    return tensor.shape[1:].numel() * tensor.itemsize


def from_buffer(buffer: Bytes) -> Tensor:
    """Wrap a buffer that is not empty. Torch wants it writable, so `bytes` are copied."""
    return torch.frombuffer(bytearray(buffer) if isinstance(buffer, bytes) else buffer, dtype=torch.uint8)


def wrap_bytes(content: bytearray, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Return a tensor that takes over `content`."""
    if dtype in _NUMPY_DTYPES:  # for a small tensor, each torch operation saved counts
        return torch.from_numpy(np.ndarray(shape, _NUMPY_DTYPES[dtype], content))
    return from_buffer(content).view(dtype).view(shape).detach()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Return an array that nobody changes afterwards as a tensor on `device`, without waiting for the device."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def is_numeric_array(value: Any) -> bool:
    is_array = isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, np.ma.MaskedArray)
    return is_array and value.dtype in _TORCH_READABLE


def as_dense_tensor(value: Any, path: str) -> Tensor:
    """Return a numeric array or a tensor as a plain tensor, or say why it has no bytes to send."""
    if not isinstance(value, Tensor):
        return torch.from_numpy(np.require(value, requirements=["C", "W", "E"]))
    if not is_dense(value):
        raise TypeError(f"{path} is a sparse, nested, quantized or meta tensor. Make it dense, or put it in a list.")
    value = value.clone() if is_pending(value) else value
    if type(value) is not Tensor and is_wrapper(value):
        advice = "its `full_tensor()` or `to_local()`" if hasattr(value, "full_tensor") else "the ones inside it"
        raise TypeError(f"{path} is a {type(value).__name__}, which wraps other tensors. Pass {advice}.")
    return plain(value)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
