"""The private API of Lightning and torch that training optimisations rely on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class DDPOptions:
    """What the user passed to `DDPStrategy`, which has no public way to read it back."""

    static_graph: bool
    comm_hook: Callable[..., Any] | None
    comm_state: object
    comm_wrapper: Callable[..., Any] | None
    averaging_period: int | None


def ddp_options(strategy: DDPStrategy) -> DDPOptions:
    return DDPOptions(
        static_graph=bool(strategy._ddp_kwargs.get("static_graph")),
        comm_hook=strategy._ddp_comm_hook,
        comm_state=strategy._ddp_comm_state,
        comm_wrapper=strategy._ddp_comm_wrapper,
        averaging_period=strategy._model_averaging_period,
    )


def syncs_batchnorm(strategy: DDPStrategy) -> bool:
    return strategy._layer_sync is not None


def wrap_without_hook(strategy: DDPStrategy) -> DistributedDataParallel:
    """Do the first half of `configure_ddp`. The second registers the user's hook, and on CUDA only."""
    assert strategy.model is not None
    return strategy._setup_model(strategy.model)


def skip_next_buffer_broadcast(ddp: DistributedDataParallel) -> None:
    ddp.require_forward_param_sync = False


def default_store() -> dist.Store:
    """Return the key-value store behind the default group, which still works when ranks are out of step."""
    return dist.distributed_c10d._get_default_store()
