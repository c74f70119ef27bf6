"""Code that counts on stock DDP's batches, on 2 ranks, with the value that is right."""

import itertools

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler, Subset
from torchmetrics.functional.classification import multiclass_f1_score

import lightning_distplug as dp
from tests.evaluation.scoring import make_trainer, numbers, warnings_given
from tests.ranks import run_ranks


class Keeping(pl.LightningModule):
    """Logs `at_the_end(self, rows)` of the rows that `in_step` has let through."""

    def __init__(self, at_the_end, in_step=lambda module, batch: batch):
        super().__init__()
        self.at_the_end, self.in_step, self.kept = at_the_end, in_step, []

    def validation_step(self, batch):
        self.kept.append(self.in_step(self, batch))

    def on_validation_epoch_end(self):
        self.log("score", self.at_the_end(self, torch.cat(self.kept)), sync_dist=True)


def score(model, count=12, strategy="distplug"):
    trainer = make_trainer(strategy)
    return trainer.validate(model, DataLoader(torch.arange(float(count)), 4), verbose=False)[0]["score"]


def all_rows(rows):
    dist.all_gather(parts := [torch.empty_like(rows) for _ in range(2)], rows)
    return parts


def test_scores_at_the_epochs_end():
    def reduced(module, rows):
        dist.all_reduce(mean := rows.mean())
        return mean / 2

    def macro_f1(module, rows):
        labels = (rows >= 8).long()
        return multiclass_f1_score(labels, labels, 2, average=None).mean()

    def interleaved(module, rows):
        return float(torch.stack(all_rows(rows), 1).flatten().tolist() == list(range(12)))

    def by_the_sampler(module, rows):
        return rows.sum() / len(module.trainer.val_dataloaders.sampler)

    def check():
        assert score(Keeping(reduced)) == 5.5
        assert score(Keeping(lambda module, rows: torch.cat(all_rows(rows)).mean())) == 5.5
        assert score(Keeping(macro_f1), 16) == 1
        assert score(Keeping(interleaved)) == 1
        assert (score(Keeping(by_the_sampler)), score(Keeping(by_the_sampler), 11)) == (5.5, 5)
        with pytest.raises(dp.CollectiveError, match=r"\(6,\) float32 on rank 0 but .*\(5,\).*exact_eval=False"):
            score(Keeping(interleaved), 11)

    run_ranks(2, check)


class Ids(pl.LightningModule):
    def predict_step(self, batch):
        return batch


def test_predict_with_a_batch_sampler_returns_what_stock_returns():
    class Subclass(BatchSampler):
        pass

    def predicted(strategy):
        results = []
        for kind, count, drop_last in itertools.product((BatchSampler, Subclass), (8, 7), (False, True)):
            data = range(count)
            loader = DataLoader(data, batch_sampler=kind(SequentialSampler(data), 2, drop_last))
            results.append([batch.tolist() for batch in make_trainer(strategy).predict(Ids(), loader)])
        return results

    for ours, stock in run_ranks(2, lambda: (predicted("distplug"), predicted("ddp"))):
        assert ours == stock
    assert run_ranks(1, predicted, "distplug") == [predicted("one device")]
    assert run_ranks(2, predicted, "distplug_exact") == [predicted("one device")] * 2


