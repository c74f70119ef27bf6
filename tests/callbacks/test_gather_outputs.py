import dataclasses
import os
import time
from collections import namedtuple
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.evaluation.loaders import Buckets, own_distributed
from tests.evaluation.scoring import Regressor, Samples, Stream, loader, make_trainer, numbers, warnings_given
from tests.ranks import run_ranks
from tests.same import assert_same

Pair = namedtuple("Pair", "left right")
STRATEGIES = pytest.mark.parametrize("strategy", ["distplug", "ddp"])


@dataclasses.dataclass
class Box:
    content: object
    missing: object = None


class Returning(pl.LightningModule):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.function(batch["id"])

    test_step = predict_step = validation_step


def gathered(function, data, strategy="distplug", stage="validate", **options):
    outputs = dp.GatherOutputs(**options)
    getattr(make_trainer(strategy, callbacks=[outputs]), stage)(Returning(function), data)
    return outputs.outputs


def rich(ids):
    names = [f"sample\t{each}" for each in ids.tolist()]
    return {"x": ids[:, None].repeat(1, 2).half(), "pair": Pair(names, Box(ids.numpy())), "text": np.array(names)}


def everything(count):
    return rich(torch.arange(count))


@STRATEGIES
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_each_sample_once_in_dataset_order(strategy, stage):
    counts = [29, 3, 7] if (strategy, stage) == ("ddp", "predict") else [29, 1, 2]

    def check():
        data = [loader(counts[0]), loader(counts[1]), loader(counts[2], shuffle=True), own_distributed(11, 3)]
        assert_same(gathered(rich, data, strategy, stage), [*map(everything, [*counts, 11])])

    run_ranks(3, check)
    check()


@STRATEGIES
def test_samplers_workers_and_loaders_that_do_not_batch(strategy):
    def check():
        data = [
            loader(13, sampler=list(range(13))[::-1], num_workers=1),
            DataLoader(list(loader(13)), batch_size=None),
            DataLoader(Samples(13), batch_sampler=Buckets(13, 4)) if strategy == "distplug" else loader(13),
        ]
        assert_same(gathered(rich, data, strategy), [everything(13)] * 3)

    # A worker that is forked just as gloo lets go of one of Lightning's tensors never starts, in Python 3.10.13.
    run_ranks(3, check, prepare=lambda *_: os.register_at_fork(before=lambda: time.sleep(0.05)))
    check()


def test_streams_and_own_shares_come_in_rank_order():
    def check():
        outputs = dp.GatherOutputs()
        share = list(Stream(3, 0, 6))
        data = [DataLoader(Stream(0, 7, 2), 2), DataLoader(share, 2, sampler=range(len(share)))]
        make_trainer(callbacks=[outputs], use_distributed_sampler=False).validate(Returning(rich), data)
        assert_same(outputs.outputs, [everything(9)] * 2)

    run_ranks(3, check)


@STRATEGIES
def test_none_ragged_batches_and_collated_strings(strategy):
    def padded(ids):
        return {"tokens": ids[:, None].repeat(1, ids.max() + 1), "names": tuple(map(str, ids.tolist()))}

    def check():
        assert gathered(lambda ids: None, loader(7), strategy) == [None]
        assert_same(gathered(lambda ids: ids if ids % 2 else None, loader(7, 1), strategy), [torch.tensor([1, 3, 5])])
        assert_same(gathered(lambda ids: ids.squeeze(), loader(13), strategy), [torch.arange(13)])
        (result,) = gathered(padded, loader(13), strategy)
        assert [row[0].item() for row in result["tokens"]] == list(range(13))
        assert result["names"] == list(map(str, range(13)))

    run_ranks(3, check)


def test_values_for_a_batch_are_one_row_each():
    def summary(ids):
        return {"sum": ids.sum(), "count": len(ids), "flat": ids.repeat_interleave(2)}

    oracle = gathered(summary, loader(13))
    assert oracle[0]["count"] == [4, 4, 4, 1]
    whole = dp.DistPlugStrategy(eval_batches="whole")
    assert_same(run_ranks(3, gathered, summary, loader(13), whole), [oracle] * 3)

    def by_default():
        with warnings_given() as warned:
            (outputs,) = gathered(summary, loader(13))
        return outputs["count"], outputs["sum"].tolist(), ['["flat"]' in each and "order" in each for each in warned]

    assert run_ranks(3, by_default)[0] == ([4, 4, 4, 1], [18, 22, 26, 12], [True])


def test_padding_that_cannot_be_removed_is_never_silent():
    def check():
        with pytest.raises(dp.CollectiveError, match=r'outputs does not have a row for each sample.*"distplug"'):
            gathered(lambda ids: ids.repeat(2), loader(7), "ddp")
        if dist.get_rank():
            return gathered(torch.sum, loader(7), "ddp")
        with pytest.warns(UserWarning, match="one value for each batch"):
            return gathered(torch.sum, loader(7), "ddp")

    run_ranks(2, check)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ids: {"a": ids} if ids[0] else {"b": ids}, r'on rank 0, only some steps return outputs\["a"\]'),
        (lambda ids: (ids,) if ids[0] % 2 else {"a": ids}, r"what a step returns is .* on rank 0 but .* on rank 1"),
        (lambda ids: ids.float() if ids[0] else ids, "float32 on ranks 0-1 and Tensor of torch.int64 on rank 0"),
    ],
)
def test_steps_that_disagree_raise_on_every_rank(function, message):
    def check():
        with pytest.raises(dp.CollectiveError, match=message):
            gathered(function, loader(16))

    run_ranks(2, check)


