"""`exact_train=True` against plain Lightning on one device."""

import itertools
import random
import tracemalloc
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_distplug as dp
from lightning_distplug.data.cuts import Cutter
from lightning_distplug.demos.moco import MoCo
from lightning_distplug.training.feeding.stored_steps import steps_to_run
from tests.hardware import exhaustive_on, only
from tests.marks import exhaustive
from tests.ranks import QUIET, run_ranks
from tests.training.support import ROWS, Manual, Model, Recorder, Stream, loss_of, make_trainer, numbers, weights


def exact():
    return dp.DistPlugStrategy(exact_train=True)


class Logs(Model):
    def training_step(self, batch):
        loss = loss_of(self.net, batch)
        self.log("loss", loss, on_epoch=True)
        self.log("step_number", float(self.global_step + 97))
        return loss


class Tokens(Model):
    """Rows 0 to 4 have no items, and the others from none to three."""

    def training_step(self, batch):
        mask = (batch[:, :3] > 0) & (batch[:, 4:] > 4)
        loss = ((self.net(batch[:, :3]) - batch[:, :3]).square() * mask).sum() / mask.sum()
        self.log("loss", loss, on_epoch=True, batch_size=mask.sum())
        return {"loss": loss, "num_items": mask.sum()}


class Contrastive(Model):
    def training_step(self, batch):
        mine = self.net[0](batch[:, :3]) + self.net(batch[:, :3])
        everyones, offset = dp.gather(mine, sync_grads=True, with_offset=True)
        return F.cross_entropy(mine @ everyones.T, offset + torch.arange(len(mine), device=self.device))


class Spread(Model):
    def training_step(self, batch):
        return self.all_gather(self.net(batch[:, :3]), sync_grads=True).flatten().logsumexp(0)


class Combined(Model):
    def training_step(self, batch):
        return sum(loss_of(self.net, each) for each in batch if each is not None)


def two_loaders(mode):
    return CombinedLoader([DataLoader(ROWS[:28], 7), DataLoader(ROWS[100:114], 7)], mode)


CASES = [
    (Logs, lambda: DataLoader(ROWS[:23], 7), {"gradient_clip_val": 0.5}),
    (Logs, lambda: DataLoader(ROWS[:29], 7), {"accumulate_grad_batches": 2, "val_check_interval": 2}),
    (Logs, lambda: DataLoader(ROWS, batch_sampler=[[5, 1, 9], [7], [2, 3, 4, 8, 0]]), {"max_steps": 5}),
    (Logs, lambda: DataLoader(ROWS[:90], 2, num_workers=1), {"limit_train_batches": 41, "max_epochs": 1}),
    (Tokens, lambda: DataLoader(ROWS[:23], 9), {}),
    (Contrastive, lambda: DataLoader(ROWS[:23], 7), {}),
    (Spread, lambda: DataLoader(ROWS[:23], 7), {}),
    (Manual, lambda: DataLoader(ROWS[:23], 7), {}),
    (Combined, lambda: two_loaders("max_size_cycle"), {}),
    (Combined, lambda: two_loaders("max_size"), {}),
]


def outcome(make_trainer, make_model, make_data, options):
    model, logger = make_model(), Recorder()
    trainer = make_trainer(
        **{"max_epochs": 2, "num_sanity_val_steps": 0, **options}, logger=logger, log_every_n_steps=1
    )
    trainer.fit(model, make_data(), DataLoader(ROWS[:5]))
    assert logger.column("step_number") in ([], list(range(97, 97 + trainer.global_step)))
    logged = {name: torch.tensor(logger.column(name)) for name in ("loss_step", "loss_epoch")}
    return weights(model), logged, trainer.global_step, model.validated_at


def plain(**options):
    return pl.Trainer(**{**QUIET, "accelerator": "cpu", **options})


@pytest.fixture(scope="module")
def on_one_device():
    return run_ranks(1, lambda: [outcome(plain, *case) for case in CASES], backend=None, deadline=240)[0]


@exhaustive_on("sim")
def test_any_rank_count_is_one_device(hardware, on_one_device):
    def check():
        for case, expected in zip(CASES, on_one_device, strict=True):
            ours = outcome(lambda **options: hardware.trainer(exact(), **options), *case)
            assert_close(ours, expected, atol=2e-5, rtol=2e-4, msg=lambda text, case=case: f"{case}: {text}")

    for ranks in (1, 4) if hardware.name == "cpu" else (3,):
        hardware.run(ranks, check, deadline=300)


@only("sim", "cuda")
def test_synced_batch_norm_is_one_devices(hardware):
    def fit(trainer):
        model = Model(nn.BatchNorm1d(4))
        trainer.fit(model, DataLoader(ROWS[:16], 7))
        return weights(model)

    expected = run_ranks(1, lambda: fit(plain(max_epochs=2)), backend=None)
    ours = hardware.run(3, lambda: fit(hardware.trainer(exact(), sync_batchnorm=True, max_epochs=2)))
    assert_close(ours, expected * 3, atol=1e-3, rtol=1e-3)


