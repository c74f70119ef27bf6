"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): low-rank gradients with error feedback."""

import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_distplug.optimizations.exchange import Exchange
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.flags import loss_scaler
from lightning_distplug.optimizations.optimization import Optimization, require_count
from lightning_distplug.optimizations.reducer import ONE_EXCHANGE, Reducer, full_precision, on_host


@dataclass(frozen=True)
class PowerSGD(Optimization):
    """Send each weight matrix's gradient as two thin factors, and carry what they miss into the next step.

    Args:
        rank: The factors' width. An n x m gradient costs `(n + m) * rank` numbers.
        start_step: How many optimizer steps use the plain all-reduce first.
    """

    rank: int = 4
    start_step: int = 0

    name = "powersgd"
    stage = "gradients"
    conflicts = ONE_EXCHANGE
    cautions: ClassVar[Mapping[str, str]] = {
        "manual_optimization": "gradients stay local until optimizer.step(), so clip or inspect them in "
        "on_before_optimizer_step"
    }

    def __post_init__(self) -> None:
        require_count(self, "rank", 1)
        require_count(self, "start_step", 0)

    def apply(self, fit: Fit) -> None:
        fit.set_reducer(_LowRank(self, fit.exchange))


class _LowRank(Reducer):
    """torch's hook is not used: it keys state by bucket, aborts on gloo, and never recovers from a zero gradient."""

    kept = "residuals and warm-start factors"

    def __init__(self, options: PowerSGD, exchange: Exchange) -> None:
        super().__init__(options.name, exchange, options.start_step)
        self.rank = options.rank
        self.residuals: dict[str, Tensor] = {}  # (n, m), unscaled, this rank's own
        self.qs: dict[str, Tensor] = {}  # (m, rank), the same on all ranks

    def after_backward(self, optimizer: Optimizer) -> None:
        gradients = self.gradients(optimizer)
        if not gradients:
            return
        scaler = loss_scaler(self.trainer)
        if scaler is None:
            self._compress(gradients)
        elif not self.spread_overflow(list(gradients.values())):
            scale = scaler.get_scale()
            for gradient in gradients.values():
                gradient.div_(scale)
            self._compress(gradients)
            for gradient in gradients.values():
                gradient.mul_(scale)

    def _compress(self, gradients: dict[str, Tensor]) -> None:
        matrices = {name: self._accumulate(name, each) for name, each in gradients.items() if self._shrinks(each)}
        whole = [each for name, each in gradients.items() if name not in matrices]

        ps = {name: matrix @ self.qs[name] for name, matrix in matrices.items()}  # (n, rank)
        self.exchange.average([*ps.values(), *whole])
        ps = {name: torch.linalg.qr(p).Q for name, p in ps.items()}  # orthonormal even if p is zero

        qs = {name: matrix.T @ ps[name] for name, matrix in matrices.items()}  # (m, rank)
        for name, matrix in matrices.items():
            matrix.addmm_(ps[name], qs[name].T, alpha=-1)
        self.exchange.average(qs.values())

        for name, q in qs.items():
            gradients[name].copy_((ps[name] @ q.T).view(gradients[name].shape))
            # A zero column would stay zero for ever. Unit columns keep the next p within a 16-bit range.
            norms = q.norm(dim=0)
            self.qs[name] = torch.where(norms > 0, q / norms, self.qs[name])

    def _shrinks(self, gradient: Tensor) -> bool:
        if gradient.dim() < 2 or gradient.is_complex() or gradient.numel() == 0:
            return False
        return (len(gradient) + gradient[0].numel()) * self.rank < gradient.numel()

    def _accumulate(self, name: str, gradient: Tensor) -> Tensor:
        matrix = gradient.flatten(1)
        dtype = full_precision(matrix)
        if name not in self.residuals:
            self.residuals[name] = torch.zeros(matrix.shape, dtype=dtype, device=matrix.device)
        if name not in self.qs:
            # The same on all ranks, with no message and no draw from the user's generator.
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            q = torch.randn(matrix.shape[1], self.rank, generator=generator, dtype=dtype, device="cpu")
            self.qs[name] = (q / q.norm(dim=0)).to(matrix.device)
        return self.residuals[name].add_(matrix)

    def rank_state(self) -> dict[str, Any]:
        return {"residuals": self.residuals, "qs": self.qs}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        self.residuals, self.qs = self.on_devices(state["residuals"]), self.on_devices(state["qs"])
        if any(q.shape[1] != self.rank for q in self.qs.values()):
            warnings.warn("powersgd: `rank` differs from the checkpoint's, so the factors were reset.", stacklevel=1)
            self.qs = {}

    def release(self) -> None:
        self.residuals, self.qs = on_host(self.residuals), on_host(self.qs)
