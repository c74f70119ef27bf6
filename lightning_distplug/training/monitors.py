"""Checkpoints, early stopping and plateau schedulers go by rank 0's values."""

from collections.abc import Mapping

from torch import Tensor

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group


def first_ranks_values(own: Mapping[str, Tensor], group: Group) -> dict[str, Tensor]:
    """Return each key's value on rank 0, or on the first rank that has the key."""
    plain = {name: value for name, value in own.items() if isinstance(value, Tensor | int | float)}
    values = dict(own)
    for theirs in reversed(share(Channel.open(group), "a monitored value", plain)):
        values.update(theirs)
    return values
