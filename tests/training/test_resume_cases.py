"""Resumes that a guess, or a part of the run that no checkpoint held, would get wrong."""

import copy
import errno
import os
import signal
import warnings
from contextlib import contextmanager

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint, Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MeanMetric, SumMetric
from torchmetrics.classification import BinaryAUROC

import lightning_distplug as dp
from lightning_distplug.training.resume.checkpoint import KEY, place_in, saved_state
from tests.evaluation.scoring import warnings_given
from tests.ranks import run_ranks
from tests.training.support import ROWS, Model, Stream, loss_of, make_optimizer, make_trainer, numbers, weights

OWN = {"use_distributed_sampler": False}


class Sees(Model):
    def __init__(self, *middle):
        super().__init__(*middle)
        self.seen = []

    def training_step(self, batch):
        self.seen += numbers(batch)
        return super().training_step(batch)


def fit(model, data, resume=None, strategy="distplug", seed=0, validation=None, **options):
    pl.seed_everything(seed, verbose=False)
    trainer = make_trainer(strategy, **options)
    trainer.fit(model, data, validation, ckpt_path=resume)
    return trainer


def each_step(folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def shuffled():
    return DataLoader(ROWS[:24], 3, shuffle=True)


@contextmanager
def told(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert dist.get_rank() or any(text in str(each.message) for each in caught)


def fails_at(step):
    def fail(trainer, *_):
        if trainer.global_step == step:
            raise KeyError

    return LambdaCallback(on_train_batch_start=fail)


# A resume does not guess.


def test_a_loader_that_finds_its_own_place_is_not_skipped_again(tmp_path):
    class AsInMegatron(Sampler):
        def __init__(self, model):
            self.model = model

        def __len__(self):
            return 6

        def __iter__(self):
            for start in range(self.model.global_step * 8 + dist.get_rank() * 4, 48, 8):
                yield list(range(start, start + 4))

    def run(strategy="distplug", resume=None, **options):
        model = Sees()
        data = DataLoader(ROWS[:48], batch_sampler=AsInMegatron(model))
        fit(model, data, resume, strategy, max_epochs=1, **OWN, **options)
        return sorted(dp.gather(model.seen))

    def check():
        with pytest.raises(KeyError):
            run(callbacks=[each_step(tmp_path), fails_at(2), OnExceptionCheckpoint(tmp_path)])
        dist.barrier()
        assert run("ddp", tmp_path / "step=2.ckpt") == list(range(16, 48))
        for name in ("step=2", "on_exception"):  # the second has only rank 0's first batch to compare
            with told("starts otherwise"):
                assert run(resume=tmp_path / f"{name}.ckpt") == list(range(16, 48))

    run_ranks(2, check)


def test_exact_train_does_not_skip_such_a_loader_either(tmp_path):
    def run(resume=None, **options):
        class FromGlobalStep(Sampler):
            def __len__(self):
                return 6

            def __iter__(self):
                return (list(range(start, start + 8)) for start in range(model.global_step * 8, 48, 8))

        model, data = Sees(), DataLoader(ROWS[:48], batch_sampler=FromGlobalStep())
        fit(model, data, resume, dp.DistPlugStrategy(exact_train=True), max_epochs=1, **options)
        return sorted(dp.gather(model.seen))

    def check():
        assert run(callbacks=each_step(tmp_path)) == list(range(48))
        for step in (2, 4):
            with told("none are skipped"):
                assert run(tmp_path / f"step={step}.ckpt") == list(range(8 * step, 48))

    run_ranks(2, check)


def test_a_second_stage_trains_on_all_of_its_own_stream(tmp_path):
    def stream(start, stop):
        return DataLoader(Stream(ROWS[start:stop][dist.get_rank() :: 2]), 2)

    def check():
        fit(Sees(), stream(0, 40), max_steps=5).save_checkpoint(path := tmp_path / "first.ckpt")
        for start, stop in ((100, 116), (0, 8)):  # another stream, and one that only begins alike
            fit(model := Sees(), stream(start, stop), path, max_epochs=1, callbacks=each_step(tmp_path))
            assert sorted(dp.gather(model.seen)) == list(range(start, stop))
        fit(model := Sees(), stream(100, 116), tmp_path / "step=7.ckpt", max_epochs=1)
        assert sorted(dp.gather(model.seen)) == list(range(108, 116))

    run_ranks(2, check)


@pytest.mark.parametrize("exact", [False, True])
def test_a_new_seed_wins(tmp_path, exact):
    def run(seed, resume=None, strategy=None, **options):
        model = Sees(nn.Dropout(0.5))
        fit(model, shuffled(), resume, strategy or dp.DistPlugStrategy(exact_train=exact), seed, **options)
        return model.seen, weights(model)

    def check():
        whole = run(0, callbacks=[each_step(tmp_path), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
        for name in ("step=2", "epoch=0"):
            runs = [run(seed, tmp_path / f"{name}.ckpt") for seed in (0, 1, 2)]
            assert_close(runs[0][1], whole[1])
            assert len({tuple(seen) for seen, _ in runs}) == 3
            if not exact and name == "step=2":
                assert runs[1][0] == run(1, tmp_path / f"{name}.ckpt", "ddp")[0]

    run_ranks(2, check)


# A resume is whole.


def test_metrics_count_each_sample_once_on_any_rank_count(tmp_path):
    class Counts(Model):
        def __init__(self):
            super().__init__()
            self.count, self.mean, self.rows = SumMetric(), MeanMetric(), CatMetric()

        def training_step(self, batch):
            self.count.update(len(batch))
            self.log("count", self.count, on_step=False, on_epoch=True)
            self.mean.update(batch[:, 4])
            self.rows.update(batch[:, 4])
            return super().training_step(batch)

        def on_train_epoch_end(self):
            self.result = self.mean.compute().item(), sorted(self.rows.compute().tolist())

    def run(resume, **options):
        trainer = fit(model := Counts(), DataLoader(ROWS[:24], 2), resume, max_epochs=1, **options)
        return trainer.callback_metrics["count"].item(), *model.result

    def resume_twice():
        return [run(tmp_path / f"step={step}.ckpt") for step in (3, 6)]

    expected = 24, 11.5, list(range(24))
    assert run_ranks(2, lambda: [run(None, callbacks=each_step(tmp_path)), *resume_twice()]) == [[expected] * 3] * 2
    for ranks in (1, 3):
        assert run_ranks(ranks, resume_twice) == [[expected] * 2] * ranks


def test_a_metric_that_the_saving_hook_goes_on_to_reset_is_not_stored(tmp_path):
    class SavesThenResets(Model):
        def __init__(self):
            super().__init__()
            self.trained, self.validated, self.logged, self.counts = SumMetric(), SumMetric(), SumMetric(), []

        def training_step(self, batch):
            self.trained.update(len(batch))
            return super().training_step(batch)

        def validation_step(self, batch):
            self.validated.update(len(batch))
            self.logged.update(len(batch))
            self.log("logged", self.logged)

        def end(self, name):
            self.counts.append((name, getattr(self, name).compute().item(), self.trainer.callback_metrics["logged"]))
            self.trainer.save_checkpoint(tmp_path / f"{name} {self.current_epoch}")
            getattr(self, name).reset()

        def on_validation_end(self):
            self.end("validated")

        def on_train_epoch_end(self):
            self.end("trained")

    def check():
        saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=False)
        for name in (None, "trained 0", "validated 0", "epoch=0.ckpt"):
            options = {"validation": DataLoader(ROWS[:6]), "callbacks": [] if name else saver}
            fit(model := SavesThenResets(), shuffled(), name and tmp_path / name, **options)
            assert len(model.counts) >= 2
            assert all(count == {"trained": 24, "validated": 6}[key] and rows == 6 for key, count, rows in model.counts)

    run_ranks(2, check)


def test_a_hook_that_fails_on_its_empty_list_leaves_no_metric_unreset(tmp_path):
    class ResetsLast(Model):
        def __init__(self):
            super().__init__()
            self.metrics = nn.ModuleDict({"trained": SumMetric(), "validated": SumMetric()})
            self.lists, self.counts = {"trained": [], "validated": []}, []

        def note(self, name, batch):
            self.metrics[name].update(len(batch))
            self.lists[name].append(batch)

        def end(self, name):
            torch.cat(self.lists[name])
            self.counts.append(self.metrics[name].compute().item())
            self.metrics[name].reset()

        def training_step(self, batch):
            self.note("trained", batch)
            return super().training_step(batch)

        def validation_step(self, batch):
            self.note("validated", batch)

        def on_validation_end(self):
            self.end("validated")

        def on_train_epoch_end(self):
            self.end("trained")

    def run(resume=None, **options):
        fit(model := ResetsLast(), shuffled(), resume, validation=DataLoader(ROWS[:6]), val_check_interval=2, **options)
        return model.counts

    def check():
        whole = run(callbacks=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1))
        assert whole == [6, 6, 24] * 2
        assert run(tmp_path / "step=2.ckpt") == whole[1:]
        assert run(tmp_path / "step=4.ckpt") == whole[3:]

    run_ranks(2, check)


def test_the_epochs_end_hooks_run_for_real_after_its_last_step(tmp_path):
    class Averages(Model):
        def __init__(self, average):
            super().__init__()
            self.average, self.losses = average, []

        def training_step(self, batch):
            self.losses.append((loss := super().training_step(batch)).detach())
            return loss

        def on_train_epoch_end(self):
            if (value := self.average(self.losses)) is not None:
                self.log("mean", value, sync_dist=True)
            self.losses.clear()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "mean"}
            ]

    def run(average, resume=None, *callbacks):
        ends = []
        counter = LambdaCallback(on_train_epoch_end=lambda trainer, _: ends.append(trainer.current_epoch))
        trainer = fit(Averages(average), shuffled(), resume, callbacks=[*callbacks, counter, EarlyStopping("mean")])
        return trainer.global_step, ends, trainer.lr_scheduler_configs[0].scheduler.last_epoch

    def fail_with(error):
        def fail(*_):
            raise error

        return fail

    def check():
        assert run(lambda losses: 1.0, None, each_step(tmp_path)) == (8, [0, 1], 2)
        path = tmp_path / "step=4.ckpt"
        assert run(lambda losses: 1.0, path) == (8, [0, 1], 2)
        for average in (
            lambda losses: torch.stack(losses).mean(),
            lambda losses: sum(losses) / len(losses),
            lambda losses: torch.tensor(losses).mean(),  # NaN
            lambda losses: losses[-1] if losses else None,
        ):
            with told("no value for 'mean'"):
                assert run(average, path) == (8, [0, 1], 1)
        reads_list = LambdaCallback(on_train_epoch_end=lambda _, module: max(module.losses))
        with told("no step has run since the resume"):
            assert run(lambda losses: 1.0, path, reads_list) == (8, [0, 1], 2)
        for error in (OSError(errno.ENOSPC, "No space left on device"), RuntimeError("a bug")):
            with pytest.raises(type(error)):
                run(fail_with(error), tmp_path / "step=8.ckpt")

    run_ranks(2, check)


@pytest.mark.parametrize("how", ["computed", "logged"])
def test_an_end_hook_may_compute_a_metric_whose_state_a_failure_has_lost(tmp_path, how):
    class Scored(Model):
        def __init__(self):
            super().__init__()
            self.count, self.auroc, self.counts = SumMetric(), BinaryAUROC(), {}

        def training_step(self, batch):
            self.count.update(len(batch))
            self.auroc.update(torch.tensor([0.2, 0.7]), torch.tensor([0, 1]))
            return super().training_step(batch)

        def on_train_epoch_end(self):
            self.log("auroc", self.auroc if how == "logged" else self.auroc.compute())
            self.counts[self.current_epoch] = self.count.compute()
            self.count.reset()

    def fail(*_):
        raise KeyError

    def check():
        with pytest.raises(KeyError):
            fit(
                Scored(),
                shuffled(),
                callbacks=[OnExceptionCheckpoint(tmp_path), LambdaCallback(on_train_epoch_end=fail)],
            )
        dist.barrier()
        path = tmp_path / "on_exception.ckpt"  # which has no metrics
        trainer = fit(model := Scored(), shuffled(), path, callbacks=EarlyStopping("auroc", mode="max"))
        assert (model.counts[1], trainer.callback_metrics["auroc"]) == (24, 1)

    run_ranks(2, check)


