"""Gradients that travel as 16-bit floats."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization


class _Cast(Optimization):
    stage = "gradients"
    after = ("powersgd", "dgc", "localsgd")
    conflicts: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("fp16_allreduce", "bf16_allreduce", "ddp_comm_wrapper"), "each chooses the dtype that gradients travel in"
    )
    cautions: ClassVar[Mapping[str, str]] = {"half_weights": "the gradients have 16 bits already"}
    _dtype: ClassVar[torch.dtype]

    def apply(self, fit: Fit) -> None:
        if any(parameter.is_complex() and parameter.requires_grad for parameter in fit.module.parameters()):
            raise TypeError(f"{self.name}: complex gradients have no 16-bit form. Remove it from optimizations.")
        fit.exchange.wire_dtype = self._dtype


@dataclass(frozen=True)
class FP16AllReduce(_Cast):
    """Send float16. With PowerSGD, DGC, local SGD or your own hook, it casts what they send."""

    name = "fp16_allreduce"
    _dtype = torch.float16


@dataclass(frozen=True)
class BF16AllReduce(_Cast):
    """Send bfloat16, which has float32's range and three bits less precision than float16."""

    name = "bf16_allreduce"
    _dtype = torch.bfloat16
