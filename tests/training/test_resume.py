"""Every checkpoint of a run resumes to the unbroken run's end."""

import os
import random
import shutil
import warnings
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MeanSquaredError, MetricCollection, MinMetric, SumMetric

import lightning_distplug as dp
from tests.hardware import only
from tests.marks import exhaustive
from tests.ranks import run_ranks
from tests.training.support import (
    ROWS,
    Model,
    Recorder,
    Stream,
    info_lines,
    loss_of,
    make_net,
    make_optimizer,
    make_trainer,
    numbers,
)

FROM_A_LIST = "as_in_lightnings_manual"  # the one score that a resume cannot keep


class Noisy(Model):
    """All that a resume could get wrong moves its weights."""

    def __init__(self, make_data, counts_items=False):
        super().__init__(nn.Dropout(0.3))
        self.make_data, self.counts_items, self.seen = make_data, counts_items, []
        self.register_buffer("decay", torch.ones(()))
        self.register_buffer("average", torch.zeros(4))

    def train_dataloader(self):
        return self.make_data()

    def on_train_epoch_start(self):
        self.decay *= 0.9  # in the checkpoint
        self.scale = 1 + self.current_epoch + torch.rand(()).item()  # not in it
        self.losses = []

    def training_step(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        self.seen += [] if dp.is_stand_in(self.trainer) else numbers(batch)
        loss = loss_of(self.net, batch) * self.decay / self.scale * (1 + random.random() + np.random.rand()) / 4
        self.losses.append(loss.detach())
        self.log("loss", loss, on_step=False, on_epoch=True)
        return {"loss": loss, "num_items": (batch[:, 0] > 0).sum()} if self.counts_items else loss

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.net[0].bias.detach(), 0.5)

    def validation_step(self, batch):
        torch.rand(3)
        super().validation_step(batch)

    def on_train_epoch_end(self):
        self.log(FROM_A_LIST, torch.stack(self.losses).mean())

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], "max", 0.5, patience=0, threshold=99)
        return optimizers, [*schedulers, {"scheduler": plateau, "monitor": "loss"}]


class Augmented:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(()) * torch.tensor([0.1, 0, 0, 0, 0])


class WithState(Augmented):
    def state_dict(self):
        return {"version": 1}

    def load_state_dict(self, state):
        assert state == {"version": 1}


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(ROWS[random.sample(range(21), 21)])


class Batches(Stream):
    def __len__(self):
        return len(self.rows)


def own_rows():
    return ROWS[:23].split([9, 14])[dist.get_rank()] if dist.get_world_size() == 2 else ROWS[:13]


def hugging_face():
    import datasets

    stream = datasets.Dataset.from_dict({"row": own_rows().tolist()}).to_iterable_dataset()
    return StatefulDataLoader(stream, 3, collate_fn=lambda rows: torch.tensor([each["row"] for each in rows]))


OWN = {"use_distributed_sampler": False}
DATA = {
    "plain": (lambda: DataLoader(ROWS[:22], 3), {}),
    "augmented": (lambda: DataLoader(Augmented(), 3, shuffle=True), {}),
    "weighted": (lambda: DataLoader(ROWS[:22], 3, sampler=WeightedRandomSampler(range(1, 23), 20)), {}),
    "own shares": (lambda: DataLoader(own_rows(), 3, shuffle=True), OWN),
    "generator": (lambda: DataLoader(own_rows(), 3, True, generator=torch.Generator().manual_seed(1)), OWN),
    "workers": (lambda: DataLoader(own_rows(), 4, True, num_workers=1, persistent_workers=True), OWN),
    "reloaded": (lambda: DataLoader(ROWS[torch.randperm(60)[:18]], 3), {"reload_dataloaders_every_n_epochs": 1}),
    "stateful": (lambda: StatefulDataLoader(ROWS[:22], batch_size=3, shuffle=True), {}),
    "own stream": (lambda: DataLoader(Stream(own_rows()), 3), {}),
    "whole stream": (lambda: DataLoader(Shuffled(), 3), {}),
    "stateful stream": (lambda: StatefulDataLoader(Stream(ROWS[:20]), 3), {}),
    "hugging face": (hugging_face, {}),
    "sized stream": (lambda: Batches(ROWS[:21].split(3)), {}),
    "cycled": (
        lambda: CombinedLoader([DataLoader(ROWS[:12], 3, True), DataLoader(ROWS[50:54], 2, True)], "max_size_cycle"),
        OWN,
    ),
    "stateful dataset": (lambda: StatefulDataLoader(WithState(), batch_size=3, shuffle=True), {}),
}


