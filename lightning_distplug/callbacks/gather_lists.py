"""Give the module's lists all ranks' entries, before the epoch-end hooks read them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import lightning.pytorch as pl

from lightning_distplug.compat.metrics import note_lists_gathered
from lightning_distplug.compat.namespaces import from_lightning, is_ours, require_namespace_of
from lightning_distplug.lockstep.stand_in import is_stand_in
from lightning_distplug.outputs.list_names import is_assigned_later, not_a_list, read_names
from lightning_distplug.outputs.module_lists import ModuleLists


class GatherLists(pl.Callback):
    """Gather the lists that the module fills in its steps, so that its epoch-end hooks see all ranks' entries.

    Before the module's and the other callbacks' epoch-end hooks, each named list holds what the steps of all ranks
    have added to it, on every rank. This holds for validation, the sanity check, test, predict and training. What
    training steps have added is also gathered before a validation starts, which may use it as a memory bank.

    Lists that are filled side by side stay aligned. Entries of stand-in steps are left out, and those that were there
    before the steps are not gathered again. On one device the lists stay as they are.

    Args:
        names: The module's attributes that are such lists, as in `["scores", "labels"]`.
    """

    def __init__(self, names: Sequence[str] | str) -> None:
        self.names = read_names(names)
        self._lists: ModuleLists | None = None  # during a run on several ranks
        self._known_lists: set[str] = set()  # the names that have been seen to be lists

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        require_namespace_of(trainer, self)
        others = [each for each in trainer.callbacks if each is not self]  # type: ignore[attr-defined]
        named_elsewhere = {name for each in others if is_ours(each, "GatherLists") for name in each.names}
        if twice := sorted(named_elsewhere.intersection(self.names)):
            raise ValueError(f"GatherLists: two callbacks name {twice[0]!r}, which would be gathered twice. Keep one.")
        # Lightning calls the callbacks in this order, and sorts them too. The others must find the lists gathered.
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        self._lists = ModuleLists(trainer, self.names) if trainer.world_size > 1 else None

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._lists = None

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._lists = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lists": None}

    def around_stand_in(self) -> AbstractContextManager[None]:
        """`StandIns` calls this, because a stand-in does not always run the batch hooks."""
        return nullcontext() if self._lists is None else self._lists.standing_in()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._require_lists(pl_module, steps_have_run=False)

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        """The module's hook comes next and may store the lists, of which only rank 0's reach the file."""
        is_overridden = from_lightning(trainer, "utilities.model_helpers.is_overridden")
        if self._lists is not None and trainer.training and is_overridden("on_save_checkpoint", pl_module):
            self._lists.gather_in_step()

    def _start_evaluation(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._require_lists(pl_module, steps_have_run=False)
        if self._lists is not None:
            if trainer.state.fn == "fit" and not trainer.sanity_checking:
                self._lists.gather()  # what the training steps have added so far
            self._lists.start_evaluation()

    def _start_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._lists is not None and not is_stand_in(trainer):
            self._lists.start_step(dataloader_idx)

    def _end_epoch(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._lists is not None:
            self._lists.gather()
            note_lists_gathered(pl_module)
        self._require_lists(pl_module, steps_have_run=True)

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_step
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_epoch

    def _require_lists(self, module: pl.LightningModule, steps_have_run: bool) -> None:
        """Refuse a wrong name before the first step, unless a later hook may still make it a list."""
        for name in self.names:
            value = getattr(module, name, None)
            if isinstance(value, list):
                self._known_lists.add(name)
            if name in self._known_lists:  # a hook may since have joined the entries into a tensor
                continue
            if not is_assigned_later(module, name) or (steps_have_run and value is not None):
                raise not_a_list(module, name)
