"""Evaluation and prediction batch by length, and give the dataset's order back."""

import random
import warnings

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.data.lengths import by_length, lengths_of
from lightning_distplug.evaluation.regrouping import in_dataset_order
from tests.ranks import run_ranks
from tests.training.support import make_trainer

TEXTS = ["x" * random.Random(index).choice([1, 2, 3, 40]) + str(index) for index in range(23)]
LENGTHS = list(map(len, TEXTS))


class Measures(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale, self.work = torch.nn.Parameter(torch.ones(())), 0

    def predict_step(self, texts):
        self.work += len(texts) * max(map(len, texts))
        return {"text": texts, "length": torch.tensor([len(each) for each in texts]) * self.scale}

    def validation_step(self, texts):
        self.log("mean", self.predict_step(texts)["length"].mean(), batch_size=len(texts), sync_dist=True)


def by_lengths(texts=TEXTS, **options):
    return dp.with_lengths(DataLoader(texts, 4, **options), list(map(len, texts)))


@pytest.mark.parametrize("ranks", [1, 3])
def test_results_are_one_devices_for_less_work(tmp_path, ranks):
    def check():
        for texts in (TEXTS, TEXTS[:2]):
            expected = [Measures().predict_step(each) for each in DataLoader(texts, 4)]
            found = make_trainer(dp.DistPlugStrategy(exact_predict=True)).predict(Measures(), by_lengths(texts))
            assert [each["text"] for each in found] == [each["text"] for each in expected]
            assert_close([each["length"] for each in found], [each["length"] for each in expected])
        gathered = dp.GatherOutputs("predict")
        make_trainer(callbacks=[gathered, dp.WriteOutputs(tmp_path)]).predict(Measures(), by_lengths())
        assert gathered.outputs[0]["text"] == dp.read_outputs(tmp_path)[0]["text"] == TEXTS
        resuming = dp.WriteOutputs("resumed", resume=True)
        for limit in (1, 1.0):
            make_trainer(callbacks=[resuming], limit_predict_batches=limit).predict(Measures(), by_lengths())
        assert dp.read_outputs("resumed")[0]["text"] == TEXTS
        works = []
        for loader in (by_lengths(shuffle=True), DataLoader(TEXTS, 4)):
            (scores,) = make_trainer().validate(model := Measures(), loader, verbose=False)
            assert scores["mean"] == pytest.approx(np.mean(LENGTHS))
            works.append(sum(dp.gather([model.work])))
        assert works[0] < 0.6 * works[1]
        (scores,) = make_trainer(limit_val_batches=0.5).validate(Measures(), by_lengths(), verbose=False)
        assert scores["mean"] == pytest.approx(np.mean(LENGTHS[:12]))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(dp.DistPlugStrategy(eval_batches="whole")).validate(Measures(), by_lengths(), verbose=False)
        assert dist.get_rank() or any("no effect" in str(each.message) for each in caught)
        if ranks == 1:
            with pytest.raises(ValueError, match="order of their lengths"):
                make_trainer().predict(Measures(), by_lengths())

    run_ranks(ranks, check)


@pytest.mark.parametrize("seed", range(20))
def test_each_sample_is_dealt_once_and_no_rank_is_more_than_a_batch_behind(seed):
    draw = random.Random(seed)
    lengths, ranks, size = np.array(draw.choices(range(99), k=draw.randrange(1, 200))), draw.randint(1, 6), 5
    shares = by_length([range(len(lengths))], lengths, ranks, size)
    assert sorted(each for share in shares for batch in share for each in batch) == list(range(len(lengths)))
    works = [sum(len(batch) * lengths[batch].max() for batch in share) for share in shares]
    assert max(works) - min(works) <= size * lengths.max()


def test_parts_and_rows_are_told_apart_and_padded_rows_are_refused():
    samples = [[3, 0], [2, 1]]
    pairs = [(torch.tensor(each), np.array(each) * 2) for each in samples]
    assert [(a.tolist(), b.tolist()) for a, b in in_dataset_order(pairs, samples, 3)] == [
        ([0, 1, 2], [0, 2, 4]),
        ([3], [6]),
    ]
    rows = [[torch.zeros(index) for index in each] for each in samples]
    assert [list(map(len, each)) for each in in_dataset_order(rows, samples, 2)] == [[0, 1], [2, 3]]
    for outputs in ([torch.zeros(2, 5), torch.zeros(2, 3)], [{"loss": torch.zeros(())}] * 2):
        with pytest.raises(ValueError, match="Return a list with an entry for each sample"):
            in_dataset_order(outputs, samples, 2)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, 2], "2 lengths for 3 samples"),
        ([1, -2, 3], "sample 1 is -2"),
        ([1, 2, np.nan], "sample 2 is nan"),
        ("abc", "one number"),
        ([[1], [2, 3], []], "one number"),
    ],
)
def test_bad_lengths_are_refused(lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.with_lengths(DataLoader(range(3), 2), lengths)


def test_any_sequence_of_numbers_serves():
    import datasets

    column = datasets.Dataset.from_dict({"length": [3, 1, 2]})["length"]
    for given in (column, (3, 1, 2.0), torch.tensor([3, 1, 2]), np.array([3, 1, 2], np.uint8)):
        assert lengths_of(dp.with_lengths(DataLoader(range(3), 2), given)).tolist() == [3, 1, 2]
