"""The Python types of a step's outputs, as plain data. A file's footer has it, so that reading needs no pickle."""

import dataclasses
import datetime
import itertools
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.payload.tensor_bytes import is_dense

PLAIN = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    np.str_: "str",
    bytes: "bytes",
    np.bytes_: "bytes",
    datetime.date: "date",
    datetime.datetime: "datetime",
}
DENSE = ("tensor", "array", "numpy scalar")  # `detail` is the dtype's name and the number of dimensions
RECORDS = ("dict", "tuple", "parts", "namedtuple", "dataclass")  # `detail` is the class's name


class Form(NamedTuple):
    kind: str
    detail: Any = None
    keys: tuple[Any, ...] = ()  # of a record
    children: tuple["Form", ...] = ()

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "Form":
        kind, detail, keys, children = data
        detail = tuple(detail) if isinstance(detail, list) else detail
        return cls(kind, detail, tuple(keys), tuple(map(cls.from_json, children)))

    def entries(self, path: str) -> Iterator[tuple[Any, str, "Form"]]:
        """Yield each key of a record, with its path and form."""
        for key, child in zip(self.keys, self.children, strict=True):
            yield key, path_to(self.kind, path, key), child

    def __str__(self) -> str:
        if self.kind in RECORDS:
            return f"a {'list' if self.kind == 'parts' else self.kind} of {', '.join(map(repr, self.keys))}"
        if self.kind in DENSE:
            return f"a {self.detail[1]}-dim {self.kind} of {self.detail[0]}"
        if self.kind in ("stacked", "rows", "per batch"):
            lead = {"stacked": "stacked rows, each", "rows": "a list of rows, each", "per batch": "one value,"}
            return f"{lead[self.kind]} {self.children[0]}"
        return self.kind if self.kind in ("None", "always None") else f"of type {self.kind}"


UNKNOWN = Form("None")  # goes with any other form


def path_to(kind: str, path: str, key: Any) -> str:
    if kind in ("namedtuple", "dataclass"):
        return f"{path}.{key}"
    return f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key!r}]"


def refusal(path: str, what: str, fix: str) -> ValueError:
    return ValueError(f"{path} is {what}, which Parquet cannot hold. {fix}")


def form_of(values: Sequence[Any], path: str) -> Form:
    """Return the form that all `values` share. Any of them may be `None`."""
    types = set(map(type, values)) - {type(None)}
    if datetime.datetime in types and any(getattr(value, "tzinfo", None) for value in values):
        raise ValueError(f"{path} is a datetime with a time zone, which would be lost. Return its `isoformat()`.")
    if types <= PLAIN.keys():
        forms = [Form(name) for name in sorted({PLAIN[each] for each in types})]
    elif types == {list}:
        items = list(itertools.chain.from_iterable(filter(None, values)))
        forms = [Form("list", children=(form_of(items, f"{path}[*]"),))]
    else:
        forms = [_form_of_one(value, path) for value in values if value is not None]
    return reduce(lambda first, second: merged(first, second, path), forms, UNKNOWN)


def _form_of_one(value: Any, path: str) -> Form:
    if type(value) in PLAIN or type(value) is list:
        return form_of([value], path)
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return array_form(value, value.ndim, path)
    if (opened := open_record(value, path)) is None:
        raise refusal(path, f"a {type(value).__name__}", "Return tensors, arrays, numbers, text, lists or dicts.")
    form, children = opened
    steps = (path_to(form.kind, path, key) for key in form.keys)
    return form._replace(children=tuple(form_of([child], step) for child, step in zip(children, steps, strict=True)))


def array_form(value: Any, ndim: int, path: str) -> Form:
    """Return the form of the `ndim`-dimensional pieces of a tensor or array."""
    if isinstance(value, Tensor):
        if not is_dense(value):
            raise refusal(path, "a sparse, nested, quantized or meta tensor", "Make it dense.")
        if type(value) not in (Tensor, torch.nn.Parameter):
            fix = "Return `.as_subclass(torch.Tensor)`, and what you need of its metadata beside it."
            raise refusal(path, f"a {type(value).__name__}", fix)
        name = str(value.dtype).removeprefix("torch.")
        if storage_dtype(name) is None:
            raise refusal(path, f"a tensor of {name}", "View it as uint8.")
        return Form("tensor", (name, ndim))
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise refusal(path, f"a {type(value).__name__}", "Return plain arrays of its parts.")
    dtype = value.dtype
    if hasattr(dtype, "na_object"):
        raise refusal(path, "an array of strings with a missing value of its own", "Return its `astype(object)`.")
    if dtype.kind in "OSUT":
        return Form("object array", (dtype.kind, ndim), children=(form_of(value.ravel().tolist(), f"{path}[*]"),))
    if dtype.kind == "V" or dtype.char in "gG":
        raise refusal(path, f"an array of {dtype}", "Cast it, or return an array for each field.")
    return Form("array" if isinstance(value, np.ndarray) else "numpy scalar", (dtype.name, ndim))


