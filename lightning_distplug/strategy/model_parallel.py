"""What the strategy for sharded models adds to the mixin: the mesh, the sharding and its registered name."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed import default_pg_timeout

from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.sharded import is_dtensor, mesh_groups, settle_mesh
from lightning_distplug.compat.trainer_state import group_of
from lightning_distplug.component import Component, Groups
from lightning_distplug.devices.grammar import DevicesInput
from lightning_distplug.optimizations import Optimization
from lightning_distplug.restarts.component import saver_of
from lightning_distplug.sharding.checkpoints import Checkpoints
from lightning_distplug.sharding.component import Sharding
from lightning_distplug.strategy.mixin import DistPlugMixin, forwarded
from lightning_distplug.strategy.module_optimizations import apply_plan, plan_for_shards
from lightning_distplug.strategy.options import read_flag, read_size

if TYPE_CHECKING:
    _ModelParallelStrategy = ModelParallelStrategy
else:
    _ModelParallelStrategy = object  # each namespace's `DistPlugModelParallelStrategy` supplies its own


class ModelParallelMixin(DistPlugMixin, _ModelParallelStrategy):
    """Lightning's `ModelParallelStrategy` (FSDP2 and tensor parallelism) with exact evaluation and uneven training.

    A module that does not shard itself in `configure_model` is sharded over all ranks. `distplug_fsdp` names this
    class with `tensor_parallel_size=1` and checkpoints in a single file.

    Args:
        data_parallel_size: The ranks with different samples. `auto` takes what `tensor_parallel_size` leaves.
        tensor_parallel_size: The ranks that share a batch. If both sizes are `auto`, it is a node's devices for a
            module with `configure_model`, as in Lightning, and 1 for any other.
        save_distributed_checkpoint: Whether a checkpoint is a folder with a file from each rank, or a single file.
        process_group_backend: As for Lightning's strategy.
        timeout: As for Lightning's strategy.
        devices: The devices to run on, such as `cuda:0-3` or `4xcpu`. If left out, the Trainer's `devices` decides.
        exact_eval: Whether validate, test and predict see each sample exactly once, as on one device.
        optimizations: Those that need no DDP, which are recompute and compile.
        on_conflict: `error` refuses other optimisations, and `drop` leaves them out.
        eval_batches: `auto`, `whole` or `global`, as for `DistPlugStrategy`.
        uneven_train: Whether ranks may run out of training batches, or skip one, at different times.
        exact_train: Whether the training loader's batch is the global batch, so that any mesh gives one device's
            weights.
        exact_predict: Whether `trainer.predict` returns one device's list on every rank, with its `batch_idx`.
        shard_streams: Whether to split a stream that every rank reads whole. `None` never splits one: a training
            stream that every rank reads whole then stops the run, with an error that asks for `True` or `False`.
        stall_after: The seconds without progress before a report says which rank holds the job up, or `None`.
        exact_resume: Whether a resumed fit goes on with the next batch and each rank's random state.
        micro_batch_size: With `exact_train`, the most samples that run at a time.
        micro_batch_modules: Refused, since ranks would call those modules different numbers of times.
        balance: Refused, since every rank must take part in each pass through a sharded model.
    """

    def __init__(
        self,
        data_parallel_size: Literal["auto"] | int = "auto",
        tensor_parallel_size: Literal["auto"] | int = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        devices: DevicesInput | None = None,
        exact_eval: bool = True,
        optimizations: str | Sequence[str | Optimization] = (),
        on_conflict: str = "error",
        eval_batches: str = "auto",
        uneven_train: bool = True,
        exact_train: bool = False,
        exact_predict: bool = False,
        shard_streams: bool | None = None,
        stall_after: float | None = 120,
        exact_resume: bool = True,
        micro_batch_size: int | None = None,
        micro_batch_modules: str | Sequence[str | type[nn.Module]] = (),
        balance: bool = False,
    ) -> None:
        if read_flag("balance", balance):
            raise ValueError(
                "balance=True gives ranks different numbers of micro-batches, but every rank must take part in each "
                'pass through a sharded model. Leave it out, or use strategy="distplug".'
            )
        self._sizes = (
            read_size("data_parallel_size", data_parallel_size),
            read_size("tensor_parallel_size", tensor_parallel_size),
        )
        saves_shards = read_flag("save_distributed_checkpoint", save_distributed_checkpoint)
        super().__init__(*self._sizes, saves_shards, process_group_backend, timeout)
        self._take_options(
            exact_eval=exact_eval,
            eval_batches=eval_batches,
            uneven_train=uneven_train,
            exact_train=exact_train,
            exact_predict=exact_predict,
            shard_streams=shard_streams,
            stall_after=stall_after,
            exact_resume=exact_resume,
            micro_batch_size=micro_batch_size,
            micro_batch_modules=micro_batch_modules,
        )
        if self.micro_batch_modules:
            raise ValueError(
                "micro_batch_modules would call a sharded module more often on one rank than on another. Leave it out "
                'to run the whole step on each micro-batch, or use strategy="distplug".'
            )
        self.plan, self._on_conflict = plan_for_shards(optimizations, on_conflict), on_conflict
        self._take_devices(devices)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def setup_environment(self) -> None:
        settle_mesh(self, *self._mesh_shape())
        super().setup_environment()

    def _mesh_shape(self) -> tuple[int, int]:
        (data, tensor), ranks, module = self._sizes, self.world_size, self.lightning_module
        if data == tensor == "auto":
            has_plan = from_lightning(self, "utilities.model_helpers.is_overridden")("configure_model", module)
            if has_plan and self.num_processes * self.num_nodes != ranks:
                raise ValueError(
                    "The nodes have different numbers of devices, so a node cannot be the unit of tensor parallelism. "
                    "Set `tensor_parallel_size`, to 1 for none."
                )
            tensor = self.num_processes if has_plan else 1
        data = max(1, ranks // tensor) if data == "auto" else data
        tensor = max(1, ranks // data) if tensor == "auto" else tensor
        if data * tensor != ranks:
            raise ValueError(
                f"data_parallel_size={self._sizes[0]!r} and tensor_parallel_size={self._sizes[1]!r} do not fit {ranks} "
                "ranks. Their product must be the rank count."
            )
        return data, tensor

    def _groups_for(self, trainer: Trainer) -> Groups:
        return Groups(group_of(trainer), *mesh_groups(trainer), is_sharded=True)

    def _components_for(self, trainer: Trainer, groups: Groups) -> list[Component]:
        def optimize() -> None:
            if trainer.state.fn == "fit":
                apply_plan(self.plan, self._on_conflict, trainer, self._run)

        # A step that is run again must find the gathered parameters of the first run.
        return [
            Sharding(trainer, groups, optimize),
            *super()._components_for(trainer, groups),
            Checkpoints(trainer, groups),
        ]

    def _common_parameters(self) -> dict[str, Tensor]:
        sharding = next(each for each in self.components if isinstance(each, Sharding))
        return {name: each for name, each in sharding.replicated.items() if not is_dtensor(each)}

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The shards must all come from one checkpoint, so rank 0's counts if the ranks have asked for different ones.

        Otherwise they have agreed on one already, and a path may be that of this node's copy.
        """
        saver = saver_of(self.lightning_module.trainer) if self.lightning_module is not None else None
        if saver is None or not saver.ranks_ask_alike:
            checkpoint_path = self.broadcast(checkpoint_path)
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    process_dataloader = forwarded("process_dataloader")
    block_backward_sync = forwarded("block_backward_sync")
    load_model_state_dict = forwarded("load_model_state_dict")

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(
            "distplug_fsdp",
            cls,
            description="DistPlugModelParallelStrategy with data parallelism alone",
            override=True,  # so that this module can be reloaded
            tensor_parallel_size=1,
            save_distributed_checkpoint=False,
        )
