"""Validate with rank 0's buffers, which are the ones that a checkpoint stores."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_distplug.collectives.group import backend_device, rank
from lightning_distplug.collectives.payload.tensor_bytes import as_bytes


@contextmanager
def rank_zero_buffers(model: DistributedDataParallel) -> Iterator[None]:
    """Broadcast the buffers. DDP would do it in its first forward pass, which a rank without data never runs."""
    buffers = [each for name, each in model.module.named_buffers() if name not in model.parameters_to_ignore]
    # With `broadcast_buffers=False`, the user wants each rank to train on with its own.
    kept = [] if model.broadcast_buffers else [(buffer, buffer.clone()) for buffer in buffers]
    if buffers := sorted(buffers, key=lambda buffer: -buffer.element_size()):  # so that each starts aligned
        device = backend_device(prefer=buffers[0].device)
        content = torch.cat([as_bytes(buffer).to(device) for buffer in buffers])
        dist.broadcast(content, 0)
        for buffer, part in zip(buffers, content.split([buffer.nbytes for buffer in buffers]), strict=True):
            if rank() != 0:
                buffer.detach().copy_(part.view(buffer.dtype).view(buffer.shape))
    try:
        yield
    finally:
        for buffer, own in kept:
            buffer.detach().copy_(own)
