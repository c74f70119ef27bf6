"""Choose one checkpoint for all ranks, and get it to those that cannot read it."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.trainer_state import group_of
from lightning_distplug.restarts.component import saver_of
from lightning_distplug.restarts.copies import Stored, copy_to_nodes, find

_CALL = "ckpt_path"


@contextmanager
def chosen_checkpoint(trainer: pl.Trainer, asked: Any, look: Callable[[], Any] | None) -> Iterator[tuple[Any, Any]]:
    """Yield the name of the run's checkpoint and the path at which this rank reads it, or `None` for both.

    Args:
        asked: The user's `ckpt_path`.
        look: Returns what Lightning makes of "last", "best" or `None` on this rank. It is `None` for a file's name.
    """
    channel, saver = Channel(group_of(trainer)), saver_of(trainer)
    if saver is None or not saver.ranks_ask_alike:  # each rank loads what it has asked for
        path = look() if look else asked
        yield path, path
        return
    if asked == "last" and saver.is_used and (newest := saver.newest_on_every_node()):
        yield newest, newest
        return
    path, refusal = _own_choice(look) if look else (asked, None)
    with preparing(channel, _CALL):
        own = find(path) if channel.peers else None
    found = share(channel, _CALL, own)
    source: Stored | None = max(filter(None, found), key=lambda each: each.modified, default=None)
    if source is None:
        if refusal is not None:
            raise refusal
        if asked == "last" and path is None and saver.is_used:
            rank_zero_info(f"There is no checkpoint in {saver.folder.url} yet, so the job starts from the beginning.")
        elif asked == "last" and path is None:
            rank_zero_warn(
                'ckpt_path="last" is set, but there is no last checkpoint available on any rank, so none is loaded. '
                "Add `Preemptible(folder)` or `ModelCheckpoint(save_last=True)` to the callbacks."
            )
        yield path, path
        return
    # A node may still have a `last.ckpt` from a time when rank 0 ran there.
    can_read = source.is_same_as(own) if look else own is not None
    with tempfile.TemporaryDirectory(prefix="distplug-") as scratch:
        target = None if can_read else os.path.join(scratch, os.path.basename(source.path))
        copy = copy_to_nodes(channel, found.index(source), source, target, trainer.node_rank)
        yield path if can_read else source.path, copy or path
        share(channel, _CALL, None)  # a node's other ranks read the copy that its first one has received


def _own_choice(look: Callable[[], Any]) -> tuple[Any, ValueError | None]:
    """What this rank lacks is no reason to warn or raise until all ranks are known to lack it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
        try:
            return look(), None
        except ValueError as error:
            return None, error
