"""Stand-ins for hardware that the test machine lacks."""

import socket

import torch
from lightning.fabric.accelerators import MPSAccelerator, XLAAccelerator


def pretend(monkeypatch, *, cuda=0, mps=False, tpu=0, host=None):
    """Make torch and Lightning see exactly these devices. Trainers can then be built, but not run."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: mps))
    monkeypatch.setattr(XLAAccelerator, "is_available", staticmethod(lambda: tpu > 0))
    monkeypatch.setattr(XLAAccelerator, "auto_device_count", staticmethod(lambda: tpu))
    if host is not None:
        monkeypatch.setattr(socket, "gethostname", lambda: host)


def placed(trainer):
    """Return the names of a Trainer's devices on this machine."""
    devices = getattr(trainer.strategy, "parallel_devices", None) or [trainer.strategy.root_device]
    return [str(device) for device in devices]
