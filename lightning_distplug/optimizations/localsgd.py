"""Local SGD (Stich, 2019), with the plain start of post-local SGD (Lin, Stich, Patel and Jaggi, 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_distplug.compat.training import skip_next_buffer_broadcast
from lightning_distplug.optimizations.base import Optimization, require_count
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.flags import loss_scaler
from lightning_distplug.optimizations.flat import average, copy_from_first_rank
from lightning_distplug.optimizations.reducer import ONE_EXCHANGE, Reducer


@dataclass(frozen=True)
class LocalSGD(Optimization):
    """Let each rank train on its own, and average the weights now and then. Works with any optimizer.

    They are also averaged before validation, before a checkpoint and at the end of each epoch.

    Args:
        period: Optimizer steps between two averages.
        start_step: How many optimizer steps use the plain all-reduce first.
    """

    period: int = 4
    start_step: int = 0

    name = "localsgd"
    stage = "gradients"
    conflicts: ClassVar[Mapping[str, str]] = ONE_EXCHANGE | {
        "sharding": "each rank would update its shard from its own gradients, which are never averaged"
    }
    cautions: ClassVar[Mapping[str, str]] = {
        "loss_scaling": "each rank skips its own overflows, so the loss scales drift apart; prefer bf16-mixed"
    }

    def __post_init__(self) -> None:
        require_count(self, "period", 1)
        require_count(self, "start_step", 0)

    def apply(self, fit: Fit) -> None:
        _Averager(self, fit).install()


class _Averager(Reducer):
    """torch's averager is not used: it skips parameters without gradients, and its count restarts on resume."""

    kept = "optimizer state (all ranks start from rank 0's)"
    takes_sparse = True

    def __init__(self, options: LocalSGD, fit: Fit) -> None:
        super().__init__(options.name, fit, options.start_step)
        self.period = options.period
        # Frozen parameters count too: a momentum encoder follows its own rank's weights.
        self.weights = [each for each in self.names if each.is_floating_point() or each.is_complex()]
        self.anchors: list[Tensor] = []  # with a cast: the weights at the last average
        self.periods_before_batch = 0

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.periods_before_batch = self._periods()
        if self.active:
            skip_next_buffer_broadcast(self.fit.ddp)
            self._part()

    def after_backward(self, optimizer: torch.optim.Optimizer) -> None:
        self._part()  # with several optimizers, `start_step` can fall inside a batch

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._periods() > self.periods_before_batch:
            self._average()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average()

    def before_checkpoint(self) -> None:
        self._average()

    def _periods(self) -> int:
        return (self.fit.trainer.global_step - self.start_step) // self.period

    def _part(self) -> None:
        if not self.apart and self.fit._wire_dtype is not None:
            self.anchors = [each.detach().clone() for each in self.weights]
        self.apart = True

    def _average(self) -> None:
        if not self.apart:
            return
        weights = [each.data for each in self.weights]
        if self.anchors:
            # Weights rounded to 16 bits would lose small updates, so the distance travelled is sent instead.
            for weight, anchor in zip(weights, self.anchors, strict=True):
                weight.sub_(anchor)
        average(weights, self.group, self.fit._wire_dtype)
        for weight, anchor in zip(weights, self.anchors, strict=False):
            weight.add_(anchor)
        ddp = self.fit.ddp
        if ddp.broadcast_buffers:
            buffers = self.fit.module.named_buffers()
            with torch.inference_mode():  # a buffer that was made during validation cannot be written otherwise
                shared = [buffer.data for name, buffer in buffers if name not in ddp.parameters_to_ignore]
                copy_from_first_rank(shared, self.group)
        self.release()

    def release(self) -> None:
        self.apart, self.anchors = False, []

    def rank_state(self) -> dict[str, Any]:
        scaler = loss_scaler(self.fit.trainer)
        return {
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.fit.trainer.optimizers],
            "scaler": None if scaler is None else scaler.state_dict(),
        }

    def load_rank_state(self, state: dict[str, Any]) -> None:
        for optimizer, own in zip(self.fit.trainer.optimizers, state["optimizers"], strict=False):
            optimizer.load_state_dict({**optimizer.state_dict(), "state": own})
        scaler = loss_scaler(self.fit.trainer)
        if scaler is not None and state["scaler"] is not None:
            scaler.load_state_dict(state["scaler"])
