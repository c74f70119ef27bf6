"""See the `torch.distributed` calls that a thread makes, just before they start."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives.participants import PARTICIPANTS
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.patches import Patch

BATCH_OF_PAIRS = "batch_isend_irecv"

# Methods of `ProcessGroup`, which every function of `torch.distributed` ends in. Their names vary by version.
_COLLECTIVE = re.compile(r"_?(all_?gather|all_?reduce|all_?to_?all|barrier|broadcast|gather|reduce|scatter)")
_SIZES_MAY_DIFFER = re.compile(r"all_?to_?all|reduce_scatter$")
_RAW_CALLS = Patch(
    "the collective methods of `ProcessGroup`, and `P2POp.__init__`",
    "an evaluation on uneven data; `exact_train`, once parts differ in size",
    "A raw call that some rank never makes, or makes with another size, must not hang or abort.",
)


def is_pairwise(description: str) -> bool:
    return description.startswith(("send", "recv"))


@contextmanager
def watching_raw_calls() -> Iterator[None]:
    """Call `before_raw_call(group, name, args)` on the calling thread's participants, if they have it."""
    with ExitStack() as stack:
        for name in list(vars(dist.ProcessGroup)):
            if _COLLECTIVE.match(name) or is_pairwise(name):
                stack.enter_context(_RAW_CALLS.wrap(dist.ProcessGroup, name, _Watched(name)))
        # A batch is seen while it is built: once it has started, NCCL allows nothing else until its end.
        stack.enter_context(_RAW_CALLS.wrap(dist.P2POp, "__init__", _watched_pair))
        yield


@dataclass(frozen=True)
class _Watched:
    name: str

    def __call__(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @untraced
        def watched(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if watcher := getattr(PARTICIPANTS.get(), "before_raw_call", None):
                watcher(group, self.name, args)
            return method(group, *args, **kwargs)

        return watched


def _watched_pair(init: Callable[..., None]) -> Callable[..., None]:
    @untraced
    def watched(operation: dist.P2POp, *args: Any, **kwargs: Any) -> None:
        init(operation, *args, **kwargs)
        if watcher := getattr(PARTICIPANTS.get(), "before_raw_call", None):
            watcher(operation.group, BATCH_OF_PAIRS, ())

    return watched


def describe(name: str, args: tuple[Any, ...]) -> str:
    """Name a call by what all ranks must share. Given unequal sizes, gloo aborts and NCCL hangs."""
    if _SIZES_MAY_DIFFER.search(name) or not args:
        return name
    # Only the destination of a gather has outputs.
    shared = args[1 if name.startswith("gather") else 0]
    shapes = [f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in tensors_in(shared)]
    return f"{name} of {', '.join(dict.fromkeys(shapes))}".replace("torch.", "") if shapes else name


def tensors_in(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, list):
        for each in argument:
            yield from tensors_in(each)
