"""`shard_streams`, `exact_predict` and `shard`."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import lightning_distplug as dp
from tests.evaluation.scoring import (
    Regressor,
    Samples,
    Scorer,
    Stream,
    evaluate,
    loader,
    make_trainer,
    seen,
    warnings_given,
)
from tests.ranks import run_ranks


class Unsplit(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(Samples(self.count))


def test_a_stream_that_every_rank_reads_whole_counts_once_or_is_sharded():
    def streams():
        return [DataLoader(Unsplit(23), 4), (batch for batch in loader(3)), DataLoader(Stream(5, 0, 2), 2)]

    def run():
        with warnings_given() as unsharded:
            whole = evaluate(streams)
        assert len(seen([whole])) >= 23 + 3
        with warnings_given() as sharded:
            result = evaluate(streams, strategy=dp.DistPlugStrategy(shard_streams=True))
        return result, (whole["metrics"], unsharded), sharded

    results, oracle = run_ranks(3, run), evaluate(streams)
    assert sorted(seen([each for each, _, _ in results])) == seen([oracle])
    assert [each["metrics"] for each, _, _ in results] == [pytest.approx(oracle["metrics"], abs=1e-5)] * 3
    # The generator is no DataLoader, so it counts on every rank, as under stock DDP.
    as_stock = {**oracle["metrics"], "sum/dataloader_idx_1": 3 * oracle["metrics"]["sum/dataloader_idx_1"]}
    assert [scores for _, (scores, _), _ in results] == [pytest.approx(as_stock, abs=1e-5)] * 3
    assert ["'sum/dataloader_idx_1' adds up" in each for each in results[0][1][1]] == [True]
    (left_alone,) = results[0][2]
    assert "loader 2 as it is" in left_alone


def test_exact_predict_gives_one_devices_list_numbers_and_files(hardware):
    class Numbered(pl.LightningModule):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            return {"id": batch["id"], "number": batch_idx}

    class Writer(BasePredictionWriter):
        def __init__(self):
            super().__init__("batch_and_epoch")
            self.files = {}

        def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
            self.files[dataloader_idx, batch_idx] = prediction["id"].tolist()

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.whole = [len(each) for each in predictions], indices

    def predict(trainer):
        predictions = trainer.predict(Numbered(), [loader(13), loader(3), DataLoader(Unsplit(9), 2)])
        plain = [[(batch["id"].tolist(), batch["number"]) for batch in each] for each in predictions]
        (writer,) = [each for each in trainer.callbacks if isinstance(each, Writer)]
        return plain, writer.whole, writer.files

    def run():
        strategy = dp.DistPlugStrategy(exact_predict=True, shard_streams=True)
        return predict(hardware.trainer(strategy, callbacks=[Writer()]))

    runs, (*oracle, files) = hardware.run(3, run), predict(make_trainer(callbacks=[Writer()]))
    assert [list(each[:2]) for each in runs] == [oracle] * 3
    assert sorted(item for each in runs for item in each[2].items()) == sorted(files.items())


@pytest.mark.parametrize("exact_train", [False, True])
def test_a_bank_from_the_training_loader_holds_each_sample_once(exact_train):
    class Banking(Regressor):
        def on_train_epoch_end(self):
            ids = [batch["id"] for batch in dp.shard(self.trainer.train_dataloader)]
            self.bank = dp.gather(torch.cat(ids)).tolist()

    def run():
        model, strategy = Banking(), dp.DistPlugStrategy(exact_train=exact_train)
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.01)
        make_trainer(strategy, max_epochs=1).fit(model, loader(200, 16, shuffle=True, drop_last=True))
        return model.bank

    first, *others = run_ranks(3, run)
    assert sorted(first) == list(range(200))
    assert others == [first] * 2


def test_shard_without_a_trainer():
    def run():
        def ids(data, group=None):
            return dp.gather([each for batch in dp.shard(data, group) for each in batch["id"].tolist()], group=group)

        torch.manual_seed(dist.get_rank())
        pair = dist.new_group([1, 2])
        assert ids(loader(11)) == list(range(11))
        assert ids(loader(2)) == [0, 1]
        assert sorted(ids(loader(11, sampler=WeightedRandomSampler([1.0] * 11, 11, False)))) == list(range(11))
        assert sorted(ids(DataLoader(Unsplit(11), 2))) == list(range(11))
        assert dist.get_rank() == 0 or ids(loader(7), pair) == list(range(7))
        with pytest.raises(dp.CollectiveError, match="5 samples on rank 0 but"):
            dp.shard(loader(5 + dist.get_rank()))

    run_ranks(3, run)


def test_batch_samplers_keep_their_attributes_and_random_ones_their_draws():
    class Reading(Scorer):
        def on_validation_start(self):
            sampler = self.trainer.val_dataloaders[0].batch_sampler
            own = len(range(self.global_rank, 9, self.trainer.world_size))
            assert (sampler.batch_size, sampler.drop_last, len(sampler.sampler)) == (4, False, own)

    def three_runs():
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1)
        model, data = (
            Reading(),
            [
                loader(9),
                loader(14, shuffle=True, drop_last=True),
                loader(11, shuffle=True, drop_last=True, generator=own),
            ],
        )
        runs = []
        for _ in range(3):
            make_trainer().validate(model, data, verbose=False)
            runs.append({"batches": model.batches})
            model.batches = []
        return runs

    ours = [sorted(seen(each)) for each in zip(*run_ranks(2, three_runs), strict=True)]
    assert ours == [sorted(seen([run])) for run in three_runs()]
