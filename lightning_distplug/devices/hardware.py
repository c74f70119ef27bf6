"""What this machine has. Nothing here starts CUDA, so a process can still fork afterwards."""

import os

import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator, XLAAccelerator

from lightning_distplug.devices.errors import DeviceError, quote

Devices = int | str | list[int]

# In the order in which Lightning's accelerator="auto" tries them.
ACCELERATORS: dict[str, type[Accelerator]] = {
    "tpu": XLAAccelerator,
    "mps": MPSAccelerator,
    "cuda": CUDAAccelerator,
    "cpu": CPUAccelerator,
}


def kind_of(accelerator: Accelerator | None) -> str | None:
    """Return an accelerator's name in device strings, or `None` for a third party's."""
    names = [cls.__name__ for cls in type(accelerator).__mro__]  # Lightning's two namespaces have a class each
    return next((kind for kind, cls in ACCELERATORS.items() if cls.__name__ in names), None)


def device_count(kind: str) -> int:
    return ACCELERATORS[kind].auto_device_count() if ACCELERATORS[kind].is_available() else 0


def check_available(accelerator: str, devices: Devices) -> Devices:
    """Return `devices` as Lightning takes them, or refuse those that this machine lacks."""
    kind = next(kind for kind in ACCELERATORS if device_count(kind)) if accelerator == "auto" else accelerator
    if kind == "cpu":
        if isinstance(devices, list) or devices == -1:
            raise DeviceError(f"{'-1 means all' if devices == -1 else 'indices name'} GPUs, but {_what_there_is()}")
        return devices
    count = device_count(kind)
    if count == 0:
        raise DeviceError(f"it needs {kind}, but {_what_there_is()}")
    if isinstance(devices, str) or devices == -1:
        return count if kind == "tpu" else devices  # Lightning takes no -1 for TPUs
    wanted = range(devices) if isinstance(devices, int) else devices
    if kind == "mps" and len(wanted) > 1:
        raise DeviceError(f"this machine's GPU is MPS, which cannot run several ranks. Write '{len(wanted)}xcpu'.")
    if kind == "cuda" and count == 1 and len(wanted) > 1 and _under_torchrun():
        return devices  # Lightning allows this too: each process may be shown only its own GPU
    if missing := [index for index in wanted if index >= count]:
        need = f"{devices} {kind} devices" if isinstance(devices, int) else f"{kind}:{missing[0]}"
        raise DeviceError(f"it needs {need}, but {_what_there_is()}")
    if kind == "tpu" and len(wanted) > 1 and devices != count:
        raise DeviceError(f"Lightning runs on one TPU core or on all {count}. Write 'tpu:0' or '{count}xtpu'.")
    return devices


def _under_torchrun() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_torchelastic_launched()


def _what_there_is() -> str:
    counts = {kind: device_count(kind) for kind in ACCELERATORS if kind != "cpu"}
    present = [f"{kind}:0" if count == 1 else f"{kind}:0-{count - 1}" for kind, count in counts.items() if count]
    if present:
        text = f"this machine has only {', '.join(present)} and the CPU. Choose among those."
    else:
        text = "this machine has no GPU or TPU that torch can use. To run on the CPU, write 'cpu' or '2xcpu'."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        # Its entries are indices or UUIDs, so they stay text.
        entries = zip(range(counts["cuda"]), visible.split(","), strict=False)
        meaning = ", ".join(f"cuda:{index} is {entry.strip()}" for index, entry in entries)
        text += f" Indices count within CUDA_VISIBLE_DEVICES={quote(visible)}{': ' if meaning else ''}{meaning}."
    return text
