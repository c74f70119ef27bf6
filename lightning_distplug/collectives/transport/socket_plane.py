"""The host plane over a socket for each pair. The calling thread moves the bytes, where gloo would wake two others."""

import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.collectives.payload.tensor_bytes import host_bytes
from lightning_distplug.collectives.transport.host_plane import Pairwise, Wait
from lightning_distplug.collectives.transport.slots import Slots

Buffers = dict[int, list[memoryview]]  # by socket descriptor

# A stream has no message boundaries, so each exchange says what it is: ranks in different calls must not pair up.
_LABEL = struct.Struct("?q")  # whether all ranks take part, and the length
_MOST_BUFFERS = 1024  # in one system call
_UNIX_BUFFER_BYTES = 512 << 10  # for bytes on their way to one rank; fewer cost more turns, and more gain nothing
_AWAKE_SECONDS = 0.001  # waking up costs more than a short message, and slows the work that follows
_FIRST_WAIT_MS = 100  # before the group is asked for its timeout
_LONGEST_WAIT_MS = 2**31 - 1  # that `poll` takes


def _poll_awake(poll: "select.poll") -> list[tuple[int, int]]:
    """Wait for a moment without sleeping. Whatever else wants the core goes first."""
    deadline = time.perf_counter() + _AWAKE_SECONDS
    while not (events := poll.poll(0)) and time.perf_counter() < deadline:
        os.sched_yield()
    return events


class SocketPlane:
    """Over `sockets`, one for each other global rank. `ranks` are the group's, in order."""

    def __init__(self, sockets: dict[int, socket.socket], ranks: list[int], timeout: Callable[[], timedelta]) -> None:
        self._links = {rank: each.fileno() for rank, each in sockets.items()}
        self._rank_at = {link: rank for rank, link in self._links.items()}
        self._ranks, self._timeout = ranks, timeout
        self._unfinished = threading.Lock()  # stays held after an error, which leaves the streams out of step
        for each in sockets.values():
            each.setblocking(False)
            if each.family == socket.AF_UNIX:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)
            else:  # TCP sizes its own buffers, but would hold a short message back
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            weakref.finalize(self, each.close).atexit = False  # the user's exit handlers may still gather

    def swap(self, slots: Slots) -> None:
        sends, receives = {}, {}
        for rank, (outgoing, incoming) in zip(self._ranks, slots.by_rank, strict=True):
            filled = slots.filled_part(outgoing)
            if (link := self._links.get(rank)) is None:
                incoming[: len(filled)] = filled
            else:
                sends[link], receives[link] = [filled], [incoming]
        self._exchange(sends, receives, among_all=True)

    def start(self, sends: Pairwise, receives: Pairwise) -> list[Wait]:
        """Return what to call to make the transfers."""
        return [partial(self._transfer, sends, receives)]

    def _transfer(self, sends: Pairwise, receives: Pairwise) -> None:
        self._exchange(self._by_link(sends), self._by_link(receives), among_all=False)

    def _by_link(self, transfers: Pairwise) -> Buffers:
        buffers: Buffers = {}
        for rank, tensor in transfers:
            buffers.setdefault(self._links[rank], []).append(host_bytes(tensor))
        return buffers

    def _exchange(self, sends: Buffers, targets: Buffers, among_all: bool) -> None:
        if not self._unfinished.acquire(blocking=False):
            raise dist.DistError(
                "An earlier collective on this group has not finished: it failed, was interrupted, or runs in another "
                "thread. Make one call at a time on a group, and start the job again after a failure."
            )
        poll, labels = select.poll(), {link: bytearray(_LABEL.size) for link in targets}
        receives = {link: [memoryview(label)] for link, label in labels.items()}
        for link in receives:
            poll.register(link, select.POLLIN)
        for link, buffers in list(sends.items()):
            buffers.insert(0, memoryview(_LABEL.pack(among_all, sum(map(len, buffers)))))
            if not self._advance(link, sends, os.writev):
                poll.register(link, select.POLLOUT | select.POLLIN * (link in receives))
        while sends or receives:
            ready = _poll_awake(poll) if among_all else []  # in a long transfer, the other ranks need the cores
            for link, event in ready or poll.poll(_FIRST_WAIT_MS) or self._wait_longer(poll, [*sends, *receives]):
                sent = event != select.POLLIN and link in sends and self._advance(link, sends, os.writev)
                received = event != select.POLLOUT and link in receives and self._advance(link, receives, os.readv)
                if received and link in labels:
                    receives[link] = self._room_for(link, labels.pop(link), targets[link], among_all)
                    received = self._advance(link, receives, os.readv)
                if link not in sends and link not in receives:
                    poll.unregister(link)
                elif sent or received:
                    poll.modify(link, select.POLLOUT if received else select.POLLIN)
        self._unfinished.release()

    def _room_for(self, link: int, label: bytearray, targets: list[memoryview], among_all: bool) -> list[memoryview]:
        """Return where the bytes after `label` go. A transfer fills its targets, and a swap the start of its slot."""
        theirs_is_among_all, length = _LABEL.unpack(label)
        room = [targets[0][:length]] if among_all else targets
        if theirs_is_among_all != among_all or length != sum(map(len, room)):
            rank = self._rank_at[link]
            raise dist.DistError(f"Rank {rank} is in another collective. Make the same calls in the same order.")
        return room

    def _advance(self, link: int, pending: Buffers, move: Callable[[int, list[memoryview]], int]) -> bool:
        """Move what the socket takes or has, and say whether that was all."""
        buffers = pending[link]
        try:
            count = move(link, buffers[:_MOST_BUFFERS])
        except BlockingIOError:
            return False
        except ConnectionError:
            count = 0
        except OSError as error:
            raise dist.DistNetworkError(f"Rank {self._rank_at[link]} cannot be reached: {error}") from error
        if not count:
            rank = self._rank_at[link]
            raise dist.DistNetworkError(f"Connection closed by rank {rank}: it has failed, was killed, or has ended.")
        for done, buffer in enumerate(buffers):
            if count < len(buffer):
                buffers[: done + 1] = [buffer[count:]]
                return False
            count -= len(buffer)
        del pending[link]
        return True

    def _wait_longer(self, poll: "select.poll", links: list[int]) -> list[tuple[int, int]]:
        limit = self._timeout() // timedelta(milliseconds=1)
        if not (events := poll.poll(min(max(limit - _FIRST_WAIT_MS, 0), _LONGEST_WAIT_MS))):
            late = sorted({self._rank_at[link] for link in links})
            raise dist.DistNetworkError(f"Timed out waiting {limit}ms for {name_ranks(late)}.")
        return events
