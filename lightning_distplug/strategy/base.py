"""The strategy, for either Lightning namespace. It reads the options and calls the components in order."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.connector import devices_given_to_trainer
from lightning_distplug.compat.namespaces import import_advice
from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.trainer_state import group_of
from lightning_distplug.component import Component
from lightning_distplug.devices.errors import DeviceError, quote
from lightning_distplug.devices.grammar import DevicesInput, parse_devices
from lightning_distplug.evaluation.component import Evaluation
from lightning_distplug.evaluation.run import Options
from lightning_distplug.lockstep.failures import Failures
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.optimizations import Optimization, Plan
from lightning_distplug.optimizations.component import Optimizations, Planner
from lightning_distplug.stalls.component import StallReport
from lightning_distplug.strategy.options import read_choice, read_flag, read_seconds, refuse_unknown
from lightning_distplug.strategy.placement import early_devices, place
from lightning_distplug.training.component import Training

if TYPE_CHECKING:
    _DDPStrategy = DDPStrategy
else:
    _DDPStrategy = object  # each namespace's `DistPlugStrategy` supplies its own

_START_METHODS = {
    "distplug": "popen",
    "distplug_spawn": "spawn",
    "distplug_fork": "fork",
    "distplug_notebook": "fork",
}


def _forwarded(name: str) -> Any:
    """Return a method that goes through each component that defines `name`, and then to Lightning's own."""

    @functools.wraps(getattr(DDPStrategy, name))
    def method(strategy: "StrategyBase", *args: Any, **kwargs: Any) -> Any:
        proceed: Callable[..., Any] = getattr(super(StrategyBase, strategy), name)
        for component in reversed(strategy.components):
            if (own := getattr(component, name, None)) is not None:
                proceed = functools.partial(own, proceed)
        return proceed(*args, **kwargs)

    return method