def test_the_best_checkpoint_is_kept_whichever_callback_saves_first(tmp_path):
    class Worsens(Sees):
        def validation_step(self, batch):
            self.log("val", float(self.global_step), sync_dist=True)

    def run(resume=None, **when):
        periodic = ModelCheckpoint(tmp_path / str(when), "{step}", save_top_k=-1, **when)
        best = ModelCheckpoint(tmp_path / f"best {when}", "{step}", monitor="val")
        data = StatefulDataLoader(ROWS[:24], batch_size=3, shuffle=True)
        path = resume and tmp_path / str(when) / resume
        fit(model := Worsens(), data, path, validation=DataLoader(ROWS[:2]), callbacks=[periodic, best])
        return model.seen[-12:], best.best_model_score, torch.load(best.best_model_path)["global_step"]

    def check():
        for when in ({}, {"every_n_train_steps": 4}):
            whole = run(**when)
            assert whole[1:] == (4, 4)
            assert run("step=4.ckpt", **when) == whole

    run_ranks(2, check)


class StepsByHand(Sees):
    """Steps on every third batch, and moves its learning rate at each epoch's end."""

    def __init__(self):
        super().__init__(nn.Dropout(0.3))
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        return [[each] for each in make_optimizer(self.parameters())]


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [StepsByHand, lambda: Sees(nn.Dropout(0.3))], ids=["manual", "automatic"])
def test_a_fit_that_was_stopped_in_mid_epoch_goes_on_from_that_step(tmp_path, make_model):
    def run(resume=None, callbacks=(), **options):
        model, callbacks = make_model(), [*callbacks, EarlyStopping("val", min_delta=99, patience=2, strict=False)]
        data, validation = DataLoader(ROWS[:28], 2, shuffle=True), DataLoader(ROWS[:2])
        trainer = fit(model, data, resume, validation=validation, callbacks=callbacks, **options)
        return trainer, model, (weights(model), trainer.global_step, callbacks[-1].wait_count)

    def at_fourth_batch(action):
        return LambdaCallback(on_train_batch_start=lambda trainer, _, __, index: index == 3 and action(trainer))

    def check():
        _, whole, expected = run()
        paths = [tmp_path / f"{name}.ckpt" for name in ("should_stop", "max_time", "max_steps", "on_exception")]
        stop = at_fourth_batch(lambda trainer: setattr(trainer, "should_stop", True))
        run(callbacks=[stop, ModelCheckpoint(tmp_path, "should_stop")])
        timer = Timer({"days": 1})
        use_up = at_fourth_batch(lambda _: timer.load_state_dict({"time_elapsed": {"train": 1e6}}))
        run(callbacks=[timer, use_up])[0].save_checkpoint(paths[1])
        trainer, model, _ = run(max_steps=2)
        trainer.validate(model, DataLoader(ROWS[:2]), verbose=False)
        trainer.save_checkpoint(paths[2])
        with pytest.raises(SIGTERMException):
            terminate = at_fourth_batch(lambda _: os.kill(os.getpid(), signal.SIGTERM))
            run(callbacks=[terminate, OnExceptionCheckpoint(tmp_path)])
        with pytest.raises(KeyError):
            run(callbacks=[at_fourth_batch(lambda _: {}[0]), OnExceptionCheckpoint(tmp_path, "failed")])
        dist.barrier()
        for path in [*paths, tmp_path / "failed.ckpt"]:
            _, model, found = run(path)
            assert 14 < len(model.seen) < 28 and model.seen == whole.seen[-len(model.seen) :], path.name
            assert_close(found, expected, msg=lambda text, path=path: f"{path.name}: {text}")

    run_ranks(2, check)


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_resume_names_what_the_end_hooks_of_a_stop_did_to_the_weights(tmp_path, is_guarded):
    class Shrinks(Model):
        def __init__(self):
            super().__init__(nn.BatchNorm1d(4))

        def on_train_epoch_end(self):
            if self.trainer.is_last_batch or not is_guarded:
                self.net[0].bias.data *= 0.5

    def run(resume=None, **options):
        with warnings_given() as warned:
            trainer = fit(model := Shrinks(), shuffled(), resume, validation=DataLoader(ROWS[:2]), **options)
        return trainer, weights(model), [each for each in warned if "mid-epoch" in each]

    def check():
        stop = LambdaCallback(on_train_batch_start=lambda trainer, _, __, at: setattr(trainer, "should_stop", at == 1))
        run(callbacks=stop)[0].save_checkpoint(tmp_path / "stopped.ckpt")
        _, found, warned = run(tmp_path / "stopped.ckpt")
        if is_guarded:
            assert_close(found, run()[1])
        return ["1 of the module's tensors" in each and "'net.0.bias'" in each for each in warned]

    assert run_ranks(2, check)[0] == ([] if is_guarded else [True])


