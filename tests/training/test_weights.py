"""What a rank's loss and rows count for."""

import io
import logging
import warnings
from contextlib import redirect_stdout

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.ranks import run_ranks
from tests.training.support import OWN_DATA, ROWS, Model, make_trainer, numbers, own_loader


class Tokens(pl.LightningModule):
    """One step of SGD moves the weight to the mean of the tokens that counted."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        tokens, mask = batch
        return {"loss": ((self.weight - tokens).square() * mask).sum() / mask.sum(), "num_items": mask.sum()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def tokens(count, value):
    return torch.full((8,), float(value)), torch.arange(8) < count


def test_num_items_counts_over_ranks_and_accumulated_batches(hardware):
    # Each rank's batches of one optimizer step.
    cases = [
        ([[tokens(2, 10)], [tokens(8, 0)]], 2.0),
        ([[tokens(2, 10), tokens(8, 0)], [tokens(2, 0), tokens(8, 0)]], 1.0),
        ([[tokens(0, 7), tokens(4, 3)], [tokens(2, 6), tokens(0, 9)]], 4.0),
        ([[tokens(1, 8), tokens(1, 0)], [tokens(2, 2)]], 3.0),
    ]

    def fit(by_rank):
        options = {**OWN_DATA, "max_epochs": 1, "accumulate_grad_batches": len(by_rank[0])}
        hardware.trainer("distplug", **options).fit(model := Tokens(), DataLoader(by_rank[dist.get_rank()], None))
        return model.weight.item()

    for found in hardware.run(2, lambda: [fit(by_rank) for by_rank, _ in cases]):
        assert found == pytest.approx([expected for _, expected in cases])


class Contrasts(Model):
    def __init__(self):
        super().__init__()
        self.queue = []

    def training_step(self, batch):
        own = self.net[0](batch[:, :3])
        (keys, rows), offset = dp.gather((own, numbers(batch)), sync_grads=True, with_offset=True)
        self.queue += rows
        return F.cross_entropy(own @ keys.T, offset + torch.arange(len(own))) + 0 * self.net(batch[:, :3]).sum()


def test_every_rank_gathers_the_same_real_rows_and_a_stand_ins_offset_is_in_range():
    def queues():
        make_trainer(**{**OWN_DATA, "max_epochs": 1}).fit(uneven := Contrasts(), own_loader([9, 4, 0]))
        strategy = dp.DistPlugStrategy(exact_train=True)
        make_trainer(strategy, max_epochs=1).fit(exact := Contrasts(), DataLoader(ROWS[:8], 7))
        return uneven.queue, exact.queue

    assert run_ranks(3, queues) == [([0, 1, 2, 3, 9, 10, 11, 12, 4, 5, 6, 7, 8], list(range(8)))] * 3


def test_exact_training_makes_no_part_of_one_sample_for_batch_norm_and_tells_of_a_raw_all_reduce():
    class Centres(Model):
        def training_step(self, batch):
            sizes.append(len(batch))
            dist.all_reduce(batch.mean(0))
            return super().training_step(batch)

    sizes = []

    def check():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            trainer = make_trainer(dp.DistPlugStrategy(exact_train=True))
            trainer.fit(Centres(nn.BatchNorm1d(4)), DataLoader(ROWS[:17], 12))
        return sizes, sum("all_reduce" in str(each.message) for each in caught)

    results = run_ranks(3, check)
    assert [sizes[:2] for sizes, _ in results] == [[4, 3], [4, 2], [4, 2]]
    assert results[0][1] == 1


def test_the_line_about_an_uneven_epoch_does_not_run_into_the_progress_bar():
    def screen():
        with redirect_stdout(io.StringIO()) as text:
            logging.getLogger("lightning.pytorch").addHandler(logging.StreamHandler(text))
            bar = pl.callbacks.TQDMProgressBar()
            make_trainer(callbacks=[bar], enable_progress_bar=True, **OWN_DATA).fit(Model(), own_loader([12, 4]))
        return text.getvalue()

    shown = [line.rsplit("\r", 1)[-1] for line in run_ranks(2, screen)[0].split("\n") if "was uneven" in line]
    assert [line[:18] for line in shown] == ["Epoch 0 was uneven", "Epoch 1 was uneven"]


def test_a_step_limit_beside_an_epoch_limit_resumes_to_the_same_step_count(tmp_path):
    def check():
        def fit(epochs, path):
            trainer = make_trainer(dp.DistPlugStrategy(exact_train=True), max_epochs=epochs, max_steps=1000)
            trainer.fit(model := Model(), DataLoader(ROWS[:20], 2), ckpt_path=path)
            return trainer, model.state_dict()

        fit(1, None)[0].save_checkpoint(tmp_path / "first.ckpt")
        trainer, found = fit(3, tmp_path / "first.ckpt")
        assert trainer.global_step == 30
        assert_close(found, fit(3, None)[1])

    run_ranks(2, check)
