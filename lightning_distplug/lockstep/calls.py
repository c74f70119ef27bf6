"""Collectives that the user's code starts during evaluation: ours run among the ranks that make the call, and
torch's own run if every rank does."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, require_same
from lightning_distplug.collectives.attendance import ROLL_CALL, taking_roll
from lightning_distplug.collectives.group import Group, membership, name_ranks, world_size
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.patches import Patch
from lightning_distplug.lockstep.sync_points import Meetings

# Methods of `ProcessGroup`, which every function of `torch.distributed` ends in. Their names vary by version.
_COLLECTIVE = re.compile(r"_?(all_?gather|all_?reduce|all_?to_?all|barrier|broadcast|gather|reduce|scatter)")
_PAIRWISE = re.compile(r"send|recv")
_SIZES_MAY_DIFFER = re.compile(r"all_?to_?all|reduce_scatter$")
_FIX = (
    "Use `self.all_gather` or `lightning_distplug.gather`, which take uneven data, or set "
    "`DistPlugStrategy(exact_eval=False)` to pad the data as stock DDP does."
)
_RAW_CALLS = Patch(
    "the collective methods of `ProcessGroup`",
    "an evaluation loop runs",
    "A raw call that some rank never makes must not hang.",
)


class _Guard(NamedTuple):
    name: str

    def __call__(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @untraced
        def guarded(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if isinstance(calls := ROLL_CALL.get(), Calls):
                calls.before_raw(group, self.name, args)
            return method(group, *args, **kwargs)

        return guarded


class _Call(NamedTuple):
    members: tuple[int, ...] | None  # `None` is all ranks
    raw: str | None  # the method and its shapes, or `None` for a collective of ours


class Calls:
    def __init__(self, meetings: Meetings) -> None:
        self._meetings = meetings
        self.made_in_steps = False  # by any rank
        self.missed_in_steps = False  # by a rank that had no such step
        meetings.listeners["call"] = self._check

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(taking_roll(self))
            for name in list(vars(dist.ProcessGroup)):
                if _COLLECTIVE.match(name) or _PAIRWISE.match(name):
                    stack.enter_context(_RAW_CALLS.wrap(dist.ProcessGroup, name, _Guard(name)))
            yield

    def __call__(self, group: Group) -> list[int]:
        present = self._announce(group, None)
        return membership(group).ranks if present is None else present

    def before_raw(self, group: Group, name: str, args: tuple[Any, ...]) -> None:
        if self._meetings.among_steps or not _PAIRWISE.match(name):
            self._announce(group, _describe(name, args))

    def _announce(self, group: Group, raw: str | None) -> list[int] | None:
        """Return the ranks that make the same call, or `None` if no meeting is needed."""
        meetings, members = self._meetings, tuple(membership(group).ranks)
        everyone = len(members) == world_size()
        if meetings.in_session:
            return None
        if not everyone and not meetings.among_steps:
            return None  # the other ranks may be waiting for this subgroup
        call = _Call(None if everyone else members, raw)
        present = meetings.meet("call", (call, meetings.among_steps))
        return [rank for rank, (theirs, _) in present.items() if theirs == call]

    def _check(self, present: Mapping[int, tuple[_Call, bool]]) -> None:
        steps = self._meetings.steps
        in_step = next(iter(present.values()))[1]
        for call in dict.fromkeys(call for call, _ in present.values()):
            members = call.members or range(len(steps))
            absent = [rank for rank in members if rank not in present]
            if call.raw is None:
                # Outside the steps, leaving out a rank that has data would give a wrong number.
                if not in_step and (missed := [rank for rank in absent if steps[rank]]):
                    raise CollectiveError(
                        f"A gather or a metric's `compute` was called on {name_ranks(present)} but not on "
                        f"{name_ranks(missed)}, whose data it needs. Make the call on every rank."
                    )
            elif _PAIRWISE.match(call.raw):
                raise CollectiveError(
                    f"torch.distributed's {call.raw} in an evaluation step could wait for ever. {_FIX}"
                )
            elif absent:
                raise CollectiveError(
                    f"torch.distributed's {call.raw} was called in evaluation on {name_ranks(present)} but not on "
                    f"{name_ranks(absent)}. Exact evaluation gives some ranks fewer steps. {_FIX}"
                )
            else:
                made = {rank: present[rank][0].raw or "a gather" for rank in members}
                require_same("The torch.distributed call in evaluation", made, _FIX)
            self.made_in_steps |= in_step and call.raw != "barrier"
            self.missed_in_steps |= in_step and bool(absent)


def _describe(name: str, args: tuple[Any, ...]) -> str:
    """Name a call by what all ranks must share. Given unequal sizes, gloo aborts and NCCL hangs."""
    if _SIZES_MAY_DIFFER.search(name) or not args:
        return name
    # Only the destination of a gather has outputs.
    shapes = [f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in _tensors(args[1 if name == "gather" else 0])]
    return f"{name} of {', '.join(dict.fromkeys(shapes))}".replace("torch.", "") if shapes else name


def _tensors(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, list):
        for each in argument:
            yield from _tensors(each)