def test_outputs_are_detached_copies():
    reused = torch.zeros(1, requires_grad=True)

    def overwrite(ids):
        reused.data.copy_(ids)
        return reused, [{"inner": reused}]

    ((tensor, rows),) = gathered(overwrite, loader(3, 1))
    assert tensor.tolist() == [row["inner"].item() for row in rows] == [0, 1, 2]
    assert not tensor.requires_grad


class Hooked(Regressor):
    def __init__(self):
        super().__init__()
        self.calls = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["id"]

    predict_step = validation_step

    def on_validation_end(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_outputs_gathered(self, outputs, stage, dataloader_idx):
        self.calls.append((len(outputs), stage, dataloader_idx))
        return {"rows": len(outputs), f"score {dataloader_idx}": outputs.sum() + self.current_epoch}


@STRATEGIES
def test_one_rank_holds_the_data_and_all_log_its_numbers(tmp_path, strategy):
    def fit():
        model, outputs = Hooked(), dp.GatherOutputs(dst="rank:1/cpu")
        best = ModelCheckpoint(tmp_path, monitor="score 0", mode="max")
        trainer = make_trainer(strategy, callbacks=[outputs, best], enable_checkpointing=True, max_epochs=2)
        trainer.fit(model, loader(12), [loader(29), loader(2)])
        expected = {"score 0": 407, "score 1": 2, "rows/dataloader_idx_0": 29, "rows/dataloader_idx_1": 2}
        assert numbers(trainer.callback_metrics) == expected
        assert best.best_model_score == 407
        held = outputs.outputs
        trainer.predict(model, loader(5))
        assert trainer.callback_metrics["rows"] == 5
        return model.calls, held

    first, second, third = run_ranks(3, fit)
    assert first == third == ([], [None, None])
    assert second[0] == [(29, "validate", 0), (2, "validate", 1)] * 2 + [(5, "predict", 0)]
    assert_same(second[1], [torch.arange(29), torch.arange(2)])


@STRATEGIES
def test_a_failing_hook_raises_on_every_rank(strategy):
    def check():
        model = Hooked()
        for hook, error, message in [
            (lambda *_: 1 / 0, ZeroDivisionError, "by zero"),
            (lambda *_: [1], TypeError, "list"),
        ]:
            model.on_outputs_gathered = hook
            with pytest.raises(RuntimeError if dist.get_rank() else error, match=message):
                make_trainer(strategy, callbacks=[dp.GatherOutputs(dst="rank:0/cpu")]).validate(model, loader(5))

    run_ranks(2, check)


@STRATEGIES
def test_a_score_that_the_hook_logs_for_the_progress_bar_is_shown_on_every_rank(strategy):
    class Shows(Hooked):
        def on_outputs_gathered(self, outputs, stage, dataloader_idx):
            self.log_dict({"shown": outputs.sum() + self.current_epoch, "rows": float(len(outputs))}, prog_bar=True)
            return {"rows": len(outputs), "not shown": 1}

    def fit():
        for dst in ("cpu", "rank:1/cpu"):
            trainer = make_trainer(strategy, callbacks=[dp.GatherOutputs(dst=dst)], max_epochs=2)
            trainer.fit(Shows(), loader(4), loader(5))
            assert trainer.progress_bar_metrics == {"shown": 11, "rows": 5}
            assert numbers(trainer.callback_metrics) == {"shown": 11, "rows": 5, "not shown": 1}

    run_ranks(2, fit)


def test_the_sanity_check_and_other_stages_leave_nothing():
    model, outputs = Hooked(), dp.GatherOutputs(stages=" Validate ")
    trainer = make_trainer(callbacks=[outputs], max_epochs=1, check_val_every_n_epoch=2)
    trainer.fit(model, loader(8), loader(8))
    trainer.predict(model, loader(8))
    assert outputs.outputs == model.calls == []
    assert "process_dataloader" not in vars(trainer.strategy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(dp.GatherOutputs, stages=["val"]), "Name one or more of 'validate'"),
        (partial(dp.GatherOutputs, dst="gpu0"), "names no rank or device"),
        (partial(gathered, rich, loader(1), dst="rank:1/cpu"), "there are 1"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(("strategy", "dst"), [("distplug_fork", "rank:1/cpu"), ("ddp_fork", "cpu")])
def test_the_main_process_reads_the_outputs_of_forked_ranks(strategy, dst):
    def main():
        outputs = dp.GatherOutputs(dst=dst)
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=[outputs], logger=False)
        for count in (7, 3):
            trainer.validate(Returning(rich), loader(count))
            assert_same(outputs.outputs, [everything(count)])

    run_ranks(1, main, backend=None)


@STRATEGIES
def test_a_list_of_parts_is_not_read_as_samples(strategy):
    def parts(ids):
        return [ids / 2, ids]

    def alike(ids):
        return {"both": [ids, -ids]}

    def squares(ids):
        return list(ids[:, None].repeat(1, 2))

    def check():
        for size in (1, 2, 3):
            data = [loader(12, size, shuffle=True), loader(13, size, sampler=range(13)[::-1])]
            assert_same(gathered(parts, data, strategy), [parts(torch.arange(12)), parts(torch.arange(13))])
        # Only the last batch, of one sample, tells these two apart.
        assert_same(gathered(alike, loader(13, 2), strategy), [alike(torch.arange(13))])
        assert_same(gathered(squares, loader(13, 2), strategy), [squares(torch.arange(13))])
        with pytest.raises(dp.CollectiveError, match=r'outputs\["both"\] is a list with as many entries.*in a tuple'):
            gathered(alike, loader(12, 2), strategy)

    run_ranks(3, check)
    check()