class Buckets:
    """A batch sampler as people write them: no length, and Python's global random state."""

    def __iter__(self):
        rows = random.sample(range(20), 20)
        return (rows[start : start + 6] for start in range(0, 20, 6))


class Endless:
    def __iter__(self):
        return (int(torch.randint(20, ())) for _ in itertools.count())


class Watches(Model):
    def __init__(self):
        super().__init__()
        self.batches, self.noise = [], []

    def training_step(self, batch):
        self.batches.append(dp.gather(numbers(batch)))
        self.noise.append((torch.rand(()).item(), random.random()))
        return super().training_step(batch)


def test_a_sampler_keeps_its_meaning_and_ranks_draw_their_own_noise():
    data = ROWS[:20]
    loaders = {
        "shuffle": lambda: DataLoader(data, 6, shuffle=True),
        "generator": lambda: DataLoader(data, 6, shuffle=True, generator=torch.Generator().manual_seed(5)),
        "distributed": lambda: DataLoader(data, 6, sampler=DistributedSampler(data)),
        "buckets": lambda: DataLoader(data, batch_sampler=Buckets()),
        "subset": lambda: DataLoader(data, 3, sampler=SubsetRandomSampler(range(10))),
        "weighted": lambda: DataLoader(data, 3, sampler=WeightedRandomSampler([0, 1] * 10, 10, replacement=False)),
        "endless": lambda: DataLoader(data, 6, sampler=Endless()),
    }

    def orders(seed):
        results = {}
        for name, make in loaders.items():
            pl.seed_everything(seed if name == "shuffle" else seed + dist.get_rank(), verbose=False)
            model = Watches()
            trainer = make_trainer(exact(), max_steps=8)
            trainer.fit(model, make())
            results[name] = model.batches
            if name == "shuffle":
                noise = dp.gather([draw for pair in model.noise for draw in pair])
                assert len(set(noise)) == len(noise)
                assert dist.get_world_size() == 1 or len(set(dp.gather([torch.rand(()).item()]))) == 1
                own = [row for batch in trainer.train_dataloader for row in numbers(batch)]
                assert sorted(dp.gather(own)) == list(range(20))
        return results

    one, other_seed = run_ranks(1, lambda: (orders(0), orders(1)))[0]
    assert run_ranks(3, orders, 0)[0] == one
    assert other_seed["shuffle"] != one["shuffle"]
    assert other_seed["generator"] == one["generator"]
    assert [len(batch) for batch in one.pop("endless")] == [6] * 8
    for name, batches in one.items():
        first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:4], batches[4:]))
        expected = {"subset": range(10), "weighted": range(1, 20, 2)}.get(name, range(20))
        assert first != second
        assert sorted(first) == sorted(second) == list(expected)


