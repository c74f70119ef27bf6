"""Activations that are computed again in the backward pass instead of being stored."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization
from lightning_distplug.optimizations.techniques.submodules import (
    WarnIfIdle,
    freeze_selectors,
)
from lightning_distplug.submodules.forwards import Forward
from lightning_distplug.submodules.recomputation import checkpointed
from lightning_distplug.submodules.selection import depth, is_plain_sequence, repeated_blocks, select


@dataclass(frozen=True)
class Recompute(Optimization):
    """Keep only the inputs of some modules, and run them again when their gradients are due.

    Args:
        modules: Names (with `*` as a wildcard), classes or class names. By default: the repeated blocks of the
            model, or runs of layers where a `Sequential` has no blocks.
    """

    modules: Sequence[str | type[nn.Module]] | None = None

    name = "recompute"

    def __post_init__(self) -> None:
        freeze_selectors(self)

    def apply(self, fit: Fit) -> None:
        if self.modules is None:
            forwards = [RecomputedForward(each, _segments(each)) for each in repeated_blocks(fit.module)]
        else:
            forwards = [RecomputedForward(each) for each in select(fit.module, self.modules, self.name)]
        if not forwards:
            raise ValueError("recompute found no submodule with parameters. Name some with Recompute(modules=[...]).")
        for forward in forwards:
            forward.on_device = torch.empty(0, device=fit.trainer.strategy.root_device)
            forward.install(fit.enter(ExitStack()))
        fit.add_callback(WarnIfIdle(self.name, forwards))


class RecomputedForward(Forward):
    on_device: Tensor  # torch does not look for devices inside a dataclass or a graph

    def __init__(self, module: nn.Module, segments: Sequence[nn.Module] = ()) -> None:
        super().__init__(module)
        # What is run again, as pairs of a module and its forward. `Compile` swaps in compiled forwards.
        self.parts: list[tuple[nn.Module, Callable[..., Any]]] = [(each, each.forward) for each in segments or [module]]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # A traced checkpoint cannot swap buffers, so step out of a graph that the user is compiling.
            return torch.compiler.disable(self._run)(*args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        for module, forward in self.parts:
            if torch.is_grad_enabled():
                self.ran = True
                output = checkpointed(module, forward, self.on_device, args, kwargs, "recompute")
            else:
                output = forward(*args, **kwargs)
            args, kwargs = (output,), {}
        return output


def _segments(module: nn.Module) -> list[nn.Sequential]:
    """Cut n plain layers into runs of about sqrt(n), which stores the least."""
    if not is_plain_sequence(module) or "forward" in vars(module):
        return []
    assert isinstance(module, nn.Sequential)
    length = max(3, math.isqrt(depth(module)))
    segments = [nn.Sequential()]
    for layer in module:
        # Cutting only ahead of weights keeps an in-place activation away from a stored input.
        if depth(layer) and depth(segments[-1]) >= length:
            segments.append(nn.Sequential())
        segments[-1].append(layer)
    return segments
