"""Join and reorder the attributes of a tensor or array subclass. Nothing is guessed, and nothing is dropped."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, require_same
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.payload.subclasses import Metadata
from lightning_distplug.collectives.payload.tree import Tree

_FIX = "Pass its plain data, as `as_subclass(torch.Tensor)` or `np.asarray` gives it, or a list of samples."


def joined_metadata(subject: str, by_rank: Mapping[int, Metadata | None], along_samples: bool) -> Metadata | None:
    """Join the attributes that have an entry for each sample. The others must be the same on all ranks."""
    classes = {rank: f"a {each.cls.__name__}" if each else "plain" for rank, each in by_rank.items()}
    require_same(subject, classes, _FIX)
    parts = [each for each in by_rank.values() if each is not None]
    if not parts:
        return None
    trees = list(map(_entries, parts))
    joined = {}
    for path in dict.fromkeys(itertools.chain.from_iterable(tree.leaves for tree in trees)):
        values = [tree.leaves[path] for tree in trees if path in tree.leaves]
        is_per_sample = along_samples and all(map(_has_length, values, (part.samples for part in parts)))
        if len(values) == len(trees) and is_per_sample and len(set(map(_form, values))) == 1:
            joined[path] = _concatenated(values)
        elif len(values) == len(trees) and all(_same(values[0], value) for value in values[1:]):
            joined[path] = values[0]
        else:
            raise CollectiveError(f"{subject} is a {parts[0].cls.__name__} whose {path} differs between ranks. {_FIX}")
    return Metadata(parts[0].cls, trees[0].rebuild(joined), sum(part.samples or 0 for part in parts))


def shuffled_metadata(
    subject: str, by_rank: Mapping[int, Metadata | None], sizes: Sequence[int], rows: Sequence[int]
) -> Metadata | None:
    """Return the metadata of these `rows` of the global batch, in which the ranks have `sizes` rows."""
    parts = [(part, size) for part, size in zip(by_rank.values(), sizes, strict=True) if part is not None]
    is_batch = all(part.samples == size for part, size in parts)
    if (whole := joined_metadata(subject, by_rank, is_batch)) is None:
        return None
    tree = _entries(whole)
    for path, value in tree.leaves.items():
        if all(part.samples is None and size > 1 and _has_length(value, size) for part, size in parts):
            raise CollectiveError(f"{subject} is a {whole.cls.__name__} whose {path} may be for each sample. {_FIX}")
    picked = {
        path: _picked(value, rows) if is_batch and _has_length(value, whole.samples) else value
        for path, value in tree.leaves.items()
    }
    return whole._replace(attributes=tree.rebuild(picked))


def _entries(metadata: Metadata) -> Tree:
    return Tree(metadata.attributes, "__dict__", _is_entry)


def _is_entry(node: Any) -> bool:
    """Collating turns samples' lists inside out, into a list of tensors or of tuples of strings."""
    if isinstance(node, list):
        return not node or not all(isinstance(each, (Tensor, tuple)) for each in node)
    return isinstance(node, tuple) and all(isinstance(each, str) for each in node)


def _has_length(value: Any, length: int | None) -> bool:
    has_rows = value.ndim > 0 if isinstance(value, (Tensor, np.ndarray)) else type(value) in (list, tuple)
    return bool(length) and has_rows and len(value) == length


def _form(value: Any) -> Any:
    return type(value), getattr(value, "shape", ())[1:]


def _concatenated(values: list[Any]) -> Any:
    if isinstance(values[0], (Tensor, np.ndarray)):
        return torch.cat(values) if isinstance(values[0], Tensor) else np.concatenate(values)
    return type(values[0])(itertools.chain.from_iterable(values))


def _picked(value: Any, rows: Sequence[int]) -> Any:
    return value[list(rows)] if isinstance(value, (Tensor, np.ndarray)) else type(value)(value[row] for row in rows)


def _same(first: Any, second: Any) -> bool:
    if pickled(first, "an attribute") == pickled(second, "an attribute"):
        return True
    try:
        return (first == second) is True
    except (ValueError, RuntimeError):  # they hold arrays
        return False
