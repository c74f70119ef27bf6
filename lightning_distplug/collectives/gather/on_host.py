"""Gather CPU tensors. Small ones came with the header; large ones go straight into their slices of the result."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import Reader
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather.layout import Layout
from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.payload.tensor_bytes import wrap_bytes
from lightning_distplug.collectives.transport.allocation import allocate

_Queue = list[tuple[int, Tensor]]


class HostGather:
    """Takes one call's tensors in turn. Their results are whole once `finish` has returned."""

    def __init__(self, channel: Channel, receivers: range, readers: Sequence[Reader]) -> None:
        self._channel, self._receivers, self._readers = channel, receivers, readers
        self._rounds: dict[int, tuple[_Queue, _Queue]] = defaultdict(lambda: ([], []))  # sends and receives

    def add(self, layout: Layout, part: Tensor) -> Tensor | None:
        """Return the result, on a rank that gets one."""
        channel, whole, own_piece = self._channel, None, None
        device = CPU if channel.peers else part.device
        if channel.me in self._receivers:
            if not layout.axis and 0 < max(layout.byte_counts) <= channel.inline_limit:
                content = bytearray().join(map(Reader.take, self._readers, layout.byte_counts))
                return wrap_bytes(content, part.dtype, layout.shape)
            whole = allocate(layout.shape, part.dtype, device)
            pieces = layout.pieces(whole)
            self._receive(layout, pieces)
            own_piece = pieces[channel.me]
        if layout.byte_counts[channel.me] > channel.inline_limit:
            part = part.detach()
            is_ready = part.device == device and part.is_contiguous() and not part.is_conj()
            if not is_ready and own_piece is not None and own_piece.is_contiguous():
                part = own_piece.copy_(part)  # the copy that it needs to travel is then no extra one
            for number, chunk in enumerate(layout.chunks(part.to(device))):
                self._rounds[number][0].extend((place, chunk) for place in self._receivers)
        return whole

    def finish(self) -> None:
        for number in sorted(self._rounds):
            self._channel.transfer(*self._rounds.pop(number))

    def _receive(self, layout: Layout, pieces: Sequence[Tensor]) -> None:
        for place, (piece, count) in enumerate(zip(pieces, layout.byte_counts, strict=True)):
            if 0 < count <= self._channel.inline_limit:
                piece.copy_(wrap_bytes(bytearray(self._readers[place].take(count)), piece.dtype, piece.shape))
            elif count:
                for number, chunk in enumerate(layout.chunks(piece)):
                    self._rounds[number][1].append((place, chunk))


def sum_on_owners(channel: Channel, layouts: Sequence[Layout], gradients: Sequence[Tensor]) -> list[Tensor]:
    """Return the sum over ranks of this rank's piece of each gradient."""
    sends: _Queue = []
    receives: _Queue = []
    stacks = []
    for layout, gradient in zip(layouts, gradients, strict=True):
        stack = gradient.new_empty((channel.size, *layout.piece_shape(channel.me)))
        sends.extend(enumerate(layout.pieces(gradient)))
        receives.extend(enumerate(stack))
        stacks.append(stack)
    channel.transfer(sends, receives)
    return [torch.sum(stack, 0) for stack in stacks]
