"""When the data divides by the rank count, all that a module can see is as under stock DDP."""

import random
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, SubsetRandomSampler

import lightning_distplug as dp
from tests.evaluation.scoring import make_trainer
from tests.marks import exhaustive
from tests.ranks import run_ranks

HOOKS = [
    f"on_{stage}_{hook}"
    for stage in ("train", "validation", "test", "predict")
    for hook in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
]


class Noisy(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index + torch.rand(1) / 2


class Reversing(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


KINDS = {
    "plain": DataLoader,
    "shuffled": partial(DataLoader, shuffle=True),
    "workers": partial(DataLoader, shuffle=True, num_workers=1),
    "listed": lambda data, size: DataLoader(data, size, sampler=list(range(len(data)))[::-1]),
    "random": lambda data, size: DataLoader(data, size, sampler=SubsetRandomSampler(range(len(data)))),
    "distributed": lambda data, size: DataLoader(data, size, sampler=DistributedSampler(data, seed=3)),
    "whole": lambda data, size: DataLoader(data, size, sampler=DistributedSampler(data, 1, 0)),
    "batch sampler": lambda data, size: DataLoader(
        data, batch_sampler=Reversing(torch.utils.data.SequentialSampler(data), size, False)
    ),
    "unbatched": lambda data, size: DataLoader(data, None),
}


def raw(operation, rows):
    operation(rows := rows.clone())
    return rows


def raw_gather(module, rows):
    dist.all_gather(parts := [torch.empty_like(rows) for _ in range(dist.get_world_size())], rows)
    return torch.cat(parts)


CALLS = [
    raw_gather,
    lambda module, rows: raw(dist.all_reduce, rows),
    lambda module, rows: raw(partial(dist.broadcast, src=1), rows),
    lambda module, rows: module.all_gather(rows),
    lambda module, rows: module.trainer.strategy.reduce(rows.clone(), reduce_op="max"),
    lambda module, rows: dp.gather(rows),
    lambda module, rows: torch.rand(len(rows)) + np.random.rand() + random.random(),
]


def random_state():
    return hash(torch.get_rng_state().numpy().tobytes()), np.random.get_state()[2], random.getstate()[1][-1]


def torchs_methods():
    return dict(vars(dist.ProcessGroup)), dict(vars(dist.P2POp))


class Witness(pl.LightningModule):
    def __init__(self, in_steps, in_hooks):
        super().__init__()
        self.in_steps, self.in_hooks, self.seen, self.methods = in_steps, in_hooks, [], torchs_methods()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        for name in HOOKS:
            setattr(self, name, partial(self.note, name))

    def note(self, name, *args, dataloader_idx=0):
        assert torchs_methods() == self.methods, f"torch.distributed is patched in {name}"
        self.seen.append((name, repr(args), random_state()))
        if name.endswith("_epoch_end") or name in ("on_validation_start", "on_test_start", "on_predict_start"):
            self.seen += [call(self, torch.full((2,), 1.0 + self.global_rank)).tolist() for call in self.in_hooks]
        if name in ("on_validation_epoch_start", "on_test_epoch_start", "on_predict_epoch_start"):
            self.look_at_the_loaders(name.split("_")[1].replace("validation", "val"))

    def look_at_the_loaders(self, stage):
        loaders = getattr(self.trainer, f"{stage}_dataloaders")
        self.seen.append(list(getattr(self.trainer, f"num_{stage}_batches")))
        for loader in loaders if isinstance(loaders, list) else [loaders]:
            self.seen.append((len(loader), len(loader.sampler), type(loader.sampler), loader.batch_size))
            if self.in_hooks and not loader.num_workers:
                if hasattr(loader.sampler, "set_epoch"):
                    loader.sampler.set_epoch(5)
                if not self.trainer.predicting:  # there, a pass of one's own resets the writers' indices under stock
                    self.seen.append([batch.tolist() for batch in loader])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        self.seen.append((rows.tolist(), batch_idx, dataloader_idx, self.net(rows).tolist()))
        self.seen += [call(self, rows).tolist() for call in self.in_steps]
        return rows

    test_step = predict_step = validation_step

    def training_step(self, batch, batch_idx):
        self.seen.append(self.trainer.is_last_batch)
        return self.net(self.validation_step(batch, batch_idx)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Indices(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, indices, *_):
        module.seen.append(indices)


def drawn_run(seed, ranks):
    draw = random.Random(seed)
    stage = ["fit", "validate", "test", "predict"][seed % 4]
    kinds = [name for name in KINDS if stage != "predict" or name not in ("batch sampler", "whole", "distributed")]
    loaders = [(draw.choice(kinds), ranks * draw.randint(1, 9), draw.randint(1, 4)) for _ in range(draw.randint(1, 2))]
    is_combined = stage != "predict" and draw.random() < 0.15
    if is_combined:
        loaders = [(draw.choice(["plain", "shuffled"]), *loaders[0][1:]) for _ in range(2)]
    options = {}  # a shuffled loader that is cut short has one device's samples, which are not stock's
    if draw.random() < 0.25 and all(kind in ("plain", "listed", "distributed", "whole") for kind, _, _ in loaders):
        options = {f"limit_{name}_batches": 2 for name in ("val", "test", "predict")}
    calls = [draw.sample(range(len(CALLS)), draw.randint(0, 2)) for _ in range(2)]
    return stage, loaders, is_combined, calls, options


def seen_under(strategy, stage, loaders, is_combined, calls, options):
    pl.seed_everything(7, verbose=False)
    model = Witness(*([CALLS[each] for each in chosen] for chosen in calls))
    data = [KINDS[kind](Noisy(count), size) for kind, count, size in loaders]
    data = CombinedLoader(data, "min_size") if is_combined else data
    trainer = make_trainer(strategy, max_epochs=2, callbacks=[Indices()], **options)
    if stage == "fit":
        trainer.fit(model, DataLoader(Noisy(6 * trainer.world_size), 2, shuffle=True), data)
        trainer.test(model, data, verbose=False)
    else:
        getattr(trainer, stage)(model, data)
    return [*model.seen, [each.tolist() for each in model.parameters()], random_state()]


@pytest.mark.parametrize("ranks", [exhaustive(2), 3])
def test_random_runs(ranks):
    def check():
        for seed in range(100 * ranks, 100 * ranks + 60 // ranks):
            run = drawn_run(seed, ranks)
            ours, stock = seen_under("distplug", *run), seen_under("ddp", *run)
            for place, (one, other) in enumerate(zip(ours, stock, strict=True)):
                assert one == other, f"{run}: {one} for {other}, after {stock[max(0, place - 2) : place]}"

    run_ranks(ranks, check, deadline=240)
