"""Shard a loader for a loop of the user's own."""

import copy
from collections.abc import Iterable
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.collectives.agreement import preparing, require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group
from lightning_distplug.compat.loaders import index_sampler, is_indexed, with_index_sampler
from lightning_distplug.compat.sharded import live_units
from lightning_distplug.data.in_turn import HAS_PEERS, InTurn
from lightning_distplug.data.plan import even_runs, split_for, without_padding
from lightning_distplug.data.shard import shard_loader
from lightning_distplug.data.streams import StreamShard


def shard(loader: Iterable[Any], group: Group = None) -> Iterable[Any]:
    """Return this rank's contiguous share of `loader`, so that the ranks together see each sample once.

    Every rank of the group must call it. Shares may be uneven or empty, so join the results with `gather` after the
    loop. `drop_last` and the padding of a distributed sampler are taken out, also from `trainer.train_dataloader`.
    The order is drawn at the call: call it again for another. With a model that FSDP2 has sharded, a rank whose
    share has ended lends its shards until all have.

    Args:
        loader: A DataLoader, with the same dataset on all ranks. Of a stream or any other iterable, each rank reads
            all and keeps every n-th batch, unless it shards itself.
        group: The process group; the default one if `None`.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> [batch.tolist() for batch in shard(DataLoader(range(3), 2, drop_last=True))]
        [[0, 1], [2]]
    """
    if group is None and HAS_PEERS.get():
        raise ValueError(
            "shard: tensor-parallel peers need the same samples. Pass "
            "`group=self.device_mesh.get_group('data_parallel')`, here and to `gather`."
        )
    channel = Channel.open(group)
    with preparing(channel, "shard"):
        own = shard_loader(loader, _keeping_the_last_batch, allowed=True)
        batches = None if own is None else own.list_all(None)
    is_own_share = own is not None and own.is_own_share
    kind = "a stream" if own is None else "its own share" if is_own_share else f"{len(own.whole.dataset)} samples"  # type: ignore[arg-type]
    reports = share(channel, "shard", (kind, batches if is_own_share or channel.me == 0 else None))
    kinds = {rank: each for rank, (each, _) in zip(channel.ranks, reports, strict=True)}
    require_same("shard: the loader", kinds, "Pass the same loader on every rank.")
    if own is None:
        stream = StreamShard(loader, channel.me, channel.size)
        if not stream.open(channel):
            rank_zero_warn(
                "shard leaves this stream as it is, because it starts differently on each rank. That is right if it "
                "shards itself. If it is only shuffled or augmented, give it the same seed on every rank."
            )
        return InTurn(stream, channel) if channel.peers and live_units() else stream
    shares = [each for _, each in reports]
    if is_own_share:
        shares = without_padding(shares) if own.yields_lists else shares
    else:
        shares = even_runs(split_for(shares[0], channel.size) if own.yields_lists else shares[0], channel.size)
    own.batches = shares[channel.me]
    loader = own.loader(own.whole)
    return InTurn(loader, channel) if len(set(map(len, shares))) > 1 and live_units() else loader


def _keeping_the_last_batch(loader: Any) -> Any:
    if not (
        is_indexed(loader) and getattr(index_sampler(loader), "drop_last", False) and loader.batch_sampler is not None
    ):
        return loader
    source = copy.copy(index_sampler(loader))
    source.drop_last = False
    return with_index_sampler(loader, source)