class SavesEverywhere(pl.callbacks.Checkpoint):
    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, hook):
        if self.folder is not None and not trainer.sanity_checking:
            self.saved.append(self.folder / f"{len(self.saved)} {hook} {trainer.global_step}.ckpt")
            trainer.save_checkpoint(self.saved[-1])

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["rows so far"] = len(getattr(trainer.logger, "rows", ()))


for _hook in ("train_start", "train_batch_end", "validation_start", "validation_end", "train_epoch_end"):
    setattr(SavesEverywhere, f"on_{_hook}", lambda self, trainer, *_, hook=_hook: self.save(trainer, hook))


def launch_with(seed):
    """`None` is a launch without a seed, whose random state is that of no other."""
    if seed is not None:
        pl.seed_everything(seed, verbose=False)
        return
    os.environ.pop("PL_GLOBAL_SEED", None)
    random.seed(), np.random.seed(), torch.seed()


def fit(model, strategy, options, seed=0, folder=None, resume=None, callbacks=(), later=(), make=make_trainer):
    launch_with(seed)
    saver = SavesEverywhere(folder)
    trainer = make(
        dp.DistPlugStrategy(**{"shard_streams": True, **strategy}),
        callbacks=[*callbacks, saver, *later],
        **{"max_epochs": 2, **options},
    )
    validation = DataLoader(ROWS[:4], 2, **getattr(model, "validation_options", {}))
    trainer.fit(model, val_dataloaders=validation, ckpt_path=resume)
    return (model.state_dict(), trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]), saver.saved, trainer


class Scored(Noisy):
    """Its scores steer it: they reach the learning rate, early stopping and the choice of the best checkpoint."""

    def __init__(self, make_data, counts_items=False):
        super().__init__(make_data, counts_items)
        self.total, self.logged_total, self.best_val = SumMetric(), SumMetric(), MinMetric()
        self.group = MetricCollection({"mse": MeanSquaredError(), "rmse": MeanSquaredError(squared=False)})
        self.val_rows = SumMetric()
        self.in_a_dict = {"targets": CatMetric()}

    def training_step(self, batch):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        self.total.update(rows[:, 3].abs())
        self.logged_total.update(rows[:, 4].round())
        self.group.update(rows[:, 0], rows[:, 3])
        self.in_a_dict["targets"].update(rows[:, 3])
        self.log("logged_total", self.logged_total, on_step=False, on_epoch=True)
        self.log("largest", rows[:, 3].max(), on_step=True, on_epoch=True, reduce_fx="max", sync_dist=True)
        return super().training_step(batch)

    def validation_step(self, batch):
        super().validation_step(batch)
        self.val_rows.update(len(batch))
        self.log("val_rows", self.val_rows)

    def on_validation_epoch_end(self):
        self.best_val.update(self.trainer.callback_metrics["val"])
        self.log("best_val", self.best_val.compute())

    def on_validation_end(self):
        self.decay *= 0.95
        torch.rand(2)

    def on_train_epoch_end(self):
        scores = {"total": self.total.compute(), **self.group.compute()}
        self.log_dict({**scores, "median": self.in_a_dict["targets"].compute().median()})
        self.log("falling", scores["total"] / 1000 - min(self.current_epoch, 1))
        for metric in (self.total, self.group, self.in_a_dict["targets"]):
            metric.reset()

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], "max", 0.7, patience=0)
        return optimizers, [*schedulers, {"scheduler": plateau, "monitor": "falling"}]


class ScoredByHand(Scored):
    """Steps on every third batch, whatever the epoch, and steps its scheduler at each epoch's end."""

    def __init__(self, make_data, counts_items=False):
        super().__init__(make_data)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        if self.trainer.fit_loop.total_batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        return [[each] for each in make_optimizer(self.parameters())]


