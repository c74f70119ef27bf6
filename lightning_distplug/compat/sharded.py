"""What torch keeps private about FSDP2, and Lightning about its `ModelParallelStrategy`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.fabric.utilities.load import _METADATA_FILENAME
from torch import Tensor, nn

from lightning_distplug.collectives.group import ALONE, Group, membership
from lightning_distplug.collectives.participants import unannounced
from lightning_distplug.collectives.payload.subclasses import is_pending
from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.process_groups import collective_count

Unit = Any  # the parameters that FSDP gathers in one collective
Watcher = Callable[[Unit], None]

SHARDED = Patch(
    "FSDP's gathering of a layer, and the Trainer's inference mode and clipping",
    "a run of `DistPlugModelParallelStrategy`",
    "Ranks may need different layers. A gathered layer must stay trainable, and a norm must span all meshes.",
)
REST = "_distplug_rest"  # the attribute of a module that the strategy has sharded, which holds FSDP's root
REST_OF_CHECKPOINT = _METADATA_FILENAME
seed_workers_by = _auto_add_worker_init_fn

_WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_gather_calls = 0


def is_dtensor(value: object) -> bool:
    """Importing the class takes long, and without the import there is none."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def whole(tensor: Any) -> Any:
    """Return a plain tensor. For a `DTensor`, all ranks of its mesh must call this."""
    tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return tensor.clone() if is_pending(tensor) else tensor


def laid_out_like(full: Tensor, like: Any) -> Tensor:
    """Return this rank's part of `full`, which every rank has."""
    if not is_dtensor(like):
        return full.to(like.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    # Older torch always takes the first rank's, which gives the same.
    options: Any = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}
    part = distribute_tensor(full.detach(), like.device_mesh, like.placements, **options)
    return part.to(like.device, copy=True)


def mesh_groups(trainer: pl.Trainer) -> tuple[Group, Group]:
    """Return the ranks with other samples than this one's, and those with the same. Each has this rank too."""
    mesh = getattr(trainer.strategy, "_device_mesh", None)
    everyone = ALONE if trainer.world_size == 1 else None
    if not is_lightning(trainer.strategy, "ModelParallelStrategy") or mesh is None or mesh.size(1) == 1:
        return everyone, ALONE
    return (ALONE, everyone) if mesh.size(0) == 1 else (mesh.get_group(0), mesh.get_group(1))


def settle_mesh(strategy: Any, data: int, tensor: int) -> None:
    strategy._data_parallel_size, strategy._tensor_parallel_size = data, tensor


def saves_shards(strategy: Any) -> bool:
    return strategy._save_distributed_checkpoint


def index_of_shards(folder: Any) -> Any:
    """Return what a folder of shards holds. torch chooses the reader as `dcp.load` does, so the folder may be a URL."""
    from torch.distributed.checkpoint._storage_utils import _storage_setup

    return _storage_setup(None, folder, reader=True).read_metadata()  # type: ignore[union-attr]


def layer_sync(strategy: Any) -> Any:
    return strategy._layer_sync


def ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def _units(state: Any) -> list[Unit]:
    units = getattr(state, "_fsdp_param_groups", None)
    return [each for each in units or [getattr(state, "_fsdp_param_group", None)] if each is not None]


def units_in(root: nn.Module) -> list[Unit]:
    sharded: Iterable[Any] = (each for each in root.modules() if hasattr(type(each), "_get_fsdp_state"))
    return list(dict.fromkeys(unit for each in sharded for unit in _units(each._get_fsdp_state())))


def _all_units(module: nn.Module) -> list[Unit]:
    """With the root that stands outside a module that the strategy has sharded."""
    return units_in(vars(module).get(REST, module))


def live_units() -> list[Unit]:
    """Return this process's, the newest first: ranks may have collected different garbage."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    states = (each() if callable(each) else each for each in reversed(list(registry.values())))
    return list(dict.fromkeys(unit for state in states for unit in _units(state)))


def parameters_of(units: Iterable[Unit]) -> set[Tensor]:
    return {each.sharded_param for unit in units for each in unit.fsdp_params}


def unreduced_gradients(units: Iterable[Unit]) -> Iterator[Tensor]:
    """Yield those that `set_requires_gradient_sync(False)` and its like have held back."""
    for unit in units:
        held = [unit._partial_reduce_output]
        for each in unit.fsdp_params:
            held += [each.unsharded_accumulated_grad, getattr(getattr(each, "_unsharded_param", None), "grad", None)]
        yield from (each for each in held if each is not None)


def holds_gradients_back(module: nn.Module) -> bool:
    return next(unreduced_gradients(_all_units(module)), None) is not None


def gradients_of(module: nn.Module) -> Iterator[Tensor]:
    """Yield this rank's part of each. While a unit is whole, the module does not list its sharded parameters."""
    units = _all_units(module)
    gathered = {getattr(each, "_unsharded_param", None) for unit in units for each in unit.fsdp_params}
    parameters = parameters_of(units) | (set(module.parameters()) - gathered)
    yield from (local(each.grad) for each in parameters if each.grad is not None)
    yield from map(local, unreduced_gradients(units))


