"""Change what `all_gather_object` or `gather_object` returns, once that call is under way.

Both gather one pickle from each rank, and then fill the caller's list by calling `_tensor_to_object` for each in turn.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.distributed import distributed_c10d

from lightning_distplug.compat.patches import Patch

_LIST_PARAMETERS = {"all_gather_object": "object_list", "gather_object": "object_gather_list"}
_UNPICKLING = Patch(
    "how `torch.distributed` unpickles gathered objects",
    "an evaluation on uneven data, once an end hook gathers objects",
    "Code that interleaves the ranks' lists counts on stock DDP's padding, and must not lose rows silently.",
)


class ObjectGathers:
    """`change` takes every rank's object of one gather, and returns what the caller is to get in their place."""

    def __init__(self, change: Callable[[list[Any]], list[Any]]) -> None:
        self._change = change
        self._ranks = 0
        self._objects: list[Any] = []

    def changing(self, ranks: int) -> AbstractContextManager[None]:
        """Call this before so many ranks gather bytes, which may be pickles."""
        self._ranks, self._objects = ranks, []
        return _UNPICKLING.wrap(distributed_c10d, "_tensor_to_object", self._wrapped)

    def _wrapped(self, unpickle: Callable[..., Any]) -> Callable[..., Any]:
        def tensor_to_object(*args: Any, **kwargs: Any) -> Any:
            unpickled = unpickle(*args, **kwargs)
            caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            if (parameter := _LIST_PARAMETERS.get(caller.f_code.co_name)) is None:
                return unpickled
            self._objects.append(unpickled)
            if len(self._objects) != self._ranks:
                return unpickled
            *earlier, last = self._change(self._objects)
            self._objects = []
            # The earlier ranks' objects are in the caller's list already.
            for rank, changed in enumerate(earlier):
                caller.f_locals[parameter][rank] = changed
            return last

        return tensor_to_object
