"""Follow one of the module's lists from step to step, to learn which step has added which entries."""

import operator
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_HEAD = 256  # how many of a list's first entries are compared after each step, to notice that it was cleared


class Place(NamedTuple):
    """Where a step's entries belong among those of all ranks' steps."""

    loader: int
    position: int  # of the batch in its loader. Equal positions follow the order of the ranks.


class Additions(NamedTuple):
    """What one rank's steps have done to a list.

    Attributes:
        earlier: How many of the list's first entries were there before the steps.
        was_cleared: Whether a step has emptied or replaced the list.
        was_trimmed: Whether a step has removed some entries and kept others.
        steps: The place of each step that counts and has added entries, and how many it has added.
    """

    earlier: int
    was_cleared: bool
    was_trimmed: bool
    steps: list[tuple[Place, int]]


class GrowingList:
    """The record of one list since the last gather. It never changes the list.

    Each method takes the list as it is now, because a step may put a new list in its place.

    >>> scores = ["from the last epoch"]
    >>> record = GrowingList(scores)
    >>> scores += ["a", "b"]
    >>> record.end_step(scores, Place(0, 0))
    >>> scores += ["a stand-in's"]
    >>> record.end_step(scores, None)
    >>> record.counted_entries(scores)
    ['a', 'b']
    """

    def __init__(self, entries: Sequence[Any]) -> None:
        self._earlier = len(entries)
        self._was_cleared = self._was_trimmed = False
        self._steps: list[tuple[Place, range]] = []
        self._remember(entries)

    def end_step(self, entries: Sequence[Any], place: Place | None) -> None:
        """Give what is new in `entries` to the step at `place`. With `None`, the new entries do not count."""
        start = self._length
        if not self._has_only_grown(entries):
            self._was_trimmed |= self._has_kept_any(entries)
            self._was_cleared, self._steps = True, []
            start = self._earlier = 0
        if place is not None and len(entries) > start:
            self._steps.append((place, range(start, len(entries))))
        self._remember(entries)

    @property
    def additions(self) -> Additions:
        steps = [(place, len(span)) for place, span in self._steps]
        return Additions(self._earlier, self._was_cleared, self._was_trimmed, steps)

    def counted_entries(self, entries: Sequence[Any], loader: int | None = None) -> list[Any]:
        """Return what the steps that count have added, in all loaders or in one."""
        return [entries[index] for place, span in self._steps if loader in (None, place.loader) for index in span]

    def _remember(self, entries: Sequence[Any]) -> None:
        self._length, self._head, self._last = len(entries), entries[:_HEAD], entries[-1:]

    def _has_only_grown(self, entries: Sequence[Any]) -> bool:
        if len(entries) < self._length:
            return False
        now = [*entries[: len(self._head)], *entries[self._length - 1 : self._length]]
        return all(map(operator.is_, [*self._head, *self._last], now))

    def _has_kept_any(self, entries: Sequence[Any]) -> bool:
        # Small integers and strings prove nothing, since a new entry may be the very same object as an old one.
        old = {id(each) for each in (*self._head, *self._last) if isinstance(each, Tensor | np.ndarray | float)}
        return not old.isdisjoint(map(id, entries))


def in_step_order(
    additions: Sequence[Additions], entries: Sequence[Sequence[Any]], left_out: Container[tuple[int, int]]
) -> list[Any]:
    """Join the ranks' counted `entries`. Each step's stay together, which keeps lists that grew side by side aligned.

    `left_out` holds the pairs of a rank and a loader whose entries only repeat another rank's.
    """
    runs = []
    for rank, (own_additions, own_entries) in enumerate(zip(additions, entries, strict=True)):
        start = 0
        for place, count in own_additions.steps:
            if (rank, place.loader) not in left_out:
                runs.append((place, own_entries[start : start + count]))
            start += count
    runs.sort(key=operator.itemgetter(0))
    return [entry for _, run in runs for entry in run]