def test_predictions_interleave_to_the_datasets_order():
    for count in (3, 11, 12):
        ranks = run_ranks(2, lambda count=count: torch.cat(make_trainer().predict(Ids(), DataLoader(range(count), 4))))
        assert [ranks[row % 2][row // 2] for row in range(count)] == list(range(count))


@pytest.mark.parametrize("held_out", [12, 11, 9])
def test_noise_in_validation_leaves_ranks_that_were_seeded_alike_with_one_order(held_out):
    class Reloading(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.trained_on = torch.nn.Parameter(torch.zeros(())), []

        def train_dataloader(self):
            return DataLoader(Subset(range(24), torch.randperm(24).tolist()), 4)

        def training_step(self, batch):
            self.trained_on += batch.tolist() * self.current_epoch
            return self.weight * 1

        def validation_step(self, batch):
            torch.rand(len(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit():
        torch.manual_seed(0)
        model, trainer = Reloading(), make_trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1)
        trainer.fit(model, val_dataloaders=DataLoader(range(held_out), 4))
        return sorted(dp.gather(model.trained_on))

    assert run_ranks(2, fit) == [list(range(24))] * 2


def test_ranks_that_were_seeded_apart_stay_apart():
    def run():
        torch.manual_seed(dist.get_rank())
        score(Keeping(lambda module, rows: rows.mean()), 11)
        return torch.rand(()).item()

    assert len(set(run_ranks(2, run))) == 2


def test_a_step_that_makes_no_collective_gets_no_needless_batch_of_one():
    class Squeezing(Keeping):
        def validation_step(self, batch):
            super().validation_step(batch)
            assert len(batch[:, None].squeeze()) > 1

    def run(count):
        return score(Squeezing(lambda module, rows: rows.mean()), count)

    counts = [7, 12, 13, 15, 19, 27]
    assert run_ranks(2, lambda: list(map(run, counts))) == [pytest.approx([(count - 1) / 2 for count in counts])] * 2


def test_the_validation_loader_can_be_iterated_before_the_first_validation():
    class Early(Keeping):
        def training_step(self, batch):
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def on_train_start(self):
            self.early = torch.cat(list(self.trainer.val_dataloaders)).tolist()

    def fit(count):
        model = Early(lambda module, rows: rows.mean())
        model.weight = torch.nn.Parameter(torch.zeros(()))
        data = DataLoader(torch.arange(float(count)), 4)
        make_trainer(max_epochs=1, num_sanity_val_steps=0).fit(model, data, data)
        return sorted(dp.gather(model.early))

    assert run_ranks(2, lambda: (fit(16), fit(15))) == [(list(range(16)), list(range(15)))] * 2


def test_a_sampler_that_has_a_rank_but_does_not_shard_is_shared_out():
    class Ranked(SequentialSampler):
        rank = 0

    def total(strategy):
        model, data = Keeping(lambda module, rows: dp.gather(rows).sum()), torch.arange(12.0)
        return make_trainer(strategy).validate(model, DataLoader(data, 4, sampler=Ranked(data)), verbose=False)

    assert run_ranks(2, lambda: (total("distplug"), total("ddp"))) == [(total("one device"),) * 2] * 2


def set_the_collate_function(module, epoch):
    module.trainer.val_dataloaders.collate_fn = lambda rows: torch.stack(rows) + 100 * epoch


def set_it_on_the_users_own_loader(module, epoch):
    module.loader.collate_fn = lambda rows: torch.stack(rows) + 100 * epoch


def set_an_attribute_of_a_subclass(module, epoch):
    module.trainer.val_dataloaders.shift = 100 * epoch


def set_the_batch_size(module, epoch):
    module.trainer.val_dataloaders.batch_sampler.batch_size = 2 * epoch


def test_what_a_hook_sets_on_the_validation_loader_takes_effect():
    class Shifting(DataLoader):
        shift = 0

        def __iter__(self):
            return (batch + self.shift for batch in super().__iter__())

    class Changing(pl.LightningModule):
        def __init__(self, change):
            super().__init__()
            self.change, self.weight, self.seen = change, torch.nn.Parameter(torch.zeros(())), []

        def val_dataloader(self):
            data, kind = torch.arange(8.0), Shifting if self.change is set_an_attribute_of_a_subclass else DataLoader
            # Stock DDP keeps the user's very loader only if it has a distributed sampler.
            is_kept = dist.is_initialized() and self.change is set_it_on_the_users_own_loader
            self.loader = kind(data, 2, sampler=DistributedSampler(data, shuffle=False) if is_kept else None)
            return self.loader

        def on_train_epoch_start(self):
            self.change(self, self.current_epoch + 1)

        def training_step(self, batch):
            return self.weight * 1

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                self.seen += [(sample, len(batch)) for sample in batch.tolist()]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def seen(strategy):
        changes = set_the_collate_function, set_it_on_the_users_own_loader, set_an_attribute_of_a_subclass
        models = [Changing(change) for change in (*changes, set_the_batch_size)]
        for model in models:
            make_trainer(strategy, max_epochs=2).fit(model, DataLoader(range(2)))
        return [sorted(dp.gather(model.seen)) for model in models]

    one_device = seen("one device")
    assert [rows[-1] for rows in one_device] == [(207, 2)] * 3 + [(7, 4)]
    assert run_ranks(2, lambda: (seen("distplug"), seen("ddp"))) == [(one_device, one_device)] * 2


def test_a_stand_in_updates_no_metric_and_names_what_it_changed():
    outside = tm.SumMetric()

    class Counting(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.count, self.rows, self.by_key = 0, [], {}

        def validation_step(self, batch):
            ids = batch["inner"].pop("id")
            self.count += len(ids)
            self.rows = [*self.rows, *ids.tolist()]
            self.by_key.setdefault("ids", []).extend(ids.tolist())
            outside.update(len(ids))
            dist.all_reduce(torch.zeros(()))

        def on_validation_epoch_end(self):
            self.log("samples", outside.compute())

    def run(count):
        model, trainer = Counting(), make_trainer()
        outside.reset()
        with warnings_given() as warned:
            trainer.validate(model, DataLoader([{"inner": {"id": each}} for each in range(count)], 2), verbose=False)
        assert numbers(trainer.callback_metrics) == {"samples": count}
        assert all("is_stand_in" in each for each in warned)
        return len(model.rows), sorted(each.split()[0] for each in warned)

    changed = ["Counting.by_key", "Counting.count", "Counting.rows"]
    assert run_ranks(2, lambda: (run(5), run(1))) == [((3, []), (1, [])), ((3, changed), (1, changed))]
