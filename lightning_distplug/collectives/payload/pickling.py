"""Pickle objects for other ranks."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.payload.subclasses import is_pending, is_wrapper, metadata_of, plain, with_metadata
from lightning_distplug.collectives.payload.tensor_bytes import host_bytes, is_dense


def pickled(value: Any, path: str, *, refuse_gradients: bool = False) -> memoryview:
    """Pickle `value`, or say which leaf cannot be."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    try:
        pickler.dump(value)
    except Exception as error:
        raise TypeError(f"{path} cannot be pickled ({error}). Send plain data in its place.") from error
    if refuse_gradients and pickler.met_gradient:
        raise ValueError(f"{path} holds a tensor that needs a gradient, which a pickle loses. Put it in a tuple.")
    return file.getbuffer()


class _Pickler(pickle.Pickler):
    """Sends a tensor's own elements, where torch would send its whole storage and the sender's GPU index."""

    met_gradient = False

    def reducer_override(self, value: Any) -> Any:
        value = value.clone() if is_pending(value) else value
        if isinstance(value, Tensor) and (not is_dense(value) or is_wrapper(value)):
            self.met_gradient |= value.requires_grad
        elif (metadata := metadata_of(value)) is not None:  # numpy would lose the attributes
            return with_metadata, (plain(value), metadata)
        elif isinstance(value, torch.nn.Parameter):
            self.met_gradient |= value.requires_grad
            return torch.nn.Parameter, (value.detach(), value.requires_grad)
        elif isinstance(value, Tensor):
            self.met_gradient |= value.requires_grad
            return _unpickle_tensor, (bytes(host_bytes(value)), value.dtype, tuple(value.shape), value.device.type)
        elif type(value) is np.memmap:
            return np.asarray, (plain(value),)
        return NotImplemented


def _unpickle_tensor(content: bytes, dtype: torch.dtype, shape: tuple[int, ...], device_type: str) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=CPU)
    host_bytes(tensor)[:] = content
    return tensor.to(device_type, non_blocking=True)
