"""One leaf of what a step returns, over all steps."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.group import CPU, name_ranks
from lightning_distplug.collectives.payload.copies import moved
from lightning_distplug.collectives.payload.tensor_bytes import from_buffer, host_bytes, is_dense
from lightning_distplug.outputs.lists import AMBIGUOUS, Reading, has_rows, is_rows, read_list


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
        )
        if merged.readings == {Reading.EITHER} and len(merged.lengths) == 1:
            raise CollectiveError(f"{subject} {AMBIGUOUS}")
        if len(merged.kinds) > 1 and merged.kinds != {"None", "a single object"}:
            sides = (
                f"{kind} on {name_ranks(rank for rank, part in summaries.items() if kind in part.kinds)}"
                for kind in sorted(merged.kinds)
            )
            raise CollectiveError(f"{subject} is {' and '.join(sides)}. Return one type from every step.")
        return merged


class Column:
    """Keeps a detached copy of each batch's rows, on the CPU."""

    def __init__(self) -> None:
        self.summary = Summary()
        # Tensors go into one buffer that grows in place: joining them at the end would hold them twice.
        self._tensor_bytes = bytearray()
        self._tensor_shapes: list[torch.Size] = []
        self._other_rows: list[Any] = []
        self._padding = 0  # repeated samples, which always come last
        self.counts: list[int] = []  # of each batch's rows

    def add(self, value: Any, samples: int | None, padding: int, known_samples: int | None) -> None:
        summary, rows = self.summary, _as_rows(value)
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
            self._other_rows.append(moved(rows, CPU))
            return
        if rows.shape == (0,) and summary.row_shapes:
            return
        is_tensor = isinstance(rows, Tensor)
        summary.empty = torch.empty(0, dtype=rows.dtype, device=CPU) if is_tensor else np.empty(0, rows.dtype)
        if rows.shape == (0,):
            return
        is_text = not is_tensor and rows.dtype.kind in "SU"
        summary.kinds.add("a text array" if is_text else f"{type(rows).__name__} of {rows.dtype}")
        summary.row_shapes.add(tuple(rows.shape[1:]))
        if is_tensor:
            self._tensor_bytes += host_bytes(rows)
            self._tensor_shapes.append(rows.shape)
        else:
            self._other_rows.append(rows)

    def lists(self) -> list[Any]:
        """Return each batch's list."""
        return self._other_rows

    def rows(self, agreed: Summary) -> Any:
        """Return this rank's rows as one leaf for `gather`."""
        ragged = len(agreed.row_shapes) > 1  # such as batches that were padded to different lengths
        rows: Any
        if shapes := self._tensor_shapes:
            flat = from_buffer(self._tensor_bytes).view(agreed.empty.dtype) if self._tensor_bytes else agreed.empty
            if ragged:
                batches = zip(flat.split([shape.numel() for shape in shapes]), shapes, strict=True)
                rows = [row for batch, shape in batches for row in batch.view(shape)]
            else:
                rows = flat.view(sum(shape[0] for shape in shapes), *shapes[0][1:])
        elif ragged or not agreed.row_shapes:
            rows = list(itertools.chain.from_iterable(self._other_rows)) if agreed.kinds else agreed.empty
        else:
            rows = np.concatenate(self._other_rows) if self._other_rows else agreed.empty
        return rows[: -self._padding] if self._padding and agreed.per_sample else rows


def _as_rows(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.atleast_1d(value.as_subclass(Tensor)) if is_dense(value) else list(value.unbind())
    if isinstance(value, (np.ndarray, np.number, np.bool_)):
        return np.array(value, ndmin=1)
    return list(value) if is_rows(value) else [value]
