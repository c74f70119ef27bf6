"""Choose submodules by name or class, or find a model's repeated blocks."""

import fnmatch
from collections.abc import Iterator, Sequence

from torch import nn

Selector = str | type[nn.Module]


def read_selectors(given: object) -> tuple[Selector, ...] | None:
    """Return `None` unless `given` is a selector or a sequence of them, which may be Hydra's."""
    entries = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    selectors: list[Selector] = []
    for each in entries:
        if isinstance(each, str):
            selectors += filter(None, map(str.strip, each.split(",")))
        elif isinstance(each, type) and issubclass(each, nn.Module):
            selectors.append(each)
        else:
            return None
    return tuple(selectors)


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


def repeated_blocks(root: nn.Module) -> list[nn.Module]:
    def blocks(module: nn.Module, repeated: bool) -> list[nn.Module]:
        if depth(module) < 2:
            return []  # a single layer stores little but its input
        stack = isinstance(module, nn.ModuleList | nn.ModuleDict) or is_plain_sequence(module)
        usable = callable_parts(module) == [module]
        if repeated and usable and not stack:
            return [module]
        inner = [block for child in module.children() for block in blocks(child, repeated=stack)]
        # One block among many plain layers would leave most of the activations stored.
        mostly_inner = 2 * sum(map(depth, inner)) >= depth(module) or not is_plain_sequence(module)
        return inner if (inner and mostly_inner) or not usable else [module]

    chosen = [block for child in root.children() for block in blocks(child, repeated=False)]
    children = [part for child in root.children() for part in callable_parts(child)]
    return list(dict.fromkeys(chosen or filter(has_parameters, children)))


def depth(module: nn.Module) -> int:
    return sum(nn.parameter.is_lazy(each) or each.dim() > 1 for each in module.parameters())


def is_plain_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward
