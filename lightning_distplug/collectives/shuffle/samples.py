"""Find the samples in a collated batch, and describe each kind of leaf as rows that a shuffle can move."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import Fact, array_fact
from lightning_distplug.collectives.payload.containers import refilled
from lightning_distplug.collectives.payload.object_arrays import concatenated, dtype_name
from lightning_distplug.collectives.payload.subclasses import metadata_of, plain
from lightning_distplug.collectives.payload.tensor_bytes import as_dense_tensor, is_numeric_array, upload
from lightning_distplug.collectives.payload.tree import Tree, open_container
from lightning_distplug.collectives.voxels import Voxels

_SHARED = Fact("one value for the whole batch")


class Leaf:
    """One entry a sample in `objects`, one row a sample in each of `tensors`, or both.

    If `ragged`, `objects` are the samples' lengths, and the tensors hold their points end to end.
    """

    kind: str
    count: int
    objects: list[Any] | None = None
    ragged = False

    def __init__(self, value: Any) -> None:
        self.value = value
        self.tensors: dict[str, Tensor] = {}

    def fact(self) -> Fact:
        return Fact(self.kind)

    def rebuild(self, objects: list[Any], tensors: list[Tensor]) -> Any:
        raise NotImplementedError


class _Dense(Leaf):
    def __init__(self, path: str, value: Any) -> None:
        super().__init__(value)
        self.kind = "a tensor" if isinstance(value, Tensor) else "an array"
        self.tensors[path] = as_dense_tensor(value, path)
        self.count = value.shape[0]

    def rebuild(self, objects: list[Any], tensors: list[Tensor]) -> Any:
        if not isinstance(self.value, Tensor):
            return tensors[0].numpy()
        (source,) = self.tensors.values()
        if source.ndim == 4 and not source.is_contiguous() and source.is_contiguous(memory_format=torch.channels_last):
            return tensors[0].contiguous(memory_format=torch.channels_last)
        return tensors[0]


class _Objects(Leaf):
    kind = "a list of samples"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.objects, self.count = list(value), len(value)

    def rebuild(self, objects: list[Any], tensors: list[Tensor]) -> Any:
        return refilled(self.value, objects)


class _ObjectArray(Leaf):
    kind = "an array of objects"

    def __init__(self, value: np.ndarray) -> None:
        super().__init__(plain(value))
        # Slices keep the dtype, the mask and the other dimensions, which single elements would not.
        self.objects, self.count = [self.value[row : row + 1] for row in range(len(value))], len(value)

    def fact(self) -> Fact:
        return array_fact(self.kind, dtype_name(self.value), self.value.shape)

    def rebuild(self, objects: list[Any], tensors: list[Tensor]) -> Any:
        return concatenated([self.value[:0], *objects])


class _Jagged(Leaf):
    kind, ragged = "a jagged tensor", True

    def __init__(self, path: str, value: Any) -> None:
        super().__init__(value)
        if isinstance(value.shape[1], int):
            raise ValueError(f"{path} is jagged in a later dimension. Transpose it so that dimension 1 is.")
        if value.lengths() is None:
            offsets = value.offsets().tolist()
            self.objects, points = np.diff(offsets).tolist(), value.values()[offsets[0] : offsets[-1]]
        else:  # a narrowed view, with gaps between its samples
            self.objects, points = value.lengths().tolist(), torch.cat(value.unbind())
        self.tensors[f"{path}.values()"], self.count = points, value.shape[0]

    def rebuild(self, objects: list[Any], tensors: list[Tensor]) -> Any:
        offsets = upload(np.cumsum([0, *objects]), tensors[0].device)
        shortest, longest = min(objects, default=0), max(objects, default=0)
        return torch.nested.nested_tensor_from_jagged(tensors[0], offsets, min_seqlen=shortest, max_seqlen=longest)


class _Sparse(Leaf):
    ragged = True

    def __init__(self, path: str, value: Voxels) -> None:
        super().__init__(value)
        coords, features, column = value.coords, value.features, value.batch_column
        if (
            coords.ndim != 2
            or not -coords.shape[1] <= column < coords.shape[1]
            or features.shape[:1] != coords.shape[:1]
        ):
            raise ValueError(
                f"{path} has coords of shape {tuple(coords.shape)}, features of shape {tuple(features.shape)} and "
                f"batch_column={column}. Give both a row for each point, and name a column of the coords."
            )
        samples = coords[:, column].detach().cpu()
        if ((samples < 0) | (samples.long() >= value.batch_size) | (samples != samples.long())).any():
            raise ValueError(
                f"{path}.coords[:, {column}] must hold whole sample numbers below batch_size={value.batch_size}. "
                "Check `batch_column` and `batch_size`."
            )
        if (samples[1:] < samples[:-1]).any():
            order = samples.argsort(stable=True).numpy()
            coords, features = coords[upload(order, coords.device)], features[upload(order, features.device)]
        self.kind, self.count = f"Voxels with batch_column={column % coords.shape[1]}", value.batch_size
        self.objects = samples.long().bincount(minlength=value.batch_size).tolist()
        self.tensors = {f"{path}.coords": coords, f"{path}.features": features}

    def rebuild(self, objects: list[Any], tensors: list[Tensor]) -> Any:
        coords, features = tensors
        coords = coords.clone() if coords.requires_grad else coords
        coords[:, self.value.batch_column] = upload(np.repeat(np.arange(self.count), objects), coords.device)
        return Voxels(coords, features, self.count, self.value.batch_column)


def _may_hold_samples(node: Any) -> bool:
    if isinstance(node, torch.Size):
        return False
    if isinstance(node, (Tensor, np.ndarray, Voxels, list, tuple)):
        return True
    opened = open_container(node)
    return opened is not None and any(_may_hold_samples(child) for _, child in opened[1])


def _is_leaf(node: Any) -> bool:
    if isinstance(node, list) or type(node) is tuple:
        return not any(map(_may_hold_samples, node))
    return isinstance(node, (Tensor, Voxels))


def _make_leaf(path: str, value: Any) -> Leaf | None:
    """Return `None` for a value that belongs to no sample, such as a flag or a temperature."""
    if isinstance(value, Voxels):
        return _Sparse(path, value)
    if isinstance(value, Tensor) and value.layout == torch.jagged:
        return _Jagged(path, value)
    if isinstance(value, (Tensor, np.ndarray)):
        if value.ndim == 0:
            return None
        return _Dense(path, value) if isinstance(value, Tensor) or is_numeric_array(value) else _ObjectArray(value)
    # Collating turns numbers into tensors, so a tuple of them is an option such as a size.
    if isinstance(value, torch.Size):
        return None
    if isinstance(value, tuple) and value and all(item is None or isinstance(item, numbers.Number) for item in value):
        return None
    return _Objects(value) if isinstance(value, (list, tuple)) else None


class Samples:
    """The per-sample leaves of a batch, by path and in an order that all ranks share."""

    def __init__(self, batch: Any, root: str) -> None:
        self.tree = Tree(batch, root, _is_leaf)
        self.tree.require_rebuildable()
        self.leaves: dict[str, Leaf] = {}
        self.tensors: dict[str, Tensor] = {}
        self.count, first, empty_lists = 0, root, {}
        for path in sorted(self.tree.leaves):
            if (leaf := _make_leaf(path, self.tree.leaves[path])) is None:
                continue
            if not leaf.count and isinstance(leaf, _Objects):
                empty_lists[path] = leaf
                continue
            if not self.leaves:
                self.count, first = leaf.count, path
            if leaf.count != self.count:
                raise ValueError(
                    f"{first} has {self.count} samples but {path} has {leaf.count}. "
                    "Give every tensor and list one entry for each sample, along its first dimension."
                )
            self.leaves[path] = leaf
            self.tensors.update(leaf.tensors)
        if not self.count:  # beside samples, an empty list is only an empty container
            self.leaves.update(empty_lists)
        if not self.leaves:
            raise ValueError(f"{root} holds no samples. Pass a tensor whose first dimension is the batch.")
        self.metadata = {path: each for path in self.leaves if (each := metadata_of(self.tree.leaves[path]))}

    def facts(self) -> dict[str, Fact]:
        facts = dict.fromkeys(self.tree.leaves, _SHARED)
        for path, kind in self.tree.kinds.items():
            facts[path] = Fact(kind)
        for path, leaf in self.leaves.items():
            if path not in leaf.tensors:
                facts[path] = leaf.fact()
            for name, tensor in leaf.tensors.items():
                facts[name] = array_fact(leaf.kind, tensor.dtype, tensor.shape)
        return facts
