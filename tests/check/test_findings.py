"""A right module passes, and each kind of wrong one gets its finding."""

import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import lightning_distplug as dp
from tests.check.modules import Contrastive, Regression, Tokens, checked, padded, points, results, texts
from tests.sharded.support import needs_fsdp


def exact(**options):
    return dp.DistPlugStrategy(exact_train=True, **options)


class Augmented(torch.utils.data.Dataset):
    data = points()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + torch.randn(6), y


def test_a_right_module_passes_beside_stock_and_leaves_no_file(tmp_path):
    class ByRankCount(Regression):
        def train_dataloader(self):
            return DataLoader(Augmented(), 12 // self.trainer.world_size, shuffle=True)

    callbacks = [ModelCheckpoint(tmp_path / "saved"), dp.WriteOutputs(tmp_path / "rows", stages="validate")]
    report = checked(ByRankCount(), devices="3xcpu", stock=True, logger=CSVLogger(tmp_path), callbacks=callbacks)
    assert report.passed, report
    assert report.title == "ByRankCount: 3 training steps on 35 of 200 samples; validation on 100 of 150 samples."
    assert results(report) == {
        "last step: loss_step": "per rank",
        "training epoch: loss_epoch": "same",
        "validate: mae": "same",
        'validate: outputs["errors"]': "same",
        "gradients": "same",
        "weights": "same",
    }
    assert report.columns == ["one device", "again", "stock DDP", "3xcpu"]
    values = {row.name: row.values for row in report.rows}
    one, _, stock, many = values["validate: mae"]
    assert one == many != stock
    assert values['validate: outputs["errors"]'][2] == "102 rows"
    assert "Set aside for this check: logger, ModelCheckpoint, WriteOutputs." in report.notes
    assert any("35 became 36" in note and "distplug_exact" in note for note in report.notes)
    assert not list(tmp_path.iterdir())


def test_dropout_and_batch_norm_are_named_and_are_no_finding():
    report = checked(Regression(nn.BatchNorm1d(12), nn.Dropout(0.2)))
    assert report.passed, report
    assert [results(report)[name] for name in ("validate: mae", "gradients", "weights")] == [
        "same",
        "noise",
        "BatchNorm",
    ]
    assert "dropout and BatchNorm by itself. With that held still, training is the same." in report.notes[0]


def test_batch_norm_under_exact_train_needs_micro_batches():
    (finding,) = checked(Regression(nn.BatchNorm1d(12)), strategy=exact()).findings
    assert "'net.1' is a BatchNorm" in finding and "micro_batch_size" in finding
    report = checked(Regression(nn.BatchNorm1d(12), nn.Dropout(0.2)), strategy=exact(micro_batch_size=4))
    assert report.passed and results(report)["gradients"] == results(report)["last step: loss_step"] == "same", report


def test_a_repeat_with_micro_batches_draws_alike_so_that_noise_hides_nothing():
    train, strategy = DataLoader(Augmented(), 12), exact(micro_batch_size=4)
    report = checked(Regression(nn.Dropout(0.2)), train, strategy=strategy, steps=2)
    (again,) = (row.values[1] for row in report.rows if row.name == "gradients")
    assert report.passed and float(again.removeprefix("off by ")) < 1e-3, report


@needs_fsdp
def test_a_sharded_model_and_one_that_writes_by_lengths():
    class Predicts(Regression):
        def predict_step(self, batch):
            return self.net(batch[0])

        def predict_dataloader(self):
            return dp.with_lengths(DataLoader(points(9), 2), range(9))

    options = {"strategy": "distplug_fsdp", "callbacks": [dp.WriteOutputs("out")], "steps": 1}
    found = results(checked(Predicts(), stages="fit, predict", **options))
    assert [found[name] for name in ("weights", "validate: mae", "predict: outputs")] == ["same"] * 3


def test_a_modules_own_draws_are_noise():
    class Denoising(Regression):
        def loss(self, x, y):
            return super().loss(x + torch.randn_like(x), y)

    report = checked(Denoising())
    assert report.passed and results(report)["gradients"] == "noise", report


def test_each_wrong_score_gets_its_own_fix():
    class Scores(Regression):
        def on_validation_epoch_start(self):
            self.errors = []

        def validation_step(self, batch):
            self.errors.append(errors := super().validation_step(batch)["errors"])
            self.log_dict({"rmse": errors.square().mean().sqrt(), "job/ranks": float(self.trainer.world_size)})
            return errors - errors.mean()

        def on_validation_epoch_end(self):
            own = torch.cat(self.errors)
            self.log("median", own.median(), logger=False, sync_dist=True)
            everyones, padding = dp.gather(own), -len(self.trainer.val_dataloaders.dataset) % self.trainer.world_size
            self.log("cut", everyones[: len(everyones) - padding].mean())

    model, (x, y) = Scores(), points(31).tensors
    report = checked(model, None, DataLoader(points(31), 4), stages=" Validate", ignore="job/*")
    errors = (model.net(x) - y).abs()
    assert {row.name: row.values[0] for row in report.rows}["validate: median"] == f"{errors.median():.5g}"
    assert results(report)["validate: mae"] == "same"
    fixes = {
        "'rmse'": "torchmetrics",
        "'median'": "`GatherLists(['errors'])`",
        "'cut'": "padding",
        "outputs": "eval_batches",
    }
    assert [each.split()[0] for each in report.findings] == list(fixes)
    assert all(fix in finding for fix, finding in zip(fixes.values(), report.findings, strict=True))


def test_the_advised_gather_lists_mends_a_score_from_a_list():
    class Median(Regression):
        def __init__(self):
            super().__init__()
            self.errors = []

        def validation_step(self, batch):
            self.errors.append(super().validation_step(batch)["errors"])

        def on_validation_epoch_end(self):
            self.log("median", torch.cat(self.errors).median())
            self.errors.clear()

    report = checked(Median(), stages="validate", samples=31, callbacks=[dp.GatherLists(["errors"])])
    assert report.passed and results(report)["validate: median"] == "same", report


def test_a_learning_rate_that_follows_the_rank_count_is_named():
    class Scaled(Regression):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01 * self.trainer.world_size)

    (finding,) = checked(Scaled(), steps=2, limit_val_batches=0).findings
    assert "in that step the learning rate is 0.01 on one device and 0.02 on many" in finding


