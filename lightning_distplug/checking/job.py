"""What is to be checked, and the runs that a check is made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_distplug.devices.errors import DeviceError, quote
from lightning_distplug.devices.grammar import DevicesInput, parse_devices
from lightning_distplug.strategy.options import read_choice, read_count, read_flag

STAGES = ("fit", "validate", "test", "predict")


class Subject(NamedTuple):
    model: Any
    datamodule: Any
    trainer_options: dict[str, Any]


@dataclass
class Settings:
    """`check` describes the fields."""

    devices: DevicesInput
    steps: int
    samples: int | None
    stages: Sequence[str] | str
    stock: bool
    ignore: Sequence[str] | str
    tolerance: float
    stall_after: float
    deadline: float
    progress: bool

    def __post_init__(self) -> None:
        if type(self.steps) is not int or self.steps < 1:
            raise ValueError(f"steps={self.steps!r} is not a count. Pass 1 or more, or stages='validate' for none.")
        for name in ("tolerance", "stall_after", "deadline"):
            if type(value := getattr(self, name)) not in (int, float) or not 0 < value < math.inf:
                raise ValueError(f"{name}={value!r} is not a number above 0. Pass one.")
        read_count("samples", self.samples)
        read_flag("stock", self.stock)
        read_flag("progress", self.progress)
        self.stages = [read_choice("stages", each, STAGES) for each in _listed(self.stages)]
        self.ignore = _listed(self.ignore)
        spec = parse_devices(self.devices)
        if spec.accelerator == "auto":
            spec = parse_devices(self.devices, "cuda" if torch.cuda.device_count() else "cpu")
        self.accelerator, chosen = spec.accelerator, spec.trainer_args()["devices"]
        if chosen in (-1, "auto"):
            chosen = torch.cuda.device_count() if self.accelerator == "cuda" else 1
        self.indices = list(range(chosen)) if isinstance(chosen, int) else chosen
        if spec.hosts or len(self.indices) < 2 or self.accelerator not in ("cpu", "cuda"):
            raise DeviceError(
                f"devices={quote(self.devices)}: a check needs two or more CPU processes or GPUs on this machine, such "
                "as '3xcpu' or 'cuda:0-2'."
            )


class Run(NamedTuple):
    """
    Attributes:
        lead: The folder in which the run on many devices leaves its data and weights for the others.
        repeat: From 1, the run draws other random numbers, and its weights start a rounding error away.
        holds_layers: Whether dropout is off, and BatchNorm uses its running statistics.
    """

    ranks: int
    lead: Path
    repeat: int = 0
    is_stock: bool = False
    holds_layers: bool = False

    @property
    def leads(self) -> bool:
        return self.ranks > 1 and not self.is_stock


Build = Callable[[], Subject]  # each rank calls it


def _listed(value: Sequence[str] | str) -> list[str]:
    return [str(each).strip() for each in (value.split(",") if isinstance(value, str) else value) if str(each).strip()]
