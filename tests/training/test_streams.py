"""Training on streams: when they are split, when their epochs end, and what a rank holds and lends."""

import random
import tracemalloc
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import lightning_distplug as dp
from benchmarks.feeding_at_scale import CountedStream, batches_alive
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.lockstep.lending import lend
from tests.marks import exhaustive
from tests.ranks import QUIET, run_ranks
from tests.training.support import ROWS, Model, Recorder, Stream, by_hand, make_trainer, numbers, own_loader, weights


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


class Sized(Stream):
    """Gives the length of the whole data set, even if it yields only a share of it."""

    def __init__(self, rows, length):
        self.rows, self.length = rows, length

    def __len__(self):
        return self.length

    def __iter__(self):
        yield from self.rows


def one_device(**options):
    return pl.Trainer(**{**QUIET, "accelerator": "cpu", "num_sanity_val_steps": 0, "max_epochs": 2, **options})


def fit(loader, max_epochs=1, **strategy):
    random.seed(0)
    make_trainer(dp.DistPlugStrategy(**strategy), max_epochs=max_epochs).fit(model := Sees(), loader)
    return model


@pytest.mark.parametrize("ranks", [exhaustive(2), 3])
def test_a_split_stream_trains_on_each_sample_once(ranks):
    def check():
        for options in ({"shard_streams": True}, {"exact_train": True, "shard_streams": True}):
            for loader in (DataLoader(Stream(ROWS[:21]), 4), DataLoader(Buffered(), 4), Stream(ROWS[:21].split(4))):
                assert sorted(fit(loader, 2, **options).seen) == sorted([*range(21)] * 2), options
        assert sorted(fit(DataLoader(Stream(ROWS[:8]), 4), shard_streams=False).seen) == sorted([*range(8)] * ranks)
        assert sorted(fit({"only": DataLoader(Stream(ROWS[:25]), 4)}, shard_streams=True).seen) == list(range(25))
        own = DataLoader(Stream(ROWS[dist.get_rank() : 21 : ranks]), 4)
        assert sorted(fit(own).seen) == sorted(fit(own, shard_streams=True).seen) == list(range(21))
        assert_close(weights(fit(DataLoader(Stream(ROWS[:21]), 4), 2, exact_train=True)), by_hand([21]))

    run_ranks(ranks, check)


