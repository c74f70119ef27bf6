"""`balance=True` moves micro-batches to the faster ranks, and the model stays one device's."""

import random
import time
import warnings

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.data.cuts import Cutter
from lightning_distplug.training.pace.speeds import OwnSpeed, seconds_to_deal_by
from tests.marks import exhaustive
from tests.ranks import run_ranks
from tests.training.support import ROWS, Model, Stream, make_trainer, weights


def pieces_by_rank(cutter, samples, lengths=None):
    cuts = cutter([samples], lengths)[: cutter([samples], lengths)[0][0].ranks]
    return [dict(zip(cut.places, map(list, runs), strict=True)) for cut, (runs,) in cuts]


@pytest.mark.parametrize(
    ("seconds", "counts"),
    [([3, 1], [4, 12]), ([1, 3], [12, 4]), ([1, 1.15], [8, 8]), ([100, 1], [1, 15]), ([1, 2, 2], [8, 4, 4])],
)
def test_the_shares_follow_the_speeds(seconds, counts):
    assert list(map(len, pieces_by_rank(Cutter(len(seconds), 2, seconds=seconds), 32))) == counts


@given(
    st.lists(st.floats(0.1, 10), min_size=1, max_size=6),
    st.lists(st.integers(1, 50), min_size=1, max_size=40),
    st.integers(1, 5),
    st.booleans(),
)
def test_speeds_move_micro_batches_but_change_none_and_never_slow_a_step(seconds, lengths, size, has_lengths):
    arguments = len(lengths), np.array(lengths, float) if has_lengths else None
    cutters = Cutter(len(seconds), size), Cutter(len(seconds), size, seconds=seconds)
    even, balanced = (pieces_by_rank(each, *arguments) for each in cutters)
    assert sorted(item for own in balanced for item in own.items()) == sorted(
        item for own in even for item in own.items()
    )
    assert len(balanced) == len(even)
    assert all(balanced)
    assert next(iter(balanced[0])) == 0  # the one that moves BatchNorm's running statistics
    before, after = (
        max(cut.work * each for (cut, _), each in zip(cutter([arguments[0]], arguments[1]), seconds, strict=True))
        for cutter in cutters
    )
    assert after <= before


def test_noise_rarely_moves_work_and_a_change_of_speed_soon_does():
    draw, ranks, moved = random.Random(0), [OwnSpeed(), OwnSpeed()], []
    for step in range(1015):
        for rank, speed in enumerate(ranks):
            speed.add(draw.uniform(1, 2) * (3 if rank and step >= 1000 else 1))
        if step >= 15:
            moved.append(seconds_to_deal_by([each.quartiles() for each in ranks]))
    assert sum(each is not None for each in moved[:-15]) < 10
    assert all(slow > 1.5 * fast for fast, slow in moved[-4:])


class Uneven(Model):
    """One rank sleeps in each micro-batch: rank 0 in the first 20 steps, and rank 1 from then on."""

    def __init__(self, seconds):
        super().__init__(nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.double()
        self.seconds, self.pieces = seconds, {}

    def training_step(self, batch):
        time.sleep(self.seconds * (self.global_rank == (self.global_step >= 20)))
        self.pieces[self.global_step] = self.pieces.get(self.global_step, 0) + 1
        return super().training_step(batch)


class Augmented:
    def __len__(self):
        return 24 * 30 - 5

    def __getitem__(self, index):
        return ROWS[index % 200].double() + torch.rand(5, dtype=torch.double)


@pytest.mark.slow
@pytest.mark.parametrize(("has_lengths", "workers"), [(True, 1), exhaustive(False, 0)])
def test_the_work_follows_a_change_of_speed_and_the_weights_are_one_devices(tmp_path, has_lengths, workers):
    def fit(seconds, balance, checkpoint=None, callbacks=()):
        pl.seed_everything(0, verbose=False)
        loader = DataLoader(Augmented(), 24, shuffle=True, num_workers=workers)
        if has_lengths:
            loader = dp.with_lengths(loader, [5 + index % 3 for index in range(len(loader.dataset))])
        strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=4, balance=balance)
        trainer = make_trainer(strategy, max_steps=50, callbacks=list(callbacks))
        trainer.fit(model := Uneven(seconds), loader, ckpt_path=checkpoint)
        return weights(model), model.pieces

    def check():
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=38, save_top_k=-1)
        found, pieces = fit(0.06, True, callbacks=[saver])
        resumed, _ = fit(0, True, tmp_path / "step=38.ckpt")
        return [found, resumed], [pieces[step] for step in (0, 19, 49)]

    ((expected, _),) = run_ranks(1, fit, 0, False)
    (found, first), (_, second) = run_ranks(2, check, deadline=180)
    assert_close(found, [expected] * 2)  # as under stock DDP, the running statistics that count are rank 0's
    assert first[0] == second[0] == 3
    assert first[1] < second[1]
    assert first[2] > second[2]


def test_it_is_refused_by_name_where_it_cannot_work():
    def fit(loader, **options):
        strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=2, balance=True, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(strategy, max_epochs=1).fit(Model(), loader)
        return sum("balance=True has nothing to move" in str(each.message) for each in caught)

    def check():
        plain = DataLoader(ROWS[:16], 8)
        for loader, options, reason in (
            (DataLoader(Stream(ROWS[:16]), 8), {}, "stream"),
            (plain, {"micro_batch_modules": ["net"]}, "micro_batch_modules"),
            (plain, {"optimizations": "localsgd"}, "localsgd"),
            (plain, {"optimizations": "dgc"}, "dgc"),
        ):
            with pytest.raises(dp.CollectiveError, match=f"balance=True cannot.*{reason}"):
                fit(loader, **options)
        return fit(DataLoader(ROWS[:18], 8)), fit(DataLoader(ROWS[:16], 4))

    assert run_ranks(2, check)[0] == (0, 1)
