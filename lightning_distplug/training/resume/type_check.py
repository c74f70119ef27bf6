"""Check loaded data against the annotations that describe its format."""

import functools
import types
import typing
from collections.abc import Hashable
from typing import Any, Literal

_fields_of = functools.cache(typing.get_type_hints)


def require_type(value: Any, kind: Any, path: str) -> None:
    """Raise a `ValueError` that names the first part of `value` which is not as `kind` says.

    A list may stand for a tuple, and a dict stands for a class with fields. The only union is `X | None`.

    >>> require_type({"a": [1, None, "3"]}, dict[str, list[int | None]], "it")
    Traceback (most recent call last):
    ValueError: it['a'][2] is '3'
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)

    def require(is_right: bool) -> None:
        if not is_right:
            raise ValueError(f"{path} is {value!r:.40}")

    if origin in (types.UnionType, typing.Union):
        if value is not None:
            require_type(value, arguments[0], path)
    elif origin is Literal:
        require(isinstance(value, str) and value in arguments)
    elif origin in (list, tuple):
        require(isinstance(value, list | tuple) and (origin is list or len(value) == len(arguments)))
        for index, item in enumerate(value):
            require_type(item, arguments[0 if origin is list else index], f"{path}[{index}]")
    elif origin is dict:
        require(isinstance(value, dict))
        for key, item in value.items():
            require_type(item, arguments[1], f"{path}[{key!r}]")
    elif typing.is_typeddict(kind) or hasattr(kind, "_fields"):
        require(isinstance(value, dict))
        for name, field in _fields_of(kind).items():
            if name not in value:
                raise ValueError(f"{path} lacks {name!r}")
            require_type(value[name], field, f"{path}.{name}")
    elif kind not in (Any, Hashable):
        require(isinstance(value, int | float if kind is float else kind))
