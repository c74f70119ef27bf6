"""Deep Gradient Compression (Lin, Han, Mao, Wang and Dally, 2018): top-k with momentum correction."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import SGD, Optimizer

from lightning_distplug.compat.patches import Patch
from lightning_distplug.optimizations.exchange import Exchange, by_dtype, unflatten_into
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.flags import loss_scaler
from lightning_distplug.optimizations.optimization import Optimization, require_between, require_count
from lightning_distplug.optimizations.reducer import ONE_EXCHANGE, Reducer, full_precision, on_host
from lightning_distplug.optimizations.techniques.layerwise import steps_like

_FIRST_DENSITY = 0.25  # the paper's warm-up starts at 75% sparsity

_APPLIED = Patch(
    "SGD's `momentum` and `weight_decay`", "a step with `dgc`", "They are 0, because DGC has applied them already."
)


@dataclass(frozen=True)
class DGC(Optimization):
    """Send only the largest entries of each weight tensor's accumulated update. Needs `torch.optim.SGD`.

    Args:
        sparsity: The share of entries held back at each step.
        start_step: How many optimizer steps use the plain all-reduce first.
        warmup_steps: Over this many further steps, the share sent falls exponentially from a quarter.
    """

    sparsity: float = 0.999
    start_step: int = 0
    _: KW_ONLY
    warmup_steps: int = 20

    name = "dgc"
    stage = "gradients"
    conflicts: ClassVar[Mapping[str, str]] = ONE_EXCHANGE | dict.fromkeys(
        ("lars", "lamb"), "DGC's momentum correction holds only for plain SGD"
    )
    cautions: ClassVar[Mapping[str, str]] = {
        "sharding": "DGC keeps the momentum on every rank, so sharding saves no memory and sends all the weights"
    }

    def __post_init__(self) -> None:
        require_between(self, "sparsity", 0, 1)
        require_count(self, "start_step", 0)
        require_count(self, "warmup_steps", 0)

    def apply(self, fit: Fit) -> None:
        fit.set_reducer(_TopK(self, fit.exchange))


class _TopK(Reducer):
    """Momentum and weight decay move ahead of the selection, and the user's SGD steps without them."""

    kept = "residuals and momentum"
    takes_sparse = True  # only to refuse them by name

    def __init__(self, options: DGC, exchange: Exchange) -> None:
        super().__init__(options.name, exchange, options.start_step)
        self.options = options
        self.momenta: dict[str, Tensor] = {}  # the paper's u
        self.residuals: dict[str, Tensor] = {}  # the paper's v

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            base = _unsharded(optimizer)
            if not steps_like(base, SGD):
                raise TypeError(
                    f"dgc conflicts with {type(base).__name__}: its momentum correction holds only for "
                    "torch.optim.SGD. Return SGD from configure_optimizers, or use powersgd."
                )
            if base.defaults.get("fused") and loss_scaler(trainer) is not None:
                raise ValueError("dgc needs unscaled gradients, which fused SGD never has. Pass fused=False to SGD.")
            if any(each not in self.exchange.names for group in optimizer.param_groups for each in group["params"]):
                raise ValueError("dgc: the optimizer has parameters that DDP does not sync. Use powersgd instead.")

    def after_backward(self, optimizer: Optimizer) -> None:
        if loss_scaler(self.trainer) is not None and (gradients := self.gradients(optimizer)):
            self.spread_overflow(list(gradients.values()))

    @contextmanager
    def step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Iterator[Callable[[], Any]]:
        # The paper clips on each rank before it accumulates, so the exchange must wait for Lightning's clipping.
        def after_clipping(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            loss = kwargs["closure"]() if kwargs.get("closure") else None
            with torch.no_grad():
                self._compress(optimizer)
            for group in optimizer.param_groups:
                undo.enter_context(_APPLIED.entries(group, momentum=0, weight_decay=0))
            return args, {**kwargs, "closure": lambda: loss}

        with ExitStack() as undo:
            if self.active:
                undo.callback(optimizer.register_step_pre_hook(after_clipping).remove)
            yield undo.enter_context(super().step(optimizer, closure))

    def _compress(self, optimizer: Optimizer) -> None:
        whole, chosen = [], {}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                update = self._with_momentum(parameter, group, optimizer)
                if parameter.dim() < 2 or parameter.is_complex() or parameter.numel() == 0:
                    whole.append(parameter.grad.copy_(update))
                else:
                    chosen[parameter.grad] = self._select(self.exchange.names[parameter], update)
        self.exchange.average(whole)
        for gradients in by_dtype(chosen):
            self._average_sparse(gradients, [chosen[each] for each in gradients])

    def _with_momentum(self, parameter: Tensor, group: dict[str, Any], optimizer: Optimizer) -> Tensor:
        """Return what SGD would multiply by the rate, had it only this rank's gradients."""
        name, gradient = self.exchange.names[parameter], parameter.grad
        assert gradient is not None
        if gradient.is_sparse:
            raise TypeError(f"dgc: {name} has a sparse gradient. Pass sparse=False to its layer, or use powersgd.")
        gradient = gradient.to(full_precision(gradient))
        sign = -1 if group["maximize"] else 1
        if group["weight_decay"]:
            gradient = gradient.add(parameter, alpha=sign * group["weight_decay"])
        if not group["momentum"]:
            return gradient
        if name not in self.momenta:
            inherited = self._take_momentum(parameter, optimizer)
            first = gradient if inherited is None else sign * inherited
            self.momenta[name] = first.to(gradient.dtype, memory_format=torch.contiguous_format, copy=True)
            if inherited is None:
                return gradient * (1 + group["momentum"]) if group["nesterov"] else gradient
        momentum = self.momenta[name].mul_(group["momentum"]).add_(gradient, alpha=1 - group["dampening"])
        return gradient.add(momentum, alpha=group["momentum"]) if group["nesterov"] else momentum

    def _take_momentum(self, parameter: Tensor, optimizer: Optimizer) -> Tensor | None:
        """Take over what SGD gathered before `start_step`, or in the run that is being resumed."""
        buffer = optimizer.state.get(parameter, {}).pop("momentum_buffer", None)
        if _unsharded(optimizer) is optimizer:
            return buffer
        total = torch.zeros_like(parameter) if buffer is None else buffer  # only one rank has it
        total = total.contiguous()
        dist.all_reduce(total, group=self.exchange.group)
        return total if total.any() else None

    def _select(self, name: str, update: Tensor) -> tuple[Tensor, Tensor]:
        if name not in self.residuals:
            self.residuals[name] = torch.zeros(update.shape, dtype=update.dtype, device=update.device)
        residual = self.residuals[name].add_(update).view(-1)
        count = max(1, round(len(residual) * self._density()))
        indices = residual.abs().topk(count, sorted=False).indices
        values = self.exchange.narrowed(residual[indices])
        residual[indices] -= values  # what a cast rounds off stays behind
        if name in self.momenta:
            self.momenta[name].view(-1).index_fill_(0, indices, 0)  # the paper's momentum factor masking
        return indices, values

    def _density(self) -> float:
        final, steps = 1 - self.options.sparsity, self.trainer.global_step - self.start_step
        if steps >= self.options.warmup_steps or final >= _FIRST_DENSITY:
            return final
        return _FIRST_DENSITY * (final / _FIRST_DENSITY) ** (steps / self.options.warmup_steps)

    def _average_sparse(self, gradients: list[Tensor], chosen: list[tuple[Tensor, Tensor]]) -> None:
        size, shifted = 0, []
        for gradient, (indices, _) in zip(gradients, chosen, strict=True):
            shifted.append(indices + size)
            size += gradient.numel()
        all_indices = self._all_gather(torch.cat(shifted).to(torch.int32 if size < 2**31 else torch.int64))
        all_values = self._all_gather(torch.cat([values for _, values in chosen]))
        mean = gradients[0].new_zeros(size, dtype=full_precision(gradients[0]))
        for indices, values in zip(all_indices, all_values, strict=True):
            # A rank at a time: no index repeats, so a GPU adds in the same order on every rank.
            mean.index_add_(0, indices, values.to(mean.dtype) / self.exchange.world_size)
        unflatten_into(gradients, mean)

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.exchange.world_size)]
        dist.all_gather(parts, tensor, group=self.exchange.group)
        return parts

    def rank_state(self) -> dict[str, Any]:
        return {"momenta": self.momenta, "residuals": self.residuals}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        self.momenta, self.residuals = self.on_devices(state["momenta"]), self.on_devices(state["residuals"])

    def release(self) -> None:
        self.momenta, self.residuals = on_host(self.momenta), on_host(self.residuals)


def _unsharded(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "optim", optimizer)  # torch's name for the optimizer of this rank's shard
