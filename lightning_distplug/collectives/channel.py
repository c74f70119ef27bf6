"""The one transport: a swap of short messages between all ranks, and a transfer of tensors between pairs."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives import group as groups
from lightning_distplug.collectives.attendance import ROLL_CALL, unannounced
from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.payload.tensor_bytes import Bytes, as_bytes, from_buffer, host_bytes, on
from lightning_distplug.collectives.transport.slots import LABEL, Slots, slots_after

Transfers = Sequence[tuple[int, Tensor]]  # a rank's place in the channel, and a tensor

SMALL_BYTES = 64 << 10  # up to here, a copy into a message costs less than a transfer of its own
_TAG = 0xD157  # keeps gloo from pairing our transfers with the user's


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for source, target in pairs:
        if source is not target:
            target.copy_(source)


class Channel:
    """The ranks of `group` that take part in one call; `present` leaves out those that it does not list."""

    def __init__(self, group: groups.Group = None, present: Sequence[int] | None = None) -> None:
        members, own_rank, self._backends, self._longest_messages = groups.membership(group)
        self.group = group
        self.ranks = members if present is None else [rank for rank in members if rank in present]
        self.size = len(self.ranks)
        self.me = self.ranks.index(own_rank)
        self.peers = [*range(self.me), *range(self.me + 1, self.size)]
        self._is_whole_group = self.size == len(members)
        self._message_device = groups.device_among(self._backends, False) if self.peers else CPU
        # Messages pass through the host, which would cost a GPU tensor two copies and a wait.
        self.inline_limit = SMALL_BYTES if self.peers and self._message_device == CPU else 0

    @classmethod
    def open(cls, group: groups.Group = None) -> "Channel":
        roll_call = None if group is groups.ALONE else ROLL_CALL.get()
        return cls(group, None if roll_call is None else roll_call(group))

    def device_for(self, tensor: Tensor, on_gpu_somewhere: bool) -> torch.device:
        """Return where `tensor` must be to travel."""
        if not self.peers:
            return tensor.device
        return groups.device_among(self._backends, on_gpu_somewhere)

    def swap(self, messages: Sequence[Bytes]) -> list[Bytes]:
        """Send each rank its message and return each rank's message to us.

        The size of the first round follows from earlier swaps alone, so ranks that disagree cannot abort the
        backend. Only messages too long for it need a second.
        """
        received = list(messages)
        if not self.peers:
            return received
        slots = slots_after(self.size, self._longest_messages)
        slot, outbox = slots.size, slots.outbox
        room, longest = slot - LABEL.size, max(map(len, messages))
        staged: dict[int, Tensor] = {}
        sends, receives = [], []
        for peer in self.peers:
            message, start = messages[peer], peer * slot + LABEL.size
            LABEL.pack_into(outbox, peer * slot, len(message), longest)
            if len(message) <= room:
                outbox[start : start + len(message)] = message
                continue
            if id(message) not in staged:
                writable = bytearray(message) if isinstance(message, bytes) else message
                staged[id(message)] = on(from_buffer(writable), self._message_device)
            sends.append((peer, staged[id(message)]))
        inbox = self._swap_slots(slots)
        for peer in self.peers:
            (length, their_longest), start = LABEL.unpack_from(inbox, peer * slot), peer * slot + LABEL.size
            longest = max(longest, their_longest)
            if length <= room:
                received[peer] = bytearray(inbox[start : start + length])
            else:
                receives.append((peer, torch.empty(length, dtype=torch.uint8, device=self._message_device)))
        if self._is_whole_group:
            self._longest_messages.append(longest)
        if sends or receives:
            self.transfer(sends, receives)
        for peer, tensor in receives:
            received[peer] = host_bytes(tensor)
        return received

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        """Move tensors between pairs of ranks, in place. Both ends list a pair's tensors in the same order."""
        operations, own_sources, own_targets, staged = [], [], [], []
        packed: dict[int, Tensor] = {}  # one copy, if it needs one, however many ranks it goes to
        # Sends come first. On gloo, one whose receive is posted already is written at once, which holds up the rest.
        for place, source in sends:
            if place == self.me:
                own_sources.append(source)
            elif source.numel():
                if id(source) not in packed:
                    packed[id(source)] = as_bytes(source)
                operations.append(dist.P2POp(dist.isend, packed[id(source)], self.ranks[place], self.group, _TAG))
        for place, target in receives:
            if place == self.me:
                own_targets.append(target)
            elif target.numel():
                landing = target if target.is_contiguous() else target.new_empty(target.shape)
                operations.append(dist.P2POp(dist.irecv, as_bytes(landing), self.ranks[place], self.group, _TAG))
                staged.append((landing, target))
        under_way = unannounced(dist.batch_isend_irecv, operations) if operations else []
        _copy(zip(own_sources, own_targets, strict=True))
        for work in under_way:
            work.wait()
        _copy(staged)

    def _swap_slots(self, slots: Slots) -> memoryview:
        outbox, inbox = slots.out_tensor, slots.in_tensor
        if self._message_device != CPU:
            outbox = outbox.to(self._message_device)
            inbox = torch.empty_like(outbox)
        if self._is_whole_group:
            unannounced(dist.all_to_all_single, inbox, outbox, None, None, self.group)
        else:
            sent, received = outbox.chunk(self.size), inbox.chunk(self.size)
            self.transfer([(peer, sent[peer]) for peer in self.peers], [(peer, received[peer]) for peer in self.peers])
        return slots.inbox if inbox is slots.in_tensor else host_bytes(inbox)
