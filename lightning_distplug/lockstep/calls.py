"""Collectives that the user's code starts during evaluation.

Ours run among the ranks that make the call. torch's own need their whole group, so a rank without the step stands in.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from lightning_distplug.collectives.agreement import CollectiveError, require_same
from lightning_distplug.collectives.attendance import taking_roll
from lightning_distplug.collectives.group import Group, membership, name_ranks
from lightning_distplug.compat.raw_calls import BATCH_OF_PAIRS, describe, is_pairwise, watching_raw_calls
from lightning_distplug.lockstep.sync_points import Position, SyncPoints

_STOCK = "set `DistPlugStrategy(exact_eval=False)` to pad the data as stock DDP does"
_FIX = (
    "Use `self.all_gather` or `lightning_distplug.gather`, which take uneven data, set "
    f'`eval_batches="global"` for batches of equal sizes, or {_STOCK}.'
)


class Steps(Protocol):
    """The loop whose steps make the calls. Both methods run on every rank."""

    def on_talk(self) -> None: ...
    def stand_in(self, position: Position, lender: int, ranks: list[int]) -> None: ...


class _Call(NamedTuple):
    members: tuple[int, ...] | None  # `None` is all ranks
    raw: str | None  # the method and its shapes, or `None` for a collective of ours
    in_step: bool
    moves_data: bool


class Calls:
    def __init__(self, points: SyncPoints, steps: Steps) -> None:
        self._points, self._steps = points, steps
        self.standing_in = False
        self.moved_data_in_steps = False  # on any rank
        self.missed_in_steps = False  # by a rank that had no such step
        self._stood_in_at: tuple[int, int] | None = None
        self._pairs_allowed_at: Position | None = None
        points.listeners["call"] = self._check

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        with taking_roll(self), watching_raw_calls():
            yield

    def __call__(self, group: Group, moves_data: bool = True) -> list[int]:
        """Return the global ranks that make the collective of ours that is about to start."""
        if self.standing_in:
            return [self._points.channel.ranks[self._points.channel.me]]
        return self._announce(group, None, moves_data)

    def enclosing(self, group: Group, enclosure: Any) -> dict[int, Any]:
        """The same in a step that counts. Return what each of those ranks enclosed, if anything."""
        return {rank: self._points.notes[rank].enclosure for rank in self._announce(group, None, True, enclosure)}

    def before_raw_call(self, group: Group, name: str, args: tuple[Any, ...]) -> None:
        points = self._points
        is_for_pairs = name == BATCH_OF_PAIRS or is_pairwise(name)
        if is_for_pairs and (not points.among_steps or self._pairs_allowed_at == points.position):
            return
        self._announce(group, describe(name, args), name != "barrier")
        if is_for_pairs:
            self._pairs_allowed_at = points.position

    def _announce(self, group: Group, raw: str | None, moves_data: bool, enclosure: Any = None) -> list[int]:
        points, members = self._points, membership(group).ranks
        everyone = len(members) == points.channel.size
        if not everyone and not points.among_steps:
            return members  # the other ranks may be waiting for this subgroup
        call = _Call(None if everyone else tuple(members), raw, points.among_steps, moves_data)
        return [rank for rank, theirs in points.sync("call", call, enclosure=enclosure).items() if theirs == call]

    def _check(self, present: Mapping[int, _Call]) -> Callable[[], None] | None:
        notes, first = self._points.notes, min(present)
        here, in_step = notes[first].position, present[first].in_step
        if in_step:
            self._steps.on_talk()
        for call in dict.fromkeys(present.values()):
            members = call.members or range(len(notes))
            absent = [rank for rank in members if rank not in present]
            if call.raw is None:
                # Outside the steps, leaving out a rank that has data would give a wrong number.
                if not in_step and (missed := [rank for rank in absent if notes[rank].steps]):
                    raise CollectiveError(
                        f"A gather or a metric's `compute` was called on {name_ranks(present)} but not on "
                        f"{name_ranks(missed)}, whose data it needs. Make the call on every rank."
                    )
            elif is_pairwise(call.raw):
                raise CollectiveError(
                    f"torch.distributed's {call.raw} in an evaluation step could wait for ever. "
                    f"Use `batch_isend_irecv` on every rank, or {_STOCK}."
                )
            elif absent:
                lack_the_step = all(notes[rank].position.exhausted for rank in absent)
                if in_step and lack_the_step and self._stood_in_at != (here.loader, here.step):
                    self._stood_in_at = here.loader, here.step
                    return partial(self._steps.stand_in, here, first, absent)
                raise CollectiveError(
                    f"torch.distributed's {call.raw} was called in evaluation on {name_ranks(present)} but not on "
                    f"{name_ranks(absent)}. Make the call on every rank, also one without data, or {_STOCK}."
                )
            else:
                made = {rank: present[rank].raw or "a gather" for rank in members}
                require_same("The torch.distributed call in evaluation", made, _FIX)
            self.moved_data_in_steps |= in_step and call.moves_data
            self.missed_in_steps |= in_step and bool(absent)
        return None
