"""Ranks that were seeded alike stay alike under stock DDP, where all run as many steps of one size."""

from collections.abc import Mapping, Sequence

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.data.random_state import RandomState


def realign(random: RandomState, channel: Channel, checksums: Sequence[Mapping[str, int]]) -> None:
    """Give all ranks rank 0's state of each generator in which their earlier `checksums` agree."""
    alike = {name: state for name, state in random.get().items() if len({each[name] for each in checksums}) == 1}
    random.set(share(channel, "the random state", None if channel.me else alike)[0])
