"""`strategy="distplug_exact"` gives one device's run, with nothing else changed."""

import sys
from typing import NamedTuple

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.commands import run_command
from tests.marks import exhaustive
from tests.ranks import QUIET, run_ranks
from tests.training.support import ROWS, Model, Stream, loss_of, weights


def make_trainer(strategy, ranks, lightning=pl, **options):
    return lightning.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, **{**QUIET, **options})


class Scored(Model):
    def validation_step(self, batch):
        self.log("sum", batch[:, 4].sum(), reduce_fx="sum")
        self.log("spread", batch[:, 3].max() - batch[:, 3].min(), batch_size=len(batch))  # depends on its batch

    def predict_step(self, batch, batch_idx):
        return batch_idx, self.net(batch[:, :3])


def whole_run(strategy, ranks, as_stream):
    model, trainer = Scored(), make_trainer(strategy, ranks, max_epochs=2)
    trainer.fit(model, DataLoader(Stream(ROWS[:7]) if as_stream else ROWS[:7], 4), DataLoader(ROWS[:23], 4))
    scores = dict(trainer.callback_metrics)
    return weights(model), trainer.global_step, scores, trainer.predict(model, DataLoader(ROWS[:23], 4))


@pytest.mark.parametrize("ranks", [2, 3])
def test_weights_steps_scores_and_predictions_are_one_devices(ranks):
    def check():
        return whole_run("distplug_exact", ranks, as_stream=False), whole_run("ddp", ranks, as_stream=False)

    expected = whole_run("auto", 1, as_stream=False)
    assert (expected[1], expected[2]["sum"], len(expected[3])) == (4, sum(range(23)), 6)
    for ours, stock in run_ranks(ranks, check):
        torch.testing.assert_close(ours, expected)
        for stocks_part, part in zip(stock, expected, strict=True):  # so each part needs the strategy
            with pytest.raises((AssertionError, ValueError)):
                torch.testing.assert_close(stocks_part, part)


def test_a_stream_that_every_rank_reads_whole_gives_one_devices_run_too():
    for found in run_ranks(2, whole_run, "distplug_exact", 2, as_stream=True):
        torch.testing.assert_close(found, whole_run("auto", 1, as_stream=True))


def test_a_training_stream_can_be_split_without_exact_evaluation():
    def fit():
        strategy = dp.DistPlugStrategy(shard_streams=True, exact_eval=False)
        trainer = make_trainer(strategy, 2, max_epochs=1)
        trainer.fit(model := Model(), DataLoader(Stream(ROWS[:16]), 4))
        return weights(model)

    make_trainer("auto", 1, max_epochs=1).fit(expected := Model(), DataLoader(ROWS[:16], 8))
    torch.testing.assert_close(run_ranks(2, fit), [weights(expected)] * 2)


def predictor(lightning):
    class Predictor(lightning.LightningModule):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            class Output(NamedTuple):  # as in pytorch-forecasting; pickle cannot name a class that is made here
                number: int
                wide: torch.Tensor

            return Output(batch_idx, batch[:, None].repeat(1, 5000))  # more than a pipe holds

    return Predictor()


@pytest.mark.parametrize("namespace", [0, 1], ids=["new", "old"])
def test_predict_returns_the_list_under_the_notebook_launcher(namespace):
    def check():
        from tests.strategy.namespaces import NEW, OLD

        lightning, _ = (NEW, OLD)[namespace]
        model, loaders = predictor(lightning), [DataLoader(range(23), 4), DataLoader(range(3), 2)]
        expected = make_trainer("auto", 1, lightning).predict(model, loaders)
        trainer = make_trainer("distplug_exact_notebook", 2, lightning)
        found = trainer.predict(model, loaders)
        torch.testing.assert_close(found, expected)
        assert found[0][5].number == 5
        if namespace == 0:
            torch.testing.assert_close(trainer.predict(model, loaders[0], return_predictions=True), expected[0])
            trainer.save_checkpoint("model.ckpt")
            torch.testing.assert_close(trainer.predict(model, loaders, ckpt_path="model.ckpt"), expected)
            assert trainer.predict(model, loaders, return_predictions=False) is None
            assert make_trainer("distplug_notebook", 2).predict(model, loaders) is None  # as under stock

    run_ranks(1, check, backend=None)


SPAWNING = """
import lightning.pytorch as pl
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader
import lightning_distplug

class Squares(pl.LightningModule):
    def predict_step(self, batch):
        return batch**2

if __name__ == "__main__":
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="distplug_exact_spawn", logger=False)
    print("returned", [batch.tolist() for batch in trainer.predict(Squares(), DataLoader(range(5), 2))])
"""


@pytest.mark.slow
def test_predict_returns_the_list_under_the_spawn_launcher(tmp_path):
    (tmp_path / "predict.py").write_text(SPAWNING)
    assert "returned [[0, 1], [4, 9], [16]]" in run_command([sys.executable, "predict.py"], tmp_path)


class Tunable(Model):
    lr = 1e-3

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def tuned_run(strategy, ranks):
    """A last batch of one sample leaves the other ranks without any."""
    model, loader = Tunable(), DataLoader(ROWS[:13], 4)
    trainer = make_trainer(strategy, ranks, max_epochs=-1, max_steps=6)
    search = Tuner(trainer).lr_find(model, loader, min_lr=1e-3, max_lr=30, num_training=30)
    trainer.fit(model, loader)
    return model.lr, search.results, weights(model)


@pytest.mark.parametrize("ranks", [exhaustive(2), 3])
def test_lr_find_gives_one_devices_rate_on_every_rank(ranks):
    def check():
        micro_batches = dp.DistPlugStrategy(exact_train=True, micro_batch_size=1)
        return tuned_run("distplug_exact", ranks), tuned_run(micro_batches, ranks)

    (expected,) = run_ranks(1, tuned_run, "auto", 1, backend=None)
    assert expected[0] != Tunable.lr and 12 < len(expected[1]["loss"]) < 30  # it ends early, when the loss diverges
    for results in run_ranks(ranks, check):
        for found in results:
            assert found[0] == expected[0]
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
