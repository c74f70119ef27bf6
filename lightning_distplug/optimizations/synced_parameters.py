"""DDP syncs the parameters that were trainable when it was built. Build it anew when others are."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.training import ddp_options, detach_from_parameters
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.hook import sparse_mean

_STILL_SYNCED = Patch(
    "a frozen parameter's `requires_grad`",
    "DDP is built anew under `find_unused_parameters`",
    "Parameters that are trained in turn would have it built in every step.",
)


class SyncedParameters:
    def __init__(self, fit: Fit, wrap: Callable[[], None]) -> None:
        self._fit, self._wrap = fit, wrap
        self._state: object = None
        self._note()

    def _note(self) -> None:
        self._all = self._shared()
        self._synced = {each for each in self._all if each.requires_grad}
        self._left_out = [each for each in self._all if not each.requires_grad]

    def _shared(self) -> list[Tensor]:
        return [each for name, each in self._fit.module.named_parameters() if self._fit.exchange.syncs(name)]

    def before_step(self) -> None:
        fit = self._fit
        # Walking the module in every step would cost too much. A new parameter matters once an optimizer has it.
        groups = (group["params"] for optimizer in fit.trainer.optimizers for group in optimizer.param_groups)
        state = [each.requires_grad for each in self._all], [list(map(id, group)) for group in groups]
        if state == self._state:
            return
        self._state, shared = state, self._shared()
        wanted = {each for each in shared if each.requires_grad}
        if fit.ddp.find_unused_parameters and not ddp_options(fit.trainer.strategy).static_graph:  # type: ignore[arg-type]
            wanted |= self._synced.intersection(shared)
        if wanted and wanted != self._synced:
            self._wrap_anew(wanted)

    def _wrap_anew(self, wanted: set[Tensor]) -> None:
        fit = self._fit
        if fit.reducer is not None:
            fit.reducer.before_checkpoint()  # a new wrapper gives every rank the first one's weights
        # What a frozen parameter has accumulated still counts in the next optimizer step.
        self._average_gradients([each for each in self._all if each in self._synced and each not in wanted])
        detach_from_parameters(fit.ddp)
        with ExitStack() as stack:
            for frozen in (each for each in wanted if not each.requires_grad):
                stack.enter_context(_STILL_SYNCED.assign(frozen, "requires_grad", True))
            fit.trainer.strategy.model = fit.module
            self._wrap()
            self._note()

    def after_backward(self) -> None:
        """Average what the step itself has unfrozen, too late for DDP."""
        unfrozen = [each for each in self._left_out if each.requires_grad]
        if unfrozen and self._fit.ddp.require_backward_grad_sync:
            self._average_gradients(unfrozen)

    def _average_gradients(self, parameters: list[Tensor]) -> None:
        exchange = self._fit.exchange
        own = [None if each.grad is None else each.grad.is_sparse for each in parameters]
        kinds = zip(*share(Channel(exchange.group), "parameters that are frozen or unfrozen", own), strict=True)
        dense = []
        for parameter, are_sparse in zip(parameters, kinds, strict=True):
            if set(are_sparse) == {None}:
                continue
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if any(are_sparse):
                parameter.grad = sparse_mean(gradient if gradient.is_sparse else gradient.to_sparse(1), exchange.group)
            else:
                parameter.grad = gradient
                dense.append(gradient)
        exchange.average(dense, cast=False)
