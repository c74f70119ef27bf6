"""Copies that share nothing with the caller's data."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.payload.containers import open_container, refilled
from lightning_distplug.collectives.payload.deep_copy import ATOMS, copy_tensor, deep_copy
from lightning_distplug.collectives.payload.subclasses import metadata_of, plain, with_metadata


def moved(value: Any, device: torch.device | None, path: str = "the data") -> Any:
    """Return a deep copy of `value`, with its tensors detached and on `device`; `None` leaves them where they are."""
    try:
        try:
            return _copied(value, device)
        except (RecursionError, TypeError):  # a cycle, or a container that only its own class can copy
            return deep_copy(value, device)
    except Exception as error:
        raise TypeError(f"{path} cannot be copied ({error}). Use plain data in its place.") from error


def _copied(value: Any, device: torch.device | None) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is list or kind is tuple:
        return kind(value if ATOMS.issuperset(map(type, value)) else [_copied(each, device) for each in value])
    if kind is dict:
        return {key: _copied(each, device) for key, each in value.items()}
    if isinstance(value, Tensor):
        return copy_tensor(value, device)
    if (metadata := metadata_of(value)) is not None:
        attributes = _copied(metadata.attributes, None)
        return with_metadata(_copied(plain(value), device), metadata._replace(attributes=attributes))
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return np.array(value) if kind is np.memmap else copy.deepcopy(value)
    if (opened := open_container(value)) is not None:
        return refilled(value, [_copied(child, device) for _, child in opened[1]])
    return deep_copy(value, device)
