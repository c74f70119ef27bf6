"""The saves of `Preemptible`: by all ranks together while they can talk, and by one alone after a failure."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.collectives.agreement import CollectiveError, preparing, require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.compat.restarting import save_without_barrier
from lightning_distplug.compat.sharded import REST_OF_CHECKPOINT, saves_shards
from lightning_distplug.component import Component, Groups
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.restarts.copies import copy_to_nodes, find
from lightning_distplug.restarts.folder import Folder, Save, atomically
from lightning_distplug.restarts.whole_step import WholeStep

_log = logging.getLogger(__name__)

_CALL = "Preemptible"
_HEAD_START = 0.3  # seconds for rank 0 to claim a save, since under DDP its buffers are the ones that count

CKPT_PATH = ContextVar("ckpt_path", default="None")  # as this rank has passed it to the running Trainer

Proceed = Callable[..., Any]


class Saver(Component):
    """It saves nothing until the callback calls `use`. It is the last component, so a checkpoint reaches it complete.

    Another component that keeps part of a checkpoint on each rank defines `why_not_save_alone`, which returns the
    reason or `None`, and must not talk to other ranks.

    Attributes:
        ranks_ask_alike: Whether all ranks have passed the same `ckpt_path`. One that has passed none loads nothing, so
            this must be known beforehand.
        continues_job: Whether this run loads the newest checkpoint of the job's own folder.
        is_training: True from the start of training until its last checkpoint is saved.
    """

    folder: Folder
    is_used = continues_job = is_training = _is_alone = False
    _whole_step: WholeStep | None = None  # `None` if the model is sharded
    _path: str | None = None  # of the save under way

    def __init__(self, trainer: pl.Trainer, groups: Groups, others: Sequence[Component]) -> None:
        super().__init__(trainer, groups)
        self._others, self._channel = others, Channel(groups.control)
        self._signals = next(each for each in others if isinstance(each, Signals))

    def start(self, run: ExitStack) -> None:
        self.ranks_ask_alike = len(set(share(self._channel, "ckpt_path", CKPT_PATH.get()))) == 1
        run.callback(self._note_failure)  # after an exception, `run` closes before any hook is called

    def _note_failure(self) -> None:
        if self._whole_step is not None:
            self._whole_step.note_failure()

    def use(self, folder: str, seconds: float) -> None:
        with preparing(self._channel, _CALL):
            self.folder, self._seconds, self.is_used = Folder(folder), seconds, True
            if self._saves_shards and not self.folder.is_local:
                raise ValueError(f"{folder} cannot take a folder of shards. Set `save_distributed_checkpoint=False`.")
            if self.folder.is_local and self.trainer.state.fn == "fit":
                os.makedirs(self.folder.url, exist_ok=True)
        share(self._channel, _CALL, None)

    def newest_on_every_node(self) -> str | None:
        """Find the job's newest checkpoint on any node, copy it to the others, and return its path on this one."""
        newest = self._ask_all(self.folder.newest)
        save = max(filter(None, newest), default=None)
        if save is None:
            return None
        self._copy_to_every_node(save, newest.index(save))
        self.continues_job = True
        return self.folder.path_of(save)

    def start_training(self) -> None:
        trainer = self.trainer
        newest = max(filter(None, self._ask_all(self.folder.newest)), default=None)
        if newest is not None and newest.step > trainer.global_step:
            raise CollectiveError(
                f"Preemptible: {self.folder.url} has a checkpoint of step {newest.step}, and this fit starts at step "
                f'{trainer.global_step}. Pass `ckpt_path="last"` to continue that job, or choose another folder.'
            )
        self._number = max(self._ask_all(self.folder.next_number))
        self._first_step, self.is_training = trainer.global_step, True
        self._whole_step = None if self.groups.is_sharded else WholeStep(trainer)
        self._signals.save_at(time.monotonic() + self._seconds, self._save_together)

    def before_batch(self) -> None:
        if self._whole_step is not None:
            self._whole_step.before_batch()

    def optimizer_step(self, proceed: Proceed, optimizer: Any, closure: Proceed, *args: Any, **kwargs: Any) -> Any:
        if self._whole_step is not None:
            closure = self._whole_step.followed_by_update(closure)
        return proceed(optimizer, closure, *args, **kwargs)

    def after_batch(self) -> None:
        if self._whole_step is not None:
            self._whole_step.after_batch()

    def end_training(self) -> None:
        self._save_together()
        self._signals.save_at(math.inf, None)
        self.is_training, self._whole_step = False, None

    def _save_together(self) -> None:
        save = Save(self.trainer.global_step, self._number)
        self._number += 1
        self._save(save)
        share(self._channel, _CALL, None)  # the file is written
        self._copy_to_every_node(save, owner=0)
        self._signals.save_at(time.monotonic() + self._seconds, self._save_together)

    def _copy_to_every_node(self, save: Save, owner: int) -> None:
        """Any node may be the one that is lost next, so each disk keeps the newest checkpoint."""
        path, channel = self.folder.path_of(save), self._channel
        found = self._ask_all(lambda: find(path))
        if (source := found[owner]) is None:
            raise CollectiveError(f"Preemptible: rank {owner} cannot read {path}, where the checkpoint should be.")
        target = None if source.is_same_as(found[channel.me]) else path
        copy_to_nodes(channel, owner, source, target, (self.trainer.node_rank, path))
        if self.is_training and self.trainer.local_rank == 0:
            self.folder.remove_older_than(save)

    def save_alone(self) -> None:
        """Save the last whole step after a failure, without a word to the other ranks, which may be dead or stuck."""
        save, self.is_training = Save(self.trainer.global_step, self._number), False
        if save.step == self._first_step:
            return
        try:
            if not self._is_missing(save):
                return
            if (reason := self._why_not_alone()) is not None:
                _log.warning("Preemptible cannot save step %d, because %s. %s", save.step, reason, self._what_is_kept())
                return
            time.sleep(0 if self.trainer.is_global_zero else _HEAD_START)
            with self.folder.claiming(save) as is_writer:
                if is_writer and self._is_missing(save):
                    previous, self._is_alone = self.folder.newest(), True
                    self._save(save)
                    _log.warning("Rank %d has saved %s.", self.trainer.global_rank, self.folder.path_of(save))
                    if previous is not None:  # it stays, in case these weights are what caused the failure
                        self.folder.remove_older_than(previous)
        except Exception:  # the user must still see the failure that ended the fit
            _log.exception("Preemptible could not save step %d. Earlier checkpoints are kept.", save.step)
        finally:
            self._is_alone = False

    def _is_missing(self, save: Save) -> bool:
        return (newest := self.folder.newest()) is None or newest.step < save.step

    def _why_not_alone(self) -> str | None:
        if self._whole_step is None:
            return "the model is sharded among the ranks"
        reasons = (each.why_not_save_alone() for each in self._others if hasattr(each, "why_not_save_alone"))
        return next(filter(None, reasons), None) or self._whole_step.why_torn()

    def _what_is_kept(self) -> str:
        newest = self.folder.newest()
        return "There is no earlier checkpoint." if newest is None else f"{self.folder.path_of(newest)} is kept."

    def _save(self, save: Save) -> None:
        self._path = self.folder.path_of(save)
        try:
            save_without_barrier(self.trainer, self._path)
        finally:
            self._path = None

    def lightning_module_state_dict(self, proceed: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        state = proceed()
        if self._is_alone and self._whole_step is not None:
            state.update({key: each for key, each in self._whole_step.buffers_before_step().items() if key in state})
        return state

    def save_checkpoint(self, proceed: Proceed, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._path is None:
            proceed(checkpoint, *args, **kwargs)
        elif self._is_alone:
            self._write(checkpoint, self._path)
        elif self._saves_shards:
            self._write_shards(proceed, checkpoint, self._path)
        else:
            self._on_rank_zero(self._write, checkpoint, self._path)

    def _write(self, checkpoint: dict[str, Any], path: str) -> None:
        plugin: Any = self.trainer.strategy.checkpoint_io
        while is_lightning(plugin, "AsyncCheckpointIO"):  # the process may be about to end
            plugin = plugin.checkpoint_io
        with atomically(path) as partial:
            plugin.save_checkpoint(checkpoint, partial)

    def _write_shards(self, proceed: Proceed, checkpoint: dict[str, Any], path: str) -> None:
        partial = f"{path}.partial-shards"
        proceed(checkpoint, partial)
        share(self._channel, _CALL, None)  # rank 0 writes the last file
        seen = self._ask_all(lambda: os.path.isfile(os.path.join(partial, REST_OF_CHECKPOINT)))
        require_same(
            f"Preemptible: {self.folder.url}",
            {rank: "rank 0's folder" if each else "another folder" for rank, each in enumerate(seen)},
            "Shards need a shared disk. Without one, set `save_distributed_checkpoint=False`.",
        )
        self._on_rank_zero(os.replace, partial, path)

    @property
    def _saves_shards(self) -> bool:
        return self.groups.is_sharded and saves_shards(self.trainer.strategy)

    def _ask_all(self, function: Callable[[], Any]) -> list[Any]:
        """Return each rank's result. If one rank's disk fails, all ranks raise."""
        with preparing(self._channel, _CALL):
            result = function()
        return share(self._channel, _CALL, result)

    def _on_rank_zero(self, function: Callable[..., None], *args: Any) -> None:
        self._ask_all(lambda: function(*args) if self.trainer.is_global_zero else None)


def saver_of(trainer: pl.Trainer) -> Saver | None:
    """Return the component of the Trainer's run, or `None` if the strategy is not ours or has started no run."""
    return next((each for each in getattr(trainer.strategy, "components", ()) if isinstance(each, Saver)), None)