class DrawnRun:
    def __init__(self, seed, folder):
        draw, self.seed, self.folder = random.Random(seed), seed, folder
        self.data = list(DATA)[seed % len(DATA)]
        self.model_class = draw.choice([Noisy, Scored, Scored, ScoredByHand])
        self.strategy, self.counts_items = {"exact_train": draw.random() < 0.4}, draw.random() < 0.3
        self.options = {**DATA[self.data][1], "log_every_n_steps": draw.choice([1, 2])}
        self.options |= draw.choice([{}, {"max_steps": 1000}, {"val_check_interval": 2}, {"limit_train_batches": 3}])
        if self.model_class is not ScoredByHand:
            self.options["accumulate_grad_batches"] = draw.choice([1, 1, 2])
        self.monitors = draw.sample(["val", "loss"], draw.choice([0, 1, 2]))
        self.stops_early = draw.random() < 0.4
        self.options["max_epochs"] = 9 if self.stops_early else 2

    def fit(self, **how):
        """Return the run's end, its checkpoints, the samples that it saw and its logger's rows."""
        model, logger = self.model_class(DATA[self.data][0], self.counts_items), Recorder()
        savers = [
            ModelCheckpoint(self.folder, name, name, save_on_train_epoch_end=name == "loss" or None)
            for name in self.monitors
        ]
        stoppers = [EarlyStopping("val", min_delta=99, patience=1)] * self.stops_early
        # The sampler of a loader that is made anew in each epoch takes the launch's seed.
        seed = None if "resume" in how and self.data != "reloaded" else self.seed
        options = {**self.options, "logger": logger}
        end, saved, _ = fit(model, self.strategy, options, seed, callbacks=stoppers, later=savers, **how)
        rows = [{**row, "step": step, FROM_A_LIST: 0} for step, row in zip(logger.steps, logger.rows, strict=True)]
        return (
            (end, [each.best_model_score for each in savers], [each.wait_count for each in stoppers]),
            saved,
            model.seen,
            rows,
        )

    def __repr__(self):
        return str({name: value for name, value in vars(self).items() if name != "folder"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "seeds", "stride"),
    [(2, (1, 9), 1), (2, range(15), 9), exhaustive(2, range(15, 45), 3), exhaustive(1, range(45, 60), 4)],
)
def test_random_runs_resume_from_every_checkpoint(tmp_path, ranks, seeds, stride):
    def check():
        for seed in seeds:
            run = DrawnRun(seed, tmp_path / f"best {seed}")
            expected, saved, all_seen, all_rows = run.fit(folder=tmp_path / str(seed))
            for path in saved[seed % stride :: stride]:
                found, _, seen, rows = run.fit(resume=path)
                name_case = partial("{}, {}: {}".format, run, path.name)
                assert seen == all_seen[len(all_seen) - len(seen) :], name_case(seen)
                assert_close(found, expected, msg=name_case)
                if not dist.get_rank():
                    rows_before = torch.load(path, weights_only=True)["rows so far"]
                    assert_close(rows, all_rows[rows_before:], rtol=1e-5, atol=1e-5, msg=name_case)

    run_ranks(ranks, check, deadline=500)


@only("sim", "cuda")
def test_the_devices_random_state_metrics_and_accumulated_gradients_come_back(hardware, tmp_path):
    def check():
        options = {"make": hardware.trainer, "strategy": {}, "options": {"accumulate_grad_batches": 3, "max_epochs": 1}}
        options["options"]["enable_checkpointing"] = True
        expected, saved, _ = fit(Scored(DATA["plain"][0], True), folder=tmp_path, **options)
        assert_close(fit(Scored(DATA["plain"][0], True), resume=saved[2], seed=None, **options)[0], expected)

    hardware.run(2, check)


class Sees(Model):
    def __init__(self, make_data):
        super().__init__()
        self.train_dataloader, self.seen = make_data, {0: [], 1: []}

    def training_step(self, batch):
        self.seen[self.current_epoch] += dp.gather(numbers(batch))
        return super().training_step(batch)


