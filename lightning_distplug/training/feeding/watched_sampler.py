"""A wrapper around a DataLoader's index sampler, which notes a pass's first batch and can leave out batches."""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.training.feeding.worker_draws import WorkerStates

Rest = Callable[[Iterator[Any]], Iterator[Any]]  # from all that an index sampler yields to what is left of it


class WatchedSampler:
    """
    Attributes:
        first: A fingerprint of the indices that the running pass began with, once they have been drawn.
        rest: Applies to the next pass only, just after `first` is known.
        workers: Follows the workers that load these indices. Persistent ones outlive a pass together with this object.
        new_orders: How many more iterators start the sampler anew. Later ones share the last of those.
        is_started: Whether the loader has asked for an iterator. A loader with its own `__iter__` may never do so.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self.first: Hashable = None
        self.rest: Rest | None = None
        self.workers: WorkerStates | None = None
        self.new_orders = math.inf
        self.is_started = self._is_open = False
        self._batches: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        if self.new_orders > 0:
            self.new_orders -= 1
            self._batches, self.is_started, self._is_open = iter(self._source), True, False
        return self._when_asked()

    def _when_asked(self) -> Iterator[Any]:
        """Most samplers draw their order only when the first batch is asked for, and that moment must not move."""
        self.open()
        for keys in self._batches:
            if self.workers is not None:
                self.workers.sent(keys)
            yield keys

    def open(self) -> None:
        """Draw the first batch's indices now, unless the loader has done so."""
        if not self._is_open:
            if self.workers is not None:
                self.workers.start_pass()
            first = list(itertools.islice(self._batches, 1))
            self.first, self._batches, self._is_open = (
                fingerprint_of(first),
                itertools.chain(first, self._batches),
                True,
            )
            if (rest := self.rest) is not None:
                self.rest, self._batches = None, rest(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker may get a pickle of the loader while it starts. It gets the loader's own sampler."""
        return operator.itemgetter(0), ([self._source],)
