"""Batches of a dataset's indices that take four bytes for each sample. In lists, an index takes about forty."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


class IndexBatches(Sequence[Any]):
    """A sequence of batches, each of which yields Python's integers.

    >>> batches = IndexBatches([[4, 2], [7], [0, 1]])
    >>> len(batches), list(batches[-1]), [list(batch) for batch in batches[:2]]
    (3, [0, 1], [[4, 2], [7]])
    """

    def __init__(self, batches: Iterable[Iterable[int]]) -> None:
        self._indices, self._edges = array("I"), array("q", [0])
        for batch in batches:
            self._indices.extend(batch.tolist() if isinstance(batch, np.ndarray) else batch)
            self._edges.append(len(self._indices))

    @property
    def indices(self) -> np.ndarray:
        """All batches, end to end."""
        return np.asarray(self._indices)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, place: Any) -> Any:
        chosen = range(len(self))[place]
        if isinstance(chosen, range):
            return IndexBatches(map(self.__getitem__, chosen))
        return self._indices[self._edges[chosen] : self._edges[chosen + 1]]
