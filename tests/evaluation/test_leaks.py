"""Evaluation data that differs between the ranks is refused only if another rank trains on it."""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, random_split

import lightning_distplug as dp
from tests.evaluation.scoring import make_trainer, warnings_given
from tests.ranks import run_ranks


class Counts(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * 2

    def validation_step(self, batch):
        self.log("samples", float(batch), reduce_fx="sum", sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Stores(Dataset):
    """Keeps what it is given: a frame, an array, or another dataset to which it would add a transform."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index


class Opaque(Dataset):
    """Stores nothing that can be compared."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index


def numbers(first=0):
    return TensorDataset(torch.arange(first, first + 40))


def frame():
    return pd.DataFrame({"path": [f"{number}.png" for number in range(40)], "label": np.arange(40) % 2})


def table(folder=""):
    import datasets

    return datasets.Dataset.from_dict({"path": [f"{folder}/{number}.png" for number in range(40)]})


def split(dataset, seed, sizes=(30, 10)):
    return random_split(dataset, sizes, torch.Generator().manual_seed(seed))[:2]


def cut(rows):
    return Stores(rows[:30]), Stores(rows[30:])


# Each makes the training and the validation set from a seed, which is the rank's.
LEAKING = {
    "random_split": lambda seed: split(numbers(), seed),
    "a split in three": lambda seed: split(Opaque(), seed, (20, 10, 10)),
    "wrapped subsets": lambda seed: map(Stores, split(Opaque(), seed)),
    "one dataset for each transform": lambda seed: (split(numbers(), seed)[0], split(numbers(), seed)[1]),
    "one part of several": lambda seed: [
        ConcatDataset([numbers(100 + 50 * at), each]) for at, each in enumerate(split(numbers(), seed))
    ],
    "a frame": lambda seed: cut(frame().sample(frac=1, random_state=seed).reset_index(drop=True)),
    "a frame's column": lambda seed: cut(frame().sample(frac=1, random_state=seed)["path"].to_numpy()),
    "a table": lambda seed: table().train_test_split(10, seed=seed).values(),
}
HARMLESS = {
    "a subset of a separate set": lambda seed: (numbers(), split(numbers(40), seed)[1]),
    "a subset of another opaque set": lambda seed: (split(Opaque(), seed)[0], split(Opaque(), seed)[1]),
    "a subset of the training set": lambda seed: (data := numbers(), split(data, seed)[1]),
    "each node's own paths": lambda seed: (table(f"/node{seed}/train"), table(f"/node{seed}/val").select(range(10))),
    "random labels": lambda seed: cut(np.random.default_rng(seed).integers(0, 5, 40)),
    "sparse rows": lambda seed: (numbers(), split(Stores(torch.eye(40).to_sparse_csr()), seed)[1]),
    "a shuffled frame": lambda seed: (numbers(), Stores(frame()[:10].sample(frac=1, random_state=seed))),
}


def loaders(datasets):
    return [DataLoader(each, 4, collate_fn=len) for each in datasets]


def fit(datasets, strategy="distplug", model=None, **options):
    with warnings_given() as warned:
        trainer = make_trainer(strategy, max_epochs=1, **options)
        trainer.fit(model or Counts(), *loaders(datasets))
    return trainer.callback_metrics["samples"].item(), warned


def test_a_leak_is_refused_on_every_rank_before_the_first_training_step():
    def check():
        for number, (name, make) in enumerate(LEAKING.items()):
            with pytest.raises(dp.CollectiveError, match=r"Rank 1 trains on .* rank 0 holds out.*seed_everything"):
                fit(make(dist.get_rank()), model=(model := Counts()), num_sanity_val_steps=number % 2)
            assert model.weight == 1, name
            assert fit(make(0))[1] == [], name

    run_ranks(2, check)


def test_a_leak_is_refused_when_validation_is_set_up_after_training_has_started():
    def check():
        trainer = make_trainer(max_epochs=2, check_val_every_n_epoch=2, num_sanity_val_steps=0)
        with pytest.raises(dp.CollectiveError, match="holds out in evaluation loader 0"):
            trainer.fit(Counts(), *loaders(split(numbers(), dist.get_rank())))

    run_ranks(2, check)


def test_data_that_only_differs_gets_stocks_score_and_a_warning_that_names_the_seed():
    def check():
        rank = dist.get_rank()
        for name, make in HARMLESS.items():
            count, warned = fit(make(rank))
            assert count == fit(make(rank), "ddp")[0] == 10, name
            assert rank or ["different data" in each and "seed_everything" in each for each in warned] == [True], name
        with warnings_given() as warned:  # with no training data, nothing is proved
            make_trainer().validate(Counts(), loaders([Subset(numbers(), range(rank, rank + 4))]), verbose=False)
        assert rank or "different data" in warned[0]

    run_ranks(2, check)
