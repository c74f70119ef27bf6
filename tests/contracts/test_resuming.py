"""The counters and hook calls of Lightning's fit, which an exact resume reads and sets."""

import lightning.pytorch as pl
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_distplug.compat import resuming
from lightning_distplug.compat.hook_calls import reporting_hooks
from tests.ranks import QUIET


def make_trainer(*callbacks):
    return pl.Trainer(accelerator="cpu", max_epochs=2, limit_train_batches=3, callbacks=list(callbacks), **QUIET)


def test_a_fit_counts_on_from_counters_that_are_set():
    seen = []

    def note(trainer, *_):
        seen.append((*resuming.counters_of(trainer)[:4], resuming.step_is_done(trainer)))

    trainer = make_trainer(LambdaCallback(on_train_batch_start=note, on_train_batch_end=note))
    resuming.set_counters(trainer, resuming.Counters(1, 0, 30, 20, False))
    trainer.fit(BoringModel())
    assert seen[:3] == [(1, 1, 31, 20, False), (1, 1, 31, 20, True), (1, 2, 32, 21, False)]
    assert resuming.stamp_of(trainer) == [2, 2, 33]
    assert resuming.had_all_batches(trainer)
    assert len(resuming.validation_loaders(trainer)) == 1
    assert resuming.monitored_values(trainer) is trainer.callback_metrics


def test_a_checkpoints_callback_can_be_put_after_the_modules_hook():
    order = []

    class Saver(pl.callbacks.Checkpoint):
        def on_train_batch_end(self, *_):
            order.append("saver")

    class Module(BoringModel):
        def on_train_batch_end(self, *_):
            order.append("module")

    class Resuming:
        hooks = None

    trainer = pl.Trainer(accelerator="cpu", max_steps=1, logger=False, callbacks=[Saver()])
    trainer.strategy.connect(module := Module())
    with reporting_hooks(trainer, {"on_train_batch_end": lambda run_hook: run_hook()}, Resuming()):
        trainer.fit(module)
    assert order == ["module", "saver"]
