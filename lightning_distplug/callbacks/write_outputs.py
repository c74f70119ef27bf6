"""Write what the evaluation steps return to Parquet, and read it back."""

import itertools
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning_utilities.core.imports import RequirementCache

from lightning_distplug.compat.loops import observer_of
from lightning_distplug.compat.namespaces import is_lightning, is_ours, require_namespace_of
from lightning_distplug.compat.prediction import forget_seen_indices, keeps_predictions, seen_index_keeper
from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.sharded import is_dtensor
from lightning_distplug.compat.trainer_state import group_of, run_store
from lightning_distplug.data.digests import weights_digest
from lightning_distplug.lockstep.stand_in import is_stand_in
from lightning_distplug.outputs.peers import PeerOutputs
from lightning_distplug.outputs.progress_bar import JobProgress
from lightning_distplug.outputs.reader import readers_of, recording
from lightning_distplug.outputs.sample_order import recorded
from lightning_distplug.outputs.sources import Source, without_known
from lightning_distplug.outputs.stages import read_stages, stage_of

if TYPE_CHECKING:
    from lightning_distplug.outputs.parquet.writing import FolderRun

_SHARDING = "ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy"
_PARQUET_EXTRA = RequirementCache("pyarrow>=17")


class WriteOutputs(pl.Callback):
    """Write what the steps return as Parquet: each sample once, with its number in the column `index`.

    Each rank writes its own files in the background. `read_outputs` or any Parquet reader reads the folder.

    Args:
        folder: A path or an fsspec URL.
        stages: Any of "predict", "test" and "validate" (which covers validation inside fit). With "validate" or with
            several, each run gets a subfolder, such as `stage=test` or `stage=fit/epoch=0/step=50`.
        resume: Whether to continue a folder that has outputs. If false, such a folder is refused.
        rows_per_file: The most rows in a file. If left out, a file ends after a minute or at 256 MB. A kill loses
            each rank's open file.
    """

    _run: "FolderRun | None"
    _progress: JobProgress | None
    _index_keepers: list[Any]
    _peers: list[PeerOutputs]
    _replaces_bar: bool

    def __init__(
        self,
        folder: str | os.PathLike,
        stages: Sequence[str] | str = ("predict",),
        resume: bool = False,
        rows_per_file: int | None = None,
    ) -> None:
        _require_pyarrow()
        self.folder, self.stages = _read_folder_name(folder), read_stages(stages)
        if not isinstance(resume, bool):
            raise TypeError(f"resume={resume!r} is not a bool. Pass True or False.")
        if rows_per_file is not None and (type(rows_per_file) is not int or rows_per_file < 1):
            raise ValueError(f"rows_per_file={rows_per_file!r} is not valid. Pass a whole number above 0, or None.")
        self.resume, self.rows_per_file = resume, rows_per_file
        self._until_teardown = ExitStack()
        self._forget_run()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        from lightning_distplug.outputs.parquet.writing import require_empty

        require_namespace_of(trainer, self)
        if stage_of(trainer) not in self.stages:
            return
        stack = self._until_teardown = until_run_ends(trainer)
        stack.callback(self._abandon)
        if stage != "fit":
            self._claim(trainer, "" if set(self.stages) in ({"predict"}, {"test"}) else f"stage={stage_of(trainer)}")
        elif not self.resume:
            require_empty(self.folder, "stage=fit", group_of(trainer), trainer.global_rank)
        numbers = itertools.count()
        stack.enter_context(recording(trainer, lambda loader: self._prepare(trainer, loader, next(numbers))))
        bar: Any = trainer.progress_bar_callback
        if trainer.predicting and getattr(bar, "is_enabled", False):  # it would show rank 0's batches alone
            self._replaces_bar = True
            bar.disable()
            stack.callback(bar.enable)
        if trainer.predicting and keeps_predictions(trainer):
            rank_zero_warn(
                "WriteOutputs: `trainer.predict` also keeps the outputs of every step that it runs in memory, to "
                "return them. Pass `return_predictions=False`, and read them with `read_outputs`."
            )

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        with self._until_teardown:
            if self._run is not None and not self._run.found.by_loader:  # Lightning skips a loop without batches
                self._run.finish()

    def _claim(self, trainer: pl.Trainer, subfolder: str) -> "FolderRun":
        from lightning_distplug.outputs.parquet.writing import FolderRun

        # Validation that a resumed fit repeats has other weights than the first time.
        options = {"resume": self.resume, "replace": trainer.state.fn == "fit"}
        self._run = FolderRun(self.folder, subfolder, group_of(trainer), trainer.global_rank, **options)
        return self._run

    def _prepare(self, trainer: pl.Trainer, loader: Any, index: int) -> Any:
        loader = recorded(loader, "WriteOutputs")
        # Validate and test run every step, or their logged values would be of part of the data.
        if not trainer.predicting or self._run is None or not (known := self._run.found.of(index).samples).size:
            return loader
        if any(_needs_all_steps(each, self) for each in trainer.callbacks):  # type: ignore[attr-defined]
            rank_zero_info("WriteOutputs: another callback takes the outputs too, so every step runs again.")
            return loader
        if observer_of(trainer) is None and any(is_lightning(trainer.strategy, each) for each in _SHARDING):
            rank_zero_info("WriteOutputs: this strategy needs all ranks in each step, so every step runs again.")
            return loader
        rank, ranks = PeerOutputs(trainer, loader).first, trainer.world_size
        undo = without_known(loader, rank, ranks, known.has, lambda: trainer.num_predict_batches[index])
        self._until_teardown.callback(undo)
        return loader

    def _start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if stage_of(trainer) not in self.stages or trainer.sanity_checking:
            return
        run = self._run or self._claim(trainer, f"stage=fit/epoch={trainer.current_epoch}/step={trainer.global_step}")
        readers = readers_of(trainer, "WriteOutputs")
        limits = trainer.num_predict_batches if trainer.predicting else [math.inf] * len(readers)
        rank, ranks = trainer.global_rank, trainer.world_size
        self._peers = [PeerOutputs(trainer, each.loader) for each in readers]
        sources = [
            Source(reader, peers.first, ranks, limit, peers.exist)
            for reader, peers, limit in zip(readers, self._peers, limits, strict=True)
        ]
        is_sharded = any(map(is_dtensor, (*pl_module.parameters(), *pl_module.buffers())))
        weights = weights_digest(pl_module) if is_sharded or rank == 0 else None
        total = run.start(sources, self.rows_per_file, None if rank else weights)
        self._index_keepers = [seen_index_keeper(trainer, reader.loader) for reader in readers]
        if trainer.predicting:
            store = run_store(trainer, "progress") if ranks > 1 else None
            done = sum(written.samples.size for written in run.found.by_loader.values())
            self._progress = JobProgress(store, self._replaces_bar and rank == 0, done, total)

    def _add(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._run is None or is_stand_in(trainer):
            return
        self._run.add(self._peers[dataloader_idx].whole(outputs, "WriteOutputs"), batch, dataloader_idx)
        if (keeper := self._index_keepers[dataloader_idx]) is not None:
            forget_seen_indices(keeper)
        if self._progress is not None:
            self._progress.count = self._run.new_samples

    def _finish(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None:
            added = self._run.finish()
            if self._progress is not None:
                self._progress.close(added)
            self._forget_run()

    on_validation_start = on_test_start = on_predict_start = _start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _add
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _finish

    def _abandon(self) -> None:
        if self._run is not None:
            self._run.abandon()
        if self._progress is not None:
            self._progress.close()
        self._forget_run()

    def __getstate__(self) -> dict[str, Any]:
        idle: dict[str, Any] = {"_run": None, "_progress": None, "_index_keepers": [], "_peers": []}
        return {**vars(self), **idle, "_until_teardown": ExitStack()}

    def _forget_run(self) -> None:
        self._run, self._progress, self._index_keepers, self._replaces_bar = None, None, [], False
        self._peers = []


def read_outputs(folder: str | os.PathLike) -> list[Any]:
    """Return what `WriteOutputs` wrote, as `GatherOutputs.outputs` has it: an entry for each loader, in dataset order.

    Args:
        folder: A path or an fsspec URL. If it has several runs, the last is read; name a subfolder for another.

    Raises:
        ValueError: If the run is unfinished. It says which samples are missing.
    """
    _require_pyarrow()
    from lightning_distplug.outputs.parquet.folder import Folder
    from lightning_distplug.outputs.parquet.reading import read_folder

    return read_folder(Folder(_read_folder_name(folder)))


def _needs_all_steps(callback: Any, own: WriteOutputs) -> bool:
    takes_outputs = is_ours(callback, "GatherOutputs", "WriteOutputs") and "predict" in callback.stages
    return takes_outputs and callback is not own


def _read_folder_name(folder: str | os.PathLike) -> str:
    if not isinstance(folder, (str, os.PathLike)) or not str(folder).strip():
        raise ValueError(f"folder={folder!r} is not valid. Pass a path or an fsspec URL.")
    return os.fspath(folder)


def _require_pyarrow() -> None:
    if not _PARQUET_EXTRA:
        raise ModuleNotFoundError(
            "Parquet needs pyarrow 17 or later, the `parquet` extra of lightning-distplug. "
            'In a clone of the project, run: pip install ".[parquet]"',
            name="pyarrow",
        )
