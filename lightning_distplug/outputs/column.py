"""One leaf of what a step returns, over all steps."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.group import CPU, name_ranks
from lightning_distplug.collectives.payload.containers import refilled
from lightning_distplug.collectives.payload.copies import moved
from lightning_distplug.collectives.payload.object_arrays import concatenated, dtype_name
from lightning_distplug.collectives.payload.subclasses import is_wrapper, metadata_of, plain
from lightning_distplug.collectives.payload.tensor_bytes import from_buffer, host_bytes, is_dense
from lightning_distplug.outputs.lists import AMBIGUOUS, TAKEN_FOR_SAMPLES, Reading, has_rows, is_rows, read_list
from lightning_distplug.outputs.subclass_rows import Label, labelled_rows


@dataclass
class Summary:
    kinds: set[str] = field(default_factory=set)
    row_shapes: set[tuple[int, ...]] = field(default_factory=set)
    empty: Any = field(default_factory=list)  # what a rank without rows sends
    per_sample: bool = True  # each batch gave a row for each of its samples
    per_batch: bool = True  # each batch gave a single value
    holds_padding: bool = False  # a repeated sample is in some row that had to stay
    readings: set[Reading] = field(default_factory=set)  # of each batch's list
    lengths: set[int] = field(default_factory=set)  # of the lists that may be parts
    is_subclass: bool = False

    @property
    def is_ragged(self) -> bool:
        """Such as batches that were padded to different lengths."""
        return len(self.row_shapes) > 1

    @property
    def is_parts(self) -> bool:
        return len(self.lengths) == 1 and Reading.ROWS not in self.readings and Reading.PARTS in self.readings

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
            set().union(*(part.readings for part in parts)),
            set().union(*(part.lengths for part in parts)),
            any(part.is_subclass for part in parts),
        )
        if merged.readings == {Reading.EITHER} and len(merged.lengths) == 1:
            raise CollectiveError(f"{subject} {AMBIGUOUS}")
        if merged.readings == {Reading.RATHER_ROWS} and len(merged.lengths) == 1:
            rank_zero_warn(f"{subject} {TAKEN_FOR_SAMPLES}")
        if len(merged.kinds) > 1 and merged.kinds != {"None", "a single object"}:
            sides = (
                f"{kind} on {name_ranks(rank for rank, part in summaries.items() if kind in part.kinds)}"
                for kind in sorted(merged.kinds)
            )
            raise CollectiveError(f"{subject} is {' and '.join(sides)}. Return one type from every step.")
        return merged


class Column:
    """Keeps a detached copy of each batch's rows, on the CPU."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.summary = Summary()
        # Tensors go into one buffer that grows in place: joining them at the end would hold them twice.
        self._tensor_bytes = bytearray()
        self._tensor_shapes: list[torch.Size] = []
        self._other_rows: list[Any] = []
        self._padding = 0  # repeated samples, which always come last
        self.counts: list[int] = []  # of each batch's rows
        self.labels: list[Label] = []  # of each batch, if it is of a subclass

    def add(self, value: Any, samples: int | None, padding: int, known_samples: int | None) -> None:
        summary, rows = self.summary, _as_rows(value, self._path)
        self.counts.append(len(rows))
        summary.readings.add(read_list(value, known_samples) if isinstance(value, list) else Reading.ROWS)
        if Reading.ROWS not in summary.readings:
            summary.lengths.add(len(value))
        summary.per_sample &= len(rows) == samples
        summary.per_batch &= not has_rows(value)
        summary.holds_padding |= padding > 0
        self._padding += padding
        if isinstance(rows, list):
            summary.kinds.add("None" if value is None else "a list" if has_rows(value) else "a single object")
            if isinstance(value, list) and type(value) is not list:
                summary.empty = refilled(value, [])
            self._other_rows.append(moved(rows, CPU, self._path))
            return
        if rows.shape == (0,) and summary.row_shapes:
            return
        is_tensor = isinstance(rows, Tensor)
        summary.empty = torch.empty(0, dtype=rows.dtype, device=CPU) if is_tensor else rows[:0].ravel().copy()
        if rows.shape == (0,):
            return
        if (metadata := metadata_of(value)) is not None:
            attributes = moved(metadata.attributes, CPU, self._path)
            self.labels.append(Label(metadata._replace(attributes=attributes), len(rows), padding))
            summary.is_subclass = True
        name = type(rows if metadata is None else value).__name__
        summary.kinds.add(f"{name} of {rows.dtype if is_tensor else dtype_name(rows)}")
        summary.row_shapes.add(tuple(rows.shape[1:]))
        if is_tensor:
            self._tensor_bytes += host_bytes(rows)
            self._tensor_shapes.append(rows.shape)
        else:
            self._other_rows.append(moved(rows, CPU, self._path))

    def lists(self) -> list[Any]:
        """Return each batch's list."""
        return self._other_rows

    def rows(self, agreed: Summary) -> Any:
        """Return this rank's rows as one leaf for `gather`."""
        rows: Any
        batches = self._other_rows
        if shapes := self._tensor_shapes:
            flat = from_buffer(self._tensor_bytes).view(agreed.empty.dtype) if self._tensor_bytes else agreed.empty
            if agreed.is_ragged:
                batches = list(map(Tensor.view, flat.split([shape.numel() for shape in shapes]), shapes))
        if agreed.is_ragged and self.labels:
            batches = list(map(labelled_rows, batches, self.labels))
        if agreed.is_ragged or not agreed.row_shapes:
            rows = list(itertools.chain.from_iterable(batches)) if agreed.kinds else agreed.empty
        elif shapes:
            rows = flat.view(sum(shape[0] for shape in shapes), *shapes[0][1:])
        else:
            rows = concatenated(batches) if batches else agreed.empty
        return rows[: -self._padding] if self._padding and agreed.per_sample else rows


def _as_rows(value: Any, path: str) -> Any:
    if isinstance(value, Tensor):
        if is_wrapper(value) and not value.is_nested:
            raise TypeError(f"{path} is a {type(value).__name__}, which keeps its elements elsewhere. Return those.")
        return torch.atleast_1d(plain(value)) if is_dense(value) else list(value.unbind())
    if isinstance(value, (np.ndarray, np.number, np.bool_)):
        return np.atleast_1d(plain(value))
    return list(value) if is_rows(value) else [value]
