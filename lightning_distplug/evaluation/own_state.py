"""Look at what the user's module and callbacks keep in their attributes. Nothing here changes any of it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from lightning_distplug.compat.namespaces import is_ours

_LIBRARIES = ("builtins", "torch.", "torchmetrics.", "monai.metrics", "lightning.", "pytorch_lightning.")
_OURS = ("lightning_distplug.callbacks", "lightning_distplug.pytorch_lightning")
_PLUMBING = vars(nn.Module()).keys()
_DEPTH = 3  # of containers inside containers
_MOST_CHILDREN = 256  # a longer container holds rows, and is not searched for further containers
_MOST_ELEMENTS = 4096  # a larger tensor is not taken for a running total


def users_objects(trainer: pl.Trainer) -> list[Any]:
    """Return the module, submodules and callbacks whose classes the user has written."""
    everything = [*trainer.lightning_module.modules(), *trainer.callbacks]  # type: ignore[attr-defined]
    return [each for each in everything if not type(each).__module__.startswith(_LIBRARIES + _OURS)]


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return the attributes of `owner` and of its classes, without those that every `nn.Module` has."""
    classes = [cls for cls in reversed(type(owner).__mro__) if not cls.__module__.startswith(_LIBRARIES)]
    found = {name: value for each in (*classes, owner) for name, value in vars(each).items()}
    return {name: value for name, value in found.items() if name not in _PLUMBING and not name.startswith("__")}


def nested_values(node: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Yield `node`, and what its short lists, tuples and dicts contain."""
    yield node
    if depth and isinstance(node, list | tuple | dict) and len(node) <= _MOST_CHILDREN:
        for child in node.values() if isinstance(node, dict) else node:
            yield from nested_values(child, depth - 1)


class OwnState:
    """The numbers that the user's objects hold, and the sizes of their containers, at the moment of construction."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._summaries = [(owner, _summaries(owner)) for owner in users_objects(trainer)]

    def changes(self) -> Iterator[tuple[Any, str, Any]]:
        """Yield the owner, name and value of each number that has changed since, and of each container that has."""
        for owner, before in self._summaries:
            values = _values(owner)
            for name, now in _summaries(owner).items():
                earlier = before.get(name, torch.zeros_like(now))
                if not torch.equal(earlier.cpu().nan_to_num(), now.cpu().nan_to_num()):
                    yield owner, name, values[name]


def _values(owner: Any) -> dict[str, Any]:
    return attributes_of(owner) | (dict(owner.named_buffers(recurse=False)) if isinstance(owner, nn.Module) else {})


def _summaries(owner: Any) -> dict[str, Tensor]:
    summaries = {}
    for name, value in _values(owner).items():
        if isinstance(value, list | dict):
            summaries[name] = torch.tensor(sum(len(each) for each in nested_values(value) if isinstance(each, list)))
        elif type(value) in (int, float):
            summaries[name] = torch.tensor(value, dtype=torch.float64)
        elif type(value) is Tensor and value.layout is torch.strided and value.numel() <= _MOST_ELEMENTS:
            summaries[name] = value.detach().clone()
    return summaries


@contextmanager
def warning_of_changes(trainer: pl.Trainer) -> Iterator[None]:
    """Run a stand-in step, and warn of each list and number in the user's objects that it has changed."""
    before = OwnState(trainer)
    yield
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    managed = {name for callback in callbacks if is_ours(callback, "GatherLists") for name in callback.names}
    for owner, name, value in before.changes():
        if owner is trainer.lightning_module and name in managed:
            continue
        if isinstance(value, list | dict):
            advice = (
                "If it keeps this rank's own samples, it now has a repeat, as under stock DDP. To leave the repeat "
                f"out, have the callback `GatherLists([{name!r}])` collect the module's list from all ranks, or append"
            )
        else:
            advice = "If it counts samples, use torchmetrics, or change it"
        warnings.warn(
            f"{type(owner).__name__}.{name} changed in a stand-in step, which a rank without data runs on a repeated "
            f"batch. {advice} only `if not lightning_distplug.is_stand_in(trainer)`.",
            stacklevel=1,
        )
