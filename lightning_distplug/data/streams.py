"""Share out a stream that does not shard itself. Training builds on this in `training/feeding/split_streams.py`."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.tree import open_container
from lightning_distplug.data.fingerprint import fingerprint_of

_CALL = "a stream"


def own_turns(batches: Iterable[Any], rank: int, ranks: int, inspect: Callable[[Any], None]) -> Iterator[Any]:
    """Yield the batches that fall to `rank` when the ranks take turns. `inspect` first sees every rank's batch.

    >>> list(own_turns("abcde", 1, 2, lambda batch: None))
    ['b', 'd']
    """
    for number, batch in enumerate(batches):
        inspect(batch)
        if number % ranks == rank:
            yield batch


def starts_alike(channel: Channel, marks: Sequence[Hashable], length: int | None = None) -> bool:
    """Return whether a stream has the same first batch and `length` on all ranks, which all call this.

    `marks` has the fingerprint of that batch, or is empty if there is none. Unreadable batches do not count as alike.
    """
    return len(set(share(channel, _CALL, (length, *marks)))) == 1 and None not in marks


class StreamShard:
    """Every `ranks`-th batch of `loader`. Each rank reads the whole stream, which must be the same on all.

    Attributes:
        spans: The samples in each batch that this pass has yielded, by their numbers in the whole stream.
        is_sharded: False if the stream turned out to differ between ranks. `spans` then stays empty.
    """

    def __init__(self, loader: Iterable[Any], rank: int, ranks: int) -> None:
        self.loader, self._rank, self._ranks = loader, rank, ranks
        self.spans: list[range] = []
        self.is_sharded = True
        self._opened: Iterator[Any] | None = None

    def open(self, channel: Channel) -> bool:
        """Start a pass, and return whether it starts alike on all ranks. If not, the stream is left as it is."""
        with preparing(channel, _CALL):
            batches = iter(self.loader)
            first = list(itertools.islice(batches, 1))
        self._opened = itertools.chain(first, batches)
        self.is_sharded = starts_alike(channel, [fingerprint_of([batch]) for batch in first])
        return self.is_sharded

    def __iter__(self) -> Iterator[Any]:
        batches, self._opened, self.spans = self._opened or iter(self.loader), None, []
        return self._own_batches(batches) if self.is_sharded else batches

    def _own_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        span = range(0)

        def count(batch: Any) -> None:
            nonlocal span
            span = range(span.stop, span.stop + (sample_count(batch) or 1))

        for batch in own_turns(batches, self._rank, self._ranks, count):
            self.spans.append(span)
            yield batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)


def sample_count(batch: Any) -> int | None:
    """Guess a batch's size as Lightning does, but without consuming iterators or warning."""
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):  # PyG
        return graphs
    if shape := getattr(batch, "shape", None):
        return shape[0]
    if isinstance(batch, (list, tuple)) and batch and isinstance(batch[0], (str, bytes, int, float)):
        return len(batch)
    _, children = open_container(batch) or ("", [])
    return next(filter(None, (sample_count(child) for _, child in children)), None)


def samples_in(batch: Any, loader: Any = None) -> int:
    """Return the size of a batch whose indices we do not know, by the rule with which Lightning weighs a logged mean.

    That is the length of the batch's first tensor. A batch cannot have more samples than the loader's `batch_size`, so
    a longer tensor must hold tokens or points.
    """
    try:
        count = int(sample_count(batch) or 1)
    except Exception:  # a batch may be any object, and answer a question for `shape` in any way
        return 1
    most = getattr(loader, "batch_size", None)
    return min(count, most) if isinstance(most, int) else count
