"""One leaf of what a step returns, over all steps."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.group import name_ranks


def is_rows(node: Any) -> bool:
    """Lists are rows, and so is the tuple that a DataLoader collates strings into."""
    if type(node) is tuple:
        return len(node) > 0 and all(isinstance(each, str) for each in node)
    return isinstance(node, list)


@dataclass
class Summary:
    kinds: set[str] = field(default_factory=set)
    row_shapes: set[tuple[int, ...]] = field(default_factory=set)
    empty: Any = field(default_factory=list)  # what a rank without rows sends
    per_sample: bool = True  # each batch gave a row for each of its samples
    per_batch: bool = True  # each batch gave a single value
    holds_padding: bool = False  # a repeated sample is in some row that had to stay

    @classmethod
    def merge(cls, subject: str, summaries: Mapping[int, "Summary"]) -> "Summary":
        parts = list(summaries.values())
        merged = cls(
            set().union(*(part.kinds for part in parts)),
            set().union(*(part.row_shapes for part in parts)),
            max(parts, key=lambda part: len(part.kinds)).empty,
            all(part.per_sample for part in parts),
            all(part.per_batch for part in parts),
            any(part.holds_padding for part in parts),
        )
        if len(merged.kinds) > 1 and merged.kinds != {"None", "a single object"}:
            sides = (
                f"{kind} on {name_ranks(rank for rank, part in summaries.items() if kind in part.kinds)}"
                for kind in sorted(merged.kinds)
            )
            raise CollectiveError(f"{subject} is {' and '.join(sides)}. Return one type from every step.")
        return merged


class Column:
    def __init__(self) -> None:
        self.summary = Summary()
        self._chunks: list[tuple[Any, int]] = []  # each batch's rows, and its count of repeated samples

    @staticmethod
    def count_rows(value: Any) -> int:
        return len(value) if _has_rows(value) else 1

    def add(self, value: Any, samples: int | None, padding: int) -> None:
        if padding and padding == samples:
            return
        summary, rows = self.summary, _as_rows(value)
        if isinstance(rows, list):
            summary.kinds.add("None" if value is None else "a list" if _has_rows(value) else "a single object")
        elif rows.shape != (0,) or not summary.row_shapes:
            summary.empty = rows.new_empty(0) if isinstance(rows, Tensor) else np.empty(0, rows.dtype)
        if not isinstance(rows, list) and rows.shape != (0,):
            is_text = isinstance(rows, np.ndarray) and rows.dtype.kind in "SU"
            summary.kinds.add("a text array" if is_text else f"{type(rows).__name__} of {rows.dtype}")
            summary.row_shapes.add(tuple(rows.shape[1:]))
        summary.per_sample &= len(rows) == samples
        summary.per_batch &= not _has_rows(value)
        summary.holds_padding |= padding > 0
        self._chunks.append((rows, padding))

    def take(self, agreed: Summary) -> Any:
        """Return this rank's rows as one leaf for `gather`, and let go of them."""
        chunks = [
            rows[: len(rows) - padding] if padding and agreed.per_sample else rows for rows, padding in self._chunks
        ]
        chunks, self._chunks = [rows for rows in chunks if len(rows)], []
        if len(agreed.row_shapes) > 1:  # such as batches that were padded to different lengths
            return list(itertools.chain.from_iterable(chunks))
        if not chunks:
            return agreed.empty
        if isinstance(chunks[0], list):
            return list(itertools.chain.from_iterable(chunks))
        return torch.cat(chunks) if isinstance(chunks[0], Tensor) else np.concatenate(chunks)


def _has_rows(value: Any) -> bool:
    return is_rows(value) or (isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0)


def _as_rows(value: Any) -> Any:
    if isinstance(value, Tensor):
        return list(value.unbind()) if value.is_nested else torch.atleast_1d(value).as_subclass(Tensor)
    if isinstance(value, (np.ndarray, np.number, np.bool_)):
        return np.array(value, ndmin=1)
    return list(value) if is_rows(value) else [value]
