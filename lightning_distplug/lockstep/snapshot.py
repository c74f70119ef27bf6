"""Take back what a step did to the user's own state: its lists, counters, buffers and metrics."""

import copy
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MOST_ELEMENTS = 1 << 20  # of a tensor that is copied; larger ones are banks that a step fills by index
_MOST_ENTRIES = 256  # of a container whose entries are looked into
_KEEPERS_OF_SCORES = {"monai", "timm", "torcheval", "torchmetrics", "types"}
_PLAIN = {type(None), bool, int, float, str}
_MODULE_PLUMBING = vars(nn.Module()).keys() - {"_buffers"}


class Snapshot:
    """The state that `owners` hold, and that their `hooks` reach through closures and globals.

    It stays out of other libraries' objects, such as loggers, whose state may be another thread's.
    """

    def __init__(self, owners: Iterable[object], hooks: Iterable[Any]) -> None:
        self._saved: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        owners = list(owners)
        self._packages = _KEEPERS_OF_SCORES | {_package(type(each)) for each in owners if isinstance(each, nn.Module)}
        for owner in owners:
            self._seen.add(id(owner))
            self._save_object(owner)
        for function in (inspect.unwrap(getattr(hook, "__func__", hook)) for hook in hooks):
            if inspect.isfunction(function) and function.__module__ not in ("lightning.pytorch", "pytorch_lightning"):
                names = inspect.getclosurevars(function)
                for value in (*names.nonlocals.values(), *names.globals.values()):
                    self._save(value)

    def restore(self) -> None:
        with torch.inference_mode():  # some may be inference tensors
            for live, saved in self._saved:
                if isinstance(live, Tensor):
                    live.copy_(saved)
                elif isinstance(live, np.ndarray):
                    live[...] = saved
                else:
                    live.clear()
                    (live.update if isinstance(live, (dict, set)) else live.extend)(saved)

    def _save(self, value: Any) -> None:
        if type(value) in _PLAIN or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            is_plain = value.layout is torch.strided and not (value.is_nested or isinstance(value, nn.Parameter))
            if is_plain and value.numel() <= _MOST_ELEMENTS and value.is_contiguous():
                self._saved.append((value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.size <= _MOST_ELEMENTS:
                self._saved.append((value, value.copy()))
        elif isinstance(value, (list, dict, set, deque, tuple)):
            if not isinstance(value, tuple) and type(value).__module__ in ("builtins", "collections"):
                self._saved.append((value, copy.copy(value)))
            if len(value) <= _MOST_ENTRIES:
                for entry in list(value.values() if isinstance(value, dict) else value):
                    self._save(entry)
        elif isinstance(value, nn.Module) or self._is_users(value):
            self._save_object(value)

    def _save_object(self, value: Any) -> None:
        is_module = isinstance(value, nn.Module)
        if not (is_module and type(value).__module__.startswith("torch.nn.")):
            self._saved.append((vars(value), dict(vars(value))))
            for name, attribute in list(vars(value).items()):
                if not (is_module and name in _MODULE_PLUMBING):
                    self._save(attribute)
        for child in value.children() if is_module else ():
            self._save(child)

    def _is_users(self, value: Any) -> bool:
        if (
            not hasattr(value, "__dict__")
            or inspect.isclass(value)
            or inspect.ismodule(value)
            or inspect.isroutine(value)
        ):
            return False
        return _package(type(value)) in self._packages or not _is_installed(_package(type(value)))


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "lightning_distplug" or "-packages" in file
