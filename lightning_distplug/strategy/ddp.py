"""What the DDP strategy adds to the mixin: optimisations and its registered names."""

import itertools
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_distplug.compat.strategy_overrides import DDPOverrides, wrap_launch
from lightning_distplug.compat.training import ddp_options, finds_unused_parameters
from lightning_distplug.component import Component, Groups
from lightning_distplug.devices.grammar import DevicesInput
from lightning_distplug.lockstep.unfrozen import Unfrozen
from lightning_distplug.optimizations import Optimization, Plan
from lightning_distplug.optimizations.component import Optimizations, Planner
from lightning_distplug.sharding.refusals import refuse_sharded_checkpoint, refuse_sharded_module
from lightning_distplug.strategy.launcher import KeptPredictions, returning_predictions
from lightning_distplug.strategy.mixin import DistPlugMixin, forwarded
from lightning_distplug.strategy.options import refuse_unknown

# A registered name has one part from each table, and the options of all three parts.
_NAMES: dict[str, dict[str, Any]] = {
    "distplug": {},
    "distplug_exact": {"exact_train": True, "exact_predict": True, "shard_streams": True, "eval_batches": "whole"},
}
_LAUNCHER_ENDINGS = {"": "popen", "_spawn": "spawn", "_fork": "fork", "_notebook": "fork"}
_DDP_ENDINGS = {"": {}, "_find_unused_parameters_true": {"find_unused_parameters": True}}


class DDPMixin(DistPlugMixin, DDPOverrides):
    """Lightning's DDP with exact evaluation, optimisations that are checked to work together, and device strings.

    The name `distplug` gives the defaults. `distplug_exact` gives one device's run on any number of devices: it sets
    `exact_train`, `exact_predict`, `shard_streams` and `eval_batches="whole"`. Either name may end in `_spawn`, `_fork`
    or `_notebook`, and then in `_find_unused_parameters_true`.

    Args:
        devices: The devices to run on, such as `cuda:0-3`, `4xcpu` or `node-a/cuda:0-3,node-b/cuda:4-7`. If left out,
            the Trainer's `devices` decides. If both are given, they must agree.
        exact_eval: Whether validate, test and predict see each sample exactly once, as on one device. If false, the
            samples are padded with repeats to fill every rank, as under stock DDP.
        optimizations: The techniques to apply, in any order, each as a name or as an option object from
            `lightning_distplug.optimizations`. The names are recompute, compile, fp16_allreduce, bf16_allreduce,
            powersgd, dgc, localsgd, lars, lamb and sharding.
        on_conflict: What to do with optimisations that cannot work together. `error` refuses them, and `drop` keeps
            the largest set that can, with the reasons in `plan.dropped`.
        eval_batches: `auto` gives each rank stock DDP's batches, less the padding. `whole` gives it a run of one
            device's batches. `global` gives the ranks in every step equal sizes.
        uneven_train: Whether ranks may run out of training batches, or skip one, at different times.
        exact_train: Whether the training loader's batch is the global batch, so that any rank count gives one
            device's weights.
        exact_predict: Whether `trainer.predict` returns one device's list on every rank, with its `batch_idx`.
        shard_streams: Whether to split a stream that every rank reads whole. `None` never splits one: a training
            stream that every rank reads whole then stops the run, with an error that asks for `True` or `False`.
            `exact_train` cuts a stream's batches with `None` too.
        stall_after: The seconds without progress before a report says which rank holds the job up, or `None` for
            no reports.
        exact_resume: Whether a resumed fit goes on with the next batch and each rank's random state. If false, it
            resumes as Lightning does.
        micro_batch_size: With `exact_train`, the most samples that run at a time. Dropout, BatchNorm and augmentation
            then give the same model on any rank count.
        micro_batch_modules: Names (with `*` as a wildcard), classes or class names of submodules. If given, the step
            runs once, and only these run on micro-batches.
        balance: With `micro_batch_size`, whether faster ranks take more of each step's micro-batches. The model stays
            the same.
        **kwargs: All that `DDPStrategy` takes, such as `find_unused_parameters`, `start_method` and `timeout`.
    """

    def __init__(
        self,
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
        **kwargs: Any,
    ) -> None:
        refuse_unknown(list(kwargs), DDPMixin)
        super().__init__(**kwargs)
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
            balance=balance,
        )
        self._planner = Planner(optimizations, on_conflict, self)
        self._take_devices(devices)

    @property
    def plan(self) -> Plan:
        """The compiled plan. It takes in the Trainer's flags when a fit starts."""
        return self._planner.plan

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        # Lightning counts `num_nodes * num_processes` ranks, which is wrong where nodes differ in size.
        return {**super().distributed_sampler_kwargs, "num_replicas": self.world_size}

    def on_launcher_made(self) -> None:
        super().on_launcher_made()
        wrap_launch(self.launcher, returning_predictions)

    def _components_for(self, trainer: Trainer, groups: Groups) -> list[Component]:
        components = super()._components_for(trainer, groups)
        if trainer.state.fn == "fit":
            unfrozen = next(each for each in components if isinstance(each, Unfrozen))
            return [*components, Optimizations(trainer, groups, self._planner, unfrozen)]
        if trainer.state.fn == "predict":
            components.insert(0, KeptPredictions(trainer, groups))
        # The last fit's optimisations still have a part in a checkpoint.
        return components + [each for each in self.components if isinstance(each, Optimizations)]

    def _common_parameters(self) -> dict[str, Tensor]:
        return next(each for each in self.components if isinstance(each, Optimizations)).common_parameters()

    def _options_to_compare(self) -> dict[str, object]:
        return {
            **super()._options_to_compare(),
            "optimizations": sorted(self._planner.asked, key=lambda optimization: optimization.name),
            "find_unused_parameters": finds_unused_parameters(self),
            "static_graph": ddp_options(self).static_graph,
        }

    configure_ddp = forwarded("configure_ddp")
    on_train_batch_start = forwarded("on_train_batch_start")
    block_backward_sync = forwarded("block_backward_sync")

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            refuse_sharded_module(trainer.lightning_module)
        super().setup(trainer)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        refuse_sharded_checkpoint(checkpoint_path)
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, launcher_ending, ddp_ending in itertools.product(_NAMES, _LAUNCHER_ENDINGS, _DDP_ENDINGS):
            options = {**_NAMES[name], "start_method": _LAUNCHER_ENDINGS[launcher_ending], **_DDP_ENDINGS[ddp_ending]}
            arguments = ", ".join(f"{option}={value!r}" for option, value in options.items())
            strategy_registry.register(
                name + launcher_ending + ddp_ending,
                cls,
                description=f"DistPlugStrategy({arguments})",
                override=True,  # so that this module can be reloaded
                **options,
            )