def test_the_exact_strategy_passes_by_its_name_with_no_padding():
    report = checked(Regression(), DataLoader(points(7), 4), DataLoader(points(23), 4), strategy=" DistPlug_Exact")
    assert report.passed and set(results(report).values()) == {"same"}, report
    assert report.title == "Regression: 2 training steps on 7 of 7 samples; validation on 23 of 23 samples."
    assert report.notes == []


class LogsEachBatch(Regression):
    def validation_step(self, batch):
        self.log("each", batch[0].mean(), on_step=True, on_epoch=False)
        self.log("both", batch[0].mean(), on_step=True, on_epoch=True)


def test_a_logged_value_that_is_not_compared_is_named_with_the_reason():
    (finding,) = checked(LogsEachBatch(), stages="validate", ignore="both*", samples=9).findings
    assert finding.startswith("There was nothing to compare. Not compared: 'each'. Evaluation logs that for single")
    assert "`ignore` leaves out 'both_epoch'" in finding and "also has fit" in finding


class Fast(Regression):
    def setup(self, stage):
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True

    def loss(self, x, y):
        assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (False, "highest")
        return super().loss(x, y)


def test_the_runs_compute_without_tf32_whatever_the_module_sets():
    report = checked(Fast(), steps=1, limit_val_batches=0)
    assert report.passed, report


def test_dropout_does_not_hide_a_mean_over_tokens():
    model = Tokens(counts=False)
    model.net.insert(1, nn.Dropout(0.3))
    (finding,) = checked(model, DataLoader(texts(), 6, collate_fn=padded)).findings
    assert finding.startswith("The gradient of 'net.0.weight' differs first, in step 1,") and "num_items" in finding


class OwnShare(IterableDataset):
    def __iter__(self):
        return iter(texts()[dist.get_rank() :: dist.get_world_size()])


def test_one_device_gets_the_union_of_a_streams_padded_batches():
    report = checked(Tokens(counts=True), DataLoader(OwnShare(), 4, collate_fn=padded), accumulate_grad_batches=2)
    assert results(report) == {"gradients": "same", "weights": "same"}


class Summed(Regression):
    def loss(self, x, y):
        return F.mse_loss(self.net(x), y, reduction="sum")


@pytest.mark.parametrize(
    ("model", "strategy", "words"),
    [
        (Contrastive("local"), "distplug", ["in step 1,", "depends on its batch", "with_offset"]),
        (Contrastive("by_rank"), exact(), ["in step 3,", "with_offset"]),
        (Contrastive("own_gradient"), "distplug", ["'other.weight'", "The loss is the same", "sync_grads"]),
        (Summed(), "distplug", ["0.5 times one device's", "not a sum"]),
    ],
    ids=["local negatives", "offset by rank", "no gradient through the gather", "a sum"],
)
def test_a_wrong_loss(model, strategy, words):
    (finding,) = checked(model, strategy=strategy).findings
    assert all(each in finding for each in words), finding


class Faulty(Regression):
    def __init__(self, fault, folder):
        super().__init__()
        self.fault, self.folder = fault, folder

    def loss(self, x, y):
        if self.global_rank == 1:
            if not (child := os.fork()):
                time.sleep(100)
                os._exit(0)
            (self.folder / "processes").write_text(f"{os.getpid()} {child}")
            self.fault()
        return super().loss(x, y)


def wait_for_disk():
    time.sleep(100)


@pytest.mark.parametrize(
    ("fault", "options", "words"),
    [
        (wait_for_disk, {"stall_after": 2}, ["hangs on 2xcpu", "No progress for", "Rank 1 is in", "wait_for_disk"]),
        (lambda: {}["label"], {}, ["crashes on 2xcpu", "On rank 1", "test_findings.py", "KeyError: 'label'"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {}, ["Rank 1 was ended by SIGKILL"]),
    ],
    ids=["hang", "error", "kill"],
)
def test_a_fault_is_a_finding_and_leaves_no_process(fault, options, words, tmp_path):
    (finding,) = checked(Faulty(fault, tmp_path), **options).findings
    assert finding.startswith("It runs on one device") and all(each in finding for each in words), finding
    for process in psutil.process_iter(["status"]):
        assert (
            str(process.pid) not in (tmp_path / "processes").read_text().split() or process.info["status"] == "zombie"
        )


def test_a_run_that_never_starts_ends_at_the_deadline():
    (finding,) = checked(wait_for_disk, deadline=0.3).findings
    assert "hangs on one device" in finding and "after 0.3 s" in finding
