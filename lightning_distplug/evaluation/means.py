"""Learn what a value that an epoch hook logs is a mean of. Only its own count weights it rightly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_MEANS = 1024


class Means(TorchFunctionMode):
    """Notes each mean of a whole tensor that torch takes meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._taken: list[tuple[Tensor, int]] = []

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or not (function is torch.mean or function is Tensor.mean):
            return result
        if args and result.numel() == 1 and len(self._taken) < _MOST_MEANS:
            self._taken.append((result.detach(), args[0].numel()))
        return result

    def count_of(self, value: float) -> int | None:
        """Return the element count of the last mean that came out as `value`, which Lightning keeps in float32."""
        matches = (count for mean, count in reversed(self._taken) if abs(mean.item() - value) <= 1e-7 * abs(value))
        return next(matches, None)
