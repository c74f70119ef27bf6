"""Share out a stream that does not shard itself."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.tree import open_container
from lightning_distplug.data.digests import digest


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
        with preparing(channel, "a stream"):
            batches = iter(self.loader)
            first = list(itertools.islice(batches, 1))
            start = len(first), digest(first)
        self._opened = itertools.chain(first, batches)
        self.is_sharded = len(set(share(channel, "a stream", start))) == 1
        return self.is_sharded

    def __iter__(self) -> Iterator[Any]:
        batches, self._opened, self.spans = self._opened or iter(self.loader), None, []
        return self._own_batches(batches) if self.is_sharded else batches

    def _own_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        start = 0
        for number, batch in enumerate(batches):
            stop = start + (sample_count(batch) or 1)
            if number % self._ranks == self._rank:
                self.spans.append(range(start, stop))
                yield batch
            start = stop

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
    """Return a batch's weight. A first dimension above the loader's `batch_size` counts tokens or points."""
    try:
        count = int(sample_count(batch) or 1)
    except Exception:  # a batch may be any object, and answer a question for `shape` in any way
        return 1
    most = getattr(loader, "batch_size", None)
    return min(count, most) if isinstance(most, int) else count