class Counted:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 33

    def __getitem__(self, index):
        self.loaded.append(index)
        return ROWS[index]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "options"),
    [
        exhaustive(DataLoader, {}),
        (StatefulDataLoader, {"max_steps": 9, "max_epochs": -1}),
        exhaustive(DataLoader, {"accumulate_grad_batches": 2, "val_check_interval": 3}),
    ],
)
def test_a_resume_on_another_rank_count_goes_on_with_the_next_batch(tmp_path, loader, options):
    def fit(seed, checkpoint=None, **more):
        pl.seed_everything(seed, verbose=False)
        data = Counted()
        batches, model = loader(data, 7, shuffle=True), Watches()
        trainer = make_trainer(exact(), **{**options, **more})
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(resumable|exact_train)")
            trainer.fit(model, batches, DataLoader(ROWS[:4]), ckpt_path=checkpoint)
        return weights(model), model.batches, dp.gather(data.loaded), trainer

    def whole():
        savers = [
            ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(tmp_path, "after-{step}", save_top_k=-1),
        ]
        result = fit(0, callbacks=savers)[:2]
        if "max_steps" in options:
            for steps in (3, 5):
                fit(0, max_steps=steps)[-1].save_checkpoint(tmp_path / f"ended-{steps}.ckpt")
        return result

    def resume():
        for path in sorted(tmp_path.glob("*.ckpt")):
            progress = torch.load(path, weights_only=True)["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            done = progress["total"]["ready"]
            ours, batches, loaded, _ = fit(0, path)
            assert batches == all_batches[done:], path.name
            stood_in = [row for batch in batches if len(batch) == 5 for row in batch[:2]]  # too few for three parts
            assert sorted(loaded) == sorted([*(row for batch in batches for row in batch), *stood_in])
            assert_close(ours, expected)

    expected, all_batches = run_ranks(2, whole)[0]
    assert len(list(tmp_path.glob("*.ckpt"))) >= 8
    run_ranks(3, resume, deadline=240)


def test_a_resume_leaves_out_only_the_steps_that_are_proved_to_be_done():
    whole = list(steps_to_run(iter("abcde"), 0, None))
    stored = 3, whole[2][1]
    assert list(steps_to_run(iter("abcde"), 3, stored)) == whole[3:]
    assert list(steps_to_run(iter("abcde"), 2, stored)) == whole[2:]  # the third was fetched, but not finished
    with pytest.warns(match="none are skipped"):
        assert [step for step, _ in steps_to_run(iter("de"), 3, stored)] == ["d", "e"]


def test_a_run_outside_the_promise_is_told(tmp_path):
    class Raw(Model):
        def training_step(self, batch):
            dist.all_gather([torch.empty_like(batch) for _ in range(2)], batch)

    class Deaf(DataLoader):
        def __iter__(self):
            return iter(ROWS[:14].split(7))

    def returning(items):
        model = Model()
        model.training_step = lambda batch: {"loss": loss_of(model.net, batch), **items}
        return model

    def told(model, data, checkpoint=None, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(exact(), max_epochs=1, **options).fit(model, data, ckpt_path=checkpoint)
        return " ".join(str(each.message) for each in caught if "exact_train" in str(each.message))

    def check():
        data, rank = DataLoader(ROWS[:14], 7), dist.get_rank()
        for model, loader, error in (
            (Raw(), data, r"all_gather is of shape \(4, 5\) on rank 0 but of shape \(3, 5\) on rank 1"),
            (returning({"num_items": -rank}), data, "on rank 1, num_items=-1 is not a count"),
            (returning({"num_items": 1} if rank else {}), data, "num_items is missing on rank 0"),
            (Model(), Deaf(ROWS[:14], 7), "does not draw from its `batch_sampler`"),
            (Model(), DataLoader(ROWS[: 8 + rank], 4), "8 samples on rank 0 but 9 samples on rank 1"),
        ):
            with pytest.raises(ValueError, match=error):
                told(model, loader)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        return [
            told(Model(), data, callbacks=saver),
            told(Model(nn.BatchNorm1d(4)), data),
            told(Model(nn.Dropout()), data),
            told(Model(), DataLoader(Stream(ROWS[rank:8:2]), 4)),
            told(Model(), data, use_distributed_sampler=False),
            told(Model(), DataLoader(ROWS[:14], 5), tmp_path / "step=1.ckpt"),
        ]

    fine, *warned = run_ranks(2, check)[0]
    assert not fine
    causes = "'net.1' is a BatchNorm", "dropout", "a stream", "use_distributed_sampler", "other batches"
    assert [cause in text for cause, text in zip(causes, warned, strict=True)] == [True] * 5


def test_the_order_takes_one_index_for_each_sample_and_only_on_rank_0():
    count = 400_000

    def peak_of(action):
        tracemalloc.start()
        try:
            action()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def measure():
        def fit(rows):
            make_trainer(exact(), max_steps=50).fit(Model(), DataLoader(ROWS[:1].expand(rows, -1), 8, shuffle=True))

        fit(1000)  # imports and caches
        ours = peak_of(lambda: fit(count)) - peak_of(lambda: fit(1000))
        return ours / peak_of(lambda: torch.randperm(count).tolist())

    first, second = run_ranks(2, measure)
    assert 0.9 < first < 1.1
    assert second < 0.1


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 9))
def test_parts_hold_each_sample_once_and_in_order(sizes, ranks):
    batches = [list(range(size)) for size in sizes]
    parts = [[runs[0] for runs in loads] for rank, (cut, loads) in enumerate(Cutter(ranks)(sizes)) if rank < cut.ranks]
    assert len(parts) == min(ranks, *sizes)
    for batch, runs in zip(batches, zip(*parts, strict=True), strict=True):
        assert [row for run in runs for row in run] == batch
        assert 0 < len(runs[-1]) <= len(runs[0]) <= len(runs[-1]) + 1


def test_moco_with_a_shuffle_and_a_bank_from_the_training_loader():
    def check():
        torch.manual_seed(0)
        model = MoCo(nn.Sequential(nn.Unflatten(1, (1, 5)), nn.BatchNorm1d(1), nn.Flatten()), width=5, queue_size=40)
        before = model.queue.clone()
        trainer = make_trainer(exact(), callbacks=dp.BatchShuffle("encoder_k"), max_epochs=1)
        trainer.fit(model, DataLoader([(row, row) for row in ROWS[:9]], 7))  # rank 2 stands in for the last batch
        assert sorted(
            dp.gather([row for views in dp.shard(trainer.train_dataloader) for row in numbers(views[0])])
        ) == [*range(9)]
        return torch.equal(model.queue[9:], before[:31])

    assert run_ranks(3, check)[:2] == [True, True]


def test_the_modules_all_gather_gives_one_devices_gradients_through_einsum(hardware):
    class Contrastive(Model):
        def training_step(self, batch):
            own = self.net[0](batch[:, :3])
            everyone = self.all_gather(own, sync_grads=True).reshape(-1, 4)
            return torch.einsum("id,jd->ij", own, everyone).logsumexp(1).mean() + loss_of(self.net, batch)

    def fit(trainer):
        trainer.fit(model := Contrastive(), DataLoader(ROWS[:24], 8))
        return weights(model)

    oracle = fit(pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET))
    for found in hardware.run(2, lambda: fit(hardware.trainer(exact(), max_epochs=2))):
        torch.testing.assert_close(found, oracle)
