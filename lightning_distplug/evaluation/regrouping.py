"""Turn what the steps returned for batches of like lengths into one device's batches."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.payload.tree import Tree

_ARRAYS = Tensor, np.ndarray


def in_dataset_order(outputs: list[Any], samples: Sequence[Sequence[int]], batch_size: int) -> list[Any]:
    """`samples` has the dataset's indices for each of `outputs`.

    >>> in_dataset_order([{"text": ["c", "a"]}, {"text": ["b"]}], [[2, 0], [1]], 2)
    [{'text': ['a', 'b']}, {'text': ['c']}]
    """
    order = np.argsort(list(itertools.chain(*samples)), kind="stable")
    batches = [order[start : start + batch_size].tolist() for start in range(0, len(order), batch_size)]
    return _regrouped("a prediction", outputs, list(map(len, samples)), batches) if outputs else []


def _regrouped(path: str, nodes: Sequence[Any], sizes: list[int], batches: list[list[int]]) -> list[Any]:
    first = nodes[0]
    if all(node is None for node in nodes):
        return [None] * len(batches)
    if all(map(_has_rows, nodes, sizes)) and len({node.shape[1:] for node in nodes}) == 1:
        rows: Any = torch.cat(list(nodes)) if isinstance(first, Tensor) else np.concatenate(nodes)
        return [rows[batch] for batch in batches]
    if all(type(node) in (list, tuple) for node in nodes):
        are_parts = all(_has_rows(entry, size) for node, size in zip(nodes, sizes, strict=True) for entry in node)
        if list(map(len, nodes)) == sizes and not (are_parts and len(set(sizes)) == 1):
            rows = list(itertools.chain(*nodes))
            return [type(first)(rows[at] for at in batch) for batch in batches]
        if len(set(map(len, nodes))) == 1:
            parts = [
                _regrouped(f"{path}[{at}]", each, sizes, batches) for at, each in enumerate(zip(*nodes, strict=True))
            ]
            return [type(first)(part[at] for part in parts) for at in range(len(batches))]
    trees = [Tree(node, path, lambda each: type(each) in (list, tuple) or isinstance(each, _ARRAYS)) for node in nodes]
    if path in trees[0].leaves or any(tree.leaves.keys() != trees[0].leaves.keys() for tree in trees):
        raise ValueError(
            f"exact_predict: {path} does not have a row of one shape for each sample, so the batches that "
            "`with_lengths` has made cannot be put back in order. Return a list with an entry for each sample."
        )
    columns = {key: _regrouped(key, [tree.leaves[key] for tree in trees], sizes, batches) for key in trees[0].leaves}
    return [trees[0].rebuild({key: column[at] for key, column in columns.items()}) for at in range(len(batches))]


def _has_rows(node: Any, size: int) -> bool:
    return isinstance(node, _ARRAYS) and node.shape[:1] == (size,)