@pytest.mark.parametrize(
    ("make_data", "strategy"),
    [
        (lambda: DataLoader(ROWS[:30], 2, shuffle=True), {}),
        exhaustive(lambda: StatefulDataLoader(ROWS[:30], batch_size=2, shuffle=True), {}),
        (lambda: DataLoader(Stream(ROWS[:30]), 2), {}),
        exhaustive(lambda: Batches(ROWS[:30].split(2)), {}),
        (lambda: DataLoader(Stream(ROWS[:30]), 4), {"exact_train": True}),
        exhaustive(lambda: StatefulDataLoader(Stream(ROWS[:30]), 4), {"exact_train": True}),
    ],
)
def test_on_other_rank_counts_each_sample_of_the_epoch_is_seen_once(tmp_path, make_data, strategy):
    def leg(number, steps, resume):
        model = Sees(make_data)
        *_, trainer = fit(model, strategy, {"max_steps": steps}, seed=0, resume=resume)
        trainer.save_checkpoint(tmp_path / f"{number}.ckpt")
        return model.seen, model.state_dict(), model.validated_at

    legs = [run_ranks(2, leg, 0, 2, None)[0]]
    legs.append(run_ranks(3, leg, 1, 3, tmp_path / "0.ckpt")[0])
    legs.append(run_ranks(1, leg, 2, 5, tmp_path / "1.ckpt")[0])
    legs.append(run_ranks(3, leg, 3, -1, tmp_path / "2.ckpt")[0])
    assert sorted(row for seen, *_ in legs for row in seen[0]) == sorted(legs[-1][0][1]) == list(range(30))
    assert len(legs[-1][2]) == 2
    if strategy:
        assert_close(legs[-1][1], run_ranks(1, leg, 0, -1, None)[0][1])


@pytest.mark.parametrize("short", [2, 4])
def test_a_short_loader_that_cycles_resumes_at_any_place_in_any_cycle(tmp_path, short):
    def make_data():
        loaders = [DataLoader(ROWS[:21], 3, True), DataLoader(ROWS[50 : 50 + short], 2, True)]
        return CombinedLoader(loaders, "max_size_cycle")

    def check():
        expected, saved, _ = fit(whole := Noisy(make_data), {}, OWN, folder=tmp_path)
        for path in saved[2:8]:
            found = fit(model := Noisy(make_data), {}, OWN, resume=path, folder=tmp_path / "again")
            assert model.seen == whole.seen[-len(model.seen) :]
            assert_close(found[0], expected)
            assert_close(fit(Noisy(make_data), {}, OWN, resume=found[1][1])[0], expected)

    run_ranks(1, check)


def test_a_loader_that_yields_none_resumes_with_the_same_random_state(tmp_path):
    def make_data():
        batches = list(ROWS[dist.get_rank() : 40 : 2].split([2, 3, 4, 5, 6]))
        return DataLoader([None if at in (1, 3) and dist.get_rank() else each for at, each in enumerate(batches)], None)

    def check():
        options = {**OWN, "max_epochs": 1}
        expected, saved, _ = fit(Noisy(make_data), {}, options, folder=tmp_path)
        for path in saved[1:5]:
            assert_close(fit(Noisy(make_data), {}, options, resume=path)[0], expected)

    run_ranks(2, check)


def test_a_sized_loader_skips_without_loading_and_a_stream_says_that_it_reads(tmp_path):
    class Counted:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            loaded.append(index)
            return ROWS[index]

    loaded = []

    def check():
        for make_data in (lambda: DataLoader(Counted(), 2, shuffle=True), DATA["own stream"][0]):
            saved = fit(Noisy(make_data), {}, {"max_epochs": 1}, folder=tmp_path)[1]
            loaded.clear()
            with info_lines() as lines:
                fit(model := Noisy(make_data), {}, {"max_epochs": 1}, resume=saved[2])
            yield loaded == model.seen, any("first 2 batches are read again" in line for line in lines)

    assert run_ranks(2, lambda: list(check()))[0] == [(True, False), (False, True)]


