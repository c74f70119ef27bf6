"""Send a checkpoint from a rank that has it to the nodes that do not."""

import os
import socket
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.restarts.folder import atomically

_CALL = "copying a checkpoint"
_CHUNK_BYTES = 32 << 20


class Stored(NamedTuple):
    """A checkpoint as one rank finds it."""

    modified: float
    size: int | None  # `None` for a folder of shards
    path: str

    def is_same_as(self, other: "Stored | None") -> bool:
        """A name is no proof, since two nodes may each have saved under it."""
        if other is None or other.size != self.size:
            return False
        # The hosts of a shared disk may see a folder's time change at different moments.
        return other.path == self.path if self.size is None else other.modified == self.modified


def find(path: Any) -> Stored | None:
    """Return what this rank can read at `path`, if anything."""
    if path is None or str(path).startswith(("http://", "https://")):  # each rank downloads those for itself
        return None
    try:
        files, name = url_to_fs(str(path))
        files.invalidate_cache()
        if files.isdir(name):  # an object store keeps no time for a folder
            return Stored(os.path.getmtime(name) if os.path.isdir(path) else 0.0, None, str(path))
        return Stored(files.modified(name).timestamp(), files.size(name), str(path))
    except (OSError, ImportError, ValueError, NotImplementedError):  # a `CheckpointIO` may have names of its own
        return None


def copy_to_nodes(channel: Channel, owner: int, source: Stored, target: str | None, node: Any) -> str | None:
    """Send `source` from the rank `owner` to the ranks that give a `target`, and return where this rank's copy is.

    All ranks call this. Of the ranks on one host that give an equal `node`, the first receives the file for all.
    """
    own_node = socket.gethostname(), node
    receivers: dict[Any, tuple[int, str]] = {}
    for rank, (their_node, their_target) in enumerate(share(channel, _CALL, (own_node, target))):
        if their_target is not None:
            receivers.setdefault(their_node, (rank, their_target))
    if not receivers:
        return None
    ranks = [rank for rank, _ in receivers.values()]
    with ExitStack() as files:
        with preparing(channel, _CALL):
            if source.size is None:
                raise ValueError(
                    f"{source.path} is a folder of shards, which every rank must be able to read. Put it on a shared "
                    "disk, or set `save_distributed_checkpoint=False` to save single files."
                )
            if channel.me == owner:
                file = files.enter_context(url_to_fs(source.path)[0].open(source.path, "rb"))
            elif channel.me in ranks and target is not None:
                file = files.enter_context(url_to_fs(target)[0].open(files.enter_context(atomically(target)), "wb"))
        share(channel, _CALL, None)
        for start in range(0, source.size, _CHUNK_BYTES):
            chunk = torch.empty(min(_CHUNK_BYTES, source.size - start), dtype=torch.uint8)
            if channel.me == owner:
                if file.readinto(chunk.numpy().data) != len(chunk):
                    raise OSError(f"{source.path} changed while it was being sent to the other nodes.")
                channel.transfer([(rank, chunk) for rank in ranks], [])
            elif channel.me in ranks:
                channel.transfer([], [(owner, chunk)])
                file.write(chunk.numpy().data)
    share(channel, _CALL, None)  # the copies are whole
    return None if target is None else receivers[own_node][1]
