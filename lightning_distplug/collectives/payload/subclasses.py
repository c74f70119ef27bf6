"""A subclass of tensor or array travels as a plain one, with its class and attributes beside it."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn


class WatchedTensor(Tensor):
    """A subclass of ours that only looks at what is done with it. It is sent and stored as a plain tensor."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)  # a user's file must load without this class


# A parameter is plain once it is joined or indexed, and so is a memory map. A masked array is pickled whole.
_PLAIN = (WatchedTensor, nn.Parameter, np.memmap, np.ma.MaskedArray)


class Metadata(NamedTuple):
    cls: type
    attributes: dict[str, Any]
    samples: int | None  # how many the attributes were collated from; `None` if the class does not say


def metadata_of(value: Any) -> Metadata | None:
    """Return what `value` has beyond the elements of a plain tensor or array."""
    if type(value) in (Tensor, np.ndarray) or not isinstance(value, (Tensor, np.ndarray)) or isinstance(value, _PLAIN):
        return None
    if isinstance(value, Tensor) and is_wrapper(value):
        return None
    return Metadata(type(value), getattr(value, "__dict__", {}), _collated_samples(value))


def is_wrapper(tensor: Tensor) -> bool:
    """Say whether `tensor` keeps its elements somewhere else, as a DTensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_pending(value: Any) -> bool:
    """Say whether `value` is a functional collective's result, whose module takes long to import.

    Its `clone` waits for it, and is plain. Its own `wait` would lose the gradient.
    """
    return type(value).__name__ == "AsyncCollectiveTensor"


def plain(value: Any) -> Any:
    """Return a view of a tensor or array without its metadata."""
    if isinstance(value, Tensor):
        return value if type(value) is Tensor else value.as_subclass(Tensor)
    return value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)


def with_metadata(value: Any, metadata: Metadata | None) -> Any:
    """Undo `plain`. The result takes over the attributes."""
    if metadata is None:
        return value
    result = value.as_subclass(metadata.cls) if isinstance(value, Tensor) else value.view(metadata.cls)
    if metadata.attributes:
        vars(result).update(metadata.attributes)
    return result


def _collated_samples(value: Any) -> int | None:
    """MONAI's `MetaTensor` says whether it is a batch, and then has an affine for each sample."""
    if not hasattr(value, "is_batch") or not hasattr(value, "affine"):
        return None
    return len(value.affine) if value.is_batch and value.affine.ndim == 3 else 0
