"""Devices can be given to the Trainer and to its strategy. Lightning lets the strategy win in silence; we compare."""

from collections.abc import Sequence

import torch

from lightning_distplug.devices.errors import DeviceError, quote
from lightning_distplug.devices.grammar import KINDS
from lightning_distplug.devices.hardware import device_count
from lightning_distplug.devices.spec import DeviceSpec


def check_devices_agree(trainer: DeviceSpec, strategy_devices: Sequence[torch.device]) -> None:
    """Refuse the Trainer's devices unless they describe the strategy's: by their number, or index for index."""
    if isinstance(trainer.devices, list):
        agree = trainer.devices == [device.index for device in strategy_devices]
    elif trainer.devices == -1:
        agree = len(strategy_devices) == device_count("cuda")
    else:
        agree = trainer.devices in ("auto", len(strategy_devices))
    first = strategy_devices[0]
    if not agree or trainer.accelerator not in ("auto", KINDS.get(first.type)):
        indices = ",".join(str(device.index) for device in strategy_devices)
        own = f"{len(strategy_devices)}xcpu" if first.type == "cpu" else f"{first.type}:{indices}"
        raise DeviceError(
            f"The Trainer's devices={quote(trainer.typed)} contradicts the strategy's devices, {own!r}. "
            "Give the devices in one place only."
        )


def agreed_num_nodes(spec: DeviceSpec, num_nodes: int) -> int:
    """Return the number of nodes, given the Trainer's `num_nodes`, whose default is 1."""
    if spec.hosts and num_nodes not in (1, len(spec.hosts)):
        raise DeviceError(
            f"num_nodes={num_nodes!r} contradicts devices={quote(spec.typed)}, whose hosts make it {len(spec.hosts)}. "
            "Leave `num_nodes` out."
        )
    return len(spec.hosts) or num_nodes
