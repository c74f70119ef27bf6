"""What an evaluation stand-in leaves in the user's objects: it loses what it appended, and other changes are told."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

_LIBRARIES = ("builtins", "torch.", "torchmetrics.", "monai.metrics", "lightning.", "pytorch_lightning.")
_OURS = ("lightning_distplug.callbacks", "lightning_distplug.pytorch_lightning")
_PLUMBING = vars(nn.Module()).keys()
_DEPTH = 3  # of lists in dicts and lists
_MOST_ELEMENTS = 4096  # of a tensor that may be a running total

Lengths = tuple[int, dict[Any, "Lengths"]]  # a container's, and those of the containers in it


@contextmanager
def appended_rows_dropped(trainer: pl.Trainer) -> Iterator[None]:
    everything = [*trainer.lightning_module.modules(), *trainer.callbacks]  # type: ignore[attr-defined]
    owners = [each for each in everything if not type(each).__module__.startswith(_LIBRARIES + _OURS)]
    before = [(_lengths(_attributes(owner), _DEPTH)[1], _numbers(owner)) for owner in owners]
    yield
    for owner, (lists, numbers) in zip(owners, before, strict=True):
        attributes, now = _attributes(owner), _numbers(owner)
        for name, lengths in lists.items():
            _trim(attributes.get(name), lengths, _DEPTH - 1)
        for name in numbers.keys() & now.keys():
            if not torch.equal(numbers[name].cpu().nan_to_num(), now[name].cpu().nan_to_num()):
                warnings.warn(
                    f"{type(owner).__name__}.{name} changed in a stand-in step, whose batch is a repeat. If it counts "
                    "samples, change it only `if not lightning_distplug.is_stand_in(trainer)`, or use torchmetrics.",
                    stacklevel=1,
                )


def _attributes(owner: Any) -> dict[str, Any]:
    classes = [cls for cls in reversed(type(owner).__mro__) if not cls.__module__.startswith(_LIBRARIES)]
    found = {name: value for each in (*classes, owner) for name, value in vars(each).items()}
    return {name: value for name, value in found.items() if name not in _PLUMBING and not name.startswith("__")}


def _numbers(owner: Any) -> dict[str, Tensor]:
    buffers = dict(owner.named_buffers(recurse=False)) if isinstance(owner, nn.Module) else {}
    return {
        name: value.detach().clone() if type(value) is Tensor else torch.tensor(value, dtype=torch.float64)
        for name, value in (_attributes(owner) | buffers).items()
        if type(value) in (int, float)
        or (type(value) is Tensor and value.layout is torch.strided and value.numel() <= _MOST_ELEMENTS)
    }


def _lengths(node: Any, depth: int) -> Lengths:
    entries = (node.items() if isinstance(node, dict) else enumerate(node)) if depth else ()
    return len(node), {key: _lengths(each, depth - 1) for key, each in entries if isinstance(each, list | dict)}


def _trim(node: Any, before: Lengths, depth: int) -> None:
    length, inner = before
    if isinstance(node, list):
        del node[length:]
    elif not isinstance(node, dict):
        return
    for key, each in list(node.items() if isinstance(node, dict) else enumerate(node)) if depth else ():
        if key in inner:
            _trim(each, inner[key], depth - 1)
        elif isinstance(node, dict) and isinstance(each, list) and key not in list(node)[:length]:
            del node[key]  # as a `defaultdict` makes it on a rank that has had no batch
