"""The one place that changes other libraries' objects. Each change is declared, counted and undone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_distplug.compat.namespaces import namespaces_of

Wrapper = Callable[[Any], Any]  # from what is there to what takes its place

_LOCK = threading.RLock()
_DECLARED: dict[str, "Patch"] = {}
_PATCHED: dict[tuple[int, str], "_Attribute"] = {}
_CHANGED: list[str] = []


@dataclass(frozen=True)
class Patch:
    """One kind of change, declared at the top of the module that makes it. The manual lists `what` and `during`."""

    what: str
    during: str
    why: str

    def __post_init__(self) -> None:
        _DECLARED[self.what] = self

    @contextmanager
    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
        """Put `wrapper(attribute)` in an attribute's place.

        Uses may overlap and end in any order. Equal wrappers apply once, so one on a class must hold no run's state.
        """
        key = id(owner), name
        with _LOCK:
            attribute = _PATCHED.get(key) or _Attribute(owner, name)
            attribute.use([*attribute.wrappers, wrapper])
            _PATCHED[key] = attribute
            _keep_picklable(owner)
        try:
            yield
        finally:
            with _LOCK:
                attribute.wrappers.remove(wrapper)
                attribute.use(attribute.wrappers)
                if not attribute.wrappers:
                    del _PATCHED[key]
                    _keep_picklable(owner)

    def set(self, owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
        return self.wrap(owner, name, lambda _: value)

    @contextmanager
    def assign(self, owner: Any, name: str, value: Any) -> Iterator[None]:
        """Set what `owner` keeps in its own way, such as a module's buffer. Uses must nest."""
        with _changed(name, partial(setattr, owner, name, getattr(owner, name))):
            setattr(owner, name, value)
            yield

    @contextmanager
    def entries(self, mapping: dict[str, Any], **values: Any) -> Iterator[None]:
        with _changed(", ".join(values), partial(mapping.update, {key: mapping[key] for key in values})):
            mapping.update(values)
            yield

    @contextmanager
    def first_in(self, owner: Any, name: str, entry: Any) -> Iterator[None]:
        """Put `entry` at the head of a list that others may change or replace meanwhile."""
        with _changed(name, lambda: setattr(owner, name, [each for each in getattr(owner, name) if each is not entry])):
            setattr(owner, name, [entry, *getattr(owner, name)])
            yield


@contextmanager
def _changed(name: str, undo: Callable[[], None]) -> Iterator[None]:
    _CHANGED.append(name)
    try:
        yield
    finally:
        undo()
        _CHANGED.remove(name)


class _Attribute:
    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._original = getattr(owner, name, None)
        self._was_own = name in vars(owner) or name == "__class__"
        self._stored = self._installed = self._now()
        self._applied: list[Wrapper] = []
        self.wrappers: list[Wrapper] = []

    def use(self, wrappers: list[Wrapper]) -> None:
        distinct = list(dict.fromkeys(wrappers))
        # If another library has since wrapped ours, its wrapper stays.
        if distinct != self._applied and self._now() is self._installed:
            value = self._original
            for wrapper in distinct:
                value = wrapper(value)
            if distinct or self._was_own:
                setattr(self._owner, self._name, value if distinct else self._stored)
            else:
                delattr(self._owner, self._name)
            self._applied, self._installed = distinct, self._now()
        self.wrappers = wrappers

    def _now(self) -> Any:
        return type(self._owner) if self._name == "__class__" else vars(self._owner).get(self._name)


def _keep_picklable(owner: Any) -> None:
    """A spawned loader worker may get a pickle of the Trainer, through a bound `collate_fn`. It gets it unpatched."""
    if namespaces_of(owner):  # a scheduler, say, would take the attribute into its `state_dict`
        vars(owner).pop("__reduce_ex__", None)
        if any(each._owner is owner for each in _PATCHED.values()):
            vars(owner)["__reduce_ex__"] = partial(_unpatched, owner)


def _unpatched(owner: Any, protocol: int) -> tuple[Any, ...]:
    cls, state = type(owner), dict(getattr(owner, "__getstate__", lambda: vars(owner))())
    del state["__reduce_ex__"]
    for each in list(_PATCHED.values()):
        if each._owner is owner and each._name == "__class__":
            cls = each._stored
        elif each._owner is owner and each._was_own:
            state[each._name] = each._stored
        elif each._owner is owner:
            state.pop(each._name, None)
    return object.__new__, (cls,), state


def patched() -> list[str]:
    """Return the names of the attributes that are patched now."""
    return [name for _, name in _PATCHED] + _CHANGED


def table() -> str:
    """Return the manual's table of patches."""
    rows = sorted(f"| {patch.what} | {patch.during} |" for patch in _DECLARED.values())
    return "\n".join(["| what | while |", "|---|---|", *rows])
