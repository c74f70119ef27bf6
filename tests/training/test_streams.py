"""A stream that every rank reads whole trains on each sample once."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import lightning_distplug as dp
from tests.marks import exhaustive
from tests.ranks import run_ranks
from tests.training.support import ROWS, Model, Stream, by_hand, make_trainer, numbers, weights


class Sees(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch):
        batch = batch["only"] if isinstance(batch, dict) else batch
        self.seen += dp.gather(numbers(batch))
        random.sample(range(9), 1 + self.global_rank)  # the ranks' random states part
        return super().training_step(batch)


class Buffered(IterableDataset):
    """Draws from the global state as it goes, as a shuffle buffer does."""

    def __iter__(self):
        left = list(range(21))
        while left:
            yield ROWS[left.pop(random.randrange(len(left)))]


def fit(loader, max_epochs=1, **strategy):
    random.seed(0)
    make_trainer(dp.DistPlugStrategy(**strategy), max_epochs=max_epochs).fit(model := Sees(), loader)
    return model


@pytest.mark.parametrize("ranks", [exhaustive(2), 3])
def test_each_sample_is_trained_on_once_unless_the_split_is_turned_off(ranks):
    def check():
        for options in ({}, {"shard_streams": True}, {"exact_train": True}):
            for loader in (DataLoader(Stream(ROWS[:21]), 4), DataLoader(Buffered(), 4), Stream(ROWS[:21].split(4))):
                assert sorted(fit(loader, 2, **options).seen) == sorted([*range(21)] * 2), options
        assert sorted(fit(DataLoader(Stream(ROWS[:8]), 4), shard_streams=False).seen) == sorted([*range(8)] * ranks)
        assert sorted(fit({"only": DataLoader(Stream(ROWS[:25]), 4)}).seen) == list(range(25))
        own = DataLoader(Stream(ROWS[dist.get_rank() : 21 : ranks]), 4)
        assert sorted(fit(own).seen) == list(range(21))
        assert_close(weights(fit(DataLoader(Stream(ROWS[:21]), 4), 2, exact_train=True)), by_hand([21]))

    run_ranks(ranks, check)


def test_a_count_of_steps_is_no_stream_of_samples():
    class Simulates(Model):
        def training_step(self, batch):
            return super().training_step(ROWS[2 * batch + self.global_rank :][:4])

    def steps(**options):
        (trainer := make_trainer(dp.DistPlugStrategy(**options), max_epochs=1)).fit(Simulates(), range(6))
        return trainer.global_step

    assert run_ranks(2, lambda: (steps(), steps(shard_streams=True))) == [(6, 3)] * 2


def test_streams_that_start_alike_and_then_part_are_an_error_on_every_rank():
    def check():
        rows = torch.cat([ROWS[:8], ROWS[8 + dist.get_rank() : 40 : 2]])
        with pytest.raises(dp.CollectiveError, match=r"rank 1 got other data.*shard_streams=False"):
            fit(DataLoader(Stream(rows), 4))
        assert set(fit(DataLoader(Stream(rows), 4), shard_streams=False).seen) == set(range(40))

    run_ranks(2, check)
