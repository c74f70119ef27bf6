"""Take nested data apart into named leaves, and put it together again."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def _is_tensor_or_list(node: Any) -> bool:
    return isinstance(node, (Tensor, list))


class Tree:
    """The leaves of `data`, by the path that a user would type to reach them.

    Mappings, tuples, lists and dataclasses are structure, unless `is_leaf` says otherwise. Without a `root`, `data`
    is a dict that is keyed by paths already.

    >>> tree = Tree({"a": (1, 2), "b": [3]}, "data")
    >>> tree.leaves
    {'data["a"][0]': 1, 'data["a"][1]': 2, 'data["b"]': [3]}
    >>> tree.rebuild(dict.fromkeys(tree.leaves, 0))
    {'a': (0, 0), 'b': 0}
    """

    def __init__(self, data: Any, root: str | None, is_leaf: Callable[[Any], bool] = _is_tensor_or_list) -> None:
        self.leaves: dict[str, Any] = {}
        self.kinds: dict[str, str] = {}  # of the containers
        self._root = root or ""
        self._containers: dict[str, tuple[Any, list[str]]] = {}
        if root is None:
            self.leaves.update(data)
            self._containers[""] = (data, list(data))
        else:
            self._walk(data, root, is_leaf)

    def rebuild(self, leaves: Mapping[str, Any], path: str | None = None) -> Any:
        """Return the same structure around other leaves."""
        path = self._root if path is None else path
        if path not in self._containers:
            return leaves[path]
        container, paths = self._containers[path]
        return _refilled(container, [self.rebuild(leaves, child) for child in paths])

    def _walk(self, node: Any, path: str, is_leaf: Callable[[Any], bool]) -> None:
        if path in self.leaves or path in self.kinds:
            raise ValueError(f"{path} names two entries. Use keys that print differently.")
        opened = None if is_leaf(node) else open_container(node)
        if opened is None:
            self.leaves[path] = node
            return
        self.kinds[path], children = opened
        self._containers[path] = (node, [path + step for step, _ in children])
        for step, child in children:
            self._walk(child, path + step, is_leaf)


def open_container(node: Any) -> tuple[str, list[tuple[str, Any]]] | None:
    """Return what kind of container `node` is and the step to each child, or `None` if it is none."""
    if isinstance(node, Mapping):
        return "a dict", [(f'["{key}"]' if isinstance(key, str) else f"[{key!r}]", node[key]) for key in node]
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return f"a {type(node).__name__}", [(f".{name}", getattr(node, name)) for name in node._fields]
    if isinstance(node, (tuple, list)):
        kind = "a list" if isinstance(node, list) else "a tuple"
        return kind, [(f"[{index}]", child) for index, child in enumerate(node)]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return f"a {type(node).__name__}", [(f".{name}", getattr(node, name)) for name in names]
    return None


def _refilled(container: Any, children: list[Any]) -> Any:
    if isinstance(container, Mapping):
        mapping = copy.copy(container) if isinstance(container, MutableMapping) else {}
        for key, child in zip(container, children, strict=True):
            mapping[key] = child
        return mapping
    if isinstance(container, (tuple, list)):
        return type(container)(*children) if hasattr(container, "_fields") else type(container)(children)
    instance = copy.copy(container)  # not `replace`, which would run `__post_init__` a second time
    for field, child in zip(dataclasses.fields(container), children, strict=True):
        object.__setattr__(instance, field.name, child)
    return instance
