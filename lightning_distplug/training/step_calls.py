"""The collectives that the user's code starts in a training step."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives.agreement import require_same, share
from lightning_distplug.collectives.attendance import ROLL_CALL
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather
from lightning_distplug.collectives.group import Group, membership
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.patches import Patch

# Methods of `ProcessGroup`, which every function of `torch.distributed` ends in. Their names vary by version.
_COLLECTIVE = re.compile(r"_?(all_?gather|all_?reduce|all_?to_?all|barrier|broadcast|gather|reduce|scatter)")
_ALL_GATHER = re.compile(r"_?all_?gather")
_RAW_CALLS = Patch(
    "the collective methods of `ProcessGroup`, for training",
    "a fit with `uneven_train`",
    "A rank that skips a step must know whether it has missed any, and uneven sizes must not abort the process.",
)


class StepCalls:
    """One step's roll call. It counts the calls, ours and torch's.

    Args:
        present: The ranks whose rows a gather of ours returns, or `None` for all. Any other gets only its own back.
        sizes_differ: Whether we gave the ranks parts of different sizes, which torch's `all_gather` does not take.
    """

    def __init__(self, present: Sequence[int] | None, sizes_differ: bool) -> None:
        self._present, self._sizes_differ = present, sizes_differ
        self.count = 0

    def __call__(self, group: Group) -> Sequence[int]:
        self.count += 1
        if self._present is None:
            return membership(group).ranks
        return self._present if dist.get_rank() in self._present else [dist.get_rank()]

    def before_raw(self, group: dist.ProcessGroup, name: str, args: tuple[Any, ...]) -> None:
        self.count += 1
        if self._sizes_differ and _ALL_GATHER.match(name) and len(args) > 1:
            outputs, own = _tensors(args[0]), _tensors(args[1])
            channel = Channel(group)
            # A list of outputs with different sizes is the caller's own provision for uneven data.
            if len({each.shape for each in outputs}) == 1:
                shapes = share(channel, name, ", ".join(f"of shape {tuple(each.shape)}" for each in own))
                require_same(
                    "The input of torch.distributed's all_gather",
                    dict(zip(channel.ranks, shapes, strict=True)),
                    "exact_train gives ranks uneven parts of a batch. Use `lightning_distplug.gather`.",
                )


def _tensors(argument: Any) -> list[Tensor]:
    return [argument] if isinstance(argument, Tensor) else [each for part in argument for each in _tensors(part)]


@dataclass(frozen=True)
class _Counted:
    method_name: str

    def __call__(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @untraced
        def counted(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if isinstance(calls := ROLL_CALL.get(), StepCalls):
                calls.before_raw(group, self.method_name, args)
            return method(group, *args, **kwargs)

        return counted


@contextmanager
def raw_calls_counted() -> Iterator[None]:
    with ExitStack() as stack:
        for name in filter(_COLLECTIVE.match, list(vars(dist.ProcessGroup))):
            stack.enter_context(_RAW_CALLS.wrap(dist.ProcessGroup, name, _Counted(name)))
        yield


def uneven_all_gather(tensor: Tensor, group: Group, sync_grads: bool) -> Tensor:
    """Stack over the ranks, or return `(1, total, ...)` if first dimensions differ, as in evaluation."""
    parts = gather(tensor, concat=False, group=group, sync_grads=sync_grads)
    return torch.stack(parts) if len({part.shape for part in parts}) == 1 else torch.cat(parts).unsqueeze(0)
