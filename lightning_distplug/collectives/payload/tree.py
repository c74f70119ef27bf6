"""Take nested data apart into named leaves, and put it together again."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lightning_distplug.collectives.payload.containers import BUILTINS, lists_are_rows, open_container, refilled

__all__ = ["Tree", "open_container"]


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
        children = [self.rebuild(leaves, child) for child in paths]
        try:
            return refilled(container, children)
        except Exception as error:
            raise TypeError(
                f"{path} is a {type(container).__name__}, which cannot be rebuilt around other values ({error}). "
                "Use a dict, a tuple or a dataclass."
            ) from error

    def require_rebuildable(self) -> None:
        """Raise now what `rebuild` would raise later."""
        if any(type(container) not in BUILTINS for container, _ in self._containers.values()):
            self.rebuild(self.leaves)

    def _walk(self, node: Any, path: str, is_leaf: Callable[[Any], bool]) -> None:
        if path in self.leaves or path in self.kinds:
            raise ValueError(f"{path} names two entries. Use keys that print differently.")
        opened = None if is_leaf(node) else open_container(node)
        if opened is None:
            self.leaves[path] = node
            return
        self.kinds[path], children = opened
        self._containers[path] = (node, [path + step for step, _ in children])
        has_rows = lists_are_rows(node)
        for step, child in children:
            self._walk(child, path + step, _is_tensor_or_list if has_rows and isinstance(child, list) else is_leaf)