def test_a_stream_that_every_rank_reads_whole_is_never_split_unasked():
    class TakesItsRows(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[self.global_rank :: 2]

    class TakesIterator(Model):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    def run(strategy):
        model = TakesItsRows()
        make_trainer(strategy, val_check_interval=8).fit(model, stream, DataLoader(ROWS[:2]))
        return weights(model), model.validated_at

    def check():
        question = r"same first batch.*shard_streams=True.*shard_streams=False"
        own = DataLoader(Stream(ROWS[dist.get_rank() : 16 : 2]), 4)
        for loader, options in (
            (stream, {}),
            (DataLoader(Sized(ROWS[:8], 8), 4), {}),
            ({"own": own, "whole": stream}, {}),
            (DataLoader(Stream(ROWS[:8].split(4)), None), {"exact_train": True}),  # its batches cannot be cut
        ):
            trainer = make_trainer(dp.DistPlugStrategy(**options))
            with pytest.raises(dp.CollectiveError, match=question):
                trainer.fit(Model(), loader)
            assert trainer.global_step == 0
        with pytest.raises(dp.CollectiveError, match=question):
            make_trainer().fit(TakesIterator(), stream)
        assert_close(run(dp.DistPlugStrategy(shard_streams=False)), stock := run("ddp"), atol=0, rtol=0)
        assert stock[1] == [8, 18]
        assert sorted(fit(Stream(ROWS[:8].split(4))).seen) == sorted([*range(8)] * 2)  # no DataLoader, so as stock

    stream = DataLoader(Stream(ROWS[:40]), 4)
    run_ranks(2, check)


def test_a_stream_is_not_read_before_the_hooks_have_set_it_up():
    class SetsUp(Model):
        def train_dataloader(self):
            self.stream = Sized(ROWS[100:112], 12)
            return DataLoader(self.stream, 4)

        def on_train_epoch_start(self):
            self.stream.rows = self.rows[12 * self.current_epoch :][:12]

    def run(trainer, rows):
        model = SetsUp()
        model.rows = rows
        trainer.fit(model)
        return weights(model)

    def check():
        own = ROWS[dist.get_rank() :: 2]
        stock = run(make_trainer("ddp"), own)
        assert_close(run(make_trainer(), own), stock)
        assert_close(run(make_trainer("distplug_exact"), own), stock)  # it shards itself, and is left alone
        for reloads in (0, 1):
            assert_close(run(make_trainer("distplug_exact", reload_dataloaders_every_n_epochs=reloads), ROWS), expected)

    expected = run(one_device(), ROWS)
    run_ranks(2, check)


def test_a_checkpoint_of_a_split_stream_goes_on_splitting(tmp_path):
    def run(strategy, checkpoint=None, **options):
        trainer = make_trainer(strategy, reload_dataloaders_every_n_epochs=1, **options)
        trainer.fit(model := Sees(), DataLoader(Stream(ROWS[:24]), 4), ckpt_path=checkpoint)
        return trainer, model.seen

    def check():
        trainer, first = run(dp.DistPlugStrategy(shard_streams=True), max_steps=1)
        trainer.save_checkpoint(tmp_path / "split.ckpt")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert first + run("distplug", tmp_path / "split.ckpt")[1] == [*range(24)] * 2
        return any("shard_streams=True" in str(each.message) for each in caught)

    assert run_ranks(2, check)[0]


def test_a_second_stage_with_a_stream_is_asked_and_split(tmp_path):
    def check():
        (first := make_trainer(max_epochs=1)).fit(Model(), DataLoader(ROWS[:8], 4))
        first.save_checkpoint(path := tmp_path / "first.ckpt")
        stream = DataLoader(Stream(ROWS[:24]), 4)
        with pytest.raises(dp.CollectiveError, match="same first batch"):
            make_trainer().fit(Model(), stream, ckpt_path=path)
        for strategy in (dp.DistPlugStrategy(shard_streams=True), "distplug_exact"):
            make_trainer(strategy).fit(model := Sees(), stream, ckpt_path=path)
            assert model.seen == list(range(24))

    run_ranks(2, check)


class ByEpochs(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def test_a_stream_that_shards_itself_but_gives_its_whole_length_ends_its_epochs(tmp_path):
    def run(make, rows, batch_size, checkpoint=None, **options):
        model, logger = ByEpochs(), Recorder()
        trainer = make(logger=logger, **options)
        trainer.fit(model, DataLoader(Sized(rows, 24), batch_size), DataLoader(ROWS[:2]), ckpt_path=checkpoint)
        return weights(model), model.validated_at, logger.steps, torch.tensor(logger.column("val"))

    def check():
        own = ROWS[dist.get_rank() : 24 : 2]
        best = pl.callbacks.ModelCheckpoint(tmp_path, "best-{step}", monitor="val", save_top_k=-1)
        periodic = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        assert_close(run(make_trainer, own, 4, callbacks=[best, periodic]), expected)
        for name in ("best-step=3", "step=3"):
            resumed = run(make_trainer, own, 4, tmp_path / f"{name}.ckpt")
            assert_close(resumed[0], expected[0])
            assert resumed[1] == ([3, 6] if name == "step=3" else [6])
        for options, steps in (
            ({"check_val_every_n_epoch": 2}, [6]),
            ({"val_check_interval": 0.5}, [3, 6]),
            ({"val_check_interval": 0.34}, [2, 3, 5, 6]),
            ({"val_check_interval": 2}, [2, 5]),
            ({"max_steps": 2}, []),
        ):
            assert run(make_trainer, own, 4, **options)[1] == steps, options
        assert run(make_trainer, ROWS[:20].split([12, 8])[dist.get_rank()], 4)[1] == [3, 6]

    expected = run(one_device, ROWS[:24], 8)
    assert expected[1] == [3, 6]
    run_ranks(2, check)


def test_a_stream_with_no_batch_just_ends_the_epoch():
    def run(trainer, rows, **options):
        trainer.fit(Model(), DataLoader(Stream(rows), 4, **options))
        return trainer.global_step, trainer.current_epoch

    def check():
        for rows, options in ((ROWS[:0], {}), (ROWS[:3], {"drop_last": True})):
            strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=2)
            assert run(make_trainer(strategy), rows, **options) == expected

    expected = run(one_device(), ROWS[:0])
    run_ranks(2, check)


@pytest.mark.parametrize("ranks", [4, exhaustive(8)])
def test_a_split_stream_keeps_few_batches_alive(ranks):
    def check():
        stream = CountedStream(5 * ranks + 1)
        make_trainer(dp.DistPlugStrategy(shard_streams=True), max_epochs=1).fit(Model(), stream)
        return stream.most_alive

    assert max(run_ranks(ranks, check)) <= 7
    assert batches_alive(1024) == batches_alive(8) <= 7


class NotesStandIns(Model):
    """Changes its batch in place, as a step may."""

    def __init__(self, *middle, gathers=False):
        super().__init__(*middle)
        self.gathers, self.borrowed = gathers, []

    def training_step(self, batch):
        if self.gathers:
            self.all_gather(batch)
        if dp.is_stand_in(self.trainer):
            self.borrowed.append(numbers(batch)[0])
        batch[:, 4] += 1000
        return super().training_step(batch)


def test_a_rank_borrows_once_unless_a_collective_or_its_buffers_need_each_steps_batch():
    def borrowed(sizes, model):
        make_trainer(use_distributed_sampler=False, max_epochs=1).fit(model, own_loader(sizes))
        return model.borrowed

    def check():
        plain = NotesStandIns()
        once = borrowed([4, 16, 4], plain)
        assert_close(weights(plain), by_hand([4, 16, 4], epochs=1))
        with_buffers = borrowed([4, 16, 4], NotesStandIns(torch.nn.BatchNorm1d(4)))
        return once, with_buffers, borrowed([4, 16, 4], NotesStandIns(gathers=True))

    same, each_steps = [8, 8, 8], [8, 12, 16]
    assert run_ranks(3, check) == [(same, each_steps, each_steps), ([], [], []), (same, same, each_steps)]


def test_a_lender_holds_one_copy_for_all_its_borrowers():
    def check():
        batch = bytes([dist.get_rank()]) * 4_000_000
        tracemalloc.start()
        borrowed = lend(Channel(), batch, lenders=[1], borrowers=[0, 2, 3])
        copies = tracemalloc.get_traced_memory()[1] / len(batch)
        assert borrowed == bytes([1]) * len(batch)
        return copies

    assert run_ranks(4, check)[1] < 1.5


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
            fit(DataLoader(Stream(rows), 4), shard_streams=True)
        assert set(fit(DataLoader(Stream(rows), 4), shard_streams=False).seen) == set(range(40))

    run_ranks(2, check)
