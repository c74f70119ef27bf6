"""What a tensor subclass can tell about an operation from its name and its arguments."""

import functools
import itertools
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


def index_of_first_dim(index: Any) -> Any:
    return index[0] if isinstance(index, tuple) and index else index


def indexes_first_dim(index: Any) -> bool:
    first = index_of_first_dim(index)
    return first is not Ellipsis and not (isinstance(first, slice) and first == slice(None))


def named_dims(args: tuple[Any, ...], kwargs: dict[str, Any], ndim: int) -> set[int]:
    """Return the dimensions that an operation's whole-number arguments may name."""
    given = [*args[1:], *(kwargs.get(key) for key in ("dim", "dims", "axis"))]
    numbers = itertools.chain.from_iterable(each if isinstance(each, list | tuple) else [each] for each in given)
    return {number % ndim for number in numbers if type(number) is int and -ndim <= number < ndim}