class StrategyBase(_DDPStrategy):
    """Lightning's DDP with exact evaluation, optimisations that are checked to work together, and device strings.

    It is registered as `distplug`, `distplug_spawn`, `distplug_fork` and `distplug_notebook`, each also with the
    ending `_find_unused_parameters_true`.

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
        eval_batches: `whole` gives each rank a run of one device's batches. `global` lays each step out as stock DDP
            does, for steps that talk to other ranks. `auto` is `whole` until the steps are seen to talk.
        uneven_train: Whether ranks may run out of training batches, or skip one, at different times.
        exact_train: Whether the training loader's batch is the global batch, so that any rank count gives one
            device's weights.
        exact_predict: Whether `trainer.predict` returns one device's list on every rank, with its `batch_idx`.
        shard_streams: Whether to shard evaluation streams that do not shard themselves.
        stall_after: The seconds without progress before a report says which rank holds the job up, or `None` for
            no reports.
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
        shard_streams: bool = False,
        stall_after: float | None = 120,
        **kwargs: Any,
    ) -> None:
        refuse_unknown(list(kwargs), StrategyBase)
        super().__init__(**kwargs)
        self.exact_eval = read_flag("exact_eval", exact_eval)
        self.eval_batches = read_choice("eval_batches", eval_batches, ("auto", "whole", "global"))
        self.uneven_train = read_flag("uneven_train", uneven_train)
        self.exact_train = read_flag("exact_train", exact_train)
        self.exact_predict = read_flag("exact_predict", exact_predict)
        self.shard_streams = read_flag("shard_streams", shard_streams)
        self.stall_after = read_seconds("stall_after", stall_after)
        for name, default in {"eval_batches": "auto", "exact_predict": False, "shard_streams": False}.items():
            if not exact_eval and getattr(self, name) != default:
                raise ValueError(f"{name}={getattr(self, name)!r} needs exact evaluation. Leave out exact_eval=False.")
        if exact_train and not uneven_train:
            raise ValueError("exact_train=True gives ranks uneven batches. Leave out uneven_train=False.")
        self._planner = Planner(optimizations, on_conflict, self)
        self.components: list[Component] = []
        self._run = ExitStack()
        spec = None if devices is None else parse_devices(devices)
        self._device_spec = None if spec is None or spec.devices == "auto" else spec
        if self._device_spec is not None:
            if self.parallel_devices:
                raise DeviceError(f"devices={quote(devices)} and `parallel_devices` are both given. Keep one.")
            self.parallel_devices = early_devices(self._device_spec, self.accelerator)

    @property
    def plan(self) -> Plan:
        """The compiled plan. It takes in the Trainer's flags when a fit starts."""
        return self._planner.plan

    def _components_for(self, trainer: Trainer) -> list[Component]:
        """Return a run's components. A call reaches them in this order, and they start in it."""
        group, fitting = group_of(trainer), trainer.state.fn == "fit"
        signals = Signals(trainer, group)
        components: list[Component] = [Failures(trainer, group), signals]
        if self.stall_after is not None:
            components.append(StallReport(trainer, group, self.stall_after))
        if fitting and self.uneven_train:
            components.append(Training(trainer, group, signals, self.exact_train))
        if self.exact_eval:
            options = Options(self.eval_batches, self.exact_predict, self.shard_streams)
            components.append(Evaluation(trainer, group, signals, options))
        if fitting:
            return [*components, Optimizations(trainer, group, self._planner)]
        # The last fit's optimisations still have a part in a checkpoint.
        return components + [each for each in self.components if isinstance(each, Optimizations)]

    def setup_environment(self) -> None:
        super().setup_environment()
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._run.close()
        self._run = until_run_ends(trainer)
        self.components = self._components_for(trainer)
        for component in self.components:
            component.start(self._run)

    def teardown(self) -> None:
        self._run.close()
        self._forwarded_teardown()

    _forwarded_teardown = _forwarded("teardown")
    setup = _forwarded("setup")
    configure_ddp = _forwarded("configure_ddp")
    setup_optimizers = _forwarded("setup_optimizers")
    process_dataloader = _forwarded("process_dataloader")
    batch_to_device = _forwarded("batch_to_device")
    on_train_start = _forwarded("on_train_start")
    on_train_batch_start = _forwarded("on_train_batch_start")
    training_step = _forwarded("training_step")
    backward = _forwarded("backward")
    block_backward_sync = _forwarded("block_backward_sync")
    optimizer_step = _forwarded("optimizer_step")
    validation_step = _forwarded("validation_step")
    test_step = _forwarded("test_step")
    predict_step = _forwarded("predict_step")
    reduce = untraced(_forwarded("reduce"))
    reduce_boolean_decision = _forwarded("reduce_boolean_decision")
    broadcast = untraced(_forwarded("broadcast"))
    lightning_module_state_dict = _forwarded("lightning_module_state_dict")
    optimizer_state = _forwarded("optimizer_state")
    save_checkpoint = _forwarded("save_checkpoint")
    load_checkpoint = _forwarded("load_checkpoint")
    load_optimizer_state_dict = _forwarded("load_optimizer_state_dict")
    on_exception = _forwarded("on_exception")
    all_gather = untraced(_forwarded("all_gather"))
    barrier = untraced(_forwarded("barrier"))

    def set_world_ranks(self) -> None:
        # A Trainer calls this once it has handed over its choices, and before it builds the launcher from them.
        trainer_devices = devices_given_to_trainer()
        if trainer_devices is not None:
            place(self, self._device_spec, trainer_devices)
        super().set_world_ranks()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "components": [], "_run": ExitStack()}

    def __repr__(self) -> str:
        # The other namespace's Trainer refuses this object with nothing but its repr.
        return f"<{type(self).__name__} {import_advice(self)}>"

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, start_method in _START_METHODS.items():
            for ending, options in (("", {}), ("_find_unused_parameters_true", {"find_unused_parameters": True})):
                strategy_registry.register(
                    name + ending,
                    cls,
                    description=f"DistPlugStrategy with start_method={start_method!r}{ending.replace('_', ', ', 1)}",
                    override=True,  # so that this module can be reloaded
                    start_method=start_method,
                    **options,
                )
