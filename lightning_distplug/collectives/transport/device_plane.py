"""The device backend's own collectives, on flat tensors. They are queued on the device; the host does not wait."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.collectives.participants import unannounced
from lightning_distplug.collectives.payload.tensor_bytes import as_bytes

# Newer torch warns about the older names.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


class DevicePlane(NamedTuple):
    """All ranks of `group`, each with its tensors on its `device`. Counts are of elements, and by rank."""

    group: dist.ProcessGroup
    device: torch.device

    def all_gather(self, part: Tensor, counts: Sequence[int]) -> Tensor:
        """Return all ranks' parts, end to end."""
        whole = part.new_empty(sum(counts))
        if not whole.numel():
            return whole
        if len(set(counts)) == 1:
            unannounced(getattr(dist, _ALL_GATHER), as_bytes(whole), as_bytes(part), group=self.group)
        else:
            pieces = as_bytes(whole).split([count * part.itemsize for count in counts])
            unannounced(dist.all_gather, list(pieces), as_bytes(part), group=self.group)
        return whole

    def reduce_scatter(self, whole: Tensor, counts: Sequence[int]) -> Tensor:
        """Return the sum over ranks of this rank's piece of `whole`."""
        if whole.is_complex():
            pairs = self.reduce_scatter(torch.view_as_real(whole.resolve_conj()).flatten(), [2 * n for n in counts])
            return torch.view_as_complex(pairs.view(-1, 2))
        whole, count = whole.resolve_neg().contiguous(), counts[self.group.rank()]
        if not whole.numel():
            return whole
        own = whole.new_empty(count or 1)
        if len(set(counts)) == 1:
            unannounced(getattr(dist, _REDUCE_SCATTER), own, whole, group=self.group)
        else:
            filler = whole[:1]  # so that the backend need not reduce an empty piece
            pieces = [piece if len(piece) else filler for piece in whole.split(list(counts))]
            unannounced(dist.reduce_scatter, own, pieces, group=self.group)
        return own[:count]

    def all_to_all(self, outgoing: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank its run of the bytes in `outgoing`, and return the runs that arrive."""
        incoming = outgoing.new_empty(sum(received))
        unannounced(dist.all_to_all_single, incoming, outgoing, received, sent, group=self.group)
        return incoming
