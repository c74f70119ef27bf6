"""What Lightning assumes to be the same on all ranks, when it is not."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import __version__ as lightning_version
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MeanMetric

import lightning_distplug as dp
from lightning_distplug.training.resume.checkpoint import KEY
from tests.ranks import RankFailure, run_ranks
from tests.slurm import REQUEUE, Slurm, mocked_scontrol
from tests.training.support import (
    OWN_DATA,
    ROWS,
    Manual,
    Model,
    Recorder,
    Stream,
    by_hand,
    loss_of,
    make_trainer,
    numbers,
    own_loader,
    shards,
    weights,
)


def on_rank_1(hook, action, at_step=0):
    def act(trainer, *_):
        if trainer.global_rank == 1 and trainer.global_step >= at_step:
            action(trainer)

    return LambdaCallback(**{hook: act})


def stop(trainer):
    trainer.should_stop = True


def test_all_ranks_stop_when_one_does():
    class EndsEpoch(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 and self.global_rank == 1 else None

    class StopsInStep(Model):
        def training_step(self, batch):
            self.trainer.should_stop = self.global_step == 1 and self.global_rank == 1
            return super().training_step(batch)

    def steps(model, *callbacks):
        trainer = make_trainer(callbacks=list(callbacks), **OWN_DATA)
        trainer.fit(model, own_loader([16, 16]), DataLoader(ROWS[:4]))
        return trainer.global_step

    expected = {
        ("on_fit_start", 0): 0,
        ("on_train_start", 0): 0,
        ("on_train_batch_start", 1): 2,
        # The step's round has started before these hooks, so the next one carries their stop.
        ("on_before_zero_grad", 1): 3,
        ("on_after_backward", 1): 3,
        ("on_before_optimizer_step", 1): 3,
        ("on_train_batch_end", 2): 3,
        ("on_train_batch_end", 4): 4,
        ("on_validation_end", 0): 4,
        ("on_train_epoch_end", 0): 4,
        ("on_train_epoch_start", 4): 4,
    }

    def check():
        assert {(hook, at): steps(Model(), on_rank_1(hook, stop, at)) for hook, at in expected} == expected
        assert steps(EndsEpoch()) == 6  # rank 0 has begun that step, so rank 1 stands in for it
        assert steps(StopsInStep()) == 2

    run_ranks(2, check)


@pytest.mark.skipif(lightning_version < "2.6", reason="validation by the clock came with Lightning 2.6")
def test_all_ranks_validate_when_ones_clock_says_so():
    def turn_clock(trainer):
        if trainer.global_step == 2:
            trainer._last_val_time = time.monotonic() - 7200

    def fit():
        model = Model()
        options = {"val_check_interval": {"hours": 1}, "callbacks": on_rank_1("on_train_batch_end", turn_clock)}
        make_trainer(**options, **OWN_DATA).fit(model, own_loader([16, 16]), DataLoader(ROWS[:4]))
        return model.validated_at

    assert run_ranks(2, fit) == [[3]] * 2  # the next step's round carries it


def test_differences_that_cannot_work_are_named():
    class OwnFetching(Model):
        def training_step(self, dataloader_iter):
            return loss_of(self.net, next(dataloader_iter)[0])

    class OwnRate(Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1 + self.global_rank)

    def check():
        with pytest.raises(ValueError, match="max_steps is 3 on rank 0 but 4 on rank 1"):
            make_trainer(max_steps=3 + dist.get_rank()).fit(Model(), DataLoader(ROWS, 4))
        with pytest.raises(ValueError, match="`dataloader_iter` cannot stand in"):
            make_trainer(**OWN_DATA).fit(OwnFetching(), own_loader([4, 8]))
        with pytest.raises(ValueError, match="the ranks train different models"):
            make_trainer(**OWN_DATA).fit(OwnRate(), own_loader([4, 4]))

    run_ranks(2, check)


@pytest.mark.parametrize("base", [Model, Manual])
def test_logged_values_count_each_real_batch_once(hardware, base):
    class Logs(base):
        def __init__(self):
            super().__init__()
            self.mean, self.rows, self.seen = MeanMetric(), CatMetric(), []

        def training_step(self, batch):
            row = batch[:, 4]
            self.log("row", row.mean(), on_epoch=True, sync_dist=True)
            self.log("count", float(len(row)), on_epoch=True, reduce_fx="sum", sync_dist=True)
            self.log("top", row.max(), on_epoch=True, reduce_fx="max", sync_dist=True)
            self.log(f"only {self.global_rank}", row.mean(), on_step=False, on_epoch=True, sync_dist=True)
            self.mean(row)
            self.rows.update(row)
            self.log("metric", self.mean, on_step=False, on_epoch=True)
            return super().training_step(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(self.trainer.callback_metrics["row"].item())
            if self.global_rank == 2:
                self.log("late", float(batch_idx), sync_dist=True)

        def on_train_epoch_end(self):
            self.all_rows = sorted(self.rows.compute().tolist())
            self.log("rank", float(self.global_rank), sync_dist=True)
            if self.global_rank == 0:  # alone, and with a value that is not merged yet
                self.read_alone = self.trainer.callback_metrics["row_epoch"].item()

    def check():
        model, logger = Logs(), Recorder()
        options = {"logger": logger, "log_every_n_steps": 1, "enable_progress_bar": True}
        trainer = hardware.trainer(**options, **{**OWN_DATA, "max_epochs": 1})
        trainer.fit(model, own_loader([0, 6, 14]))
        means = [(1.5 + 7.5) / 2, (4.5 + 11.5) / 2, 15.5, 18.5]
        assert logger.column("row_step") == model.seen == means
        assert logger.column("count_step") == [8, 6, 4, 2]
        assert logger.column("top_step") == [9, 13, 17, 19]
        assert logger.column("late") == [0, 1, 2, 3]
        assert model.all_rows == list(range(20))
        assert getattr(model, "read_alone", 9.5) == 9.5
        expected = {"row_epoch": 9.5, "count_epoch": 20, "top_epoch": 19, "only 1": 2.5, "only 2": 12.5, "metric": 9.5}
        assert {name: logger.column(name)[0] for name in expected} == expected
        assert logger.column("rank") == [1.5]  # the shares are the user's own, so the ranks with data count alike
        assert not logger.column("only 0")

    hardware.run(3, check)


def test_rank_0s_value_decides(tmp_path):
    class Scores(Model):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.log("alone", [3.0, 1.0, 2.0, 2.0, 2.0][self.current_epoch], rank_zero_only=True)
            self.log("own", -float(self.current_epoch) if self.global_rank == 0 else float(self.current_epoch))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "alone"}}

    def fit():
        savers = [ModelCheckpoint(tmp_path, f"{{epoch}}-{{{key}:.0f}}", monitor=key) for key in ("alone", "own")]
        callbacks = [*savers, EarlyStopping("alone", patience=2), EarlyStopping("own", patience=1)]
        trainer = make_trainer(callbacks=callbacks, max_epochs=5)
        trainer.fit(Scores(), DataLoader(ROWS[:8], 4))
        best = [os.path.basename(each.best_model_path) for each in savers]
        return best, trainer.current_epoch, round(trainer.optimizers[0].param_groups[0]["lr"], 6)

    assert run_ranks(2, fit) == [(["epoch=1-alone=1.ckpt", "epoch=3-own=-3.ckpt"], 4, 0.001)] * 2


@pytest.mark.parametrize("rank", [0, 1])
def test_one_ranks_error_shows_though_a_callback_saves(tmp_path, rank):
    class Fails(Model):
        def training_step(self, batch):
            if self.global_step == 1 and self.global_rank == rank:
                raise KeyError("the user's own")
            return super().training_step(batch)

    def fit():
        loader = StatefulDataLoader(shards([8, 12])[dist.get_rank()], 4)
        make_trainer(callbacks=OnExceptionCheckpoint(tmp_path), **OWN_DATA).fit(Fails(), loader)

    with pytest.raises(RankFailure, match=r"(?s)ended with code 1.*KeyError: \"the user's own\""):
        run_ranks(2, fit)
    assert rank or torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["global_step"] == 1


class Watches(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch):
        self.seen += [] if dp.is_stand_in(self.trainer) else numbers(batch)
        return super().training_step(batch)


SIZES = [8, 20]


def stateful(stream):
    rows = shards([*SIZES, 4])[dist.get_rank()]
    return StatefulDataLoader(Stream(rows) if stream else rows, 4)


@pytest.mark.parametrize("stream", [False, True])
def test_each_rank_resumes_from_its_own_position(tmp_path, stream):
    class Estimates(Watches):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == (-1 if stream else 10)  # starts the loader early
            return super().configure_optimizers()

    def on_two():
        savers = [
            ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
        ]
        make_trainer(callbacks=savers, **OWN_DATA).fit(Watches(), stateful(stream))
        own = numbers(shards(SIZES)[dist.get_rank()])
        for step, model in ((1, Watches()), (2, Estimates()), (3, Watches())):
            make_trainer(**OWN_DATA).fit(model, stateful(stream), ckpt_path=tmp_path / f"step={step}.ckpt")
            assert model.seen == own[4 * step :] + own
            assert_close(weights(model), by_hand(SIZES))

    def on_three():
        with pytest.raises(ValueError, match="positions of 2 ranks in mid-epoch"):
            make_trainer(**OWN_DATA).fit(Watches(), stateful(stream), ckpt_path=tmp_path / "step=3.ckpt")
        model = Watches()
        make_trainer(**OWN_DATA).fit(model, stateful(stream), ckpt_path=tmp_path / "epoch=0.ckpt")
        return model.seen

    run_ranks(2, on_two)
    assert [row for seen in run_ranks(3, on_three) for row in seen] == list(range(32))
    checkpoint = torch.load(tmp_path / "step=3.ckpt", weights_only=True)
    checkpoint[KEY]["version"] += 1
    torch.save(checkpoint, tmp_path / "newer.ckpt")
    with pytest.raises(RankFailure, match=r"has version \d.*Upgrade"):
        run_ranks(1, lambda: make_trainer().fit(Watches(), stateful(stream), ckpt_path=tmp_path / "newer.ckpt"))


def test_sigterm_on_one_rank_saves_a_checkpoint_that_resumes(tmp_path):
    def check():
        terminate = on_rank_1("on_train_batch_start", lambda _: os.kill(os.getpid(), signal.SIGTERM))
        options = {"accumulate_grad_batches": 3, **OWN_DATA}
        with pytest.raises(SIGTERMException):
            make_trainer(callbacks=[terminate, OnExceptionCheckpoint(tmp_path)], **options).fit(
                Watches(), stateful(True)
            )
        model = Watches()
        make_trainer(**options).fit(model, stateful(True), ckpt_path=tmp_path / "on_exception.ckpt")
        own = numbers(shards(SIZES)[dist.get_rank()])
        assert model.seen == own[12:] + own
        assert_close(weights(model), by_hand(SIZES, accumulate=3))

    run_ranks(2, check)


@pytest.mark.parametrize("stream", [False, True])
def test_slurms_requeue_signal_on_one_rank_saves_a_checkpoint_that_resumes(tmp_path, stream):
    def fit(*callbacks, resume=None):
        model, strategy = Watches(), dp.DistPlugStrategy(cluster_environment=Slurm())
        trainer = make_trainer(strategy, callbacks=list(callbacks), default_root_dir=tmp_path, **OWN_DATA)
        trainer.fit(model, stateful(stream), ckpt_path=resume)
        return model

    def signal_once(trainer):
        if trainer.global_step == 2:  # rank 0 has run out of data
            signal.raise_signal(REQUEUE)

    def check():
        with mocked_scontrol() as scontrol:
            first = fit(on_rank_1("on_train_batch_start", signal_once))
        assert scontrol.call_count == (dist.get_rank() == 0)
        requeued = fit(resume="hpc")
        own = numbers(shards(SIZES)[dist.get_rank()])
        assert requeued.seen == own[12:] + own
        assert_close([weights(first), weights(requeued)], [by_hand(SIZES)] * 2)

    run_ranks(2, check)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_validation_that_was_cut_short_is_run_again_whole(tmp_path, ranks):
    class Scores(Model):
        cut_in = None

        def __init__(self):
            super().__init__()
            self.scores = []

        def cut(self, hook, batch_idx):
            if hook == self.cut_in and batch_idx == 1 and not self.current_epoch:
                if hook == "error":
                    raise KeyError
                self.trainer.save_checkpoint(tmp_path / "on_exception.ckpt")

        def validation_step(self, batch, batch_idx):
            self.cut("step", batch_idx)
            super().validation_step(batch)

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.cut("batch end", batch_idx)
            self.cut("error", batch_idx)

        def on_validation_end(self):
            self.scores.append(self.trainer.callback_metrics["val"].item())

    def fit(cut_in=None, checkpoint=None):
        model = Scores()
        model.cut_in = cut_in
        trainer = make_trainer(callbacks=OnExceptionCheckpoint(tmp_path) if cut_in == "error" else None)
        trainer.fit(model, DataLoader(ROWS[:16], 4), DataLoader(ROWS[:24], 3), ckpt_path=checkpoint)
        return model.scores

    def check():
        whole = fit()
        for hook in ("step", "batch end", "error"):
            try:
                fit(hook)
            except KeyError:
                dist.barrier()
            assert fit(checkpoint=tmp_path / "on_exception.ckpt") == whole, hook

    run_ranks(ranks, check)


def test_a_stop_that_a_late_hook_sets_on_all_ranks_ends_the_fit_in_that_step_as_under_stock():
    def steps(strategy, hook):
        def stop_in_the_third_step(trainer, *_):
            trainer.should_stop = trainer.fit_loop.batch_idx == 2

        trainer = make_trainer(strategy, callbacks=[LambdaCallback(**{hook: stop_in_the_third_step})])
        trainer.fit(Model(), DataLoader(ROWS[:48], 4))
        return trainer.global_step

    hooks, strategies = ("on_train_batch_end", "on_before_optimizer_step"), ("ddp", "distplug", "distplug_exact")
    assert run_ranks(2, lambda: [steps(each, hook) for hook in hooks for each in strategies]) == [[3] * 6] * 2
