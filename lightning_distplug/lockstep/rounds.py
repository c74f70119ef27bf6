"""One round between the hosts, which a rank may start now and await later."""

import pickle
from typing import Any

from lightning_distplug.collectives.agreement import header_of, require_call, share
from lightning_distplug.collectives.channel import Channel


class Round:
    """Every rank tells all the others a note and a payload. Making one starts it, and does not wait.

    Args:
        subject: Names the round. Ranks that are in different calls get an error.
        note: A few numbers. They always arrive in the first message, so ranks may ask for them at different times.
        payload: Anything. If it is too long for that message, `payloads` is a collective of its own.
    """

    def __init__(self, channel: Channel, subject: str, note: Any = None, payload: Any = None) -> None:
        self._channel, self._subject, self._payload = channel, subject, payload
        self._received: list[tuple[Any, Any]] | None = None
        if not channel.peers:
            self._received = [(note, payload)]
            return
        self._header = header_of(subject)
        slots = channel.slots(use=subject)
        message = self._header + pickle.dumps((note, payload))
        if len(message) > slots.room:
            message = self._header + pickle.dumps((note, ...))
        self._wait = channel.start_swap(slots, message)

    def notes(self) -> list[Any]:
        return [note for note, _ in self._messages()]

    def payloads(self) -> list[Any]:
        """All ranks must ask at the same point."""
        payloads = [payload for _, payload in self._messages()]
        return share(self._channel, self._subject, self._payload) if any(each is ... for each in payloads) else payloads

    def _messages(self) -> list[tuple[Any, Any]]:
        if self._received is None:
            messages = self._wait()
            require_call(self._channel, self._subject, messages)
            self._received = [pickle.loads(message[len(self._header) :]) for message in messages]
        return self._received
