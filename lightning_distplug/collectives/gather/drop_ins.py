"""MONAI's gather helpers, by name and result, on top of `gather`."""

from torch import Tensor

from lightning_distplug.collectives.gather import gather
from lightning_distplug.collectives.group import world_size
from lightning_distplug.collectives.payload.subclasses import plain


def evenly_divisible_all_gather(data: Tensor, concat: bool = True) -> Tensor | list[Tensor]:
    """Gather tensors whose first dimension may differ.

    On one rank it returns `data` itself whatever `concat` says, as MONAI does; `gather` keeps one form.
    On more, a subclass such as `MetaTensor` comes back plain; `gather` keeps its metadata.
    """
    if not isinstance(data, Tensor):
        raise ValueError(f"`data` must be a tensor, not a {type(data).__name__}. `gather` takes any structure.")
    return data if world_size() == 1 else gather(plain(data), concat=concat)


def string_list_all_gather(strings: list[str], delimiter: str = "\t") -> list[str]:
    """Join all ranks' lists of strings.

    `delimiter` is there for MONAI's callers. Nothing is split, so every string survives whatever it is.
    """
    return gather(list(strings))
