"""`torch.compile`, on the module's children."""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lightning_distplug.compat.cuda_graphs import copied_out, marking_steps, move_gradients_out
from lightning_distplug.compat.training import inductor_options
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization
from lightning_distplug.optimizations.techniques.recompute import RecomputedForward
from lightning_distplug.optimizations.techniques.submodules import (
    WarnIfIdle,
    freeze_selectors,
)
from lightning_distplug.submodules.forwards import Forward
from lightning_distplug.submodules.selection import callable_parts, has_parameters, select


@dataclass(frozen=True)
class Compile(Optimization):
    """Compile submodules for the length of a fit. Parameter names and checkpoint keys stay as they are.

    Args:
        modules: Names (with `*` as a wildcard), classes or class names. By default: every child with parameters.
        backend: As for `torch.compile`.
        mode: As for `torch.compile`.
        dynamic: As for `torch.compile`.
    """

    modules: Sequence[str | type[nn.Module]] | None = None
    _: KW_ONLY
    backend: str = "inductor"
    mode: str | None = None
    dynamic: bool | None = None

    name = "compile"
    after = ("recompute",)

    def __post_init__(self) -> None:
        freeze_selectors(self)
        if self.mode is not None and self.backend != "inductor":
            raise ValueError(f"Compile: mode={self.mode!r} needs backend='inductor', not {self.backend!r}.")

    def apply(self, fit: Fit) -> None:
        if self.modules is None:
            chosen = [part for child in fit.module.children() for part in callable_parts(child) if has_parameters(part)]
        else:
            chosen = select(fit.module, self.modules, self.name)
        compiled: list[_Compiled] = []
        for module in dict.fromkeys(part for each in chosen for part in _traceable(each)):
            forward = module.forward
            if not isinstance(forward, RecomputedForward):
                forward = _CompiledForward(module)
                forward.install(fit.enter(ExitStack()))
            forward.parts = [(part, _Compiled(function, self)) for part, function in forward.parts]
            compiled += [function for _, function in forward.parts]  # type: ignore[misc]
        if not compiled:
            raise ValueError("compile found no submodule with parameters. Name some with Compile(modules=[...]).")
        fit.add_callback(WarnIfIdle(self.name, compiled))
        if compiled[0].has_cuda_graphs:
            fit.enter(marking_steps())
            fit.add_callback(_MarkSteps())


class _MarkSteps(Callback):
    """The children are compiled apart, and one's CUDA graph must not overwrite what another has made in this batch."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        move_gradients_out(pl_module)  # they may be accumulating
        torch.compiler.cudagraph_mark_step_begin()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        move_gradients_out(pl_module)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        torch.compiler.cudagraph_mark_step_begin()


def _traceable(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the largest parts with no recomputation inside them: it swaps buffers, which a graph cannot."""
    inside = (each for each in module.modules() if each is not module)
    if not any(isinstance(each.forward, RecomputedForward) for each in inside):
        yield module
        return
    for child in module.children():
        for part in filter(has_parameters, callable_parts(child)):
            yield from _traceable(part)


class _CompiledForward(Forward):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.parts: list[tuple[nn.Module, Callable[..., Any]]] = [(module, module.forward)]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.parts[0][1](*args, **kwargs)


class _Compiled:
    """A compiled function that can be copied and pickled; the copy compiles itself."""

    def __init__(self, function: Callable[..., Any], options: Compile) -> None:
        self.function = function
        self.options = options
        self.ran = False
        settings = inductor_options(options.mode) if options.backend == "inductor" else None
        self.has_cuda_graphs = bool(settings and settings.get("triton.cudagraphs"))
        # Dynamo skips frames of torch.nn, so it needs one of ours to start from. It also limits the recompiles
        # of a code object, so each module gets its own.
        entry = types.FunctionType(_call.__code__.replace(), globals())
        self._compiled = torch.compile(entry, backend=options.backend, dynamic=options.dynamic, options=settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.ran = True
        outputs = self._compiled(self.function, args, kwargs)
        return copied_out(outputs) if self.has_cuda_graphs else outputs  # the module may keep them beyond the batch

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self.function, self.options)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
