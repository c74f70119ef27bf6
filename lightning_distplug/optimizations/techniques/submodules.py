"""Choosing submodules, and changing their `forward` without changing a name or a key."""

import fnmatch
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_distplug.compat.patches import Patch
from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization

Selector = str | type[nn.Module]

_FORWARD = Patch("chosen submodules' `forward`", "a fit with `recompute` or `compile`", "A wrapper would change keys.")


def freeze_selectors(owner: Optimization) -> None:
    """Check `owner.modules`, and make it a tuple so that a list from yaml compares equal."""
    given: Any = vars(owner)["modules"]
    if given is None:
        return
    selectors = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not selectors or not all(
        isinstance(each, str) or (isinstance(each, type) and issubclass(each, nn.Module)) for each in selectors
    ):
        raise ValueError(
            f"{type(owner).__name__}: modules is {given!r}. Pass names such as 'encoder.layers.*' or module classes, "
            "or leave it out to have them chosen."
        )
    object.__setattr__(owner, "modules", selectors)


def select(root: nn.Module, selectors: Sequence[Selector], technique: str) -> list[nn.Module]:
    """Return the outermost submodules that match. A list or dict of modules stands for its entries."""
    named = [(name, module) for name, module in root.named_modules(remove_duplicate=False) if name]
    matched = set()
    for selector in selectors:
        found = {module for name, module in named if _matches(selector, name, module)}
        if not found:
            raise ValueError(
                f"{technique}: {getattr(selector, '__name__', selector)!r} matches no submodule's name or class. "
                f"The names begin: {', '.join(name for name, _ in named[:12])}."
            )
        matched |= found

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            yield from callable_parts(child) if child in matched else outermost(child)

    return list(dict.fromkeys(outermost(root)))


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if not isinstance(selector, str):
        return isinstance(module, selector)
    package, _, class_name = selector.rpartition(".")
    return fnmatch.fnmatchcase(name, selector) or any(
        kind.__name__ == class_name and kind.__module__.startswith(package) for kind in type(module).__mro__
    )


def callable_parts(module: nn.Module) -> list[nn.Module]:
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [part for child in module.children() for part in callable_parts(child)]


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


class Forward:
    """Stands in for a module's `forward`. An object, because a copy of the module would share a closure."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__: Callable[..., Any] = module.forward  # lets `inspect.signature` see through
        self.enabled = True
        self.ran = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self.enabled else self.__wrapped__(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self, fit: Fit) -> None:
        fit.enter(_FORWARD.set(self.module, "forward", self))
        fit.on_teardown(lambda: setattr(self, "enabled", False))  # for whoever has wrapped it since


class WarnIfIdle(Callback):
    """Says so if the first batch went round every module that was changed."""

    def __init__(self, technique: str, forwards: Iterable[Any]) -> None:
        self.technique = technique
        self.forwards = list(forwards)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self.forwards and not any(each.ran for each in self.forwards):
            rank_zero_warn(
                f"{self.technique} did nothing in the first batch: training_step called none of the modules it "
                "chose. Name those that are called with its `modules` option."
            )
        self.forwards = []
