"""How a technique reaches the other ranks: many tensors at once, in one message for each dtype."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_distplug.optimizations.flags import loss_scaler


class Exchange:
    """The ranks that DDP syncs, and what it syncs among them.

    Attributes:
        trainer: The Trainer.
        group: DDP's process group.
        world_size: The number of ranks in it.
        names: The name of each parameter that DDP syncs.
        wire_dtype: What floats are cast to while they travel, or `None`. The casts set it.
    """

    def __init__(self, trainer: Trainer, ddp: DistributedDataParallel) -> None:
        # `ddp` itself is not kept: a live wrapper leaves its hooks on the parameters.
        self.trainer = trainer
        self.group: dist.ProcessGroup = ddp.process_group
        self.world_size = dist.get_world_size(self.group)
        self._ignored = set(ddp.parameters_to_ignore)
        self._syncs_buffers = ddp.broadcast_buffers
        self._device = trainer.strategy.root_device
        self.names: dict[Tensor, str] = {}
        self.name_parameters()
        self.wire_dtype: torch.dtype | None = None

    def name_parameters(self) -> None:
        """Bring `names` up to date. The strategy calls this when parameters have been added."""
        self.names = {each: name for name, each in self.trainer.lightning_module.named_parameters() if self.syncs(name)}

    def syncs(self, name: str) -> bool:
        """Tell whether a parameter or buffer is shared by the ranks, and not one that DDP was told to ignore."""
        return name not in self._ignored

    def average(self, tensors: Iterable[Tensor], cast: bool = True) -> None:
        """Replace each tensor by its mean over the ranks. `cast=False` sends them at their own precision."""
        for alike in by_dtype(tensors):
            # Dividing first keeps the sum within a 16-bit dtype's range.
            flat = self._flatten(alike).div_(self.world_size)
            if cast and self.wire_dtype == torch.float16 and loss_scaler(self.trainer) and not flat.is_complex():
                flat = self._sum_scaled(flat)
            else:
                flat = self.narrowed(flat) if cast else flat
                dist.all_reduce(flat, group=self.group)
            unflatten_into(alike, flat)

    def copy_buffers_from_first_rank(self, module: torch.nn.Module) -> None:
        """Do for the fit's module, or for a copy of it, what DDP does before a forward pass."""
        if self._syncs_buffers:
            with torch.inference_mode():  # a buffer that was made during validation cannot be written otherwise
                self.copy_from_first_rank(buffer.data for name, buffer in module.named_buffers() if self.syncs(name))

    def copy_from_first_rank(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with the first rank's."""
        for alike in by_dtype(tensors):
            flat = self._flatten(alike)
            dist.broadcast(flat, dist.get_global_rank(self.group, 0), group=self.group)
            unflatten_into(alike, flat)

    def narrowed(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in the dtype that it travels in."""
        return tensor if self.wire_dtype is None or tensor.is_complex() else tensor.to(self.wire_dtype)

    def _flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(-1).to(self._device) for tensor in tensors])

    def _sum_scaled(self, flat: Tensor) -> Tensor:
        """Keep the small values that loss scaling has saved from float16, though they are unscaled by now.

        The loss scale itself could overflow here, too late to skip the step. A scale from the largest value cannot.
        """
        if not flat.numel():
            return flat
        largest = flat.abs().max().float() * self.world_size
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.group)
        scale = (15 - largest.log2().ceil()).clamp(-100, 100).exp2()
        sent = flat.mul_(scale).half()
        dist.all_reduce(sent, group=self.group)
        return flat.copy_(sent).div_(scale)


def by_dtype(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())


def unflatten_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
