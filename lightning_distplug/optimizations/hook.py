"""The one communication hook that DDP allows, put together from the plan and the user's own."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future

from lightning_distplug.compat.training import DDPOptions
from lightning_distplug.optimizations.fit import Fit

_CASTS = {
    torch.float16: (default_hooks.fp16_compress_hook, default_hooks.fp16_compress_wrapper),
    torch.bfloat16: (default_hooks.bf16_compress_hook, default_hooks.bf16_compress_wrapper),
}


def register_hook(fit: Fit, user: DDPOptions) -> None:
    reducer, wire_dtype, group = fit._reducer, fit._wire_dtype, fit.ddp.process_group
    if reducer is None and wire_dtype is None and user.comm_hook is None:
        return  # DDP's own all-reduce is faster than any hook
    own = user.comm_hook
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
        if wire_dtype is not None and not gradients.is_sparse:
            return _CASTS[wire_dtype][0](group, bucket)
        return default_hooks.allreduce_hook(group, bucket)

    fit.ddp.register_comm_hook(user.comm_state, exchange)


def _ready(tensor: Tensor) -> Future[Tensor]:
    future: Future[Tensor] = Future(devices=[tensor.device] if tensor.is_cuda else None)
    future.set_result(tensor)
    return future
