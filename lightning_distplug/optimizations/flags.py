"""The settings that stay Lightning's, read into the names that techniques declare conflicts with."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.amp import GradScaler

from lightning_distplug.compat.training import ddp_options, syncs_batchnorm


def strategy_flags(strategy: DDPStrategy) -> dict[str, object]:
    """Return the flags that are known before there is a Trainer."""
    options = ddp_options(strategy)
    if options.comm_hook is None and options.comm_wrapper is not None:
        raise ValueError(
            "ddp_comm_wrapper has no ddp_comm_hook to wrap. Pass one, or to send 16-bit gradients use "
            "optimizations=['fp16_allreduce']."
        )
    return _those_on(
        static_graph=options.static_graph,
        ddp_comm_hook=_name(options.comm_hook),
        ddp_comm_wrapper=_name(options.comm_wrapper),
        model_averaging_period=options.averaging_period,
    )


def trainer_flags(trainer: Trainer) -> dict[str, object]:
    strategy: Any = trainer.strategy
    return strategy_flags(strategy) | _those_on(
        precision=trainer.precision != "32-true" and trainer.precision,
        loss_scaling=loss_scaler(trainer) is not None,
        half_weights=trainer.precision in ("16-true", "bf16-true"),
        accumulate_grad_batches=trainer.accumulate_grad_batches > 1 and trainer.accumulate_grad_batches,
        sync_batchnorm=syncs_batchnorm(strategy),
        manual_optimization=not trainer.lightning_module.automatic_optimization,
    )


def loss_scaler(trainer: Trainer) -> GradScaler | None:
    scaler = trainer.scaler
    return scaler if scaler is not None and scaler.is_enabled() else None


def _name(function: object) -> str | None:
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _those_on(**flags: object) -> dict[str, object]:
    return {name: value for name, value in flags.items() if value}
