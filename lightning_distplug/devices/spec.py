"""What a device string means, once read."""

from dataclasses import dataclass, field
from typing import Any

from lightning_distplug.devices.errors import about
from lightning_distplug.devices.hardware import Devices, check_available


@dataclass(frozen=True)
class DeviceSpec:
    """The result of `parse_devices`.

    Attributes:
        accelerator: `"auto"`, `"cpu"`, `"cuda"`, `"mps"` or `"tpu"`.
        devices: This machine's devices: a count, -1 for all, `"auto"`, or a list of indices.
        hosts: The hosts that the string named, in order. Empty if it named none.
        typed: The input, which errors quote.
    """

    accelerator: str
    devices: Devices
    hosts: tuple[str, ...] = ()
    typed: object = field(default=None, kw_only=True, repr=False, compare=False)

    def trainer_args(self) -> dict[str, Any]:
        """Check that this machine has the devices, and return `Trainer` keyword arguments.

        They are `accelerator` and `devices`, and `num_nodes` if hosts were named.
        """
        with about("devices", self.devices if self.typed is None else self.typed):
            arguments = {"accelerator": self.accelerator, "devices": check_available(self.accelerator, self.devices)}
        return {**arguments, "num_nodes": len(self.hosts)} if self.hosts else arguments
