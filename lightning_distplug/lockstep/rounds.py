"""One exchange of short messages between all ranks' hosts, which a rank may start now and await later."""

import pickle
from typing import Any

from lightning_distplug.collectives.agreement import CollectiveError, header_of, reconcile_calls, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import name_ranks


class Round:
    """Every rank tells all the others a note and a payload. Making a round starts it, and does not wait.

    Each rank's message has a fixed room, which is never less than 216 bytes. It holds `(note, payload)`, or `(note,)`
    if the payload does not fit, or `()` if even the note does not.

    Args:
        subject: Names the round. Ranks that are in different calls get an error.
        note: A few of Python's own numbers: a float takes 9 bytes, and one of numpy's about 100. Notes always arrive
            in the first message, so ranks may ask for them at different times.
        payload: Anything. If it is too long for the first message, `payloads` is a collective of its own.
    """

    def __init__(self, channel: Channel, subject: str, note: Any = None, payload: Any = None) -> None:
        self._channel, self._subject, self._payload = channel, subject, payload
        self._contents: list[tuple[Any, ...]] | None = None  # by rank, once they have arrived
        if not channel.peers:
            self._contents = [(note, payload)]
            return
        self._header = header_of(subject)
        slots = channel.slots(use=subject)
        self._room = slots.room - len(self._header)
        for content in ((note, payload), (note,), ()):
            if len(message := pickle.dumps(content)) <= self._room:
                break
        self._wait = channel.start_swap(slots, self._header + message)

    def notes(self) -> list[Any]:
        return [content[0] for content in self._contents or self._receive()]

    def payloads(self) -> list[Any]:
        """All ranks must ask at the same point."""
        contents = self._contents or self._receive()
        if 1 in map(len, contents):
            return share(self._channel, self._subject, self._payload)
        return [payload for _, payload in contents]

    def _receive(self) -> list[tuple[Any, ...]]:
        header, contents = self._header, []
        for message in self._wait():
            if message[: len(header)] != header:
                reconcile_calls(self._channel, self._subject)
            contents.append(pickle.loads(message[len(header) :]))
        if not all(contents):
            ranks = [rank for rank, content in zip(self._channel.ranks, contents, strict=True) if not content]
            raise CollectiveError(
                f"On {name_ranks(ranks)}, what the ranks tell each other at {self._subject} is longer than the "
                f"{self._room} bytes that each of {self._channel.size} ranks may send. It grows with each training "
                "stream that `shard_streams=True` splits, so combine those streams into one, or shard them yourself."
            )
        self._contents = contents
        return contents
