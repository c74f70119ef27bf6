"""A Trainer whose `devices=` takes a device string."""

import difflib
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry, MPSAccelerator
from lightning.pytorch.strategies import Strategy

from lightning_distplug.compat.connector import replace_cluster_environment
from lightning_distplug.compat.namespaces import from_lightning, is_lightning
from lightning_distplug.devices.consistency import agreed_num_nodes, check_devices_agree
from lightning_distplug.devices.grammar import KINDS, DevicesInput, parse_devices
from lightning_distplug.devices.hardware import kind_of
from lightning_distplug.devices.hosts import HostListEnvironment

if TYPE_CHECKING:
    _Trainer = Trainer
else:
    _Trainer = object  # each namespace's `DistPlugTrainer` supplies its own


class TrainerBase(_Trainer):
    """Lightning's Trainer, with device strings.

    Args:
        accelerator: The kind of device (cpu, cuda, gpu, mps, tpu or auto) or an accelerator object. Not needed when
            `devices` names the kind.
        strategy: A strategy's name or object. `distplug` is DDP with exact evaluation; to give it options, use
            `lightning_distplug.DistPlugStrategy`.
        devices: The devices to run on, such as `cuda:0`, `cuda:0-3`, `4xcpu`, `rank:0/cuda:2,rank:1/cuda:0` or
            `node-a/cuda:0-3,node-b/cuda:4-7`, or whatever Lightning takes, such as `2`, `[0, 1]`, `-1` or `auto`.
        num_nodes: The number of machines. Not needed when `devices` names the hosts.
        **kwargs: All else that `Trainer` takes.
    """

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: DevicesInput = "auto",
        num_nodes: int = 1,
        **kwargs: Any,
    ) -> None:
        accelerator = accelerator.strip().lower() if isinstance(accelerator, str) else accelerator
        strategy = _read_strategy_name(strategy, self) if isinstance(strategy, str) else strategy
        kind = _kind_in_effect(accelerator, strategy)
        spec = None
        if kind is not None:
            if own := getattr(strategy, "parallel_devices", None):
                check_devices_agree(parse_devices(devices), own)
            spec = parse_devices(devices, kind)
            devices = spec.trainer_args()["devices"]
            num_nodes = agreed_num_nodes(spec, num_nodes)
            # Lightning refuses an accelerator that is set on the strategy and here too.
            if accelerator == "auto" and getattr(strategy, "accelerator", None) is None:
                accelerator = spec.accelerator
        super().__init__(
            accelerator=accelerator,
            strategy=strategy,
            devices=devices,  # type: ignore[arg-type]
            num_nodes=num_nodes,
            **kwargs,
        )
        built: Any = self.strategy
        if (
            spec is not None
            and is_lightning(built, "ParallelStrategy")
            and HostListEnvironment.is_needed(spec.hosts, built.cluster_environment)
        ):
            replace_cluster_environment(built, HostListEnvironment(spec.hosts))


class DistPlugTrainer(TrainerBase, Trainer):
    __doc__ = TrainerBase.__doc__


def _read_strategy_name(typed: str, trainer: Trainer) -> str:
    name, registry = typed.strip().lower(), from_lightning(trainer, "strategies.StrategyRegistry")
    # Lightning's own refusal suggests only its own names.
    if name not in registry and (near := difflib.get_close_matches(name, list(registry), n=1)):
        raise ValueError(f"strategy={typed!r} is not a registered name. Did you mean {near[0]!r}?")
    return name


def _kind_in_effect(accelerator: str | Accelerator, strategy: str | Strategy) -> str | None:
    """Return the kind that `devices` must fit, or `None` for a third party's accelerator, which reads it itself."""
    if accelerator == "auto" and not isinstance(strategy, str):
        if strategy.accelerator is not None:
            return kind_of(strategy.accelerator)
        if own := getattr(strategy, "parallel_devices", None):
            return KINDS.get(own[0].type)
    if not isinstance(accelerator, str):
        return kind_of(accelerator)
    if accelerator == "gpu" and MPSAccelerator.is_available():
        return "mps"
    return None if accelerator in AcceleratorRegistry and accelerator not in KINDS else accelerator
