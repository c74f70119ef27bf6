"""A step's outputs as a table with a row for each sample, and back. Each leaf is a column, of one of these kinds:

stacked      a tensor or array whose first dimension is the samples; a scalar stands in its batch's first row
rows         a list with an entry for each sample
per batch    any other value, which stands in its batch's first row
always None  has no column
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_distplug.outputs.lists import (
    AMBIGUOUS,
    TAKEN_FOR_SAMPLES,
    Reading,
    count_rows,
    has_rows,
    is_rows,
    read_list,
)
from lightning_distplug.outputs.parquet import arrays
from lightning_distplug.outputs.parquet.forms import (
    DENSE,
    RECORDS,
    UNKNOWN,
    Form,
    array_form,
    build_record,
    child_of,
    form_of,
    open_record,
    path_to,
    refuse_attributes,
)
from lightning_distplug.outputs.rows import take

ROOT = "outputs"
INDEX = "index"
_TAKEN = (INDEX, "dataloader_idx", "stage", "epoch", "step")  # readers make columns of the subfolders' names


class Step:
    """One step's outputs, taken apart.

    Args:
        output: What the step returned.
        samples: How many the batch had, if that is known.
        is_short: Whether the loader's other batches have more.
        known: The form of earlier steps.
    """

    def __init__(self, output: Any, samples: int | None, is_short: bool, known: Form) -> None:
        self._samples, self._is_short = samples, is_short
        self.leaves: dict[str, Any] = {}
        self.form = self._form_of(output, ROOT, known)
        self.row_counts = {path: count_rows(leaf) for path, leaf in self.leaves.items() if has_rows(leaf)}

    def _form_of(self, node: Any, path: str, known: Form) -> Form:
        if node is None:
            return Form("always None")
        if isinstance(node, list) and self._is_parts(node, path, known):
            form = Form("parts", None, tuple(range(len(node))))
        elif not (is_rows(node) or isinstance(node, torch.Size)) and (opened := open_record(node, path)):
            form = opened[0]
        else:
            node = list(node.unbind()) if isinstance(node, Tensor) and node.is_nested else node
            self.leaves[path] = node
            return _leaf_form(node, path)
        before = dict(zip(known.keys, known.children, strict=False))
        children = (
            self._form_of(child_of(node, form, key), path_to(form.kind, path, key), before.get(key, UNKNOWN))
            for key in form.keys
        )
        return form._replace(children=tuple(children))

    def _is_parts(self, entries: list[Any], path: str, known: Form) -> bool:
        reading = Reading.ROWS if known.kind == "rows" else read_list(entries, self._samples)
        if reading is Reading.EITHER and known == UNKNOWN and not self._is_short:
            raise ValueError(f"{path} {AMBIGUOUS}")
        if reading is Reading.RATHER_ROWS and known == UNKNOWN:
            rank_zero_warn(f"WriteOutputs: {path} {TAKEN_FOR_SAMPLES}")
        return known.kind == "parts" if reading is Reading.RATHER_ROWS else reading is not Reading.ROWS


def _leaf_form(leaf: Any, path: str) -> Form:
    if is_rows(leaf):
        refuse_attributes(leaf, path)
        return Form("rows", children=(form_of(leaf, f"{path}[*]"),))
    if isinstance(leaf, (np.number, np.bool_)):
        leaf = np.asarray(leaf)
    if isinstance(leaf, (Tensor, np.ndarray)):
        form = array_form(leaf, max(leaf.ndim - 1, 0), path)
        if leaf.ndim or (form.kind in DENSE and not arrays.is_timestamp(form)):
            return Form("stacked", children=(form,))
    return Form("per batch", children=(form_of([leaf], path),))


class _Column(NamedTuple):
    name: str
    path: str
    kind: str
    form: Form  # of one value


class Layout:
    """The columns that outputs of one form have."""

    def __init__(self, form: Form) -> None:
        self.form = form
        found, names, taken = list(_leaves(form, ROOT, ())), {}, set(_TAKEN)
        for path, keys, _ in sorted(found, key=lambda leaf: leaf[0]):
            name = "_".join(map(str, keys if keys and isinstance(keys[0], str) else ("output", *keys)))
            while not name or name.lower() in taken:
                name = f"output_{name}"
            names[path] = name
            taken.add(name.lower())
        self._columns = [_Column(names[path], path, leaf.kind, leaf.children[0]) for path, _, leaf in found]
        self.schema = pa.schema([(INDEX, pa.int64()), *((c.name, arrays.arrow_type(c.form)) for c in self._columns)])

    def encode(self, step: Step, rows: np.ndarray, indices: np.ndarray) -> tuple[pa.Table, arrays.EmptyShapes]:
        """Return the step's `rows`, which are in rising order, under the sample numbers `indices`."""
        empty: arrays.EmptyShapes = {}
        columns = [pa.array(indices, pa.int64())]
        for _, path, kind, form in self._columns:
            leaf = step.leaves[path]
            if path not in step.row_counts:
                column = arrays.spread(arrays.encode([leaf], form, path, empty), np.arange(len(rows)) == 0)
            elif kind == "stacked":
                column = arrays.encode_stacked(take(leaf, rows), form, path, empty)
            else:
                column = arrays.encode(take(leaf, rows), form, path, empty)
            columns.append(column)
        return pa.Table.from_arrays(columns, schema=self.schema), empty

    def decode(self, batch: pa.RecordBatch, empty: arrays.ShapeSupply) -> Iterator[tuple[str, np.ndarray, Any]]:
        """Yield each leaf's path, which of the rows have a value, and these values."""
        for name, path, kind, form in self._columns:
            column, present = batch.column(name), np.arange(len(batch))
            # A null stands beside a batch's one value, except among the rows of an array of times, where it is NaT.
            is_filled_up = kind == "stacked" and form.kind in DENSE and not arrays.is_timestamp(form)
            if column.null_count and (kind == "per batch" or is_filled_up):
                column, present = column.drop_null(), present[column.is_valid().to_numpy(zero_copy_only=False)]
            if len(present):
                decode = arrays.decode_stacked if kind == "stacked" else arrays.decode
                yield path, present, decode(column, form, path, empty)


def _leaves(form: Form, path: str, keys: tuple[Any, ...]) -> Iterator[tuple[str, tuple[Any, ...], Form]]:
    if form.kind in RECORDS:
        for key, at, child in form.entries(path):
            yield from _leaves(child, at, (*keys, key))
    elif form.children:
        yield path, keys, form


def rebuild(form: Form, leaves: dict[str, Any], path: str = ROOT) -> Any:
    if form.kind not in RECORDS:
        return leaves.get(path)
    return build_record(form, [rebuild(child, leaves, at) for _, at, child in form.entries(path)])


def concatenate(pieces: Sequence[Any]) -> Any:
    """Join decoded values: into one tensor or array if all rows have one shape, and else into a list."""
    if any(isinstance(piece, list) for piece in pieces) or len({tuple(piece.shape[1:]) for piece in pieces}) > 1:
        return list(itertools.chain.from_iterable(pieces))
    return torch.cat(list(pieces)) if isinstance(pieces[0], Tensor) else np.concatenate(pieces)
