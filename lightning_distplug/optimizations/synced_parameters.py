"""Keep DDP's set of parameters equal to the set that is trained.

DDP averages the gradients of the parameters that required one when it was built. Fine-tuning changes that set: it
unfreezes, adds and freezes parameters during the fit. We then build DDP anew, on one of two proofs:

- A parameter outside DDP is held by one of the Trainer's optimizers, and has got a gradient. `requires_grad` alone
  proves nothing: a teacher made with `deepcopy` has it too, as has everything after `LightningModule.unfreeze()`.
- A parameter inside DDP was frozen or removed, so that DDP would wait in vain for its gradient.
"""

import operator
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.training import detach_from_parameters
from lightning_distplug.lockstep.unfrozen import Unfrozen
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.hook import sparse_mean

_CHOSEN_FOR_DDP = Patch(
    "a parameter's `requires_grad`",
    "DDP is built anew",
    "DDP takes the parameters that require a gradient, and those are not always the ones that are trained.",
)

_requires_grad = operator.attrgetter("requires_grad")


def held_parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return the parameters that the optimizers hold. One that two of them hold comes twice."""
    held: list[Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            held += group["params"]
    return held


class SyncedParameters:
    """Follows one fit's parameters. `wrap` builds DDP around the module as it is then."""

    def __init__(self, fit: Fit, wrap: Callable[[], None], unfrozen: Unfrozen) -> None:
        self._fit, self._wrap, self._unfrozen = fit, wrap, unfrozen
        self._channel = Channel(fit.exchange.group)
        self._takes_frozen = fit.ddp.find_unused_parameters and not fit.ddp.static_graph
        self._in_module = self._shared_parameters()
        self._in_ddp = list(filter(_requires_grad, self._in_module))
        self._held: list[Tensor] = []  # by the optimizers, when we last looked
        self._outside: list[Tensor] = []  # held by an optimizer, but not in DDP
        self._trained_outside: set[Tensor] = set()  # those of them that got a gradient in the last step
        self._never_had_gradient = list(self._in_ddp) if fit.ddp.find_unused_parameters or fit.ddp.static_graph else []
        unfrozen.on_this_rank = lambda: any(map(_requires_grad, self._outside))

    def _shared_parameters(self) -> dict[Tensor, str]:
        """Return the name of each of the module's parameters, except those that DDP was told to ignore."""
        named = self._fit.module.named_parameters()
        return {parameter: name for name, parameter in named if self._fit.exchange.syncs(name)}

    def with_gradients(self) -> set[Tensor]:
        """Return the parameters whose gradients have been averaged over the ranks."""
        self._note_gradients()
        return {*self._in_ddp, *self._trained_outside}.difference(self._never_had_gradient)

    def _note_gradients(self) -> None:
        self._never_had_gradient = [parameter for parameter in self._never_had_gradient if parameter.grad is None]

    def before_step(self) -> None:
        """Build DDP anew if it must be. This runs in every step, so it walks the module only after a change."""
        held = held_parameters(self._fit.trainer.optimizers)
        optimizers_changed = len(held) != len(self._held) or not all(map(operator.is_, held, self._held))
        if optimizers_changed:
            self._held = held
            self._take_in_new_parameters()
        has_frozen = not (self._takes_frozen or all(map(_requires_grad, self._in_ddp)))
        if optimizers_changed or has_frozen or self._trained_outside:
            self._update_ddp()

    def _take_in_new_parameters(self) -> None:
        """A layer that was added to the module and to an optimizer starts from the first rank's weights."""
        fit, known, held = self._fit, self._in_module, set(self._held)
        shared = self._shared_parameters()
        self._in_module = {each: name for each, name in shared.items() if each in known or each in held}
        if added := [parameter.data for parameter in self._in_module if parameter not in known]:
            if fit.reducer is not None:
                fit.reducer.before_checkpoint()  # what it has put off concerns only the parameters so far
            fit.exchange.name_parameters()
            fit.exchange.copy_from_first_rank(added)

    def _update_ddp(self) -> None:
        held, in_ddp = set(self._held), set(self._in_ddp)
        wanted = {
            parameter
            for parameter in in_ddp | self._trained_outside
            if parameter in self._in_module and (parameter.requires_grad or self._takes_frozen)
        }
        # DDP cannot be built around nothing, so there is no waiting for the proof of a gradient then.
        wanted = wanted or set(filter(_requires_grad, held.intersection(self._in_module)))
        if wanted and wanted != in_ddp:
            self._wrap_anew(wanted)
        self._trained_outside = set()
        self._outside = list(filter(held.difference(self._in_ddp).__contains__, self._in_module))

    def _wrap_anew(self, wanted: set[Tensor]) -> None:
        fit = self._fit
        if fit.reducer is not None:
            fit.reducer.before_checkpoint()  # a new wrapper gives every rank the first one's weights
        # What a frozen parameter has accumulated still counts in the next optimizer step.
        leaving = [parameter for parameter in self._in_ddp if parameter not in wanted]
        self._average_gradients(leaving, self._on_all_ranks(_gradient_layout, leaving))
        detach_from_parameters(fit.ddp)
        with ExitStack() as stack:
            for parameter in self._shared_parameters():
                if parameter.requires_grad != (parameter in wanted):
                    stack.enter_context(_CHOSEN_FOR_DDP.assign(parameter, "requires_grad", parameter in wanted))
            fit.trainer.strategy.model = fit.module
            self._wrap()
        self._in_ddp = [parameter for parameter in self._in_module if parameter in wanted]

    def backward(self, run_backward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Run a backward pass, and average the gradients that it gave to parameters outside DDP."""
        answers = None
        if self._outside and self._fit.ddp.require_backward_grad_sync:
            # One rank alone may have unfrozen something, so all must ask. The answer travels during the backward pass.
            answers = self._unfrozen.ask(self._channel)
        loss = run_backward(*args, **kwargs)
        if answers is not None and any(answers()):
            self._average_outside_ddp()
        if self._never_had_gradient:
            self._note_gradients()
        return loss

    def _average_outside_ddp(self) -> None:
        trained, trained_layouts = [], []
        states = self._on_all_ranks(lambda each: (each.requires_grad, _gradient_layout(each)), self._outside)
        for parameter, by_rank in zip(self._outside, states, strict=True):
            learners = [rank for rank, (is_unfrozen, layout) in enumerate(by_rank) if is_unfrozen and layout]
            frozen = [rank for rank, (is_unfrozen, _) in enumerate(by_rank) if not is_unfrozen]
            if learners and frozen:
                raise CollectiveError(
                    f"The parameter {self._in_module[parameter]!r} is trained on {name_ranks(learners)} but frozen on "
                    f"{name_ranks(frozen)}, so the ranks would train different models. Freeze and unfreeze it on every "
                    "rank. Note that `self.unfreeze()` also unfreezes what was frozen before `self.freeze()`."
                )
            if learners:
                trained.append(parameter)
                trained_layouts.append(tuple(layout for _, layout in by_rank))
        self._average_gradients(trained, trained_layouts)
        self._trained_outside.update(trained)

    def _on_all_ranks(self, describe: Callable[[Tensor], Any], parameters: list[Tensor]) -> list[tuple[Any, ...]]:
        """Return, for each parameter, what `describe` says of it on each rank."""
        by_rank = share(self._channel, "parameters that are frozen or unfrozen", list(map(describe, parameters)))
        return list(zip(*by_rank, strict=True))

    def _average_gradients(self, parameters: list[Tensor], layouts: list[tuple[str | None, ...]]) -> None:
        """`layouts` has each parameter's `_gradient_layout` on each rank. A rank without a gradient brings zeros."""
        exchange, dense = self._fit.exchange, []
        for parameter, by_rank in zip(parameters, layouts, strict=True):
            if not any(by_rank):
                continue
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if "sparse" in by_rank:
                parameter.grad = sparse_mean(gradient if gradient.is_sparse else gradient.to_sparse(1), exchange.group)
            else:
                parameter.grad = gradient
                dense.append(gradient)
        exchange.average(dense, cast=False)


def _gradient_layout(parameter: Tensor) -> str | None:
    if parameter.grad is None:
        return None
    return "sparse" if parameter.grad.is_sparse else "dense"
