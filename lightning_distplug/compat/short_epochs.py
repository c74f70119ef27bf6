"""End an epoch properly whose loaders ran out before their length, as a stream does that shards itself.

Lightning takes the length's last batch for the epoch's end. If that batch never comes, it neither validates nor steps
the schedulers that go by epochs.
"""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl

from lightning_distplug.compat.loops import LOOPS
from lightning_distplug.compat.namespaces import extended

if TYPE_CHECKING:
    from lightning.pytorch.loops import _TrainingEpochLoop
else:
    _TrainingEpochLoop = object  # `extended` supplies the loop's own class


class _ShortEpochLoop(_TrainingEpochLoop):
    _ran_out = False

    def run(self, data_fetcher: Any) -> None:
        self._ran_out = False
        super().run(data_fetcher)
        if self._ran_out and self.batch_progress.current.ready and not self._num_ready_batches_reached():
            self._end_short_epoch(data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        steps_before = self.batch_progress.current.ready
        try:
            super().advance(data_fetcher)
        except StopIteration:
            # A -1 from `on_train_batch_start` raises this too, but only after its batch was counted.
            self._ran_out = self.batch_progress.current.ready == steps_before
            raise

    def _end_short_epoch(self, data_fetcher: Any) -> None:
        """Do what Lightning would have done after the last step, had it known that step to be the last."""
        self.batch_progress.is_last_batch = True
        self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if not self._owes_validation():
            return
        # The last step has stepped its schedulers and been counted already. Validation logs under that step's number.
        with (
            LOOPS.set(self, "update_lr_schedulers", lambda *args, **kwargs: None),
            LOOPS.assign(self, "_batches_that_stepped", max(self._batches_that_stepped - 1, 0)),
        ):
            self.on_advance_end(data_fetcher)

    def _owes_validation(self) -> bool:
        """Return whether validation goes by fractions of an epoch, and that has ended between two of them."""
        trainer: Any = self.trainer
        every, interval = trainer.val_check_batch, getattr(trainer, "val_check_interval", None)  # a time leaves none
        if not (self.batch_progress.is_last_batch and isinstance(interval, float) and every):
            return False
        steps = self.batch_progress.current.ready
        return steps < trainer.num_training_batches and steps % every != 0 and self._should_check_val_epoch()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return super()._should_check_val_fx(data_fetcher) or self._owes_validation()


def ending_short_epochs(trainer: pl.Trainer) -> AbstractContextManager[None]:
    loop = trainer.fit_loop.epoch_loop
    return LOOPS.set(loop, "__class__", extended(type(loop), _ShortEpochLoop))
