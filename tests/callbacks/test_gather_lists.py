"""`GatherLists` gives a module that appends to lists one device's lists and scores."""

import random
import warnings
from collections import namedtuple

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import lightning_distplug as dp
from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.outputs.growing_list import GrowingList, Place, in_step_order
from tests.evaluation.scoring import Samples, Stream, loader, make_trainer, warnings_given
from tests.ranks import QUIET, run_ranks

Row = namedtuple("Row", "number fields")
NAMES = ["scores", "labels", "names", "rows"]


class Collects(pl.LightningModule):
    """Written for one device. `history` has what each epoch-end hook saw."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.history = []
        self.scores, self.labels, self.names, self.rows = [], [], [], []

    def collect(self, batch, batch_idx=None, dataloader_idx=0):
        self.scores.append(batch["score"])
        self.labels.extend(batch["label"].tolist())
        self.names += [f"sample {number}" for number in batch["id"].tolist()]
        self.rows.extend(Row(int(number), {"twice": np.array([2 * int(number)])}) for number in batch["id"])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.collect(batch, batch_idx)

    test_step = predict_step = validation_step

    def training_step(self, batch):
        return self.weight * batch["score"].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def table(self):
        """One row for each sample, which is right only if the lists are aligned."""
        assert all(each.device.type == self.device.type for each in self.scores)
        rows = [(row.number, int(row.fields["twice"][0])) for row in self.rows]
        return list(zip(rows, torch.cat(self.scores).tolist(), self.labels, self.names, strict=True))

    def clear(self):
        for name in NAMES:
            getattr(self, name).clear()

    def on_validation_epoch_end(self):
        self.history.append(self.table())
        if len(set(self.labels)) > 1 and not self.trainer.predicting:
            auc = roc_auc_score(self.labels, torch.cat(self.scores).cpu())
            self.log("auc", auc)
            self.log("synced auc", auc, sync_dist=True)
        self.clear()

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


class NeedsEveryRank(Collects):
    """A rank without a batch stands in for this step, and appends too."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1, device=self.device))
        self.collect(batch, batch_idx)

    test_step = predict_step = validation_step


class NeverClears(Collects):
    def clear(self):
        pass


class MakesListsLate(NeverClears):
    def __init__(self):
        super().__init__()
        del self.scores, self.labels, self.names, self.rows

    def on_validation_epoch_start(self):
        self.scores, self.labels, self.names, self.rows = [], [], [], []


class ClearsInItsFirstStep(NeverClears):
    def validation_step(self, batch, batch_idx):
        if batch_idx == 0:
            Collects.clear(self)
        self.collect(batch)


class AppendsInItsBatchHook(Collects):
    def validation_step(self, batch):
        return batch

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.collect(outputs)


class Banks(Collects):
    """Fills a memory bank in training, and reads it in validation."""

    def training_step(self, batch):
        self.collect(batch)
        return super().training_step(batch)

    def validation_step(self, batch):
        pass

    def on_validation_epoch_start(self):
        if not self.trainer.sanity_checking:
            self.history.append(self.table())

    def on_validation_epoch_end(self):
        pass

    on_train_epoch_end = Collects.on_validation_epoch_end


