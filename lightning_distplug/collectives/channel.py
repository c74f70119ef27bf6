"""The ranks of one call, and what they can do: swap short messages, transfer CPU tensors, and reach their devices."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives import group as groups
from lightning_distplug.collectives.participants import PARTICIPANTS, Kind
from lightning_distplug.collectives.payload.tensor_bytes import Bytes, as_bytes, from_buffer
from lightning_distplug.collectives.transport import planes
from lightning_distplug.collectives.transport.device_plane import DevicePlane
from lightning_distplug.collectives.transport.slots import Slots, slots_for

Transfers = Sequence[tuple[int, Tensor]]  # a rank's place in the channel, and a tensor

SMALL_BYTES = 64 << 10  # up to here, a copy into a message costs less than a transfer of its own
FEW_RANKS = 32  # beyond, a transfer for each rank costs the host more than one more all-to-all


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for source, target in pairs:
        if source is not target:
            target.copy_(source)


class Channel:
    """The ranks of `group` that take part in one call; `present` leaves out those that it does not list."""

    def __init__(self, group: groups.Group = None, present: Sequence[int] | None = None) -> None:
        members = groups.membership(group)
        self.group = group
        self.ranks = members.ranks if present is None else [*filter(set(present).__contains__, members.ranks)]
        self.size = len(self.ranks)
        self.me = self.ranks.index(members.own_rank)
        self.peers = [*range(self.me), *range(self.me + 1, self.size)]
        self.inline_limit = SMALL_BYTES if self.peers else 0
        self.has_few_ranks = self.size <= FEW_RANKS
        self._process_group: Any = dist.group.WORLD if group is None else group
        self._all_present = self.size == len(members.ranks)
        # A backend's collectives need all of its ranks.
        self._device_types = members.device_backends if self.peers and self._all_present else {}

    @classmethod
    def open(cls, group: groups.Group = None, kind: Kind = "gather") -> "Channel":
        participants = None if group is groups.ALONE else PARTICIPANTS.get()
        return cls(group, None if participants is None else participants(group, kind))

    def stays_on_device(self, tensor: Tensor) -> bool:
        """Say whether `tensor` can travel on the device plane. If not, it takes the host plane."""
        return not tensor.is_cpu and tensor.device.type in self._device_types

    def device_plane(self, tensors: Iterable[Tensor]) -> DevicePlane:
        """Return the plane for `tensors`, which are on a device on some rank."""
        own = next((tensor.device for tensor in tensors if self.stays_on_device(tensor)), None)
        return DevicePlane(self._process_group, groups.accelerator_of(self.group, own))

    def swap(self, messages: Sequence[Bytes]) -> list[Bytes]:
        """Send each rank its message and return each rank's message to us, on the host plane.

        The size of the first round follows from earlier swaps alone, so ranks that disagree cannot abort the
        backend. It grows only while long messages repeat. Only messages too long for it need a second round.
        """
        if not self.peers:
            return list(messages)
        outgoing, history = list(messages), planes.longest_messages(self._process_group)
        outgoing[self.me] = b""
        slots = slots_for(self.size, min(history))
        lengths, longest = self._swap_slots(slots, outgoing, max(map(len, messages)))
        if self._all_present:
            history.append(longest)
        if longest > slots.room and not self.has_few_ranks and slots_for(self.size, longest).room >= longest:
            slots = slots_for(self.size, longest)
            self._swap_slots(slots, outgoing, longest)
        received: list[Any] = slots.read(lengths)
        if longest > slots.room:
            long = {id(message): message for message in outgoing if len(message) > slots.room}
            tensors = {key: from_buffer(each) for key, each in long.items()}
            self.transfer(
                [(peer, tensors[id(outgoing[peer])]) for peer in self.peers if id(outgoing[peer]) in long],
                [(peer, from_buffer(received[peer])) for peer in self.peers if lengths[peer] > slots.room],
            )
        received[self.me] = messages[self.me]
        return received

    def slots(self, use: str) -> Slots:
        """Return buffers like those of the next `swap`, which only calls for the same `use` share."""
        return slots_for(self.size, min(planes.longest_messages(self._process_group)), use)

    def start_swap(self, slots: Slots, message: bytes) -> Callable[[], list[Bytes]]:
        """Start sending all ranks a `message` that fits the `slots`, and return what waits for theirs."""
        (slots.write if self.has_few_ranks else slots.write_many)([message] * self.size, len(message))
        wait = planes.host_plane(self._process_group, True).start_swap(slots)

        def messages() -> list[Bytes]:
            wait()
            return slots.read(slots.lengths)

        return messages

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        """Move CPU tensors between pairs of ranks, in place. Both ends list a pair's tensors in the same order."""
        outgoing, incoming, own_sources, own_targets, staged = [], [], [], [], []
        packed: dict[int, Tensor] = {}  # one copy, if it needs one, however many ranks it goes to
        for place, source in sends:
            if place == self.me:
                own_sources.append(source)
            elif source.numel():
                if id(source) not in packed:
                    packed[id(source)] = as_bytes(source)
                outgoing.append((self.ranks[place], packed[id(source)]))
        for place, target in receives:
            if place == self.me:
                own_targets.append(target)
            elif target.numel():
                landing = target if target.is_contiguous() else target.new_empty(target.shape)
                incoming.append((self.ranks[place], as_bytes(landing)))
                staged.append((landing, target))
        waits = []
        if outgoing or incoming:
            waits = planes.host_plane(self._process_group, self._all_present).start(outgoing, incoming)
        _copy(zip(own_sources, own_targets, strict=True))
        for wait in waits:
            wait()
        _copy(staged)

    def _swap_slots(self, slots: Slots, messages: Sequence[Bytes], longest: int) -> tuple[Sequence[int], int]:
        (slots.write if self.has_few_ranks else slots.write_many)(messages, longest)
        if self._all_present:
            planes.host_plane(self._process_group, True).start_swap(slots)()
        else:
            self.transfer(*(list(enumerate(box.chunk(self.size))) for box in (slots.outbox, slots.inbox)))
        return slots.lengths.tolist(), max(slots.longest)