def test_of_two_optimizers_only_the_one_that_has_yet_to_step_gets_its_gradients_stored(tmp_path):
    class TwoPaces(StepsByHand):
        def training_step(self, batch, batch_idx):
            fast, slow = self.optimizers()
            fast.zero_grad()
            self.manual_backward(loss_of(self.net, batch))
            fast.step()
            if batch_idx % 3 == 2:
                slow.step()
                slow.zero_grad()

        def on_train_epoch_end(self):
            pass

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), 0.1) for layer in (self.net[0], self.net[-1])]

    def check():
        saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)  # the epoch's fourth batch is left over
        fit(whole := TwoPaces(), shuffled(), callbacks=saver)
        fit(resumed := TwoPaces(), shuffled(), tmp_path / "epoch=0.ckpt")
        assert_close(weights(resumed), weights(whole))

    run_ranks(2, check)
    stored = torch.load(tmp_path / "epoch=0.ckpt", weights_only=True)[KEY]["place"]["gradients"]
    assert stored.keys() == {"net.3.weight", "net.3.bias"}


@pytest.mark.slow
def test_a_finished_fit_trains_no_step_when_it_is_run_again(tmp_path):
    def run(resume=None, patience=1, **options):
        callbacks = [
            EarlyStopping("val", 99, patience, strict=False),
            ModelCheckpoint(tmp_path, "end", enable_version_counter=False),
        ]
        model = Sees()
        trainer = fit(model, shuffled(), resume, validation=DataLoader(ROWS[:2]), callbacks=callbacks, **options)
        trainer.save_checkpoint(tmp_path / "after.ckpt")
        return trainer.global_step, len(model.seen)

    def check():
        for options, steps in (
            ({"max_steps": 3}, 3),
            ({"max_epochs": 1}, 4),
            ({"max_epochs": 9, "val_check_interval": 3}, 7),
            ({"max_epochs": 9}, 8),
        ):
            assert run(**options)[0] == steps
            for name in ("after", "after", "end"):
                assert run(tmp_path / f"{name}.ckpt", **options) == (steps, 0), (options, name)
        assert run(tmp_path / "after.ckpt", max_epochs=10)[1] > 0
        assert run(tmp_path / "after.ckpt", max_epochs=10, patience=5)[1] > 0

    run_ranks(2, check)