class ReadsAtTheEnd(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.history.append([len(module.labels)])

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


def run(make, module, stage, loaders, strategy="distplug", **options):
    """Return what the hooks saw, what they logged, and our warnings."""
    model = module()
    if stage == "fit":
        options = {"max_epochs": 2, "num_sanity_val_steps": -1, **options}
    with warnings_given() as warned:
        trainer = make(strategy, callbacks=[ReadsAtTheEnd(), dp.GatherLists(NAMES)], **options)
        if stage == "fit":
            trainer.fit(model, *loaders())
        else:
            getattr(trainer, stage)(model, loaders(), **({} if stage == "predict" else {"verbose": False}))
    return model.history, {name: float(value) for name, value in trainer.callback_metrics.items()}, warned


def on_one_device(module, stage, loaders, strategy=None, **options):
    """The oracle has no callback of ours."""

    def make(_, callbacks, **options):
        return make_trainer(callbacks=callbacks[:1], **options)

    return run(make, module, stage, loaders, **options)


def assert_as_on_one_device(by_rank, cases):
    for name, (*arguments, options) in cases.items():
        history, scores, _ = on_one_device(*arguments, **options)
        order = list if options.get("strategy") == "distplug_exact" else sorted
        assert history and all(history), name
        for results in by_rank:
            found, found_scores, warned = results[name]
            assert list(map(order, found)) == list(map(order, history)), name
            assert found == by_rank[0][name][0], name
            assert found_scores == pytest.approx(scores), name
            assert not [each for each in warned if "GatherLists" in each], name


def run_all(make, cases):
    return {name: run(make, *arguments, **options) for name, (*arguments, options) in cases.items()}


EXACT = {"strategy": "distplug_exact"}
ON_ANY_HARDWARE = {
    "validate": (Collects, "validate", lambda: loader(61, 8), {}),
    "stand-ins": (NeedsEveryRank, "test", lambda: loader(9), {}),
    "stand-ins in predict": (NeedsEveryRank, "predict", lambda: loader(9), {}),
    "a memory bank": (Banks, "fit", lambda: (loader(7, 2), loader(3)), EXACT),
}
ON_THE_CPU = {
    "one device's order": (Collects, "test", lambda: loader(61, 8), EXACT),
    "one device's order in predict": (Collects, "predict", lambda: loader(23), EXACT),
    "a rank without data": (Collects, "validate", lambda: loader(1), {}),
    "two loaders": (NeedsEveryRank, "validate", lambda: [loader(5, shuffle=True), DataLoader(Samples(9, 5), 2)], {}),
    "a stream that shards itself": (NeedsEveryRank, "validate", lambda: DataLoader(Stream(9, 0, 2), 2), {}),
    "the same data on all ranks": (Collects, "validate", lambda: loader(9), {"use_distributed_sampler": False}),
    "the same data in predict": (Collects, "predict", lambda: loader(9), {"use_distributed_sampler": False}),
    "a fit": (Collects, "fit", lambda: (loader(6), loader(11)), {}),
    "never cleared": (NeverClears, "fit", lambda: (loader(6), loader(11)), {}),
    "made in a hook": (MakesListsLate, "fit", lambda: (loader(6), loader(11)), {}),
    "cleared in a step": (ClearsInItsFirstStep, "fit", lambda: (loader(6), loader(2)), {}),
    "filled in a batch hook": (AppendsInItsBatchHook, "validate", lambda: loader(11), {}),
    "stand-ins in training": (Banks, "fit", lambda: (DataLoader(Stream(5, 1, 2), 2), loader(3)), {}),
    "validation in mid-epoch": (Banks, "fit", lambda: (loader(7, 2), loader(3)), {**EXACT, "val_check_interval": 3}),
    "stock DDP": (Collects, "fit", lambda: (loader(6), loader(12)), {"strategy": "ddp"}),
    "stock DDP in training": (Banks, "fit", lambda: (loader(9, 2), loader(3)), {"strategy": "ddp"}),
    "stock DDP in predict": (Collects, "predict", lambda: loader(11), {"strategy": "ddp"}),
}


def test_lists_and_scores_are_one_devices(hardware):
    by_rank = hardware.run(2, lambda: run_all(hardware.trainer, ON_ANY_HARDWARE))
    assert_as_on_one_device(by_rank, ON_ANY_HARDWARE)


def test_every_way_to_keep_a_list_and_to_feed_it():
    assert_as_on_one_device(run_ranks(3, run_all, make_trainer, ON_THE_CPU), ON_THE_CPU)


def test_without_the_callback_the_score_is_one_ranks():
    def validate():
        return make_trainer().validate(Collects(), loader(61, 8), verbose=False)[0]["auc"]

    assert run_ranks(2, validate)[0] != pytest.approx(validate(), abs=0.01)


def test_micro_batches_and_tensor_parallel_peers_count_once():
    class Untouched(Banks):
        def configure_model(self):
            pass

    def fit():
        micro = dp.DistPlugStrategy(exact_train=True, micro_batch_size=2)
        parallel = dp.DistPlugModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        return {
            "micro-batches": run(make_trainer, Banks, "fit", lambda: (loader(7, 6), loader(3)), micro),
            "peers": run(make_trainer, Untouched, "fit", lambda: (loader(7, 6), loader(3)), parallel),
        }

    case = Banks, "fit", lambda: (loader(7, 6), loader(3)), {}
    assert_as_on_one_device(run_ranks(2, fit), {"micro-batches": case, "peers": case})


def test_equal_entries_all_count_if_the_ranks_have_made_something_else_of_their_batches():
    class RollsOut(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.attempts = []

        def validation_step(self, batch):
            self.attempts.append(1)
            self.log("successes", float(self.global_rank), reduce_fx="sum", sync_dist=True)

    def validate():
        trainer = make_trainer(callbacks=[dp.GatherLists("attempts")], use_distributed_sampler=False)
        (scores,) = trainer.validate(model := RollsOut(), DataLoader(range(4)), verbose=False)
        return scores["successes"], len(model.attempts)

    assert run_ranks(2, validate) == [(4, 8)] * 2


def test_what_cannot_be_one_devices_is_told():
    class SumsItsCount(Collects):
        def on_validation_epoch_end(self):
            self.log("count", float(len(self.labels)), sync_dist=True, reduce_fx="sum")

    class NestsItsLists(Collects):
        def on_validation_epoch_start(self):
            self.names = [[]]

        def validation_step(self, batch):
            self.names[0].extend(batch["id"].tolist())

        def on_validation_epoch_end(self):
            pass

    def warnings_of_each():
        with warnings_given() as without_the_callback:
            make_trainer().validate(Collects(), loader(61, 8), verbose=False)
        return {
            "distplug_exact": run(make_trainer, Banks, "fit", lambda: (loader(7, 2), loader(3)))[2],
            'strategy="distplug"': run(make_trainer, Collects, "validate", lambda: loader(7), "ddp")[2],
            "'count'": run(make_trainer, SumsItsCount, "validate", lambda: loader(8))[2],
            "lists inside it": run(make_trainer, NestsItsLists, "validate", lambda: loader(8))[2],
            "GatherLists": without_the_callback,
        }

    for words, warned in run_ranks(2, warnings_of_each)[0].items():
        assert any(words in each for each in warned), words


def test_bad_lists_are_refused_on_every_rank_and_stay_as_they_are():
    class KeepsTheLatest(Collects):
        def validation_step(self, batch):
            self.collect(batch)
            self.scores = self.scores[-2:]

    class KeepsAFunction(Collects):
        def validation_step(self, batch):
            self.collect(batch)
            self.names += [lambda: None] * self.global_rank

    def check():
        for module, message in [(KeepsTheLatest, "some entries of self.scores"), (KeepsAFunction, "self.names cannot")]:
            with pytest.raises((CollectiveError, TypeError), match=message):
                make_trainer(callbacks=[dp.GatherLists(NAMES)]).validate(model := module(), loader(12, 2))
            assert len(model.labels) == 6
        with pytest.raises(TypeError, match=r"Collects has no attribute 'lables'.*Its lists are .*'labels'"):
            make_trainer(callbacks=[dp.GatherLists("scores, lables")]).validate(model := Collects(), loader(1))
        assert not model.scores

    run_ranks(2, check)


def test_a_name_must_be_a_list_on_one_device_too():
    class Counts(Collects):
        def on_validation_epoch_start(self):
            self.counts = {}

    def validate(*callbacks):
        make_trainer(callbacks=list(callbacks)).validate(Counts(), loader(4), verbose=False)

    for name, kind in [("weight", "Parameter"), ("counts", "dict")]:
        with pytest.raises(TypeError, match=f"Counts.{name} is of type {kind}, and not a list"):
            validate(dp.GatherLists([name]))
    with pytest.raises(ValueError, match="two callbacks name 'labels'"):
        validate(dp.GatherLists(NAMES), dp.GatherLists("labels"))
    for names in ([], "", ["scores", []], [[0.5]], None, "net.scores"):
        with pytest.raises(ValueError, match="Give the names of the module's lists"):
            dp.GatherLists(names)
    assert dp.GatherLists([" scores\r\n", "'labels'"]).names == ("scores", "labels")


def test_the_other_namespace():
    import pytorch_lightning

    import lightning_distplug.pytorch_lightning as old_dp

    class Numbers(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.numbers = []

        def test_step(self, batch):
            dist.all_reduce(torch.ones(1))
            self.numbers.extend(batch.tolist())

    def test():
        import lightning_distplug.pytorch_lightning  # noqa: F401 (registers the strategy on this rank)

        options = {"accelerator": "cpu", "devices": 2, "strategy": "distplug", **QUIET}
        trainer = pytorch_lightning.Trainer(callbacks=[old_dp.GatherLists(["numbers"])], **options)
        trainer.test(model := Numbers(), DataLoader(range(5), 2), verbose=False)
        return sorted(model.numbers)

    assert run_ranks(2, test) == [[0, 1, 2, 3, 4]] * 2


def test_from_yaml(tmp_path):
    from lightning.pytorch.cli import LightningCLI

    config = tmp_path / "config.yaml"
    config.write_text(
        "trainer:\n  callbacks:\n  - class_path: GatherLists\n    init_args:\n      names: [scores, labels]\n"
    )

    def validate():
        defaults = {"accelerator": "cpu", "devices": 2, "strategy": "distplug", **QUIET}
        options = {"trainer_defaults": defaults, "save_config_callback": None, "run": False}
        cli = LightningCLI(ScoresOnly, args=["--config", str(config)], **options)
        return cli.trainer.validate(cli.model, loader(61, 8), verbose=False)[0]["auc"]

    expected = make_trainer().validate(ScoresOnly(), loader(61, 8), verbose=False)[0]["auc"]
    assert run_ranks(2, validate) == [pytest.approx(expected)] * 2


class ScoresOnly(Collects):
    def table(self):
        return []


@pytest.mark.parametrize("seed", range(30))
def test_whatever_steps_do_the_counted_entries_since_the_last_clearing_are_joined_in_step_order(seed):
    draw, additions, counted, expected = random.Random(seed), [], [], []
    for rank in range(draw.randint(1, 4)):
        entries, own = [draw.random() for _ in range(draw.randrange(3))], []
        record = GrowingList(entries)
        for step in range(draw.randrange(8)):
            if draw.random() < 0.15:
                entries, own = [], []
            added = [draw.random() for _ in range(draw.choice([0, 1, 3, 300]))]
            entries += added
            is_stand_in = draw.random() < 0.3
            record.end_step(entries, None if is_stand_in else Place(0, step))
            own += [] if is_stand_in else [(step, rank, added)]
        assert not record.additions.was_trimmed
        additions.append(record.additions)
        counted.append(record.counted_entries(entries))
        expected += own
    assert in_step_order(additions, counted, ()) == [entry for *_, added in sorted(expected) for entry in added]


@pytest.mark.parametrize("strategy", ["ddp", "distplug_exact"])
def test_a_list_that_the_module_stores_in_mid_epoch_has_every_ranks_entries(tmp_path, strategy):
    class Stores(Collects):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.labels.extend(batch["id"].tolist())

        def on_save_checkpoint(self, checkpoint):
            checkpoint["labels"] = list(self.labels)

        def on_load_checkpoint(self, checkpoint):
            self.labels = checkpoint["labels"]

    def labels_after_fit(resume=None):
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        options = {**QUIET, "enable_checkpointing": True, "max_epochs": 1, "limit_val_batches": 0}
        trainer = pl.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, callbacks=[saver, dp.GatherLists("labels")], **options
        )
        trainer.fit(model := Stores(), DataLoader(Samples(16), 4), ckpt_path=resume)
        return sorted(model.labels)

    def check():
        assert labels_after_fit() == list(range(16))
        if strategy != "ddp":  # which starts the loader anew
            assert labels_after_fit(tmp_path / "step=2.ckpt") == list(range(16))

    run_ranks(2, check)


def test_a_metric_that_a_hook_updates_from_the_gathered_lists_gets_a_warning_with_the_fix():
    class Summing(pl.LightningModule):
        def __init__(self, **options):
            super().__init__()
            self.values, self.in_hook, self.in_steps = [], SumMetric(**options), SumMetric()

        def validation_step(self, batch):
            self.values.append(batch)
            self.in_steps.update(len(batch))  # equal on the ranks, and rightly added up
            self.log("samples", self.in_steps)

        def on_validation_epoch_end(self):
            self.in_hook.update(torch.cat(self.values))
            self.log("sum", self.in_hook)

    def validate(**options):
        trainer = make_trainer("distplug", callbacks=[dp.GatherLists("values")])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (scores,) = trainer.validate(Summing(**options), DataLoader(torch.arange(8.0), 2), verbose=False)
        return scores, any("sync_on_compute=False" in str(each.message) for each in caught)

    for (_, is_warned), fixed in run_ranks(2, lambda: (validate(), validate(sync_on_compute=False))):
        assert is_warned
        assert fixed == ({"samples": 8, "sum": 28}, False)
