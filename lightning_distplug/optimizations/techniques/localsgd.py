"""Local SGD (Stich, 2019), with the plain start of post-local SGD (Lin, Stich, Patel and Jaggi, 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from lightning_distplug.compat.training import skip_next_buffer_broadcast
from lightning_distplug.optimizations.exchange import Exchange
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.flags import loss_scaler
from lightning_distplug.optimizations.optimization import Optimization, require_count
from lightning_distplug.optimizations.reducer import ONE_EXCHANGE, Reducer


@dataclass(frozen=True)
class LocalSGD(Optimization):
    """Let each rank train on its own, and average the weights now and then. Works with any optimizer.

    They are also averaged before validation, before a checkpoint and at the end of each epoch. So is the running
    average of a callback such as `WeightAveraging`.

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
        fit.set_reducer(_Averager(self, fit.exchange))


class _Averager(Reducer):
    """torch's averager is not used: it skips parameters without gradients, and its count restarts on resume."""

    kept = "optimizer state (all ranks start from rank 0's)"
    takes_sparse = True

    def __init__(self, options: LocalSGD, exchange: Exchange) -> None:
        super().__init__(options.name, exchange, options.start_step)
        self.period = options.period
        self.anchors: list[Tensor] = []  # with a cast: the weights at the last average
        self.periods_before_batch = 0

    @property
    def weights(self) -> list[Tensor]:
        """Frozen parameters count too: a momentum encoder follows its own rank's weights."""
        return [each for each in self.exchange.names if _has_a_mean(each)]

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.periods_before_batch = self._periods()
        if self.active:
            skip_next_buffer_broadcast(trainer.strategy.model)
            self._part()

    def after_backward(self, optimizer: torch.optim.Optimizer) -> None:
        self._part()  # with several optimizers, `start_step` can fall inside a batch

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._periods() > self.periods_before_batch:
            self._average_weights()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average()

    def before_checkpoint(self) -> None:
        self._average()

    def _periods(self) -> int:
        return (self.trainer.global_step - self.start_step) // self.period

    def _part(self) -> None:
        if "weights" not in self.apart and self.exchange.wire_dtype is not None:
            self.anchors = [each.detach().clone() for each in self.weights]
        self.apart = {"weights", "running averages"}

    def _average(self) -> None:
        self._average_weights()
        if self.apart:
            self._average_running_averages()
            self.apart = set()

    def _average_weights(self) -> None:
        if "weights" not in self.apart:
            return
        weights = [each.data for each in self.weights]
        if self.anchors:
            # Weights rounded to 16 bits would lose small updates, so the distance travelled is sent instead.
            for weight, anchor in zip(weights, self.anchors, strict=True):
                weight.sub_(anchor)
        self.exchange.average(weights)
        for weight, anchor in zip(weights, self.anchors, strict=False):
            weight.add_(anchor)
        self.exchange.copy_buffers_from_first_rank(self.trainer.lightning_module)
        self.apart, self.anchors = {"running averages"}, []

    def _average_running_averages(self) -> None:
        """The mean of the ranks' running averages is the running average of their mean, so this can wait."""
        held = (value for callback in self.trainer.callbacks for value in vars(callback).values())  # type: ignore[attr-defined]
        for model in (each.module for each in held if isinstance(each, AveragedModel)):
            shared = [each for name, each in model.named_parameters() if self.exchange.syncs(name)]
            self.exchange.average((each.data for each in shared if _has_a_mean(each)), cast=False)
            self.exchange.copy_buffers_from_first_rank(model)

    def release(self) -> None:
        self.apart, self.anchors = set(), []

    def rank_state(self) -> dict[str, Any]:
        scaler = loss_scaler(self.trainer)
        return {
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.trainer.optimizers],
            "scaler": None if scaler is None else scaler.state_dict(),
        }

    def load_rank_state(self, state: dict[str, Any]) -> None:
        for optimizer, own in zip(self.trainer.optimizers, state["optimizers"], strict=False):
            optimizer.load_state_dict({**optimizer.state_dict(), "state": own})
        scaler = loss_scaler(self.trainer)
        if scaler is not None and state["scaler"] is not None:
            scaler.load_state_dict(state["scaler"])


def _has_a_mean(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
