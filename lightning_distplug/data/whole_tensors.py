"""Turn what tensor parallelism returns into plain tensors."""

from typing import Any

from torch import Tensor

from lightning_distplug.collectives.payload.subclasses import is_pending
from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.compat.sharded import is_dtensor, whole


def tensors_of(data: Any) -> Tree:
    return Tree(data, "outputs", lambda node: isinstance(node, Tensor))


def made_whole(data: Any) -> Any:
    """Return `data` itself if its tensors are plain. Otherwise all ranks of their meshes must call this."""
    tree = tensors_of(data)
    if not any(is_dtensor(each) or is_pending(each) for each in tree.leaves.values()):
        return data
    return tree.rebuild({path: whole(each) for path, each in tree.leaves.items()})
