"""Values of one form as an Arrow array, and back.

A tensor is nested lists of any lengths, since a later batch may be padded to another length than the first.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
import torch
from torch import Tensor

from lightning_distplug.outputs.parquet.forms import (
    DENSE,
    RECORDS,
    Form,
    build_record,
    child_of,
    refusal,
    storage_dtype,
)

# Nested lists lose the sizes after a 0, as in (0, 4). So the footer lists such shapes in order, for each path.
EmptyShapes = dict[str, list[list[int]]]
ShapeSupply = Mapping[str, Iterator[list[int]]]

_PLAIN_TYPES = {
    "None": pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
    "bytes": pa.binary(),
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
}
_TIMESTAMPS = ("datetime64[ms]", "datetime64[us]", "datetime64[ns]")


def arrow_type(form: Form) -> pa.DataType:
    if form.kind in _PLAIN_TYPES:
        return _PLAIN_TYPES[form.kind]
    if form.kind in RECORDS:
        # Parquet has no struct without fields.
        fields = sorted((str(key), arrow_type(child)) for key, _, child in form.entries(""))
        return pa.struct(fields) if fields else pa.bool_()
    if form.kind == "list":
        return pa.list_(arrow_type(form.children[0]))
    nested = arrow_type(form.children[0]) if form.children else pa.from_numpy_dtype(_stored_dtype(form))
    for _ in range(form.detail[1] + _is_complex(form)):
        nested = pa.list_(nested)
    return nested


def encode(values: Sequence[Any], form: Form, path: str, empty: EmptyShapes) -> pa.Array:
    """Return a copy of `values` that shares no memory with them."""
    if form.kind in _PLAIN_TYPES:
        try:
            return pa.array(values, _PLAIN_TYPES[form.kind])
        except (OverflowError, ValueError) as error:
            raise refusal(path, f"a value out of range ({error})", "Return it as bytes.") from error
    present = [value for value in values if value is not None]
    if not present:
        return pa.nulls(len(values), arrow_type(form))
    if form.kind == "list":
        items = encode(list(itertools.chain.from_iterable(present)), form.children[0], f"{path}[*]", empty)
        array = _in_lists(items, np.fromiter(map(len, present), np.int64, len(present)))
    elif form.kind in RECORDS:
        fields = {
            str(key): encode([child_of(value, form, key) for value in present], child, at, empty)
            for key, at, child in form.entries(path)
        }
        names = sorted(fields)
        filler = pa.array([True] * len(present))
        array = pa.StructArray.from_arrays([fields[name] for name in names], names) if names else filler
    else:
        flat = np.concatenate([_on_host(value, form).ravel() for value in present])
        shapes = np.array([tuple(value.shape) for value in present], np.int64)
        array = _nested(flat, shapes, form, path, empty)
        if array.null_count:  # NaT, which as a null would be read as `None`
            array = pa.array(flat.view(np.int64)).view(array.type)
    return array if len(present) == len(values) else spread(array, np.array([each is not None for each in values]))


def encode_stacked(batch: Any, form: Form, path: str, empty: EmptyShapes) -> pa.Array:
    """`encode` for the rows of one tensor or array."""
    shapes = np.broadcast_to(np.array(batch.shape[1:], np.int64), (len(batch), batch.ndim - 1))
    return _nested(_on_host(batch, form).ravel(), shapes, form, path, empty)


def spread(array: pa.Array, present: np.ndarray) -> pa.Array:
    """Put the values where `present` is true, and nulls between them."""
    return array.take(pa.array(present.cumsum() - 1, mask=~present))


def decode(array: pa.Array, form: Form, path: str, empty: ShapeSupply) -> list[Any]:
    if form.kind in _PLAIN_TYPES:
        return array.to_pylist()
    present = array.drop_null()
    values: Any
    if form.kind == "list":
        items = iter(decode(present.flatten(), form.children[0], f"{path}[*]", empty))
        values = [list(itertools.islice(items, length)) for length in pc.list_value_length(present).to_pylist()]
    elif form.kind in RECORDS:
        fields = [decode(present.field(str(key)), child, at, empty) for key, at, child in form.entries(path)]
        values = [build_record(form, [field[row] for field in fields]) for row in range(len(present))]
    else:
        values = decode_stacked(present, form, path, empty)
        if not isinstance(values, list):
            values = list(values) if form.kind == "numpy scalar" else [values[row, ...] for row in range(len(values))]
    if not array.null_count:
        return values
    supply = iter(values)
    return [next(supply) if is_valid else None for is_valid in array.is_valid().to_pylist()]


def decode_stacked(array: pa.Array, form: Form, path: str, empty: ShapeSupply) -> Any:
    """Return the rows as one tensor or array, or as a list of them if their shapes differ."""
    rows, ndim = len(array), form.detail[1]
    shapes = np.zeros((rows, ndim), np.int64)
    firsts, filled = np.arange(rows), np.ones(rows, bool)  # each row's first list at this depth, if it has one
    for axis in range(ndim):
        lengths = pc.list_value_length(array).to_numpy()
        shapes[filled, axis] = lengths[firsts[filled]]
        firsts[filled] = (lengths.cumsum() - lengths)[firsts[filled]]
        filled &= shapes[:, axis] > 0
        array = array.flatten()
    for row in _hiding_sizes(shapes):
        shapes[row] = next(empty[path])
    flat = _from_stored(array.flatten() if _is_complex(form) else array, form, path, empty)
    if rows and (shapes == shapes[0]).all():
        return flat.reshape((rows, *shapes[0].tolist()))
    edges = itertools.pairwise([0, *shapes.prod(1).cumsum().tolist()])
    return [flat[start:stop].reshape(shape) for (start, stop), shape in zip(edges, shapes.tolist(), strict=True)]


def _nested(flat: np.ndarray, shapes: np.ndarray, form: Form, path: str, empty: EmptyShapes) -> pa.Array:
    if len(hiding := _hiding_sizes(shapes)):
        empty.setdefault(path, []).extend(shapes[hiding].tolist())
    array = pa.array(flat) if form.kind in DENSE else encode(flat.tolist(), form.children[0], f"{path}[*]", empty)
    if _is_complex(form):
        array = _in_lists(array, np.full(len(array) // 2, 2))
    for axis in reversed(range(shapes.shape[1])):
        array = _in_lists(array, shapes[:, axis].repeat(shapes[:, :axis].prod(1)))
    return array


def _in_lists(items: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32()), items)


def _hiding_sizes(shapes: np.ndarray) -> np.ndarray:
    return np.flatnonzero((shapes[:, :-1] == 0).any(1))


def is_timestamp(form: Form) -> bool:
    return form.kind in DENSE and form.detail[0] in _TIMESTAMPS


def _is_complex(form: Form) -> bool:
    return form.detail[0].startswith("complex")


def _stored_dtype(form: Form) -> np.dtype:
    name = form.detail[0]
    if form.kind == "tensor":
        return np.dtype(str(storage_dtype(name)).removeprefix("torch."))
    dtype = np.dtype(name)
    if dtype.kind in "mM" and name not in _TIMESTAMPS:
        return np.dtype(np.int64)
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _on_host(value: Any, form: Form) -> np.ndarray:
    """Return a copy, in the dtype that is stored."""
    if isinstance(value, Tensor):
        tensor = value.detach().resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return copy.to(storage_dtype(form.detail[0])).numpy()
    if form.kind not in DENSE:
        return value
    return np.array(value, np.dtype(form.detail[0]), order="C").ravel().view(_stored_dtype(form))


def _from_stored(items: pa.Array, form: Form, path: str, empty: ShapeSupply) -> Any:
    name = form.detail[0]
    if form.kind not in DENSE:
        values = decode(items, form.children[0], f"{path}[*]", empty)
        return np.fromiter(values, object, len(values)) if name == "O" else np.array(values, name)
    stored = items.to_numpy(zero_copy_only=False, writable=True)
    if form.kind != "tensor":
        return stored.view(np.dtype(name))
    tensor = torch.from_numpy(stored)
    return torch.view_as_complex(tensor.reshape(-1, 2)) if _is_complex(form) else tensor.to(getattr(torch, name))
