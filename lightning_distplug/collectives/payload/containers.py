"""Open one container, and make another like it around other children. The original is never changed or shared."""

import contextlib
import dataclasses
import enum
import operator
import types
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

from lightning_distplug.collectives.payload import batch_encodings, tensordicts
from lightning_distplug.collectives.payload.deep_copy import ATOMS, deep_copy

Children = list[tuple[str, Any]]  # the step that a user would type to reach each, and the child

BUILTINS = (dict, list, tuple)


def open_container(node: Any) -> tuple[str, Children] | None:
    """Return what kind of container `node` is and its children, or `None` if it is none."""
    if type(node) in ATOMS or isinstance(node, torch.Size):
        return None
    if type(node) not in BUILTINS and tensordicts.is_tensordict(node):
        return "a TensorDict", _keyed(tensordicts.entries(node))
    if isinstance(node, Mapping):
        return "a dict", _keyed(node) + batch_encodings.extra_children(node)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return f"a {type(node).__name__}", [(f".{name}", getattr(node, name)) for name in node._fields]
    if isinstance(node, (tuple, list)):
        kind = "a list" if isinstance(node, list) else "a tuple"
        return kind, [(f"[{index}]", child) for index, child in enumerate(node)]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return f"a {type(node).__name__}", [(f".{name}", getattr(node, name)) for name in names]
    return None


def lists_are_rows(container: Any) -> bool:
    """Say whether each list in `container` has an entry for each sample, whatever the entries are."""
    if type(container) in BUILTINS:
        return False
    return batch_encodings.is_batch_encoding(container) or tensordicts.is_tensordict(container)


def refilled(container: Any, children: list[Any]) -> Any:
    """Return a container of the same class and attributes around `children`. A list may change its length."""
    cls = type(container)
    if cls is dict:
        return dict(zip(container, children, strict=True))
    if cls is list or cls is tuple or (isinstance(container, tuple) and hasattr(cls, "n_fields")):
        return cls(children)  # the last is a tuple that is written in C, such as `torch.max` returns
    if tensordicts.is_tensordict(container):
        return tensordicts.refilled(container, children)
    if batch_encodings.is_batch_encoding(container):
        return batch_encodings.refilled(container, children)
    if isinstance(container, Mapping):
        return _refilled_mapping(container, dict(zip(container, children, strict=True)))
    # No `__init__` or `__post_init__` runs: their arguments are unknown, and their work is done.
    if isinstance(container, (tuple, list)):
        fresh = tuple.__new__(cls, children) if isinstance(container, tuple) else list.__new__(cls)
        if isinstance(fresh, list):
            list.extend(fresh, children)
        _copy_attributes(container, fresh, list(container), children if len(children) == len(container) else [])
        return fresh
    fresh, names = object.__new__(cls), [field.name for field in dataclasses.fields(container)]
    _copy_attributes(container, fresh, [getattr(container, name) for name in names], children, skip=names)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(fresh, name, child)
    return fresh


def _keyed(mapping: Mapping[Any, Any]) -> Children:
    return [(f'["{key}"]' if isinstance(key, str) else f"[{key!r}]", mapping[key]) for key in mapping]


def _refilled_mapping(container: Any, entries: dict[Any, Any]) -> Any:
    cls = type(container)
    if cls is types.MappingProxyType:
        return cls(entries)
    fresh = (dict if isinstance(container, dict) else object).__new__(cls)
    if isinstance(fresh, dict):
        store: Any = OrderedDict.__setitem__ if isinstance(fresh, OrderedDict) else dict.__setitem__
        for key, child in entries.items():
            store(fresh, key, child)
    if _own_dict(container) is container:  # its keys are its attributes
        object.__setattr__(fresh, "__dict__", fresh)
        return fresh
    old = {key: container[key] for key in entries}
    mirrored = [name for name, value in _own_dict(container).items() if name in old and value is old[name]]
    before, after = list(old.values()), list(entries.values())
    for wrapped in (*_own_dict(container).values(), *(value for _, value in _slots(container))):
        has_same_keys = isinstance(wrapped, dict) and list(wrapped) == list(old)
        if has_same_keys and all(map(operator.is_, wrapped.values(), before)):
            before.append(wrapped)
            after.append(refilled(wrapped, after[: len(old)]))
    _copy_attributes(container, fresh, before, after, skip=mirrored)
    _own_dict(fresh).update({name: entries[name] for name in mirrored})
    for key, child in entries.items():
        if fresh[key] is not child:
            if not isinstance(fresh, MutableMapping):
                raise TypeError("it is read-only")
            fresh[key] = child
    return fresh


def _own_dict(instance: Any) -> dict[str, Any]:
    """`vars`, without asking a `__getattr__` that looks up keys."""
    try:
        return object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return {}


def _slots(instance: Any) -> list[tuple[types.MemberDescriptorType, Any]]:
    filled = []
    for cls in type(instance).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    filled.append((slot, slot.__get__(instance)))
    return filled


def _copy_attributes(source: Any, target: Any, old: list[Any], new: list[Any], skip: Sequence[str] = ()) -> None:
    """Give `target` deep copies of the attributes, in which `new` children replace `old` ones."""
    named = {name: value for name, value in _own_dict(source).items() if name not in skip}
    slots = [(slot, value) for slot, value in _slots(source) if slot.__name__ not in skip]
    if not named and not slots:
        return
    memo = {id(source): target}
    for before, after in zip(old, new, strict=False):
        if type(before) not in ATOMS and not isinstance(before, (tuple, enum.Enum)):  # these may be anyone's
            memo[id(before)] = after
    named, values = deep_copy((named, [value for _, value in slots]), None, memo)
    _own_dict(target).update(named)
    for (slot, _), value in zip(slots, values, strict=True):
        slot.__set__(target, value)
