"""The one communication hook that DDP allows, put together from the plan and the user's own."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.compat.training import DDPOptions
from lightning_distplug.optimizations.fit import Fit

_CASTS = {
    torch.float16: (default_hooks.fp16_compress_hook, default_hooks.fp16_compress_wrapper),
    torch.bfloat16: (default_hooks.bf16_compress_hook, default_hooks.bf16_compress_wrapper),
}


def register_hook(fit: Fit, user: DDPOptions) -> None:
    reducer, wire_dtype, group = fit.reducer, fit.exchange.wire_dtype, fit.exchange.group
    if reducer is None and wire_dtype is None and user.comm_hook is None:
        return  # DDP's own all-reduce is faster than any hook
    own = user.comm_hook
    if own is not None and reducer is not None:
        raise ValueError(f"optimizations: {reducer.name} and ddp_comm_hook both exchange gradients. Remove one.")
    if own is not None and user.comm_wrapper is not None:
        own = user.comm_wrapper(own)
    if own is not None and wire_dtype is not None:
        own = _CASTS[wire_dtype][1](own)

    # torch checks this signature, and refuses its own bf16 hooks by name on CPU builds, where they work.
    def exchange(state: object, bucket: dist.GradBucket) -> Future[Tensor]:
        if own is not None:
            return own(state, bucket)
        gradients = bucket.buffer()
        if reducer is not None and reducer.active and (reducer.takes_sparse or not gradients.is_sparse):
            return _ready(gradients)
        if gradients.is_sparse:
            return _ready(sparse_mean(gradients, group))
        if wire_dtype is not None:
            return _CASTS[wire_dtype][0](group, bucket)
        return default_hooks.allreduce_hook(group, bucket)

    fit.ddp.register_comm_hook(user.comm_state, exchange)


def sparse_mean(gradient: Tensor, group: dist.ProcessGroup) -> Tensor:
    """NCCL has no sparse all-reduce, so the entries are gathered."""
    channel, own = Channel(group), gradient.coalesce()
    indices, values = gather_over(channel, (own.indices().T, own.values() / channel.size), call="sparse gradients")
    return torch.sparse_coo_tensor(indices.T, values, gradient.shape, check_invariants=False).coalesce()


def _ready(tensor: Tensor) -> Future[Tensor]:
    future: Future[Tensor] = Future(devices=None if tensor.is_cpu else [tensor.device])
    future.set_result(tensor)
    return future
