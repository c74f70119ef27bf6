"""Collect what the evaluation steps return, from all ranks."""

import math
import numbers
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather.destination import parse_destination
from lightning_distplug.compat.hook_logs import Logged, logged_in_hook, show
from lightning_distplug.compat.loaders import is_indexed
from lightning_distplug.compat.namespaces import require_namespace_of
from lightning_distplug.compat.results import log_shared_values
from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.trainer_state import group_of, runs_in_child
from lightning_distplug.data.fingerprint import Fingerprint
from lightning_distplug.data.streams import StreamShard
from lightning_distplug.lockstep.stand_in import is_stand_in
from lightning_distplug.outputs.joining import Outputs
from lightning_distplug.outputs.parent_process import ResultForParent
from lightning_distplug.outputs.peers import PeerOutputs
from lightning_distplug.outputs.reader import Reader, copies_among, readers_of, recording
from lightning_distplug.outputs.sample_order import recorded
from lightning_distplug.outputs.stages import STAGES, read_stages, stage_of


class _Collecting:
    """One loader's outputs on this rank."""

    def __init__(self, reader: Reader, peers: PeerOutputs) -> None:
        self._reader, self._peers, self._fingerprint = reader, peers, Fingerprint()
        self._spans_ranks = reader.recorder is not None and reader.recorder.spans_ranks
        self._outputs = Outputs(self._spans_ranks)

    def add(self, output: Any, batch: Any) -> None:
        output = self._peers.whole(output, "GatherOutputs")
        if self._peers.is_copy:
            return
        self._outputs.add(*self._reader.read(output, batch))
        if self._reader.may_have_copies:
            self._fingerprint.add(output)

    def join(self, channel: Channel, dst: str | int) -> Any:
        if self._reader.may_have_copies:
            own = None if self._peers.is_copy else self._reader.fingerprint, self._fingerprint.value
            samples, outputs = zip(*share(channel, "GatherOutputs", own), strict=True)
            if channel.me in copies_among(samples, outputs, "GatherOutputs"):
                self._outputs = Outputs(self._spans_ranks)
        return self._outputs.join(channel, dst)


