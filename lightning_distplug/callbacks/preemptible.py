"""The callback with which running the same command again continues a job."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_distplug.compat.namespaces import is_lightning, require_namespace_of
from lightning_distplug.restarts.component import saver_of


class Preemptible(Callback):
    """Keep a checkpoint from which `fit(..., ckpt_path="last")` continues the job, on whatever ranks it then has.

    It saves at intervals, on SIGTERM to any rank, after an exception or the death of another rank, and at the end of
    training. The previous checkpoint stays until the new one is whole.

    Args:
        folder: A folder for this job alone, or a URL such as `s3://bucket/job`. The nodes need not share it.
        every: The time between two saves, in seconds or as a `timedelta`, which yaml writes as in `0:10:00`.
    """

    def __init__(self, folder: str | Path, every: float | timedelta = 600) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder).strip():
            raise ValueError(f"Preemptible: folder={folder!r} is not a folder. Give a path or a URL.")
        seconds = every.total_seconds() if isinstance(every, timedelta) else every
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
            raise ValueError(f"Preemptible: every={every!r} is not a time. Pass seconds above 0, or a timedelta.")
        self.folder = os.fspath(folder).strip()
        self.every = seconds
        self._follow_the_logger: list[Any] = []  # the monitoring `ModelCheckpoint`s that were given no `dirpath`

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_namespace_of(trainer, self)
        strategy: Any = trainer.strategy
        saver = saver_of(trainer)
        if saver is None:
            raise ValueError(
                f'Preemptible does not work with {type(strategy).__name__}. Set strategy="distplug" or another of this '
                "package's strategies, which run on one device too."
            )
        if stage == "fit" and not strategy.uneven_train:
            raise ValueError("Preemptible needs the ranks to agree on each step. Leave out uneven_train=False.")
        if saver.is_used:
            raise ValueError("Preemptible is among the callbacks twice. Keep one.")
        saver.use(self.folder, self.every)
        # Lightning sets them up after this callback, and only then gives them a folder.
        checkpoints = [each for each in trainer.callbacks if is_lightning(each, "ModelCheckpoint")]  # type: ignore[attr-defined]
        self._follow_the_logger = [each for each in checkpoints if each.monitor and each.dirpath is None]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Each start gets a new logger version, and a `ModelCheckpoint` whose folder changes forgets its best score."""
        if (saver := saver_of(trainer)) is None or not saver.continues_job:
            return
        for callback in self._follow_the_logger:
            if earlier := checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("dirpath"):
                files, path = url_to_fs(earlier)
                if trainer.strategy.broadcast(trainer.is_global_zero and files.exists(path)):
                    callback.dirpath = earlier

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # As Lightning's own checkpoints, none is saved in a trial run.
        if (saver := saver_of(trainer)) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            saver.start_training()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if saver := saver_of(trainer):
            saver.before_batch()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if saver := saver_of(trainer):
            saver.after_batch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (saver := saver_of(trainer)) and saver.is_training:
            saver.end_training()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if (saver := saver_of(trainer)) and saver.is_training:
            saver.save_alone()
