"""The callback that shows each log line once, not once per rank."""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.multiprocessing import ProcessRaisedException

from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.compat.namespaces import is_ours
from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.trainer_state import runs_in_child
from lightning_distplug.rank_logging.choice import parse_level, parse_ranks
from lightning_distplug.rank_logging.files import open_rank_file
from lightning_distplug.rank_logging.routing import Router
from lightning_distplug.rank_logging.spawn import LoggingSetup


class RankLogging(Callback):
    """Show log records from the chosen ranks only, and errors from all of them.

    It covers every logger, handler and loguru sink, those made later too, until the Trainer's `teardown` or an
    exception. Under our strategies it starts before `prepare_data`, and under any other at the callbacks' `setup`.
    Tracebacks of a crash are never hidden.

    Args:
        ranks: The ranks whose output is shown, as a number, a list, `0,2-3`, `local:0` for the first rank of each
            node, or `all`.
        others_level: The lowest level that still shows from the other ranks, as a name or a number.
        prefix: Whether messages start with `[rank N]`. Those of rank 0 do not when it alone is chosen.
        log_dir: A folder in which each rank appends all its records, shown or not, to `rank_<n>.log`.
        warnings: Whether Python warnings are filtered too, as records of level WARNING.
        prints: Whether the other ranks' `print` output is hidden too.
    """

    def __init__(
        self,
        ranks: str | int | Sequence[str | int] = 0,  # `str` first, or jsonargparse reads "1:2" as 62
        others_level: str | int = "ERROR",
        prefix: bool = True,
        log_dir: str | Path | None = None,
        warnings: bool = True,
        prints: bool = False,
    ) -> None:
        for name, value in {"prefix": prefix, "warnings": warnings, "prints": prints}.items():
            if value not in (True, False):
                raise TypeError(f"RankLogging: {name}={value!r} is not a bool. Pass True or False.")
        if log_dir is not None and (not os.fspath(log_dir).strip() or "://" in os.fspath(log_dir)):
            raise ValueError(f"RankLogging: log_dir={log_dir!r} is not a local folder. Give a path, or leave it out.")
        self._ranks = ranks
        self._choice = parse_ranks(ranks)
        self._others_level = parse_level(others_level)
        self._prefix = prefix
        self._log_dir = None if log_dir is None else Path(log_dir).expanduser()
        self._warnings = warnings
        self._prints = prints
        self._main_setup: LoggingSetup | None = None
        self._undo = contextlib.ExitStack()
        self._active_for: Trainer | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._active_for is not trainer:
            self.start(trainer)

    def start(self, trainer: Trainer) -> None:
        """Filter from now until the run ends. Our strategies call this on every rank, once the ranks are connected."""
        self._undo.close()
        if sum(is_ours(each, "RankLogging") for each in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError("RankLogging is among the callbacks twice. Keep one: its `ranks` takes a list.")
        rank = trainer.global_rank
        is_chosen = self._choice.includes(rank, trainer.local_rank)
        self._check_that_ranks_exist(trainer, is_chosen)
        is_alone = rank == 0 and self._choice.is_rank_zero_alone(trainer.world_size, trainer.num_devices)
        router = Router(rank, is_chosen, self._others_level, self._prefix and not is_alone, self._open_file(trainer))
        self._undo = until_run_ends(trainer)
        self._active_for = trainer
        self._undo.callback(setattr, self, "_active_for", None)
        self._undo.callback(router.close)
        self._undo.push(functools.partial(_write_exception, router))
        router.route_records()
        if self._warnings:
            router.route_warnings()
        if self._prints:
            router.route_prints()
        if self._main_setup is not None:
            self._main_setup.restore(self._undo)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._log_dir is not None and isinstance(exception, ProcessRaisedException) and runs_in_child(trainer):
            # Under spawn and fork this hook runs in the main process alone, which has the rank's traceback as text.
            rank = trainer.node_rank * trainer.num_devices + exception.error_index
            # A folder that cannot be written may be the very cause, and must not replace it.
            with contextlib.suppress(OSError), contextlib.closing(open_rank_file(self._log_dir, rank)) as file:
                file.handle(logging.LogRecord("lightning_distplug", logging.ERROR, "", 0, str(exception), None, None))

    def __getstate__(self) -> dict[str, Any]:
        # The spawn launcher pickles this in the main process, just before the ranks start.
        return {**vars(self), "_undo": contextlib.ExitStack(), "_active_for": None, "_main_setup": LoggingSetup()}

    def _check_that_ranks_exist(self, trainer: Trainer, is_chosen: bool) -> None:
        shape = trainer.world_size, trainer.num_devices
        # Nodes may differ in size, so one rank cannot tell alone whether another is chosen.
        any_is_chosen = self._choice.includes(0, 0) or trainer.strategy.reduce_boolean_decision(is_chosen, all=False)
        if absent := self._choice.absent(*shape):
            where, size = ("this node", shape[1]) if self._choice.local else ("this run", shape[0])
            problem = (
                f"RankLogging: ranks={self._ranks!r} names {name_ranks(absent)}, "
                f"but {where} has only {name_ranks(range(size))}. Choose among those."
            )
            if not any_is_chosen:
                raise ValueError(problem)
            if trainer.is_global_zero:
                warnings.warn(problem, stacklevel=2)

    def _open_file(self, trainer: Trainer) -> logging.Handler | None:
        if self._log_dir is None:
            return None
        file = failure = None
        try:
            file = open_rank_file(self._log_dir, trainer.global_rank)
        except OSError as error:
            failure = error
        # Nodes have disks of their own, so some ranks may fail alone.
        if trainer.strategy.reduce_boolean_decision(failure is not None, all=False):
            if file is not None:
                file.close()
            raise OSError(
                f"RankLogging: log_dir={str(self._log_dir)!r} cannot be written ({failure or 'on another rank'}). "
                "Choose a folder that every rank can write to."
            ) from failure
        return file


def _write_exception(router: Router, *details: Any) -> None:
    if details[0] is not None:
        router.write("lightning_distplug", logging.ERROR, "The run ended with an exception.", details)