def names_in_graphs(module: nn.Module) -> dict[Tensor, str | None]:
    """Name the tensors that stand for the parameters in a forward pass. `None` is for one that any rank may miss."""
    units, ignored = _all_units(module), ignored_by_ddp(module)
    names: dict[Tensor, Any] = {each: None if name in ignored else name for name, each in module.named_parameters()}
    paths = {owner: path for path, owner in module.named_modules()}
    for unit in units:
        for each in (each for each in unit.fsdp_params if hasattr(each, "_unsharded_param")):
            name = f"{paths.get(each._module_info.module)}.{each._module_info.param_name}".lstrip(".")
            names[each._unsharded_param] = None if getattr(unit, "reduce_scatter_unused_params", False) else name
    return names


def reshard(units: Iterable[Unit]) -> None:
    """Leave each rank its own shards alone, and forget the forward passes that no backward pass will follow."""
    for unit in units:
        unit.wait_for_unshard()
        unit._to_sharded()
        unit._post_forward_indices.clear()
        getattr(unit.comm_ctx, "post_forward_order", []).clear()


def lend_shards(unit: Unit) -> None:
    """Take part in another rank's gathering of `unit`."""
    if not unit._reset_sharded_params:  # a second call would undo some of `gathering_in_bfloat16`
        unit.lazy_init()
    unit.wait_for_unshard()
    was_whole = unit.is_unsharded
    unit._to_sharded()
    with watching_gathers(None):
        unit.unshard()
    unit.wait_for_unshard()
    if not was_whole:
        unit._to_sharded()


@contextmanager
def gathering_in_bfloat16(units: Iterable[Unit]) -> Iterator[None]:
    """Give float32 units a `MixedPrecisionPolicy` for a while. `fully_shard` itself can only set one for good."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    before = {unit: _policies(unit) for unit in units}
    for unit, policies in before.items():
        _set_policies(unit, [(holder, policy) for holder, _ in policies])
        # FSDP leaves these unset in a frozen unit, whose gradients would have the wrong dtype once it is unfrozen.
        unit._orig_dtype = unit._reduce_dtype = torch.float32
    try:
        yield
    finally:
        for unit, policies in before.items():
            _set_policies(unit, policies)


def _policies(unit: Unit) -> list[tuple[Any, Any]]:
    """Return each holder of a policy, with that policy. torch 2.13 reads the unit's, and 2.16 each parameter's."""
    return [(holder, holder.mp_policy) for holder in (unit, *unit.fsdp_params) if hasattr(holder, "mp_policy")]


def _set_policies(unit: Unit, policies: list[tuple[Any, Any]]) -> None:
    unit.wait_for_unshard()
    unit._to_sharded()
    for holder, policy in policies:
        holder.mp_policy = policy
    unit._init_mp_dtypes()
    for each in unit.fsdp_params:  # FSDP makes these once, in the dtype of the first gather
        each.all_gather_outputs = []
        vars(each).pop("_unsharded_param", None)


def own_collective_count(peers: Group) -> int:
    """Return `collective_count`, less FSDP's gathers and the calls among tensor-parallel peers."""
    if peers is None:
        return 0
    if peers is ALONE:
        return collective_count() - _gather_calls
    # Each run makes a mesh of its own, and the tensors may be on an earlier one.
    groups = [each for each in dist.distributed_c10d._world.pg_map if membership(each).ranks != membership(peers).ranks]
    return collective_count(groups) - _gather_calls


def reporting_gathers() -> AbstractContextManager[None]:
    """Meanwhile, `watching_gathers` has an effect, and FSDP's gathers are not taken for the user's calls."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    return SHARDED.wrap(FSDPParamGroup, "unshard", _reported)


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """It keeps no token, since a generator may be closed in another context."""
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)


def watching_gathers(watcher: Watcher | None) -> AbstractContextManager[None]:
    """Call `watcher` before this thread starts to gather a unit."""
    return holding(_WATCHER, watcher)


def _reported(stock: Callable[..., None]) -> Callable[..., None]:
    def unshard(unit: Unit, *args: Any, **kwargs: Any) -> None:
        global _gather_calls
        if unit.is_unsharded or unit._all_gather_result is not None or (watcher := _WATCHER.get()) is None:
            return unannounced(stock, unit, *args, **kwargs)
        watcher(unit)
        before = collective_count()
        unannounced(stock, unit, *args, **kwargs)
        _gather_calls += collective_count() - before

    return unshard


@contextmanager
def without_inference_mode(trainer: pl.Trainer) -> Iterator[None]:
    """FSDP keeps the tensors that it gathers into, and a later fit could not use those of inference mode."""
    with ExitStack() as stack:
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            stack.enter_context(SHARDED.assign(loop, "inference_mode", False))
        yield