class Finetunes(Model):
    def __init__(self, make_data):
        super().__init__()
        self.train_dataloader, self.backbone, self.net = make_data, nn.Linear(3, 3), make_net(nn.Dropout(0.2))

    def training_step(self, batch):
        return loss_of(nn.Sequential(self.backbone, self.net), batch)

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1, momentum=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_callback",
    [
        lambda: GradientAccumulationScheduler({0: 3, 1: 2}),
        lambda: StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=3),
        lambda: BackboneFinetuning(1, backbone_initial_ratio_lr=0.01),
    ],
)
def test_lightnings_callbacks_that_act_at_an_epochs_start(tmp_path, make_callback):
    def check():
        def run(**options):
            model = Finetunes(lambda: DataLoader(ROWS[:16], 2))
            model.validation_options = {"num_workers": 1, "persistent_workers": True}
            return fit(model, {}, {"max_epochs": 4}, callbacks=[make_callback()], **options)

        expected, saved, _ = run(folder=tmp_path)
        for path in saved[2::5]:
            assert_close(run(resume=path)[0], expected, msg=lambda text, path=path: f"{path.name}: {text}")

    run_ranks(2, check)


@pytest.mark.parametrize("ranks", [1, 2])
def test_after_an_exception_the_step_is_run_again_and_a_lone_ranks_stream_position_is_refused(tmp_path, ranks):
    class Fails(Noisy):
        def on_train_batch_start(self, batch, batch_idx):
            if self.current_epoch == 1 and batch_idx == 2:
                raise KeyError

    def check():
        for name in ("augmented", "whole stream", "hugging face"):
            expected = fit(Noisy(DATA[name][0]), {}, {})[0]
            with pytest.raises(KeyError):
                fit(Fails(DATA[name][0]), {}, {}, callbacks=[OnExceptionCheckpoint(tmp_path, name)])
            dist.barrier()
            if name == "hugging face" and ranks > 1:
                with pytest.raises(dp.CollectiveError, match=r"only rank 0's place.*exact_resume=False"):
                    fit(Noisy(DATA[name][0]), {}, {}, resume=tmp_path / f"{name}.ckpt")
            else:
                assert_close(fit(Noisy(DATA[name][0]), {}, {}, resume=tmp_path / f"{name}.ckpt")[0], expected)

    run_ranks(ranks, check)


def test_without_exact_resume_or_with_edited_progress_it_is_lightnings_resume(tmp_path):
    def run(strategy, path):
        trainer = make_trainer(strategy, callbacks=[] if path else saver)
        trainer.fit(model := Sees(lambda: DataLoader(ROWS[:16], 2)), ckpt_path=path)
        return model.seen

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)

    def check():
        run("distplug", None)
        path, edited = tmp_path / "step=2.ckpt", tmp_path / f"edited{dist.get_rank()}.ckpt"
        assert run(dp.DistPlugStrategy(exact_resume=False), path) == run("ddp", path) != run("distplug", path)
        checkpoint = torch.load(shutil.copy(path, edited), weights_only=True)
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for counts in (progress["total"], progress["current"]):
            counts.update(dict.fromkeys(counts, 0))
        torch.save(checkpoint, edited)
        assert sorted(run("distplug", edited)[0]) == list(range(16))

    run_ranks(2, check)


def test_data_that_has_changed_is_told(tmp_path):
    def check():
        saved = fit(Sees(lambda: DataLoader(Stream(own_rows()), 2)), {}, {}, folder=tmp_path)[1]
        for rows, text in ((lambda: Stream(own_rows().flip(0)), "starts otherwise"), (own_rows, "data has changed")):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                fit(Sees(lambda rows=rows: DataLoader(rows(), 2)), {}, OWN, resume=saved[2])
            assert dist.get_rank() or any(text in str(each.message) for each in caught)

    run_ranks(2, check)


def test_saving_draws_nothing_from_a_run_whose_own_streams_were_meant_to_be_cut(tmp_path):
    def end(folder):
        model = Noisy(lambda: StatefulDataLoader(Stream(own_rows()), 3))
        return fit(model, {"exact_train": True}, {}, folder=folder)[0]

    for saving, not_saving in run_ranks(2, lambda: [end(tmp_path), end(None)]):
        assert_close(saving, not_saving, rtol=0, atol=0)
