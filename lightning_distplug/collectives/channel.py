"""The one transport: a swap of short messages between all ranks, and a transfer of tensors between pairs."""

import struct
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives import group as groups
from lightning_distplug.collectives.packing import CPU, Bytes, as_bytes, from_buffer

Transfers = Sequence[tuple[int, Tensor]]  # each a peer's place in the channel, and a contiguous tensor

SMALL_BYTES = 64 << 10  # up to here, a copy into a message costs less than a transfer of its own
_LENGTH = struct.Struct("<q")
_TAG = 0xD157  # keeps gloo from pairing our transfers with the user's


def slot_bytes(ranks: int) -> int:
    """Return the room for each peer in a swap's first round. It shrinks so that the round stays small."""
    return max(128, min(16 << 10, (64 << 10) // ranks))


class Channel:
    """The ranks of `group` that take part in one call; `present` leaves out those that it does not list."""

    # Set during exact evaluation, where a rank may have no step: returns the global ranks that make this call.
    roll_call: ClassVar[Callable[[groups.Group], Sequence[int]] | None] = None
    # Lets exact evaluation tell our calls into torch from the user's.
    busy: ClassVar[bool] = False

    def __init__(self, group: groups.Group = None, present: Sequence[int] | None = None) -> None:
        members = groups.global_ranks(group)
        self.group = group
        self.ranks = members if present is None else [rank for rank in members if rank in present]
        self.size = len(self.ranks)
        self.me = self.ranks.index(groups.rank())
        self.peers = [place for place in range(self.size) if place != self.me]
        self._is_whole_group = self.size == len(members)
        self._message_device = groups.backend_device(group) if self.peers else CPU
        # Messages pass through the host, which would cost a GPU tensor two copies and a wait.
        self.inline_limit = SMALL_BYTES if self.peers and self._message_device == CPU else 0

    @classmethod
    def open(cls, group: groups.Group = None) -> "Channel":
        return cls(group, None if Channel.roll_call is None else Channel.roll_call(group))

    def device_for(self, tensor: Tensor, on_gpu_somewhere: bool) -> torch.device:
        """Return where `tensor` must be to travel."""
        if not self.peers:
            return tensor.device
        return groups.backend_device(self.group, torch.device("cuda") if on_gpu_somewhere else CPU)

    def swap(self, messages: Sequence[Bytes]) -> list[Bytes]:
        """Send each rank its message and return each rank's message to us.

        The first round has the same size in every call, so ranks that disagree cannot abort the backend. Only
        messages too long for it need a second.
        """
        received = list(messages)
        if not self.peers:
            return received
        slot = slot_bytes(self.size)
        room = slot - _LENGTH.size
        outbox = bytearray(slot * self.size)
        staged: dict[int, Tensor] = {}
        sends, receives = [], []
        for peer in self.peers:
            message, start = messages[peer], peer * slot + _LENGTH.size
            _LENGTH.pack_into(outbox, peer * slot, len(message))
            if len(message) <= room:
                outbox[start : start + len(message)] = message
                continue
            if id(message) not in staged:
                writable = bytearray(message) if isinstance(message, bytes) else message
                staged[id(message)] = from_buffer(writable).to(self._message_device)
            sends.append((peer, staged[id(message)]))
        inbox = self._swap_slots(from_buffer(outbox).to(self._message_device)).cpu().numpy().data
        for peer in self.peers:
            (length,), start = _LENGTH.unpack_from(inbox, peer * slot), peer * slot + _LENGTH.size
            if length <= room:
                received[peer] = inbox[start : start + length]
            else:
                receives.append((peer, torch.empty(length, dtype=torch.uint8, device=self._message_device)))
        self.transfer(sends, receives)
        for peer, tensor in receives:
            received[peer] = tensor.cpu().numpy().data
        return received

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        """Move tensors between pairs of ranks, in place. Both ends list a pair's tensors in the same order."""
        operations = [
            dist.P2POp(operation, as_bytes(tensor), self.ranks[peer], self.group, _TAG)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in transfers
            if tensor.numel()
        ]
        if operations:
            for work in self._unguarded(dist.batch_isend_irecv, operations):
                work.wait()

    def _swap_slots(self, outbox: Tensor) -> Tensor:
        inbox = torch.empty_like(outbox)
        if self._is_whole_group:
            self._unguarded(dist.all_to_all_single, inbox, outbox, None, None, self.group)
        else:
            sent, received = outbox.chunk(self.size), inbox.chunk(self.size)
            self.transfer([(peer, sent[peer]) for peer in self.peers], [(peer, received[peer]) for peer in self.peers])
        return inbox

    @staticmethod
    def _unguarded(function: Callable[..., list[dist.Work]], *args: object) -> list[dist.Work]:
        Channel.busy = True
        try:
            return function(*args)
        finally:
            Channel.busy = False
