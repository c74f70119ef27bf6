"""A set of sample numbers, kept as runs so that millions of them are small."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_SHOWN = 8  # runs in a message


class IndexSet(NamedTuple):
    """
    >>> written = IndexSet.union([IndexSet.of([4, 5, 0]), IndexSet.of([6, 5])])
    >>> written.size, written.has([0, 1, 6]).tolist(), written.gaps(9)
    (4, [True, False, True], '1-3, 7-8')
    """

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, indices: Iterable[int] = ()) -> "IndexSet":
        distinct = np.unique(np.asarray(indices, np.int64))
        return cls._joined(distinct, distinct + 1)

    @classmethod
    def union(cls, sets: Iterable["IndexSet"]) -> "IndexSet":
        starts, stops = map(np.concatenate, zip(cls.of(), *sets, strict=True))
        return cls._joined(np.sort(starts), np.sort(stops))

    @classmethod
    def _joined(cls, starts: np.ndarray, stops: np.ndarray) -> "IndexSet":
        apart = starts[1:] > stops[:-1]
        return cls(np.concatenate([starts[:1], starts[1:][apart]]), np.concatenate([stops[:-1][apart], stops[-1:]]))

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def has(self, indices: Iterable[int]) -> np.ndarray:
        wanted = np.asarray(indices, np.int64)
        return self.starts.searchsorted(wanted, "right") > self.stops.searchsorted(wanted, "right")

    def gaps(self, length: int) -> str:
        """Spell the numbers below `length` that are missing."""
        starts, stops = np.append(0, self.stops), np.append(self.starts, length)
        runs = np.stack([starts, stops - 1], 1)[starts < stops]
        spelt = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:_SHOWN])
        return spelt if len(runs) <= _SHOWN else f"{spelt} and {len(runs) - _SHOWN:,} more runs"
