"""Shard a loader for a loop of the user's own."""

from collections.abc import Iterable
from typing import Any

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group
from lightning_distplug.sharding.shard import even_runs, shard_loader
from lightning_distplug.sharding.streams import StreamShard


def shard(loader: Iterable[Any], group: Group = None) -> Iterable[Any]:
    """Return this rank's contiguous share of `loader`, so that the ranks together see each sample once."""
    channel = Channel.open(group)
    sharded, own = shard_loader(loader, lambda each: each, allowed=True)
    if own is None:
        return StreamShard(loader, channel.me, channel.size)
    own.batches = even_runs(share(channel, "shard", own.list_all(None))[0], channel.size)[channel.me]
    return sharded
