"""The base of techniques that exchange gradients themselves: DDP leaves them local, and these act once per step.

A DDP hook is the wrong place for state. It runs at every backward pass, also those that accumulate or that serve
another optimizer, and its buckets change after the first step.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch import Tensor
from torch.optim import Optimizer

from lightning_distplug.optimizations.exchange import Exchange

ONE_EXCHANGE = dict.fromkeys(
    ("powersgd", "dgc", "localsgd", "ddp_comm_hook", "model_averaging_period"),
    "each decides how ranks exchange gradients, and only one can",
)


class Reducer(Callback):
    """Takes over from DDP's all-reduce at `start_step`, counted as `trainer.global_step`.

    Subclass it, define `after_backward`, and pass an instance to `Fit.set_reducer`. It gets a callback's hooks too.

    Attributes:
        kept: What `rank_state` holds, for the warning when it cannot be restored.
        takes_sparse: Whether sparse gradients stay local too. If not, they are averaged in the backward pass.
        apart: Names for what differs between the ranks until `before_checkpoint`.
    """

    kept = "all of it"
    takes_sparse = False

    def __init__(self, name: str, exchange: Exchange, start_step: int = 0) -> None:
        self.name = name
        self.exchange = exchange
        self.trainer = exchange.trainer
        self.start_step = start_step
        self.apart: set[str] = set()
        self._stepping = False

    @property
    def active(self) -> bool:
        return self.trainer.global_step >= self.start_step

    @contextmanager
    def guarding(self, optimizer: Optimizer) -> Iterator[None]:
        """Refuse the steps of `optimizer` that do not come through `step`."""
        with optimizer.register_step_pre_hook(self._require_lightning_step):
            yield

    def _require_lightning_step(self, *_: object) -> None:
        if not self._stepping:
            raise RuntimeError(
                f"{self.name}: an optimizer was stepped behind Lightning's back, so the ranks would drift apart. "
                "Step the one from self.optimizers(), without use_pl_optimizer=False."
            )

    @contextmanager
    def step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Iterator[Callable[[], Any]]:
        """Surround one optimizer step, and yield the closure to take it with."""
        active = self.active

        def closure_then_reduce() -> Any:
            loss = closure()
            if active:
                # Under manual optimisation the step is taken inside `training_step`, where autocast is on.
                with torch.no_grad(), torch.autocast(self.trainer.strategy.root_device.type, enabled=False):
                    self.after_backward(optimizer)
            return loss

        self._stepping = True
        try:
            yield closure_then_reduce
        finally:
            self._stepping = False

    def after_backward(self, optimizer: Optimizer) -> None:
        """Act on the local gradients, before Lightning unscales and clips them."""

    def before_checkpoint(self) -> None:
        """Make rank 0's weights the ones worth saving."""

    def rank_state(self) -> dict[str, Any]:
        """Return what this rank needs to resume: only what `torch.load(weights_only=True)` takes."""
        return {}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        """Take what `rank_state` returned on this rank, with its tensors on the CPU."""

    def release(self) -> None:
        """Free the device at teardown. Keep the state, because a checkpoint can be saved after the fit."""

    def gradients(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Return the dense gradients to exchange. DDP has already made every rank agree on which ones exist."""
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return {
            self.exchange.names[each]: each.grad
            for each in parameters
            if each in self.exchange.names and each.grad is not None and not each.grad.is_sparse
        }

    def spread_overflow(self, gradients: list[Tensor]) -> bool:
        """If a scaled gradient overflowed on any rank, make the loss scaler skip the step on all of them."""
        overflowed = torch.stack([~gradient.isfinite().all() for gradient in gradients]).any().float()
        dist.all_reduce(overflowed, group=self.exchange.group)
        if not overflowed.item():  # the scaler is about to wait for the device anyway
            return False
        for gradient in gradients:
            gradient.fill_(torch.inf)
        return True

    def on_devices(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Move loaded tensors to the parameters they are named after."""
        devices = {name: parameter.device for parameter, name in self.exchange.names.items()}
        return {name: tensor.to(devices[name]) for name, tensor in tensors.items() if name in devices}


def on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def full_precision(tensor: Tensor) -> torch.dtype:
    """Return the dtype to accumulate in: a 16-bit residual would lose the small terms it is there to keep."""
    return torch.promote_types(tensor.dtype, torch.float32)
