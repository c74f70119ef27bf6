"""Under exact_train, what a step reports is of the global batch, however that is cut."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.hardware import exhaustive_on
from tests.ranks import QUIET, run_ranks
from tests.training.support import ROWS, Manual, Model, Recorder, info_lines, loss_of, make_trainer, weights


class WithMetrics(Model):
    def __init__(self):
        super().__init__()
        self.mean, self.total = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
        self.scores = torchmetrics.MetricCollection({"f1": torchmetrics.F1Score("binary")})
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch):
        self.mean(batch[:, 4])
        self.log("mean", self.mean, on_epoch=True)
        self.scores(batch[:, 0].sigmoid(), (batch[:, 1] > 0).long())
        self.log_dict(self.scores)
        self.error(batch[:, 0] * torch.ones((), requires_grad=True), batch[:, 1])  # not detached, as a model's output
        self.log("error", self.error)
        return super().training_step(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx and self.trainer.strategy.__dict__.get("micro_batch_size") is None:  # a hook gets one of those
            self.total(batch[:, 4])
            self.log("total", self.total)


@exhaustive_on("sim")
def test_a_metric_that_is_logged_on_a_step_has_one_devices_value(hardware):
    def columns(make):
        trainer = make(logger=(logger := Recorder()), log_every_n_steps=1, max_epochs=1)
        trainer.fit(WithMetrics(), DataLoader(ROWS[:22], 7))  # the last batch leaves two of three ranks without a part
        return {name: logger.column(name) for name in ("mean_step", "mean_epoch", "f1", "error", "total")}

    def on_ranks():
        strategies = "distplug_exact", dp.DistPlugStrategy(exact_train=True, micro_batch_size=2)
        return [columns(lambda each=each, **options: hardware.trainer(each, **options)) for each in strategies]

    expected = columns(lambda **options: pl.Trainer(accelerator="cpu", **{**QUIET, **options}))
    assert expected["mean_step"][0] == 3
    whole, in_pieces = hardware.run(3, on_ranks)[0]
    torch.testing.assert_close(whole, expected, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(in_pieces, {**expected, "total": []}, rtol=1e-6, atol=1e-6)


def test_a_manual_step_with_named_modules_may_be_skipped_by_one_rank():
    def fit(bad):
        strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=2, micro_batch_modules="net")
        make_trainer(strategy).fit(model := Manual(bad=bad), DataLoader(ROWS[:14], 7))
        return weights(model)

    def alone(rows):
        batches = DataLoader([ROWS[rows], ROWS[7:14]], batch_size=None)
        pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(model := Manual(), batches)
        return weights(model)

    # Rank 0 has the first four samples, and rank 1 the other three.
    for found in run_ranks(2, lambda: [fit([0]), fit([5])]):
        torch.testing.assert_close(found, [alone(slice(4, 7)), alone(slice(4))])


class MovingLSTM(nn.LSTM):
    def flatten_parameters(self):
        """Do what cuDNN does on a GPU, and nothing does on a CPU: give the weights other memory."""
        for weight in self.parameters():
            weight.data = weight.detach().clone()


class Recurrent(Model):
    def __init__(self, decay=1):
        super().__init__()
        self.lstm, self.decay = MovingLSTM(3, 3, batch_first=True), decay

    def training_step(self, batch):
        self.lstm.flatten_parameters()
        self.lstm.bias_hh_l0.data.mul_(self.decay)
        return loss_of(lambda rows: self.net(self.lstm(rows[:, None])[0][:, 0]), batch)


def test_micro_batches_take_an_lstm_that_moves_its_weights_but_not_one_that_changes_them():
    def fit(model):
        make_trainer(dp.DistPlugStrategy(exact_train=True, micro_batch_size=2)).fit(model, DataLoader(ROWS[:14], 7))
        return model.state_dict()

    def on_ranks():
        found = fit(Recurrent())
        with pytest.raises(RuntimeError, match=r"changes 'lstm.bias_hh_l0'"):
            fit(Recurrent(decay=0.5))
        return found

    pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(alone := Recurrent(), DataLoader(ROWS[:14], 7))
    torch.testing.assert_close(run_ranks(2, on_ranks)[0], alone.state_dict())


def test_one_line_at_the_start_of_a_fit_says_what_is_on():
    def line(strategy, samples, **options):
        with info_lines() as lines:
            make_trainer(strategy, max_steps=1, **options).fit(Model(), DataLoader(ROWS[:samples], 4))
        return [each for each in lines if each.startswith("distplug:")]

    def on_ranks():
        return [
            *line("distplug", 7),
            *line(dp.DistPlugStrategy(uneven_train=False), 9, accumulate_grad_batches=2),
            *line("distplug_exact", 7),
            *line(dp.DistPlugStrategy(exact_train=True, micro_batch_size=2), 7),
        ]

    first, *others = run_ranks(3, on_ranks)
    assert others == [[], []]
    assert first == [
        "distplug: 3 ranks; global batch 12 (4 on each rank); no micro-batches; training pads each epoch with 2 "
        'repeated samples, as stock DDP does (strategy="distplug_exact" does not).',
        "distplug: 3 ranks; global batch 12 (4 on each rank), 2 to an optimizer step; no micro-batches; training does "
        "not pad.",
        "distplug: 3 ranks; global batch 4; no micro-batches; training does not pad.",
        "distplug: 3 ranks; global batch 4; micro-batches of at most 2; training does not pad.",
    ]
