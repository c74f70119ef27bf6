"""Lightning ships twice, as `lightning.pytorch` and as `pytorch_lightning`, with classes that are not related."""

import functools
import importlib
import operator
from typing import Any

_OUR_IMPORT = {"lightning.pytorch": "lightning_distplug", "pytorch_lightning": "lightning_distplug.pytorch_lightning"}


def namespaces_of(instance: object) -> list[str]:
    modules = [cls.__module__ for cls in type(instance).__mro__]
    return [name for name in _OUR_IMPORT if any(module.startswith(f"{name}.") for module in modules)]


def from_lightning(like: object, path: str) -> Any:
    """Return what `path`, such as `"callbacks.Checkpoint"`, names in the namespace of the Lightning object `like`."""
    return operator.attrgetter(path)(importlib.import_module(namespaces_of(like)[-1]))


def is_lightning(instance: object, class_name: str) -> bool:
    """`isinstance` for a class of Lightning, in either namespace."""
    return class_name in _lightning_classes_of(type(instance))  # type: ignore[arg-type]


@functools.lru_cache(256)  # some of these questions come up in every step
def _lightning_classes_of(kind: type) -> set[str]:
    packages = "lightning.", "lightning_fabric.", "pytorch_lightning."
    return {cls.__name__ for cls in kind.__mro__ if cls.__module__.startswith(packages)}


def is_ours(callback: object, *class_names: str) -> bool:
    """`isinstance` for callbacks of ours, in either namespace."""
    classes = type(callback).__mro__
    return any(cls.__name__ in class_names and cls.__module__.startswith("lightning_distplug.") for cls in classes)


def import_advice(ours: object) -> str:
    """Say which Trainer an object of ours is for, and what to import for the other."""
    own = namespaces_of(ours)[-1]
    other = next(name for name in _OUR_IMPORT if name != own)
    return f"for Trainers from `{own}`; for one from `{other}`, use `import {_OUR_IMPORT[other]} as dp`"


def require_namespace_of(trainer: object, ours: object) -> None:
    if namespaces_of(trainer)[-1] not in namespaces_of(ours):
        raise TypeError(f"This {type(ours).__name__} is {import_advice(ours)}.")


def extended(base: type, mixin: type) -> type:
    """Return `base` with `mixin` ahead of it. It thus serves either namespace, and a user's own subclass."""
    return _subclass((mixin, base))


@functools.cache
def _subclass(bases: tuple[type, type]) -> type:
    return type(bases[1].__name__, bases, {"__module__": bases[0].__module__})
