"""Allocate large results. On the CPU, the kernel's work on fresh pages can outweigh the transfer that fills them."""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 4 << 20  # from here, numpy asks the kernel for huge pages; torch never does
_REUSED_BYTES = 128 << 20

# Memory whose tensor is gone. A loop that gathers or shuffles in each step gets the same pages again.
freed: deque[np.ndarray] = deque(maxlen=2)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised tensor, as `torch.empty` does."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = _memory_for(size)
    lease = memory[:size]  # lives as long as the tensor's storage
    if size <= _REUSED_BYTES:
        weakref.finalize(lease, freed.append, memory)
    return torch.from_numpy(lease).view(dtype).view(shape).detach()


def _memory_for(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):  # another thread took the last one
        for _ in range(len(freed)):
            memory = freed.popleft()
            if size <= len(memory) <= size + size // 8:
                return memory
            freed.append(memory)
    return np.empty(size, np.uint8)