def test_a_checkpoint_of_the_very_last_step_still_gets_its_validation(tmp_path):
    def check():
        options = {"max_steps": 4, "validation": DataLoader(ROWS[:2])}
        whole = fit(Sees(), shuffled(), callbacks=each_step(tmp_path), **options).callback_metrics
        assert fit(model := Sees(), shuffled(), tmp_path / "step=4.ckpt", **options).callback_metrics == whole
        assert whole and not model.seen

    run_ranks(2, check)


def test_one_rank_says_whether_its_place_is_enough():
    def reason_with(data, seed=0, **options):
        def ask(trainer, *_):
            asked = [each for each in trainer.strategy.components if hasattr(each, "resuming")]
            reasons.append(asked[0].why_not_save_alone())

        reasons = []
        fit(Sees(), data, seed=seed, max_steps=2, callbacks=LambdaCallback(on_train_batch_start=ask), **options)
        return reasons[-1]

    class Counting(Stream):
        def state_dict(self):
            return {"version": 1}

        def load_state_dict(self, state):
            pass

    def check():
        rank = dist.get_rank()
        own = ROWS[rank:24:2]
        assert reason_with(shuffled(), seed=rank) is None
        assert reason_with(DataLoader(own, 3, shuffle=True), **OWN) is None
        assert reason_with(DataLoader(own, 3), seed=rank, **OWN) is None
        assert "random states differ" in reason_with(DataLoader(own, 3, shuffle=True), seed=rank, **OWN)
        assert "state of its own" in reason_with(StatefulDataLoader(Counting(own), 3))

    run_ranks(2, check)