class GatherOutputs(pl.Callback):
    """Gather what `validation_step`, `test_step` and `predict_step` return: each sample once, in dataset order.

    If the module has `on_outputs_gathered(outputs, stage, dataloader_idx)`, it is called on each rank that holds the
    data, before the module's own epoch-end hook. A dict of numbers that it returns is logged on every rank.

    Args:
        stages: Any of "validate" (which covers validation inside fit), "test" and "predict".
        dst: Where the outputs go: a device on every rank ("cpu"), or one rank's ("rank:0/cpu").
    """

    def __init__(self, stages: Sequence[str] | str = STAGES, dst: str | int = "cpu") -> None:
        self.stages = read_stages(stages)
        self.dst = dst
        self._rank = parse_destination(dst).rank
        self._outputs: list[Any] = []
        self._collecting: list[_Collecting] = []
        self._for_parent = ResultForParent()
        self._until_teardown = ExitStack()

    @property
    def outputs(self) -> list[Any]:
        """The last run's outputs, one entry for each dataloader. An entry is `None` on ranks outside `dst`."""
        self._outputs = self._for_parent.collect(self._outputs)
        return self._outputs

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        require_namespace_of(trainer, self)
        if self._rank is not None and self._rank >= trainer.world_size:
            raise ValueError(f"dst={self.dst!r} names no rank: there are {trainer.world_size}. Name a lower one.")
        self._for_parent.start_run(runs_in_child(trainer), replaces=stage_of(trainer) in self.stages)
        if stage_of(trainer) in self.stages:
            self._until_teardown = until_run_ends(trainer)
            self._until_teardown.enter_context(recording(trainer, _recorded))

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._until_teardown.close()
        holds_for_host = trainer.local_rank == 0 if self._rank is None else trainer.global_rank == self._rank
        if runs_in_child(trainer) and holds_for_host and stage_of(trainer) in self.stages:
            self._for_parent.leave(self._outputs)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._collecting = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_until_teardown": ExitStack(), "_collecting": []}

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if stage_of(trainer) in self.stages:
            self._outputs = []

    def _start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if stage_of(trainer) in self.stages:
            self._outputs = []
            readers = readers_of(trainer, "GatherOutputs")
            self._collecting = [_Collecting(each, PeerOutputs(trainer, each.loader)) for each in readers]

    def _add(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._collecting and not is_stand_in(trainer):
            self._collecting[dataloader_idx].add(outputs, batch)

    def _finish(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._collecting:
            return
        channel, collecting, self._collecting = Channel.open(group_of(trainer)), self._collecting, []
        holds = self._rank in (None, trainer.global_rank)
        joined = [collected.join(channel, self.dst) for collected in collecting]
        self._outputs = joined if holds else [None] * len(joined)
        if hasattr(pl_module, "on_outputs_gathered") and not trainer.sanity_checking:
            returned, logged = self._call_hook(trainer, holds)
            # Lightning refuses to log a name twice, so a score that is both logged and returned keeps its own options.
            _log(trainer, {name: value for name, value in returned.items() if name not in logged})
            # A rank that has not run the hook may draw the progress bar, or save a checkpoint by such a score.
            show(trainer, {name: each for name, each in logged.items() if each.to_bar or name in returned})

    on_validation_start = on_test_start = on_predict_start = _start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _add
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _finish

    def _call_hook(self, trainer: pl.Trainer, holds: bool) -> tuple[dict[str, float], dict[str, Logged]]:
        """Return what the hook has returned and logged on the first rank that ran it. If it fails, all ranks raise."""
        hook: Any = trainer.lightning_module.on_outputs_gathered
        error, returned = None, []
        try:
            if holds:
                returned = [_numbers(hook(each, stage_of(trainer), index)) for index, each in enumerate(self._outputs)]
        except Exception as caught:
            error = caught
        reason = None if error is None else "".join(traceback.format_exception_only(error)).strip()
        # The hook may have made calls of its own, so the ranks meet anew.
        reports = share(Channel.open(group_of(trainer)), "GatherOutputs", (reason, returned, logged_in_hook(trainer)))
        if error is not None:
            raise error
        for rank, (reason, *_) in enumerate(reports):
            if reason is not None:
                raise RuntimeError(f"`on_outputs_gathered` failed on rank {rank}: {reason}")
        _, by_loader, logged = reports[self._rank or 0]
        uses = Counter(name for values in by_loader for name in values)
        named = {
            name if uses[name] == 1 else f"{name}/dataloader_idx_{index}": value
            for index, values in enumerate(by_loader)
            for name, value in values.items()
        }
        return named, logged


def _recorded(loader: Any) -> Any:
    """Other streams come in rank order, which needs no record."""
    return recorded(loader, "GatherOutputs") if is_indexed(loader) or isinstance(loader, StreamShard) else loader


def _numbers(returned: Any) -> dict[str, float]:
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise TypeError(
            f"`on_outputs_gathered` returned a {type(returned).__name__}. Return a dict of numbers or None."
        )
    for name, value in returned.items():
        if not (isinstance(value, numbers.Real) or (hasattr(value, "shape") and math.prod(value.shape) == 1)):
            raise TypeError(f"`on_outputs_gathered` returned {name!r}, which is not one number and cannot be logged.")
    return {name: float(value.item() if hasattr(value, "item") else value) for name, value in returned.items()}


def _log(trainer: pl.Trainer, values: Mapping[str, float]) -> None:
    if not trainer.predicting:
        log_shared_values(trainer, values)
    elif values:  # Lightning has no `self.log` in predict
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
        for logger in trainer.loggers:
            logger.log_metrics(dict(values), trainer.global_step)
