"""Validate with rank 0's buffers, which are the ones that a checkpoint stores."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import backend_device
from lightning_distplug.collectives.participants import unannounced
from lightning_distplug.collectives.payload.tensor_bytes import as_bytes


@contextmanager
def rank_zero_buffers(channel: Channel, model: DistributedDataParallel, callbacks: Iterable[object]) -> Iterator[None]:
    """DDP would broadcast them in its first forward pass, after the start hooks, and only on ranks with data.

    With `broadcast_buffers=False` they are each rank's own. Then only normalisation statistics are lent, and put back.
    """
    # Weight averaging is about to swap these in.
    averaged = [each for callback in callbacks for each in vars(callback).values() if isinstance(each, AveragedModel)]
    buffers = _buffers(model.module, model)
    for number, each in enumerate(averaged):
        buffers |= {f"{number}/{name}": buffer for name, buffer in _buffers(each.module, model).items()}
    kept = [] if model.broadcast_buffers else [(buffer, buffer.clone()) for buffer in buffers.values()]
    _copy_rank_zeros(channel, buffers)
    try:
        yield
    finally:
        for buffer, own in kept:
            buffer.detach().copy_(own)


def sync_as_ddp_would(channel: Channel, model: DistributedDataParallel) -> None:
    """Call this after the start hooks, which may have swapped other buffers in."""
    if model.broadcast_buffers:
        _copy_rank_zeros(channel, _buffers(model.module, model))


def sync_statistics(channel: Channel, root: nn.Module) -> None:
    """A sharded model has no DDP to do it. Training does not read them, so they need not be put back."""
    layers = {name: each for name, each in root.named_modules() if hasattr(each, "track_running_stats")}
    named = (each for name, layer in layers.items() for each in layer.named_buffers(name, recurse=False))
    if buffers := {name: buffer for name, buffer in named if type(buffer) is Tensor}:
        _copy_rank_zeros(channel, buffers)


def _buffers(root: nn.Module, model: DistributedDataParallel) -> dict[str, Tensor]:
    return {
        name: buffer
        for prefix, module in root.named_modules()
        if model.broadcast_buffers or hasattr(module, "track_running_stats")
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if name not in model.parameters_to_ignore
        and buffer.layout is torch.strided
        and not nn.parameter.is_lazy(buffer)
    }


def _copy_rank_zeros(channel: Channel, buffers: dict[str, Tensor]) -> None:
    forms = share(channel, "buffers", {name: (tuple(each.shape), str(each.dtype)) for name, each in buffers.items()})
    alike = [buffers[name] for name, form in forms[0].items() if all(each.get(name) == form for each in forms)]
    alike = sorted(
        (each for each in alike if each.numel()), key=lambda each: -each.element_size()
    )  # keeps them aligned
    if not alike or not channel.peers:
        return
    device = backend_device(channel.group, prefer=alike[0].device)
    content = torch.cat([as_bytes(buffer).to(device) for buffer in alike])
    unannounced(dist.broadcast, content, channel.ranks[0], channel.group)
    for buffer, part in zip(alike, content.split([buffer.nbytes for buffer in alike]), strict=True):
        if channel.me != 0:
            buffer.detach().copy_(part.view(buffer.dtype).view(buffer.shape))
