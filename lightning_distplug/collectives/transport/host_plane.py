"""Move CPU bytes between ranks: over a host-side backend, or through the device if there is none."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives.participants import unannounced
from lightning_distplug.collectives.transport.slots import Slots

Pairwise = Sequence[tuple[int, Tensor]]  # a global rank, and the bytes for or from it
Wait = Callable[[], Any]

_TAG = 0xD157  # keeps gloo from pairing our transfers with the user's


class HostPlane:
    """Over `backend`, which takes CPU tensors. `places` has each global rank's number in it."""

    def __init__(self, backend: Any, places: dict[int, int], timeout: timedelta | None = None) -> None:
        self._backend, self._places = backend, places
        self._timeout = () if timeout is None else (timeout,)  # gloo's pairs keep the one that they connected with

    def start_swap(self, slots: Slots) -> Wait:
        return unannounced(self._backend.alltoall_base, slots.inbox, slots.outbox, [], []).wait

    def start(self, sends: Pairwise, receives: Pairwise) -> list[Wait]:
        """Start transfers, and return what to call to finish them."""
        # Sends come first. On gloo, one whose receive is posted already is written at once, which holds up the rest.
        return [
            partial(unannounced(operation, [tensor], self._places[rank], _TAG).wait, *self._timeout)
            for operation, transfers in ((self._backend.send, sends), (self._backend.recv, receives))
            for rank, tensor in transfers
        ]


class StagedHostPlane:
    """The same through the device's backend. It costs device memory, and the host waits for each copy."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device

    def start_swap(self, slots: Slots) -> Wait:
        staged = torch.empty_like(slots.inbox, device=self._device)
        unannounced(dist.all_to_all_single, staged, slots.outbox.to(self._device), group=self._group)
        return partial(slots.inbox.copy_, staged)

    def start(self, sends: Pairwise, receives: Pairwise) -> list[Wait]:
        distinct = {id(tensor): tensor for _, tensor in sends}
        staged = {key: tensor.to(self._device) for key, tensor in distinct.items()}
        pair = partial(unannounced, dist.P2POp)
        operations = [pair(dist.isend, staged[id(tensor)], rank, self._group) for rank, tensor in sends]
        copies: list[Wait] = []
        for rank, target in receives:
            landing = torch.empty_like(target, device=self._device)
            operations.append(pair(dist.irecv, landing, rank, self._group))
            copies.append(partial(target.copy_, landing))
        return [*(work.wait for work in unannounced(dist.batch_isend_irecv, operations)), *copies]
