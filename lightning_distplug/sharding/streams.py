"""Share out a stream that does not shard itself."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightning_distplug.collectives.payload.tree import open_container


class StreamShard:
    """Every `ranks`-th batch of `loader`. Each rank reads the whole stream, which must be the same on all.

    Attributes:
        spans: The samples in each batch that this pass has yielded, by their numbers in the whole stream.
    """

    def __init__(self, loader: Iterable[Any], rank: int, ranks: int) -> None:
        self.loader, self._rank, self._ranks = loader, rank, ranks
        self.spans: list[range] = []

    def __iter__(self) -> Iterator[Any]:
        self.spans = []
        return self._own_batches(iter(self.loader))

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
