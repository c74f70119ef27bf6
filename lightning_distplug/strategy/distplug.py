"""The public strategy: its options, its devices and its registered names."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.strategies import StrategyRegistry

from lightning_distplug._lightning.connector import devices_given_to_trainer
from lightning_distplug._lightning.trainer_state import ranks_ended_by_signal
from lightning_distplug.devices.errors import DeviceError, quote
from lightning_distplug.devices.grammar import DevicesInput, parse_devices
from lightning_distplug.optimizations import Optimization
from lightning_distplug.strategy.exact import ExactStrategy
from lightning_distplug.strategy.placement import early_devices, place

_log = logging.getLogger(__name__)

_START_METHODS = {
    "distplug": "popen",
    "distplug_spawn": "spawn",
    "distplug_fork": "fork",
    "distplug_notebook": "fork",
}


class DistPlugStrategy(ExactStrategy):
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
        **kwargs: All that `DDPStrategy` takes, such as `find_unused_parameters`, `start_method` and `timeout`.
    """

    def __init__(
        self,
        devices: DevicesInput | None = None,
        exact_eval: bool = True,
        optimizations: str | Sequence[str | Optimization] = (),
        on_conflict: str = "error",
        **kwargs: Any,
    ) -> None:
        super().__init__(exact_eval=exact_eval, optimizations=optimizations, on_conflict=on_conflict, **kwargs)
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
            place(self, self._device_spec, trainer_devices)
        super().set_world_ranks()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        # A killed rank says nothing, and the others report only a closed connection.
        for rank, cause in ranks_ended_by_signal(self).items():
            hint = " The system does that when it runs out of memory." if cause.name == "SIGKILL" else ""
            _log.error("Rank %d was ended by %s.%s", rank, cause.name, hint)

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


DistPlugStrategy.register_strategies(StrategyRegistry)
