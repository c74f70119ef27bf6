"""Change what `all_gather_object` or `gather_object` returns, once that call is under way.

Both gather one pickle from each rank into a list of tensors, and then hand each tensor to `_tensor_to_object`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.distributed import distributed_c10d

from lightning_distplug.compat.patches import Patch

_UNPICKLING = Patch(
    "how `torch.distributed` unpickles gathered objects",
    "an evaluation on uneven data, once an end hook gathers objects",
    "Code that interleaves the ranks' lists counts on stock DDP's padding, and must not lose rows silently.",
)


class ObjectGathers:
    """`change` takes every rank's object of one gather, and returns what the caller is to get in their place."""

    def __init__(self, change: Callable[[list[Any]], list[Any]]) -> None:
        self._change = change
        self._pickles: list[Tensor] = []
        self._objects: dict[int, Any] = {}  # by the id of the tensor that holds the pickle

    def changing(self, pickles: list[Tensor]) -> AbstractContextManager[None]:
        """`pickles` are the tensors that a gather is about to fill. It may be a gather of plain bytes after all."""
        self._pickles, self._objects = pickles, {}
        return _UNPICKLING.wrap(distributed_c10d, "_tensor_to_object", self._wrapped)

    def _wrapped(self, unpickle: Callable[..., Any]) -> Callable[..., Any]:
        def tensor_to_object(tensor: Tensor, size: Any, *args: Any, **kwargs: Any) -> Any:
            if self._pickles and tensor is self._pickles[0]:
                pickles, self._pickles = self._pickles, []
                # A pickle marks its own end, so the bytes that fill up a shorter one do no harm.
                objects = [unpickle(each, len(each), *args, **kwargs) for each in pickles]
                self._objects = dict(zip(map(id, pickles), self._change(objects), strict=True))
            if id(tensor) in self._objects:
                return self._objects.pop(id(tensor))
            return unpickle(tensor, size, *args, **kwargs)

        return tensor_to_object
