"""What any parallel strategy needs for our evaluation, training and stall report. It calls the components in order."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.connector import devices_given_to_trainer
from lightning_distplug.compat.namespaces import import_advice, is_ours
from lightning_distplug.compat.restarting import launch_through
from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.strategy_overrides import StrategyOverrides
from lightning_distplug.compat.trainer_state import group_of
from lightning_distplug.compat.transfers import counting_transfers
from lightning_distplug.component import Component, Groups
from lightning_distplug.devices.errors import DeviceError, quote
from lightning_distplug.devices.grammar import DevicesInput, parse_devices
from lightning_distplug.evaluation.component import Evaluation
from lightning_distplug.evaluation.run import EvaluationOptions
from lightning_distplug.lockstep.failures import Failures
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.lockstep.unfrozen import Unfrozen
from lightning_distplug.optimizations.synced_parameters import held_parameters
from lightning_distplug.restarts.component import Saver
from lightning_distplug.restarts.launch import run_on_rank
from lightning_distplug.restarts.torchrun import follow_torchrun
from lightning_distplug.stalls.component import StallReport
from lightning_distplug.strategy.options import read_choice, read_count, read_flag, read_modules, read_seconds
from lightning_distplug.strategy.placement import early_devices, place
from lightning_distplug.strategy.same_options import SameOptions
from lightning_distplug.submodules.selection import Selector
from lightning_distplug.training.component import Training
from lightning_distplug.training.options import TrainingOptions
from lightning_distplug.training.resume.finished_fit import finished_fit
from lightning_distplug.training.summary import Summary


def forwarded(name: str) -> Any:
    """Return a method that goes through each component that defines `name`, and then to Lightning's own."""

    @functools.wraps(getattr(DDPStrategy, name))
    def method(strategy: "DistPlugMixin", *args: Any, **kwargs: Any) -> Any:
        chain = strategy.chains.get(name)
        if chain is None:
            chain = strategy.chains[name] = _chain(strategy, name)
        return chain(*args, **kwargs)

    return method


def _chain(strategy: "DistPlugMixin", name: str) -> Callable[..., Any]:
    proceed: Callable[..., Any] = getattr(super(DistPlugMixin, strategy), name)
    for component in reversed(strategy.components):
        if (own := getattr(component, name, None)) is not None:
            proceed = functools.partial(own, proceed)
    return proceed