@cache
def storage_dtype(name: str) -> torch.dtype | None:
    """Return a real dtype that Parquet has and that holds each value of torch's dtype `name` exactly."""
    if name == "bfloat16" or name.startswith("float8"):
        return torch.float32
    dtype = getattr(torch, name)
    if dtype.is_complex:
        return dtype.to_real()
    return dtype if name in np.sctypeDict else None


def open_record(value: Any, path: str) -> tuple[Form, list[Any]] | None:
    """Return a container's form, without its children's, and its children."""
    cls = type(value)
    name = f"{cls.__module__}:{cls.__qualname__}"
    if cls not in (dict, tuple) and (isinstance(value, (Mapping, tuple)) or dataclasses.is_dataclass(value)):
        refuse_attributes(value, path)
    if isinstance(value, Mapping):
        keys = tuple(value)
        if not set(map(type, keys)) <= {str, int, bool, float} or len(set(map(str, keys))) < len(keys):
            raise refusal(path, f"a dict with the keys {list(keys)}", "Use distinct strings or numbers as keys.")
        return Form("dict", name, keys), [value[key] for key in keys]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Form("namedtuple", name, tuple(value._fields)), list(value)
    if isinstance(value, tuple):
        return Form("tuple", name, tuple(range(len(value)))), list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        keys = tuple(field.name for field in dataclasses.fields(value))
        return Form("dataclass", name, keys), [getattr(value, key) for key in keys]
    return None


def refuse_attributes(container: Any, path: str) -> None:
    """A container may wrap or mirror its entries. Anything else that it holds would be lost."""
    fields = {field.name for field in dataclasses.fields(container)} if dataclasses.is_dataclass(container) else ()
    for name, value in getattr(container, "__dict__", {}).items():
        is_entries = isinstance(container, Mapping) and (
            name in container.keys() or (isinstance(value, Mapping) and set(value.keys()) == set(container.keys()))  # noqa: SIM118
        )
        if value is not None and name not in fields and not is_entries:
            what = f"a {type(container).__name__} with the attribute {name!r}"
            raise refusal(path, what, "Return its entries in a plain dict, tuple or list.")


def child_of(record: Any, form: Form, key: Any) -> Any:
    return getattr(record, key) if form.kind in ("namedtuple", "dataclass") else record[key]


def merged(first: Form, second: Form, path: str) -> Form:
    """Return the form that holds the values of both, or say how they differ."""
    if first == second or second == UNKNOWN:
        return first
    if first == UNKNOWN:
        return second
    if {first.kind, second.kind} == {"int", "float"}:
        return Form("float")
    is_record = first.kind in RECORDS
    if first.kind != second.kind or set(first.keys) != set(second.keys) or not (is_record or first[1] == second[1]):
        raise ValueError(f"{path} was {first} but is now {second}. A column has one type in all rows.")
    if not is_record:
        inner = f"{path}[*]" if first.kind in ("list", "object array") else path
        return first._replace(children=(merged(first.children[0], second.children[0], inner),))
    others = dict(zip(second.keys, second.children, strict=True))
    return first._replace(children=tuple(merged(child, others[key], at) for key, at, child in first.entries(path)))


def build_record(form: Form, children: Sequence[Any]) -> Any:
    """Return a container of its own class if that is imported already, or else of a plain one like it."""
    if form.kind == "parts":
        return list(children)
    cls, entries = _class_of(form.kind, form.detail, form.keys), dict(zip(form.keys, children, strict=True))
    if form.kind == "dict":
        return cls(entries) if cls in (dict, OrderedDict) else cls(**entries)
    if form.kind == "dataclass":
        instance = object.__new__(cls)
        for key, child in entries.items():
            object.__setattr__(instance, key, child)
        return instance
    return cls(children) if form.kind == "tuple" else tuple.__new__(cls, children)


def _class_of(kind: str, name: str, keys: tuple[Any, ...]) -> Any:
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` would make a lazy module import
    cls: Any = found if isinstance(found, type) else object
    fields = tuple(field.name for field in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else ()
    if kind == "tuple":
        return cls if cls is torch.Size or (issubclass(cls, tuple) and module == "torch.return_types") else tuple
    if kind == "dict":
        is_model_output = issubclass(cls, OrderedDict) and fields and set(keys) <= set(fields)  # of transformers
        return cls if cls is OrderedDict or is_model_output else dict
    if (getattr(cls, "_fields", None) if kind == "namedtuple" and issubclass(cls, tuple) else fields) == keys != ():
        return cls
    return _look_alike(kind, qualified.rpartition(".")[2], keys)


@cache
def _look_alike(kind: str, name: str, keys: tuple[str, ...]) -> type:
    return namedtuple(name, keys, rename=True) if kind == "namedtuple" else dataclasses.make_dataclass(name, keys)
