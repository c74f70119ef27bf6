"""What a tensor subclass can tell about an operation from its name."""

import functools
from collections.abc import Callable
from typing import Any

import torch

CONVERSIONS = {
    *("to", "cpu", "cuda", "type", "type_as", "detach", "clone", "contiguous", "data"),
    *("float", "double", "half", "bfloat16", "long", "int", "bool"),
}
JOINS = {"cat", "concat", "concatenate"}
RESHAPES = {"flatten", "ravel", "reshape", "view", "reshape_as", "view_as"}


def name_of(func: Callable[..., Any]) -> str:
    is_property = func.__name__ == "__get__"
    return getattr(func.__self__, "__name__", "__get__") if is_property else func.__name__  # type: ignore[attr-defined]


@functools.cache
def keeps_rows_in_place(name: str) -> bool:
    """Return whether the operation is a conversion, or works on each element by itself."""
    if name in CONVERSIONS:
        return True
    if name.startswith("__"):  # Python's operators
        return name != "__getitem__"
    operator = getattr(torch.ops.aten, name, None)
    overloads = [] if operator is None else [getattr(operator, each) for each in operator.overloads()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
