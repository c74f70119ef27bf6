"""Ranks ask each other where they are through the group's store, which needs no collective.

Each rank keeps one request open there, for a key of its own: its bell. So a rank that moves can be asked, yet sends
nothing until it is. Any call here blocks while the store's host is frozen.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_distplug.stalls.places import Place

PATIENCE = 3.0  # seconds for a rank to answer
STORE_ERRORS = (RuntimeError, OSError)

_CONNECT = timedelta(seconds=30)
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_LAST_WORDS = 1.0  # seconds that rank 0 keeps the store up for the others to stop listening


class Answer(NamedTuple):
    """A rank that has not started the run has no host, and one that is silent or has left has no place."""

    host: str = ""
    process: int = 0
    place: Place | None = None
    idle: float = 0.0
    left: bool = False


class StoreClosing(RuntimeError):
    """Rank 0 has left the run, and the store may end with it."""


class StoreClient:
    """One rank's part. `shared` has keys for this run alone, and others may be using its connection."""

    def __init__(self, shared: dist.Store, rank: int, size: int, stop: threading.Event) -> None:
        self.rank, self.size = rank, size
        self.closing = False
        self._stop = stop
        self._me = Answer(socket.gethostname(), os.getpid())
        self.last_question = ""  # whoever asked it
        self._asking: dist.Store | None = None
        # A new connection cannot learn the prefixes of `shared`, so the ranks agree on one of their own.
        self._prefix = f"distplug/stalls/{shared.compare_set('prefix', '', uuid.uuid4().hex).decode()}"
        while isinstance(shared, dist.PrefixStore):
            shared = shared.underlying_store
        self._base = shared
        self._shared = dist.PrefixStore(self._prefix, shared)
        self._shared.set(f"answer/{rank}", _encode("", self._me))

    def listen(self, whereabouts: Callable[[], tuple[Place, float]]) -> None:
        """Answer other ranks with this one's place and idle seconds, until the run ends."""
        bell = f"bell/{self.rank}"
        with contextlib.suppress(*STORE_ERRORS):
            store = self._connect()
            store.add("listeners", 1)
            while not self._stop.is_set():
                self._wait(store, bell)
                store.delete_key(bell)
                self.closing = store.check(["closing"])
                if self.closing or self._stop.is_set():
                    break
                place, idle = whereabouts()  # first, so that whoever reads the new question knows it was just asked
                question = self.last_question = store.get("question").decode()
                store.set(f"answer/{self.rank}", _encode(question, self._me._replace(place=place, idle=idle)))
            store.add("listeners", -1)

    def ask(self, last_question: str) -> dict[int, Answer] | None:
        """Return the other ranks' answers, or `None` if one of them has asked since `last_question`."""
        if self.closing:
            raise StoreClosing
        store, self._asking = self._asking or self._connect(), None  # one that fails is not used again
        if store.check(["closing"]):
            raise StoreClosing
        question = uuid.uuid4().hex
        current = self.last_question = store.compare_set("question", last_question, question).decode()
        answers = self._collect(store, question) if current == question else None
        self._asking = store
        return answers

    def leave(self) -> None:
        """Say so, and wake this rank's listener. Call it once `stop` is set."""
        if self.closing:
            return
        keys = {f"answer/{self.rank}": _encode("", self._me._replace(left=True))}
        # If the store ended under a listener, torch would print a long warning.
        keys |= {"closing": "", **_bells(range(self.size))} if self.rank == 0 else _bells([self.rank])
        with contextlib.suppress(*STORE_ERRORS):
            _set_all(self._shared, keys)
            end = time.monotonic() + _LAST_WORDS
            while self.rank == 0 and self._shared.add("listeners", 0) and time.monotonic() < end:
                time.sleep(0.002)

    def _collect(self, store: dist.Store, question: str) -> dict[int, Answer]:
        answers = {rank: Answer() for rank in range(self.size) if rank != self.rank}
        _set_all(store, _bells(answers))
        keys, end, pause = {rank: f"answer/{rank}" for rank in answers}, time.monotonic() + PATIENCE, 0.01
        while keys and not self._stop.wait(pause):
            is_last = time.monotonic() >= end
            # Getting a key that is not there would block.
            all_there = store.check(list(keys.values()))
            there = [rank for rank, key in keys.items() if all_there or store.check([key])]
            for rank, text in zip(there, store.multi_get([keys[rank] for rank in there]) if there else [], strict=True):
                answered, answer = _decode(text)
                answers[rank] = answer if answered == question else answer._replace(place=None)
                if answered == question or answer.left:
                    del keys[rank]
            if is_last:
                break
            pause = min(2 * pause, 0.2)
        return answers

    def _connect(self) -> dist.Store:
        """A TCPStore serves one call at a time, so ours must not use the connection that the job needs."""
        if not isinstance(self._base, dist.TCPStore):
            return self._shared
        host, port = self._base.host, self._base.port
        socket.create_connection((host, port), _CONNECT.seconds).close()  # torch would retry a dead host, loudly
        return dist.PrefixStore(self._prefix, dist.TCPStore(host, port, timeout=_CONNECT, wait_for_workers=False))

    def _wait(self, store: dist.Store, bell: str) -> None:
        if store is self._shared:  # its own `wait` would read a file a hundred times a second
            while not store.check([bell]) and not self._stop.wait(PATIENCE / 6):
                pass
            return
        while True:
            with contextlib.suppress(dist.DistStoreError):  # the wait ran out
                return store.wait([bell], _LONGEST_WAIT)
            if self._stop.wait(PATIENCE):
                return


def _bells(ranks: Iterable[int]) -> dict[str, str]:
    return {f"bell/{rank}": "" for rank in ranks}


def _set_all(store: Any, values: dict[str, str]) -> None:
    store.multi_set(list(values), list(values.values()))


def _encode(question: str, answer: Answer) -> str:
    return json.dumps([question, *answer])


def _decode(text: bytes) -> tuple[str, Answer]:
    question, host, process, place, idle, left = json.loads(text)
    return question, Answer(host, process, place and Place(*place), idle, left)
