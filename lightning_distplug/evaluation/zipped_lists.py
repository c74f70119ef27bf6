"""Notice when a hook gathers each rank's list of results with torch's own calls, and then loses rows with `zip`.

Under stock DDP the lists are equally long, and `zip(*lists)` undoes the sampler's order. Without the padding, `zip`
stops at the shortest list. When that list runs out, `zip` and `zip_longest` have done the same, so we can tell them
apart only afterwards: `zip` never finishes reading the longer lists.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

LOST_ROWS = (
    "A hook has gathered a list from each rank, and has read the lists side by side, as `zip` does. Exact evaluation "
    "does not pad the data, so the lists differ in length, and the last rows of the longer ones were lost. Use "
    "`itertools.zip_longest` and leave out its fill values, or the callback `GatherOutputs`, which gives all rows in "
    "the dataset's order. `DistPlugStrategy(exact_eval=False)` pads like stock DDP."
)


class ZippedLists:
    """Watches the lists of unequal lengths that are gathered in one run of an evaluation."""

    def __init__(self) -> None:
        self._left_behind: set[_Reader] = set()

    @property
    def lost_rows(self) -> bool:
        return bool(self._left_behind)

    def marked(self, parts: list[Any]) -> list[Any]:
        """Return each rank's part, with the lists marked that differ in length. They may lie in tuples and dicts."""
        kinds = set(map(type, parts))
        if kinds == {list} and len(set(map(len, parts))) > 1:
            unstarted = WeakSet[_Reader]()
            return [_RanksList.of(part, unstarted, self._left_behind) for part in parts]
        if kinds == {tuple} and len(set(map(len, parts))) == 1 and parts[0]:
            return list(zip(*(self.marked(list(column)) for column in zip(*parts, strict=True)), strict=True))
        if kinds == {dict} and all(part.keys() == parts[0].keys() for part in parts):
            for key in parts[0]:
                for part, value in zip(parts, self.marked([part[key] for part in parts]), strict=True):
                    part[key] = value
        return parts


class _RanksList(list[Any]):
    """One rank's list. Its constructor is a list's, because libraries rebuild a collection by its type."""

    _new_reader: "Callable[[list[Any]], _Reader] | None" = None

    @classmethod
    def of(cls, rows: list[Any], unstarted: "WeakSet[_Reader]", left_behind: "set[_Reader]") -> "_RanksList":
        marked = cls(rows)
        marked._new_reader = functools.partial(_Reader, unstarted, left_behind)
        return marked

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__() if self._new_reader is None else self._new_reader(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)


class _Reader(Iterator[Any]):
    """An iterator over one rank's list.

    Args:
        unstarted: The iterators over any rank's list of the same gather that have yet to be asked for a row.
        left_behind: The iterators whose neighbour has run out of a shorter list, and that have not ended since.

    Attributes:
        neighbours: The unfinished iterators that were opened together, before any of them was asked, as `zip` does.
    """

    def __init__(self, unstarted: "WeakSet[_Reader]", left_behind: "set[_Reader]", rows: list[Any]) -> None:
        self._unstarted, self._left_behind = unstarted, left_behind
        self._rows, self.length = list.__iter__(rows), len(rows)
        self.neighbours: WeakSet[_Reader] = next((other.neighbours for other in unstarted), WeakSet())
        self.neighbours.add(self)
        unstarted.add(self)

    def __next__(self) -> Any:
        self._unstarted.discard(self)
        try:
            return next(self._rows)
        except StopIteration:
            self.neighbours.discard(self)
            self._left_behind.discard(self)
            self._left_behind.update(other for other in self.neighbours if other.length > self.length)
            raise
