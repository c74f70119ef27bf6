"""A failure or a signal on one rank reaches all, and a slow rank runs none into the timeout."""

import datetime
import logging
import os
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_distplug as dp
from tests.evaluation.scoring import Regressor, loader, make_trainer
from tests.ranks import run_ranks
from tests.slurm import REQUEUE, Slurm, mocked_scontrol


class Disturbed(Regressor):
    def __init__(self, ranks, disturb):
        super().__init__()
        self.ranks, self.disturb = ranks, disturb

    def validation_step(self, batch, batch_idx):
        if (self.global_rank, batch_idx) in self.ranks and not self.trainer.sanity_checking and not self.current_epoch:
            self.disturb()
        super().validation_step(batch)


def test_the_users_error_shows_first_and_the_job_saves_and_ends(tmp_path):
    def fail():
        raise KeyError("the user's own")

    def fit():
        logging.getLogger("lightning_distplug").addHandler(logging.FileHandler(tmp_path / "shown"))
        trainer = make_trainer(callbacks=[OnExceptionCheckpoint(tmp_path)], enable_checkpointing=True, max_epochs=1)
        with pytest.raises(KeyError if dist.get_rank() else RuntimeError):
            trainer.fit(Disturbed([(1, 0)], fail), loader(8), loader(16))
        (tmp_path / f"ended{dist.get_rank()}").touch()
        os._exit(0)  # as the interpreter would, which closes the connections

    with pytest.raises(FileNotFoundError, match="result0"):
        run_ranks(2, fit, deadline=60)
    assert (tmp_path / "ended0").exists() and (tmp_path / "ended1").exists()
    assert torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["global_step"] == 1
    first, second = (tmp_path / "shown").read_text().split("Rank 1 failed")[1:]
    assert "the user's own" in first and "the user's own" in second


@pytest.mark.parametrize("ranks", [[(1, 0)], [(0, 1), (1, 0), (2, 0)]])
def test_sigterm_in_validation_is_lightnings_exception_on_every_rank(ranks):
    def fit():
        model = Disturbed(ranks, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SIGTERMException):
            make_trainer(max_epochs=2).fit(model, loader(12), loader(29))
        return dp.gather([model.trainer.current_epoch])

    assert run_ranks(3, fit) == [[0, 0, 0]] * 3


def test_slurms_requeue_signal_in_validation_saves_every_ranks_state(tmp_path):
    def fit(optimization):
        model = Disturbed([(0, 2), (1, 0)], lambda: signal.raise_signal(REQUEUE))
        strategy = dp.DistPlugStrategy(optimizations=optimization, cluster_environment=Slurm())
        folder = tmp_path / optimization
        with mocked_scontrol() as scontrol:
            make_trainer(strategy, max_epochs=1, default_root_dir=folder).fit(model, loader(16), loader(29))
        saved = torch.load(min(Path(folder).glob("hpc_ckpt_*.ckpt")), weights_only=True)["distplug_optimizations"]
        return scontrol.called, saved["shards_missing"], len((saved["reducer"] or {"ranks": "ab"})["ranks"])

    results = run_ranks(2, lambda: [fit(each) for each in ("powersgd", "dgc", "localsgd", "sharding")])
    assert results == [[(True, False, 2)] * 4, [(False, False, 2)] * 4]


@pytest.mark.slow
def test_a_rank_with_much_more_work_runs_none_into_the_timeout(tmp_path):
    class Slow(pl.LightningModule):
        def validation_step(self, batch):
            time.sleep(0.25 * self.global_rank)
            self.log("count", 1.0, reduce_fx="sum", sync_dist=True)

    def run():
        os.environ["LOCAL_RANK"] = os.environ["RANK"] = str(rank := dist.get_rank())
        dist.barrier()
        dist.destroy_process_group()
        timeout, store = datetime.timedelta(seconds=4), dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
        return make_trainer(dp.DistPlugStrategy(timeout=timeout)).validate(Slow(), loader(48, 1), verbose=False)

    assert run_ranks(2, run) == [[{"count": 48}]] * 2


def test_a_signal_reaches_ranks_whose_steps_make_calls_that_we_leave_alone():
    class Reducing(pl.LightningModule):
        steps = 0

        def validation_step(self, batch, batch_idx):
            self.steps += 1
            if (self.global_rank, batch_idx) == (1, 2):
                signal.raise_signal(signal.SIGTERM)
            dist.all_reduce(torch.zeros(()))

    def run():
        model = Reducing()
        with pytest.raises(SIGTERMException):
            make_trainer().validate(model, loader(80, 1), verbose=False)
        return model.steps

    assert run_ranks(2, run) == [16, 16]


def test_one_rank_may_read_unsynced_values_while_the_others_are_in_a_raw_call():
    class Printing(Regressor):
        def on_validation_epoch_end(self):
            self.log("constant", 3.0)
            if self.global_rank == 0:
                assert self.trainer.callback_metrics["constant"] == 3
            dist.barrier()

    def run():
        return make_trainer().validate(Printing(), loader(8), verbose=False)[0]["constant"]

    assert run_ranks(2, run) == [3, 3]
