"""Give gathered tensors and arrays their classes and attributes back. It takes a round of its own."""

from collections.abc import Mapping
from typing import Any

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.metadata import joined_metadata
from lightning_distplug.collectives.payload.copies import moved
from lightning_distplug.collectives.payload.subclasses import Metadata, with_metadata


class GatheredMetadata:
    """`own` has this rank's metadata and row count for each path that is a subclass on any rank."""

    def __init__(self, channel: Channel, call: str, own: Mapping[str, tuple[Metadata | None, int | None]]) -> None:
        self._ranks, self._call = channel.ranks, call
        self._by_place = share(channel, call, own)
        self._by_place[channel.me] = moved(own, None)

    def joined(self, first_axis: Mapping[str, bool]) -> dict[str, Metadata | None]:
        """Join what belongs to the ranks that have rows, or raise."""
        joined = {}
        for path in self._by_place[0]:
            by_rank = {rank: each[path] for rank, each in zip(self._ranks, self._by_place, strict=True)}
            filled = {rank: metadata for rank, (metadata, rows) in by_rank.items() if rows != 0}
            filled = filled or {0: next(metadata for metadata, _ in by_rank.values() if metadata)}
            joined[path] = joined_metadata(f"{self._call}: {path}", filled, first_axis[path])
        return joined

    def restore_pieces(self, pieces: dict[str, list[Any]]) -> None:
        for place, each in enumerate(self._by_place):
            for path, (metadata, _) in each.items():
                pieces[path][place] = with_metadata(pieces[path][place], metadata)
