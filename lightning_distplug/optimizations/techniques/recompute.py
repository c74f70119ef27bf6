"""Activations that are computed again in the backward pass instead of being stored."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.training import in_place_count
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization
from lightning_distplug.optimizations.techniques.submodules import (
    Forward,
    WarnIfIdle,
    callable_parts,
    freeze_selectors,
    has_parameters,
    select,
)

_REPLAY = Patch("a recomputed module's buffers and modes", "its second run", "That run must neither differ nor count.")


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
            forwards = [RecomputedForward(each, _segments(each)) for each in _choose(fit.module)]
        else:
            forwards = [RecomputedForward(each) for each in select(fit.module, self.modules, self.name)]
        if not forwards:
            raise ValueError("recompute found no submodule with parameters. Name some with Recompute(modules=[...]).")
        for forward in forwards:
            forward.install(fit)
        fit.add_callback(WarnIfIdle(self.name, forwards))


class RecomputedForward(Forward):
    def __init__(self, module: nn.Module, segments: Sequence[nn.Module] = ()) -> None:
        super().__init__(module)
        # What is run again, as pairs of a module and its forward. `Compile` swaps in compiled forwards.
        self.parts: list[tuple[nn.Module, Callable[..., Any]]] = [(each, each.forward) for each in segments or [module]]

    def install(self, fit: Fit) -> None:
        super().install(fit)
        # torch replays the random state and autocast of the devices that it finds among the inputs, and it does not
        # look inside a dataclass or a graph.
        self.on_device = torch.empty(0, device=fit.trainer.strategy.root_device)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # A traced checkpoint cannot swap buffers, so step out of a graph that the user is compiling.
            return torch.compiler.disable(self._run)(*args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        for module, forward in self.parts:
            if torch.is_grad_enabled():
                self.ran = True
                output = _checkpointed(module, forward, self.on_device, args, kwargs)
            else:
                output = forward(*args, **kwargs)
            args, kwargs = (output,), {}
        return output


def _checkpointed(
    module: nn.Module, forward: Callable[..., Any], on_device: Tensor, args: Any, kwargs: dict[str, Any]
) -> Any:
    before = _Snapshot(module)
    first = True

    def once_more(_: Tensor, keywords: dict[str, Any], *inputs: Any) -> Any:
        nonlocal first
        if first:
            first = False
            return forward(*inputs, **keywords)
        with before.replayed():
            return forward(*inputs, **keywords)

    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and not each.is_inference()]
    versions = [in_place_count(each) for each in tensors]
    output = checkpoint(once_more, on_device, kwargs, *args, use_reentrant=False)
    if versions != [in_place_count(each) for each in tensors]:
        raise RuntimeError(
            f"recompute: {type(module).__name__} changes its input in place, so it cannot be run again. "
            "Pass inplace=False to its first layer, or choose others with Recompute(modules=[...])."
        )
    return output


class _Snapshot:
    """The buffers and modes that a forward pass started from, so that a second run neither differs nor counts."""

    def __init__(self, root: nn.Module) -> None:
        self.modes = [(module, module.training) for module in root.modules()]
        self.buffers = [
            (module, name, buffer.clone())
            for module, _ in self.modes
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    @contextmanager
    def replayed(self) -> Iterator[None]:
        then = [(module, "training", mode) for module, mode in self.modes if module.training != mode]
        # Cloned again, because a retained graph is replayed more than once.
        replacements = [*then, *((module, name, buffer.clone()) for module, name, buffer in self.buffers)]
        with ExitStack() as stack:
            for module, name, value in replacements:
                stack.enter_context(_REPLAY.assign(module, name, value))
            yield


def _choose(root: nn.Module) -> list[nn.Module]:
    def blocks(module: nn.Module, repeated: bool) -> list[nn.Module]:
        if _depth(module) < 2:
            return []  # a single layer stores little but its input
        stack = isinstance(module, nn.ModuleList | nn.ModuleDict) or _is_plain_sequence(module)
        usable = callable_parts(module) == [module]
        if repeated and usable and not stack:
            return [module]
        inner = [block for child in module.children() for block in blocks(child, repeated=stack)]
        # One block among many plain layers would leave most of the activations stored.
        mostly_inner = 2 * sum(map(_depth, inner)) >= _depth(module) or not _is_plain_sequence(module)
        return inner if (inner and mostly_inner) or not usable else [module]

    chosen = [block for child in root.children() for block in blocks(child, repeated=False)]
    children = [part for child in root.children() for part in callable_parts(child)]
    return list(dict.fromkeys(chosen or filter(has_parameters, children)))


def _segments(module: nn.Module) -> list[nn.Sequential]:
    """Cut n plain layers into runs of about sqrt(n), which stores the least."""
    if not _is_plain_sequence(module) or "forward" in vars(module):
        return []
    assert isinstance(module, nn.Sequential)
    length = max(3, math.isqrt(_depth(module)))
    segments = [nn.Sequential()]
    for layer in module:
        # Cutting only ahead of weights keeps an in-place activation away from a stored input.
        if _depth(layer) and _depth(segments[-1]) >= length:
            segments.append(nn.Sequential())
        segments[-1].append(layer)
    return segments


def _depth(module: nn.Module) -> int:
    return sum(nn.parameter.is_lazy(each) or each.dim() > 1 for each in module.parameters())


def _is_plain_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward
