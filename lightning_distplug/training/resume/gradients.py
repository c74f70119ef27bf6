"""Gradients that backward passes have made and no optimizer has used yet."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.sharded import is_dtensor, laid_out_like, whole


class UnusedGradients:
    """In manual optimisation, only the order of backward passes and optimizer steps shows which these are.

    Attributes:
        manual_updates: How often any optimizer has stepped, also one that Lightning does not count.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._stepped: list[Any] = []  # the optimizers, since the last backward pass or the step's start
        self.manual_updates = 0

    def watch(self, fit: ExitStack) -> None:
        if not self._trainer.lightning_module.automatic_optimization:
            fit.callback(register_optimizer_step_post_hook(self._after_update).remove)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        self._stepped.append(optimizer)
        self.manual_updates += 1

    def before_backward(self) -> None:
        self._stepped.clear()

    def by_name(self) -> dict[str, Tensor]:
        """Return the tensors themselves, which outlast a `zero_grad` that sets them to `None`."""
        trainer, used = self._trainer, _parameters_of(self._stepped)
        # Gradients of a parameter that no optimizer holds are never used, and may be anything.
        wanted = _parameters_of(trainer.optimizers) - used
        is_automatic = trainer.lightning_module.automatic_optimization
        return {
            name: parameter.grad
            for name, parameter in trainer.lightning_module.named_parameters()
            if parameter.grad is not None and (is_automatic or parameter in wanted)
        }


def _parameters_of(optimizers: Iterable[Any]) -> set[Tensor]:
    return {parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]}


def mean_gradients(module: torch.nn.Module, own: Mapping[str, Tensor], data: Channel, keeps: bool) -> dict[str, Tensor]:
    """DDP will average the gradients in the end, so their mean serves every rank, on any rank count.

    All ranks call this. Only one that `keeps` the result gets it, on the CPU.
    """
    parameters, kinds = dict(module.named_parameters()), {name: gradient.is_sparse for name, gradient in own.items()}
    are_sparse = {name: kind for theirs in share(data, "save_checkpoint", kinds) for name, kind in theirs.items()}
    means = {}
    for name in sorted(are_sparse):
        gradient = own[name].detach() if name in own else torch.zeros_like(parameters[name])
        mean = whole(gradient) if is_dtensor(gradient) else gradient.to_dense() / data.size
        if data.peers and not is_dtensor(gradient):
            dist.all_reduce(mean, group=data.group)
        if keeps:
            means[name] = mean.cpu().to_sparse(1) if are_sparse[name] else mean.cpu()
    return means


def restore_gradients(module: torch.nn.Module, gradients: Mapping[str, Tensor]) -> None:
    """A module that loads with `strict_loading=False` may have lost a parameter, or frozen it."""
    for name, parameter in module.named_parameters():
        if name in gradients and parameter.requires_grad and gradients[name].shape == parameter.shape:
            parameter.grad = laid_out_like(gradients[name].to(parameter.dtype), parameter)
