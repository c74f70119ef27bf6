"""Digest large data, such as a dataset or a model's weights, from a few entries that are spread over it.

Output folders store these digests, so the value for any given data must never change. To compare the batches that
ranks have loaded, use `fingerprint.py`, which reads every sample and ignores their order.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset

from lightning_distplug.adapters.datasets import is_table, stored_rows
from lightning_distplug.adapters.pandas import is_frame
from lightning_distplug.compat.sharded import whole

_ENTRIES = 16
_ELEMENTS = 256

# The training steps in which weights are digested, which makes the host wait. A warm-up's first step may change none.
DIGESTED_STEPS = 0, 1, 2, 10, 100


def digest(data: Any) -> str | None:
    """Digest tensors, arrays, text and numbers, also in lists and dicts. Return `None` if `data` holds none."""
    parts = list(_sampled(data, 6))
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest() if parts else None


def dataset_digest(dataset: Any) -> str | None:
    """Digest what a dataset stores for each sample. Loading one could open files, which forked workers would share."""
    columns = stored_columns(dataset, with_frames=False)
    return digest([stored_rows(each, spread(len(each), _ENTRIES)) if is_table(each) else each for each in columns])


def weights_digest(module: nn.Module) -> str | None:
    """Digest some elements of each parameter and buffer. If any is sharded, all ranks must call this."""
    return digest("".join(filter(None, tensor_digests(module, whole).values())))


def tensor_digests(module: nn.Module, read: Callable[[Tensor], Tensor] = lambda data: data) -> dict[str, str | None]:
    """Digest each parameter and buffer, by name. A sharded one is left out, unless `read` makes it whole."""
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    tensors = ((name, read(tensor.data)) for name, tensor in named if not is_lazy(tensor))
    return {name: digest(each) for name, each in tensors if type(each) is Tensor and not each.is_quantized}


def stored_columns(dataset: Any, with_frames: bool, depth: int = 4) -> Iterator[Any]:
    """Yield the lists, arrays and tables in which a dataset, or one inside it, has an entry for each sample."""
    if is_table(dataset) or _length(dataset, with_frames) is not None:
        yield dataset
    elif depth and hasattr(dataset, "__dict__") and hasattr(dataset, "__len__"):
        for attribute in vars(dataset).values():
            is_group = isinstance(attribute, (list, tuple)) and len(attribute) != len(dataset)
            for value in attribute[:_ENTRIES] if is_group else [attribute]:
                if isinstance(value, Dataset) or is_table(value) or _length(value, with_frames) == len(dataset):
                    yield from stored_columns(value, with_frames, depth - 1)


def _length(value: Any, with_frames: bool) -> int | None:
    if isinstance(value, (Tensor, np.ndarray)):
        return value.shape[0] if value.ndim else None
    return len(value) if isinstance(value, (list, tuple, range)) or (with_frames and is_frame(value)) else None


def _sampled(node: Any, depth: int) -> Iterator[Any]:
    if isinstance(node, (str, bytes, int, float)):
        yield node
    elif isinstance(node, Tensor):
        if node.layout is torch.strided and not (node.is_nested or node.is_meta):
            yield torch.atleast_1d(node)[_spread_over(node.shape)].tolist()
    elif isinstance(node, np.ndarray):
        if node.dtype != object:
            yield np.atleast_1d(node)[_spread_over(node.shape)].tolist()
    elif depth and isinstance(node, (list, tuple, range)):
        for index in spread(len(node), _ENTRIES):
            yield from _sampled(node[index], depth - 1)
    elif depth and (isinstance(node, Mapping) or hasattr(node, "num_graphs")):  # a dict, or a batch of PyG
        fields = node if isinstance(node, Mapping) else node.to_dict()
        for key in itertools.islice(sorted(fields, key=str), 4 * _ENTRIES):
            yield from _sampled(fields[key], depth - 1)


def spread(length: int, count: int) -> list[int]:
    """Return at most `count` indices, evenly spaced from the first to the last."""
    return np.linspace(0, length - 1, min(length, count), dtype=np.int64).tolist()


@functools.lru_cache(256)
def _spread_over(shape: tuple[int, ...]) -> tuple[Any, ...]:
    flat = np.array(spread(int(np.prod(shape)), _ELEMENTS), np.int64)
    return tuple(map(np.array, np.unravel_index(flat, shape or (1,))))
