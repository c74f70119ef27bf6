"""Augmentation in loader workers goes on after a resume as in the unbroken run, and never repeats its draws."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_distplug as dp
from lightning_distplug.training.feeding.worker_draws import WorkerStates
from lightning_distplug.training.resume.checkpoint import KEY
from tests.marks import exhaustive
from tests.ranks import run_ranks
from tests.training.support import Model, loss_of, make_trainer
from tests.training.test_resume import SavesEverywhere
from tests.training.test_resume_cases import each_step, fails_at, fit


class Augmented:
    def __init__(self, has_own_generator=True):
        self.generator = np.random.default_rng(0) if has_own_generator else None

    def __len__(self):
        return 10

    def __getitem__(self, index):
        own = np.random.rand() if self.generator is None else self.generator.random()
        return torch.tensor([torch.rand(()), random.random(), np.random.rand(), own, index / 10], dtype=torch.float32)


def seed_dataset(worker):
    get_worker_info().dataset.dataset.generator = np.random.default_rng([get_worker_info().seed, dist.get_rank()])


def augmented(kind=DataLoader, workers=3, **options):
    return kind(Subset(Augmented(), range(10)), 1, True, num_workers=workers, worker_init_fn=seed_dataset, **options)


class Collects(Model):
    def __init__(self):
        super().__init__()
        self.rows = []

    def training_step(self, batch):
        self.rows += batch.tolist()
        return loss_of(self.net, batch)


def rows_of(data, resume=None, strategy="distplug", **options):
    fit(model := Collects(), data, resume, strategy, **{"max_epochs": 2, **options})
    return model.rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_data", "exact"),
    [
        (lambda: augmented(workers=2), False),
        (lambda: augmented(persistent_workers=True), False),
        (lambda: DataLoader(Augmented(has_own_generator=False), 2, True, num_workers=2), True),
        exhaustive(lambda: augmented(workers=1, persistent_workers=True), False),
        exhaustive(lambda: augmented(StatefulDataLoader, 2, generator=torch.Generator()), False),
        exhaustive(lambda: DataLoader(Augmented(False), 2, True, num_workers=2, persistent_workers=True), True),
    ],
)
def test_every_checkpoint_resumes_with_the_unbroken_runs_draws(tmp_path, make_data, exact):
    def run(resume=None, **options):
        return rows_of(make_data(), resume, dp.DistPlugStrategy(exact_train=exact), **options)

    def check():
        whole = run(callbacks=(saver := SavesEverywhere(tmp_path)))
        assert len({row[3] for row in dp.gather(whole)}) == 20
        assert exact or whole == rows_of(make_data(), strategy="ddp")
        for path in saver.saved:
            step = int(path.stem.split()[-1])
            assert run(path) == whole[step:], path.name

    run_ranks(2, check, deadline=300)


@pytest.mark.parametrize("persistent", [exhaustive(False), True])
def test_a_resumed_run_can_be_resumed_also_after_an_exception(tmp_path, persistent):
    def run(resume=None, **options):
        return rows_of(augmented(persistent_workers=persistent), resume, accumulate_grad_batches=2, **options)

    def check():
        whole = run(callbacks=each_step(tmp_path))
        with pytest.raises(KeyError):
            run(tmp_path / "step=2.ckpt", callbacks=[fails_at(7), OnExceptionCheckpoint(tmp_path)])
        assert run(tmp_path / "on_exception.ckpt") == whole[14:]

    run_ranks(1, check)


def test_workers_that_dropped_batches_at_a_limit_go_on_in_the_next_epoch(tmp_path):
    def run(resume=None, **options):
        return rows_of(augmented(workers=2, persistent_workers=True), resume, limit_train_batches=3, **options)

    def check():
        whole = run(callbacks=each_step(tmp_path))
        for step in (2, 3, 4):
            assert run(tmp_path / f"step={step}.ckpt") == whole[step:]

    run_ranks(1, check)


def test_the_user_sees_plain_batches_and_the_loaders_own_functions():
    def check():
        data = augmented(workers=1, persistent_workers=True)
        own = data.collate_fn, data.worker_init_fn
        make_trainer("distplug", max_epochs=1, use_distributed_sampler=False).fit(Collects(), data)
        assert (data.collate_fn, data.worker_init_fn) == own
        assert [batch.shape for batch in data] == [(1, 5)] * 10

    run_ranks(1, check)


def test_a_look_at_a_persistent_loader_before_the_fit_loses_no_samples_and_repeats_no_draws(tmp_path):
    def run(resume=None, **options):
        torch.manual_seed(0)
        next(iter(data := augmented(workers=2, persistent_workers=True)))
        return torch.tensor(rows_of(data, resume, max_epochs=1, use_distributed_sampler=False, **options))

    def check():
        whole = run(callbacks=each_step(tmp_path))
        resumed = run(tmp_path / "step=4.ckpt")
        assert_close(resumed[:, 4], whole[4:, 4])
        assert not set(resumed[:, 0].tolist()) & set(whole[:4, 0].tolist())

    run_ranks(1, check)


class Hidden:
    """Its generator is out of our sight, and is seeded on first use, as in some augmentation libraries."""

    def __init__(self):
        self.inside = []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.inside = self.inside or [random.Random(torch.initial_seed())]
        return torch.tensor([torch.rand(()), self.inside[0].random(), get_worker_info().seed % 9973 / 1e4, 0, index])


class HiddenWithState(Hidden):
    def state_dict(self):
        return {"version": 1}

    def load_state_dict(self, state):
        pass


def test_draws_that_cannot_be_restored_are_new(tmp_path):
    loaders = [
        (2, lambda: DataLoader(Hidden(), 1, True, num_workers=1)),
        (8, lambda: DataLoader(Hidden(), 1, True, num_workers=1, persistent_workers=True, generator=torch.Generator())),
        (2, lambda: StatefulDataLoader(HiddenWithState(), 1, True, num_workers=1)),
    ]

    def check():
        for number, (step, make_data) in enumerate(loaders):
            folder, options = tmp_path / str(number), {"max_epochs": 1 + step // 6}
            whole = torch.tensor(rows_of(make_data(), callbacks=each_step(folder), **options))
            resumed = torch.tensor(rows_of(make_data(), folder / f"step={step}.ckpt", **options))
            assert_close(resumed[:, 4], whole[step:, 4])
            assert not set(resumed[:, :3].flatten().tolist()) & set(whole[:step, :3].flatten().tolist())

    run_ranks(1, check)


def test_other_workers_another_seed_and_an_older_checkpoint_get_new_draws(tmp_path):
    def check():
        whole = rows_of(augmented(), callbacks=each_step(tmp_path), max_epochs=1)
        checkpoint = torch.load(path := tmp_path / "step=4.ckpt", weights_only=True)
        (position,) = checkpoint[KEY]["place"]["ranks"][0]["positions"]
        del position["worker_states"], position["worker_batches"], position["worker_keys"]
        del checkpoint[KEY]["place"]["changed_after_stop"]
        checkpoint[KEY]["version"] = 3
        torch.save(checkpoint, older := tmp_path / "older.ckpt")
        for data, resume, seed in [(augmented(workers=2), path, 0), (augmented(), path, 1), (augmented(), older, 0)]:
            rows = rows_of(data, resume, seed=seed, max_epochs=1)
            assert len(rows) == 6 and not {row[0] for row in rows} & {row[0] for row in whole}

    run_ranks(1, check)


def test_workers_report_no_random_states_without_exact_resume():
    def reports(exact_resume):
        with mock.patch.object(WorkerStates, "arrived", autospec=True, side_effect=WorkerStates.arrived) as arrived:
            rows = rows_of(augmented(workers=1), strategy=dp.DistPlugStrategy(exact_resume=exact_resume), max_epochs=1)
        return arrived.call_count, len(rows)

    assert run_ranks(1, lambda: (reports(True), reports(False))) == [((10, 10), (0, 10))]
