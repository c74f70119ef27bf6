"""The private API of Lightning that training in lockstep relies on, in a plain fit on one device."""

import inspect

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_distplug.compat import training_loops
from lightning_distplug.compat.monitor_hooks import common_monitors
from tests.ranks import QUIET
from tests.training.support import ROWS, Model, Recorder, Stream


def make_trainer(**options):
    return pl.Trainer(**{**QUIET, "accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0, **options})


def test_the_methods_that_are_extended_exist_and_are_called_by_these_names():
    fit_loop = make_trainer().fit_loop
    epoch_loop = fit_loop.epoch_loop
    for function, names in (
        (fit_loop.setup_data, ["_request_dataloader(", "has_len_all_ranks(", "self.max_batches = "]),
        (fit_loop.setup_data, ["_should_reload_train_dl", "self._load_combined_loader_states()"]),
        (fit_loop.on_load_checkpoint, ['_combined_loader_states_to_load = state_dict.get("combined_loader"']),
        (epoch_loop.advance, ["call._call_lightning_module_hook(", "is_last_batch = data_fetcher.done"]),
        (epoch_loop.on_advance_end, ["self._should_check_val_fx("]),
        (epoch_loop.automatic_optimization._make_step_fn, ["self._training_step"]),
        (DDPStrategy.training_step, ["self._forward_redirection(", "train_step_context()"]),
    ):
        assert [name for name in names if name not in inspect.getsource(function)] == []
    assert {"on_after_inner_forward", "on_after_outer_forward"} <= set(dir(DDPStrategy()._forward_redirection))


def test_where_a_fit_is():
    seen = []

    def note(trainer, *_):
        questions = (
            training_loops.is_accumulating,
            training_loops.epoch_is_over,
            training_loops.validation_is_unfinished,
        )
        seen.append([question(trainer) for question in questions])

    hooks = dict.fromkeys(["on_train_batch_end", "on_validation_batch_end", "on_validation_end"], note)
    trainer = make_trainer(accumulate_grad_batches=2, callbacks=LambdaCallback(**hooks))
    trainer.fit(Model(), DataLoader(ROWS[:8], 4), DataLoader(ROWS[:1]))
    assert seen == [[True, False, False], [False, True, False], [False, True, True], [False, True, False]]
    assert not training_loops.validation_time_is_up(trainer)


@pytest.mark.parametrize(("data", "ahead"), [(ROWS[:12], [False] * 3), (Stream(ROWS[:12]), [True, True, False])])
def test_a_loader_without_a_length_is_a_batch_ahead(data, ahead):
    found = []

    def note(trainer, *_):
        found.append(training_loops.has_read_ahead(trainer.fit_loop._data_fetcher))

    make_trainer(callbacks=LambdaCallback(on_train_batch_end=note)).fit(Model(), DataLoader(data, 4))
    assert found == ahead


def test_monitors_read_the_common_values():
    class Plateau(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.plateau, "monitor": "score"}}

    model, saver, stopper = Plateau(), ModelCheckpoint(monitor="score"), EarlyStopping("score")
    trainer = make_trainer(callbacks=[saver, stopper], enable_checkpointing=True)
    with common_monitors(trainer, lambda read: {**read(), "score": torch.tensor(7.0)}):
        trainer.fit(model, DataLoader(ROWS[:4], 4))
    assert saver.best_model_score == stopper.best_score == model.plateau.best == 7


def test_step_values_are_handed_over_and_can_be_replaced():
    trainer = make_trainer()
    with training_loops.local_training_results(trainer) as results:
        results.log("training_step", "local", torch.tensor(1.0), on_step=True)
        results.log("training_step", "loss", torch.tensor(2.0), on_step=True, sync_dist=True, batch_size=3)
        ((key, logged),) = results.take_step_values().items()
        assert (logged.how.step_name, logged.how.reduction, logged.value, logged.batch_size) == (
            "loss_step",
            "mean",
            2,
            3,
        )
        results.set_step_value(key, torch.tensor(5.0))
        assert results.metrics(on_step=True)["log"] == {"local_step": 1, "loss_step": 5}
        assert results.unmerged_epoch_keys() == ["training_step.local", key]


def test_the_step_at_which_loggers_get_a_batchs_values():
    class Logs(Model):
        def training_step(self, batch):
            self.log("one", 1.0)
            return super().training_step(batch)

    expected, logger = [], Recorder()
    note = LambdaCallback(on_train_batch_end=lambda trainer, *_: expected.append(training_loops.logger_step(trainer)))
    options = {"accumulate_grad_batches": 2, "log_every_n_steps": 2}
    make_trainer(callbacks=note, logger=logger, **options).fit(Logs(), DataLoader(ROWS[:8]))
    assert [each for each in expected if each is not None] == logger.steps == [1, 3]


def test_a_result_is_moved_only_when_its_value_is_on_another_device():
    with training_loops.local_training_results(make_trainer()) as results:
        results.log("training_step", "loss", torch.tensor(1.0))
        options = results["training_step.loss"].meta
        results.log("training_step", "loss", torch.tensor(3.0))
        (result,) = results.values()
        assert result.meta is options  # a move copies them
        assert result.value == 4
        results.log("training_step", "loss", torch.tensor(1.0, device="meta"))
        assert result.meta is not options
        assert result.value.is_meta
        assert result.cumulated_batch_size.is_meta
