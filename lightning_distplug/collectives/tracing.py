"""Keep `torch.compile` out of the collectives. It cannot trace their hashing, pickling and numpy views."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """`torch.compiler.disable`, which by itself would hide the signature from users' type checkers."""
    return torch.compiler.disable(function)