class DistPlugMixin(StrategyOverrides):
    """It stands before one of Lightning's strategies, whose `__init__` calls `_take_options` and `_take_devices`."""

    def _take_options(
        self,
        *,
        exact_eval: bool,
        eval_batches: str,
        uneven_train: bool,
        exact_train: bool,
        exact_predict: bool,
        shard_streams: bool | None,
        stall_after: float | None,
        exact_resume: bool,
        micro_batch_size: int | None,
        micro_batch_modules: Sequence[Selector],
        balance: bool = False,
    ) -> None:
        self.exact_eval = read_flag("exact_eval", exact_eval)
        self.eval_batches = read_choice("eval_batches", eval_batches, ("auto", "whole", "global"))
        self.uneven_train = read_flag("uneven_train", uneven_train)
        self.exact_train = read_flag("exact_train", exact_train)
        self.exact_predict = read_flag("exact_predict", exact_predict)
        self.shard_streams = None if shard_streams is None else read_flag("shard_streams", shard_streams)
        self.stall_after = read_seconds("stall_after", stall_after)
        self.exact_resume = read_flag("exact_resume", exact_resume)
        self.micro_batch_size = read_count("micro_batch_size", micro_batch_size)
        self.micro_batch_modules = read_modules("micro_batch_modules", micro_batch_modules)
        self.balance = read_flag("balance", balance)
        if balance and micro_batch_size is None:
            raise ValueError(
                "balance=True moves micro-batches from slow ranks to fast ones, so it needs `micro_batch_size`. Set "
                "that and exact_train=True, or leave out `balance`."
            )
        if self.micro_batch_modules and micro_batch_size is None:
            raise ValueError("micro_batch_modules needs `micro_batch_size`: the samples that they take at a time.")
        if micro_batch_size is not None and not exact_train:
            raise ValueError(
                f"micro_batch_size={micro_batch_size} cuts a global batch. Set exact_train=True, and give the loader "
                "the batch size of all devices together."
            )
        for name in ("eval_batches", "exact_predict"):
            if not exact_eval and getattr(self, name) not in ("auto", False):
                raise ValueError(f"{name}={getattr(self, name)!r} needs exact evaluation. Leave out exact_eval=False.")
        if shard_streams and not (exact_eval or uneven_train):
            raise ValueError(
                "shard_streams=True gives ranks different numbers of batches. Leave out uneven_train=False to split a "
                "training stream, or exact_eval=False to split one in evaluation."
            )
        if exact_train and not uneven_train:
            raise ValueError("exact_train=True gives ranks uneven batches. Leave out uneven_train=False.")
        self.components: list[Component] = []
        self.chains: dict[str, Callable[..., Any]] = {}  # for each forwarded method, its way through the components
        self._run = ExitStack()

    def _take_devices(self, devices: DevicesInput | None) -> None:
        spec = None if devices is None else parse_devices(devices)
        self._device_spec = None if spec is None or spec.devices == "auto" else spec
        if self._device_spec is not None:
            if self.parallel_devices:
                raise DeviceError(f"devices={quote(devices)} and `parallel_devices` are both given. Keep one.")
            self.parallel_devices = early_devices(self._device_spec, self.accelerator)

    def set_world_ranks(self) -> None:
        # A Trainer calls this once it has handed over its choices, and before it builds the launcher from them.
        trainer_devices = devices_given_to_trainer()
        if trainer_devices is not None:
            place(self, self._device_spec, trainer_devices)  # type: ignore[arg-type]
            follow_torchrun(self, self._device_spec is not None or trainer_devices != "auto")
        super().set_world_ranks()  # type: ignore[misc]

    def on_launcher_made(self) -> None:
        launch_through(self, run_on_rank)

    def _groups_for(self, trainer: Trainer) -> Groups:
        """Under plain data parallelism, every rank has samples of its own."""
        return Groups(control=group_of(trainer), data=group_of(trainer))

    def _common_parameters(self) -> dict[str, Tensor]:
        """Return the parameters of a running fit that every rank has a whole copy of, with averaged gradients."""
        return {}

    def _trained_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that must be equal on all ranks. A frozen one may be rank 0's own moving average."""
        held = set(held_parameters(self.optimizers))
        return {name: each for name, each in self._common_parameters().items() if each.requires_grad and each in held}

    def _options_to_compare(self) -> dict[str, object]:
        """Return the options that must be the same on all ranks, by name."""
        names = inspect.getfullargspec(DistPlugMixin._take_options).kwonlyargs
        return {name: getattr(self, name) for name in names}

    def _components_for(self, trainer: Trainer, groups: Groups) -> list[Component]:
        """Return a run's components. A call reaches them in this order, and they start in it."""
        signals, unfrozen = Signals(trainer, groups), Unfrozen(trainer, groups)
        components: list[Component] = [Failures(trainer, groups), signals, unfrozen]
        if self.stall_after is not None:
            components.append(StallReport(trainer, groups, self.stall_after))
        if trainer.world_size > 1:  # the run's first collective, so the stall report must be watching by now
            components.append(SameOptions(trainer, groups, self._options_to_compare()))
        if trainer.state.fn == "fit" and self.uneven_train:
            training = TrainingOptions(
                exact=self.exact_train,
                exact_resume=self.exact_resume,
                shard_streams=self.shard_streams,
                micro_batch_size=self.micro_batch_size,
                micro_batch_modules=self.micro_batch_modules,
                is_sharded=groups.is_sharded,
                balance=self.balance,
            )
            components.append(Training(trainer, groups, signals, training, self._trained_parameters, unfrozen))
        elif trainer.state.fn != "fit":
            components += finished_fit(trainer, groups, self.components)
        if trainer.state.fn == "fit":
            components.append(Summary(trainer, groups, components))
        if self.exact_eval:
            options = EvaluationOptions(self.eval_batches, self.exact_predict, bool(self.shard_streams))
            components.append(Evaluation(trainer, groups, signals, options))
        return components

    def setup_environment(self) -> None:
        super().setup_environment()
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._run.close()
        self._run = until_run_ends(trainer)
        self._run.enter_context(counting_transfers(self.root_device))
        groups = self._groups_for(trainer)
        components = self._components_for(trainer, groups)
        self.components, self.chains = [*components, Saver(trainer, groups, components)], {}
        for component in self.components:
            component.start(self._run)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            # A callback's first hook comes after `prepare_data` and the datamodule's `setup`, which log too.
            if is_ours(callback, "RankLogging"):
                callback.start(trainer)

    def teardown(self) -> None:
        self._run.close()
        self._forwarded_teardown()

    _forwarded_teardown = forwarded("teardown")
    setup = forwarded("setup")
    setup_optimizers = forwarded("setup_optimizers")
    on_train_start = forwarded("on_train_start")
    batch_to_device = forwarded("batch_to_device")
    training_step = forwarded("training_step")
    backward = forwarded("backward")
    optimizer_step = forwarded("optimizer_step")
    validation_step = forwarded("validation_step")
    test_step = forwarded("test_step")
    predict_step = forwarded("predict_step")
    reduce = untraced(forwarded("reduce"))
    reduce_boolean_decision = forwarded("reduce_boolean_decision")
    broadcast = untraced(forwarded("broadcast"))
    all_gather = untraced(forwarded("all_gather"))
    barrier = untraced(forwarded("barrier"))
    lightning_module_state_dict = forwarded("lightning_module_state_dict")
    optimizer_state = forwarded("optimizer_state")
    save_checkpoint = forwarded("save_checkpoint")
    load_checkpoint = forwarded("load_checkpoint")
    load_optimizer_state_dict = forwarded("load_optimizer_state_dict")
    on_exception = forwarded("on_exception")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "components": [], "chains": {}, "_run": ExitStack()}

    def __repr__(self) -> str:
        # The other namespace's Trainer refuses this object with nothing but its repr.
        return f"<{type(self).__name__} {import_advice(self)}>"
