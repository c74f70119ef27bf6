"""Collectives that the user's code starts during evaluation.

Some calls need the ranks that have no batch for the step, which then stand in: they run the step on a borrowed batch.
torch's own calls need their whole group, a metric needs every rank's states, and a gather's result may go into a list
that every rank reads later. A sharded model needs every rank in every step. Our other calls, such as a barrier or a
shuffle, run among the ranks that make them. On even data torch's own calls are left alone.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from lightning_distplug.collectives.agreement import CollectiveError, require_same
from lightning_distplug.collectives.group import Group, membership, name_ranks
from lightning_distplug.collectives.participants import Kind
from lightning_distplug.compat.object_gathers import ObjectGathers
from lightning_distplug.compat.raw_calls import BATCH_OF_PAIRS, describe, is_pairwise, watching_raw_calls
from lightning_distplug.compat.sharded import own_collective_count
from lightning_distplug.component import Groups
from lightning_distplug.lockstep.sync_points import Stage, SyncPoints, SyncPosition

_STOCK = "set `DistPlugStrategy(exact_eval=False)` to pad the data as stock DDP does"
_FIX = (
    "Use `self.all_gather` or `lightning_distplug.gather`, which take uneven data. For a call in a step, you can set "
    f'`eval_batches="global"` for batches of equal sizes. Or {_STOCK}.'
)
_STEP = "a step"
# The topic of a call that leaves the stand-ins out. It sorts ahead of "call", so a stand-in that has run ahead waits.
_AMONG_REAL_STEPS = "between ranks with a batch"
_SCALARS = "scalars"  # `self.all_gather` of single numbers, for which the sizes of the batches do not matter
_NEED_EVERY_RANK = ("gather", _SCALARS, "metric")
_GATHERS_OBJECTS = re.compile(r"(all_?)?gather(_single)? of \(\d+,\) uint8")  # as torch sends their pickles
_MOVES_ROWS = re.compile(rf"gather|shuffle|all_?to_?all|{BATCH_OF_PAIRS}")

# The group's ranks, or `None` for all; the call's kind, or torch's method with its shapes; whether it is torch's.
_Call = tuple[tuple[int, ...] | None, str, bool]


class StandInRunner(Protocol):
    """The loop whose steps make the calls."""

    def can_stand_in(self, position: SyncPosition) -> bool: ...
    def stand_in(self, position: SyncPosition, lender: int, ranks: list[int]) -> None: ...  # runs on every rank


class Calls:
    def __init__(self, points: SyncPoints, steps: StandInRunner, until_run_ends: ExitStack, groups: Groups) -> None:
        self._is_sharded = groups.is_sharded
        self._count = partial(own_collective_count, groups.peers)
        self._points, self._steps, self._until_run_ends = points, steps, until_run_ends
        self.standing_in = self.sees_raw_calls = False
        self.gathered_unevenly = False  # whether some rank had no batch for a step that gathered
        self.loaders_that_gather: set[int] = set()  # their steps may count on equal batch sizes
        self.loaders_that_need_every_rank: set[int] = set()
        self.hooks_gathered_objects = False  # with torch's own calls, after the steps
        self.object_gathers: ObjectGathers | None = None  # set it to change what those calls return
        self._moved_data = False
        self._count_before_steps = 0
        self._stood_in_at: tuple[int, int] | None = None
        self._pairs_allowed_at: SyncPosition | None = None
        points.listeners["call"] = points.listeners[_AMONG_REAL_STEPS] = self._check
        points.listeners[_STEP] = self._require_all

    def meet_for_step(self) -> None:
        """Return once every rank is about to run this step, or to stand in for it."""
        self._points.sync(_STEP)

    def _require_all(self, present: Mapping[int, None]) -> Callable[[], None] | None:
        notes = self._points.notes
        here, absent = notes[min(present)].position, [rank for rank in range(len(notes)) if rank not in present]
        self.loaders_that_need_every_rank.add(here.loader)
        if not absent:
            return None
        if not self._can_stand_in(here, absent):
            raise CollectiveError(
                f"A sharded model needs every rank in each evaluation step, and {name_ranks(absent)} cannot stand in "
                f"for step {here.step}. Have the step take `batch` and not `dataloader_iter`, or {_STOCK}."
            )
        self._stood_in_at = here.loader, here.step
        self.watch_raw_calls()
        return partial(self._steps.stand_in, here, min(present), absent)

    def watch_raw_calls(self) -> None:
        if not self.sees_raw_calls:
            self.sees_raw_calls = True
            self._until_run_ends.enter_context(watching_raw_calls())

    @property
    def count(self) -> int:
        """A number that rises with each collective, be it ours or torch's."""
        return self._points.rounds + self._count()

    def start_steps(self) -> None:
        self._count_before_steps = self._count()

    @property
    def steps_make_unseen_calls(self) -> bool:
        return not self.sees_raw_calls and self._count() != self._count_before_steps

    @property
    def steps_exchanged_data(self) -> bool:
        return self._moved_data or self.steps_make_unseen_calls

    @property
    def rows_count(self) -> bool:
        """Whether `gather` returns this rank's rows."""
        return not self.standing_in

    def __call__(self, group: Group, kind: Kind) -> list[int]:
        """Return the global ranks that make the collective of ours that is about to start."""
        if self.standing_in and kind not in _NEED_EVERY_RANK:
            if self._is_sharded:  # the others must not wait for a note while this rank waits at the next layer
                self._points.sync(_AMONG_REAL_STEPS)
            return [self._points.channel.ranks[self._points.channel.me]]
        return self._announce(group, kind, False)

    def gather_with(self, group: Group, payload: Any, has_rows: bool) -> dict[int, Any]:
        """Announce `self.all_gather` in a step. Return the `payload` of each rank that makes the call."""
        ranks = self._announce(group, "gather" if has_rows else _SCALARS, False, payload)
        return {rank: self._points.notes[rank].payload for rank in ranks}

    def before_raw_call(self, group: Group, name: str, args: tuple[Any, ...]) -> None:
        points = self._points
        is_for_pairs = name == BATCH_OF_PAIRS or is_pairwise(name)
        if not self.sees_raw_calls or (
            is_for_pairs and (not points.among_steps or self._pairs_allowed_at == points.position)
        ):
            return
        description = describe(name, args)
        self._announce(group, description, True)
        if self.object_gathers is not None and _GATHERS_OBJECTS.match(description):
            self._until_run_ends.enter_context(self.object_gathers.changing(len(membership(group).ranks)))
        if is_for_pairs:
            self._pairs_allowed_at = points.position

    def _announce(self, group: Group, name: str, is_raw: bool, payload: Any = None) -> list[int]:
        points, members = self._points, membership(group).ranks
        everyone = len(members) == points.channel.size
        if not everyone and not (points.among_steps and self.sees_raw_calls):
            return members  # the other ranks may be waiting for this subgroup
        call = None if everyone else tuple(members), name, is_raw
        has_stand_ins = points.among_steps and self._stood_in_at == (points.position.loader, points.position.step)
        leaves_them_out = has_stand_ins and not is_raw and name not in _NEED_EVERY_RANK
        present = points.sync(_AMONG_REAL_STEPS if leaves_them_out else "call", call, payload=payload)
        # Calls of ours that differ meet all the same, and say so themselves.
        return [rank for rank, theirs in present.items() if theirs and (theirs[0], theirs[2]) == (call[0], is_raw)]

    def _check(self, posted: Mapping[int, _Call | None]) -> Callable[[], None] | None:
        if not (present := {rank: call for rank, call in posted.items() if call is not None}):
            return None
        notes, first = self._points.notes, min(present)
        here = notes[first].position
        for members, name, is_raw in dict.fromkeys(present.values()):
            absent = [rank for rank in members or range(len(notes)) if rank not in present]
            if is_raw and is_pairwise(name):
                raise CollectiveError(
                    f"torch.distributed's {name} in an evaluation step could wait for ever. "
                    f"Use `batch_isend_irecv` on every rank, or {_STOCK}."
                )
            needs_every_rank = here.is_among_steps and (is_raw or name in _NEED_EVERY_RANK)
            if needs_every_rank and absent and self._can_stand_in(here, absent):
                self._stood_in_at = here.loader, here.step
                return partial(self._steps.stand_in, here, first, absent)
            if is_raw and absent:
                raise CollectiveError(
                    f"torch.distributed's {name} was called in evaluation on {name_ranks(present)} but not on "
                    f"{name_ranks(absent)}. Make the call on every rank, also one without data, or {_STOCK}."
                )
            if is_raw:
                made = {rank: present[rank] for rank in members or present}
                names = {rank: theirs if is_torchs else "a gather" for rank, (_, theirs, is_torchs) in made.items()}
                require_same("The torch.distributed call in evaluation", names, _FIX)
                self.hooks_gathered_objects |= here.stage == Stage.AFTER_STEPS and bool(_GATHERS_OBJECTS.match(name))
            # Outside the steps, leaving out a rank that has data would give a wrong number.
            elif not here.is_among_steps and (missed := [rank for rank in absent if notes[rank].steps]):
                raise CollectiveError(
                    f"A gather or a metric's `compute` was called on {name_ranks(present)} but not on "
                    f"{name_ranks(missed)}, whose data it needs. Make the call on every rank."
                )
            if here.is_among_steps:
                self._moved_data |= name != "barrier"
                if needs_every_rank:
                    self.loaders_that_need_every_rank.add(here.loader)
                if name in ("gather", _SCALARS):
                    self.gathered_unevenly |= bool(absent) or self._stood_in_at == (here.loader, here.step)
                if _MOVES_ROWS.search(name):
                    self.loaders_that_gather.add(here.loader)
        return None

    def _can_stand_in(self, here: SyncPosition, absent: list[int]) -> bool:
        lack_the_step = all(self._points.notes[rank].position.exhausted for rank in absent)
        return lack_the_step and self._stood_in_at != (here.loader, here.step) and self._steps.can_stand_in(here)