def test_without_exact_resume_and_checkpoints_no_loader_is_asked_for_its_state():
    class Counting(list):
        calls = 0

        def state_dict(self):
            self.calls += 1
            return {}

        def load_state_dict(self, state):
            pass

    def calls(exact_resume):
        data = Counting(ROWS[dist.get_rank() : 40 : 2].split(4))
        fit(Sees(), data, strategy=dp.DistPlugStrategy(exact_resume=exact_resume), validation=DataLoader(ROWS[:2]))
        return data.calls

    assert run_ranks(2, lambda: (calls(False), calls(True) > 0)) == [(0, True)] * 2


# Bad state.


def paths_in(tree, path=()):
    yield path
    if isinstance(tree, dict | list) and len(tree) < 100:
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield from paths_in(tree[key], (*path, key))


def test_a_damaged_entry_is_named_on_every_rank(tmp_path):
    path, damaged = tmp_path / "step=2.ckpt", tmp_path / "damaged.ckpt"

    def check():
        fit(Sees(), shuffled(), callbacks=each_step(tmp_path))
        if not dist.get_rank():
            checkpoint = torch.load(path, weights_only=True)
            checkpoint[KEY]["place"]["ranks"][1]["positions"] = []
            torch.save(checkpoint, damaged)
        dist.barrier()
        with pytest.raises(ValueError, match=r"'distplug_training' is damaged.*exact_resume=False"):
            fit(Sees(), shuffled(), damaged)
        assert fit(Sees(), shuffled(), damaged, dp.DistPlugStrategy(exact_resume=False)).global_step == 8

    run_ranks(2, check)
    whole = {KEY: torch.load(path, weights_only=True)[KEY]}
    free = {"first", "first_indices", "state"}  # these may hold anything
    for *parents, last in (each for each in paths_in(whole) if each and not free & set(each)):
        tree = checkpoint = copy.deepcopy(whole)
        for key in parents:
            tree = tree[key]
        tree[last] = object()
        with pytest.raises(ValueError, match="is damaged"):
            place_in(saved_state(checkpoint))


def test_a_loader_that_refuses_its_stored_state_is_told_the_way_out(tmp_path):
    class WithPlace(Stream):
        def state_dict(self):
            return {"rows": len(self.rows)}

        def load_state_dict(self, state):
            assert state["rows"] == len(self.rows)

    def run(rows, resume=None, strategy="distplug", **options):
        data = StatefulDataLoader(WithPlace(ROWS[dist.get_rank() : rows : 2]), 2)
        return fit(Sees(), data, resume, strategy, **options).global_step

    def check():
        run(8, callbacks=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
        with pytest.raises(RuntimeError, match=r"(?s)does not fit this run.*exact_resume=False"):
            run(12, tmp_path / "epoch=0.ckpt")
        assert run(12, tmp_path / "epoch=0.ckpt", dp.DistPlugStrategy(exact_resume=False)) == 5

    run_ranks(2, check)


def test_stored_state_that_no_longer_fits_is_left_out(tmp_path):
    class Changes(Sees):
        def __init__(self, is_later):
            super().__init__()
            self.strict_loading = False
            self.metric = MeanMetric() if is_later else SumMetric()
            self.scale = 1 if is_later else nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            self.metric.update(1)
            self.log("loss", 1.0, on_epoch=True, prog_bar=not torch.is_tensor(self.scale))
            return super().training_step(batch) * self.scale

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), 0.1)

    def check():
        saver = LambdaCallback(
            on_train_batch_end=lambda trainer, *args: trainer.save_checkpoint(f"{tmp_path}/{args[-1]}")
        )
        fit(Changes(False), shuffled(), max_epochs=1, accumulate_grad_batches=2, callbacks=saver)
        for batch in (0, 3):
            with told("has changed since the checkpoint"):
                assert fit(Changes(True), shuffled(), tmp_path / str(batch), accumulate_grad_batches=2).global_step == 4

    run_ranks(2, check)
