"""What people type for `devices=`: the grammar, remote devices, and checks against the hardware."""

from lightning_distplug.devices.grammar import parse_devices
from lightning_distplug.devices.legacy import determine_root_gpu_device, parse_gpu_ids, parse_tpu_cores
from lightning_distplug.devices.remote import RemoteDevice
from lightning_distplug.devices.spec import DeviceSpec

__all__ = [
    "DeviceSpec",
    "RemoteDevice",
    "determine_root_gpu_device",
    "parse_devices",
    "parse_gpu_ids",
    "parse_tpu_cores",
]
