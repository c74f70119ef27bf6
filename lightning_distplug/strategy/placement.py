"""Which devices and nodes the strategy runs on, from its own `devices=` and the Trainer's arguments."""

import warnings

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import DDPStrategy

from lightning_distplug.devices.consistency import agreed_num_nodes, check_devices_agree
from lightning_distplug.devices.errors import DeviceError, about
from lightning_distplug.devices.grammar import DevicesInput, parse_devices
from lightning_distplug.devices.hardware import ACCELERATORS, kind_of
from lightning_distplug.devices.hosts import HostListEnvironment
from lightning_distplug.devices.spec import DeviceSpec

_UNSUPPORTED = {
    "mps": "DistPlugStrategy is a DDP strategy, and those cannot run on the MPS accelerator. "
    "Set accelerator='cpu' for several ranks, or leave `strategy` out to use the one MPS device.",
    "tpu": "DistPlugStrategy is a DDP strategy, and those cannot run on TPUs. Use strategy='xla'.",
}


def early_devices(spec: DeviceSpec, accelerator: Accelerator | None) -> list[torch.device] | None:
    """Return the devices if the string settles their kind. The Trainer then picks its accelerator to match."""
    if spec.accelerator in _UNSUPPORTED:
        with about("devices", spec.typed):
            raise DeviceError(_UNSUPPORTED[spec.accelerator])
    # Lightning refuses a strategy that brings both an accelerator and devices, even if they match.
    if spec.accelerator == "auto" or accelerator is not None:
        return None
    return _torch_devices(spec, ACCELERATORS[spec.accelerator]())


def place(strategy: DDPStrategy, own: DeviceSpec | None, trainer_devices: DevicesInput) -> None:
    """Settle the strategy's devices and nodes, once the Trainer has chosen the accelerator."""
    accelerator = strategy.accelerator
    assert accelerator is not None
    kind = kind_of(accelerator)
    if kind in _UNSUPPORTED:
        raise DeviceError(_UNSUPPORTED[kind])
    if kind is None and own is None:
        return  # a third party's accelerator reads `devices` in its own way
    if kind == "cpu":
        _check_for_base_60(own, trainer_devices)
    if own is not None:
        if kind is None and own.accelerator != "auto":
            with about("devices", own.typed):
                raise DeviceError(f"it contradicts accelerator={type(accelerator).__name__}(). Give only indices.")
        spec = own if kind is None else parse_devices(own.typed, kind)  # type: ignore[arg-type]
        strategy.parallel_devices = _torch_devices(spec, accelerator)
        strategy.num_nodes = agreed_num_nodes(spec, strategy.num_nodes)
        if HostListEnvironment.is_needed(spec.hosts, strategy.cluster_environment):
            strategy.cluster_environment = HostListEnvironment(spec.hosts)
    assert strategy.parallel_devices
    check_devices_agree(parse_devices(trainer_devices), strategy.parallel_devices)


def _torch_devices(spec: DeviceSpec, accelerator: Accelerator) -> list[torch.device]:
    devices = spec.devices if kind_of(accelerator) is None else spec.trainer_args()["devices"]
    return accelerator.get_parallel_devices(accelerator.parse_devices(devices))


def _check_for_base_60(own: DeviceSpec | None, trainer_devices: DevicesInput) -> None:
    """A stock LightningCLI reads `devices: 1:2` as 62. GPUs are too few for that to pass, but the CPU takes any."""
    count = trainer_devices if own is None else own.typed
    if isinstance(count, int) and count >= 60:
        doubt = f"devices={count} would start {count} CPU processes, and is how yaml reads {count // 60}:{count % 60}."
        if own is not None:
            raise DeviceError(f"{doubt} Write '{count}xcpu' if you mean it; a range is written as in 'cuda:1-2'.")
        warnings.warn(f"{doubt} If you meant a range of GPUs, list them, as in [1, 2].", stacklevel=2)
