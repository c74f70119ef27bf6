"""The private API of Lightning and torch that the optimisations and `BatchShuffle` rely on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_distplug.compat.patches import Patch

STATISTICS = Patch(
    "BatchNorm's `track_running_stats`",
    "a later micro-batch, or a later group of `BatchShuffle(splits=...)`",
    "Only the first moves the running statistics.",
)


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


def finds_unused_parameters(strategy: DDPStrategy) -> bool:
    return bool(strategy._ddp_kwargs.get("find_unused_parameters"))


def syncs_batchnorm(strategy: DDPStrategy) -> bool:
    return strategy._layer_sync is not None


def wrap_without_hook(strategy: DDPStrategy) -> DistributedDataParallel:
    """Do the first half of `configure_ddp`. The second registers the user's hook, and on CUDA only."""
    assert strategy.model is not None
    return strategy._setup_model(strategy.model)


def detach_from_parameters(ddp: DistributedDataParallel) -> None:
    ddp._remove_autograd_hooks()


def awaits_gradients(ddp: DistributedDataParallel) -> bool:
    """Return whether the last backward pass has left DDP's all-reduce unfinished."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def skip_next_buffer_broadcast(ddp: Any) -> None:
    ddp.require_forward_param_sync = False


def copy_optimizer_hooks(source: Optimizer, target: Optimizer) -> None:
    vars(target).update({key: hooks.copy() for key, hooks in vars(source).items() if key.endswith("_hooks")})


def in_place_count(tensor: Tensor) -> int:
    """Return a number that rises whenever `tensor` is changed in place."""
    return tensor._version


def inductor_options(mode: str | None) -> dict[str, Any]:
    """Return the options of a `torch.compile` mode, but with the dropout masks of the uncompiled run."""
    from torch._inductor import list_mode_options

    return {**list_mode_options(mode or "default"), "fallback_random": True}


def batch_norms(module: nn.Module) -> dict[str, Any]:
    """Return the BatchNorm layers of every kind, by name."""
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}


def submodules_as_written(root: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules by name, also by the names that they had before `torch.compile` wrapped a parent."""
    named = {name: module for name, module in root.named_modules(remove_duplicate=False) if name}
    return {name.replace("_orig_mod.", ""): module for name, module in named.items()} | named


def to_device(trainer: Any, batch: Any) -> Any:
    """Do to a training batch what Lightning does between fetching it and the hooks."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def stored_tensors(module: nn.Module) -> list[tuple[str, dict[str, Any], str]]:
    """Return the name of each parameter and persistent buffer but BatchNorm's, and the dict and key that hold it."""
    return [
        (f"{path}.{name}".lstrip("."), table, name)
        for path, owner in module.named_modules()
        for table in (owner._parameters, {} if isinstance(owner, _BatchNorm) else owner._buffers)
        for name in table
        if name not in owner._non_persistent_buffers_set
    ]
