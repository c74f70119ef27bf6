"""A job that can be started again and again, on nodes that each have a folder of their own."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.commands import free_port
from tests.ranks import QUIET, run_ranks
from tests.training.support import ROWS, Model, weights

KILLED, TERMINATED, RAISED = -signal.SIGKILL, 128 + signal.SIGTERM, 1
FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sigterm": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "raise": lambda: 1 / 0,
}


def supervised(script):
    """Run a script that launches ranks, with a deadline, and return what they have printed as errors."""

    def run():
        script()
        sys.stderr.flush()
        return Path("/proc/self/fd/2").read_text()

    return run_ranks(1, run, backend=None, deadline=280)[0]


def launch(nodes, function, *args, **kwargs):
    """Fork ranks with torchrun's variables, and return their exit codes. Call this in a `supervised` script.

    `nodes` maps each node's working directory to its number of ranks. No rank is ended because another has failed.
    """
    places = [(node, folder, local) for node, folder in enumerate(nodes) for local in range(nodes[folder])]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": "job"}
    job.update(WORLD_SIZE=len(places), GROUP_WORLD_SIZE=len(nodes), OMP_NUM_THREADS=1)

    def main(rank, node, folder, local):
        own = {"RANK": rank, "GROUP_RANK": node, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": nodes[folder]}
        os.environ.update({name: str(value) for name, value in {**job, **own}.items()})
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        function(*args, **kwargs)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # leaving early would close connections that a slower rank still reads from

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(rank, *place)) for rank, place in enumerate(places)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [rank.exitcode for rank in ranks]


class Logged(Model):
    """It has dropout and BatchNorm. `fault` is what happens, in which hook, in which step and on which rank."""

    def __init__(self, log, fault=None):
        super().__init__(nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.log_file, self.fault, self.step = log, fault, None

    def fail_in(self, hook):
        if self.fault is not None and self.fault[1:] == (hook, self.step, self.global_rank):
            FAULTS[self.fault[0]]()

    def on_train_batch_start(self, *_):
        self.step = self.global_step
        if self.global_rank == 0:
            with open(self.log_file, "a") as file:
                print(self.step, self.trainer.world_size, time.time(), file=file)
        self.fail_in("start")

    def on_before_backward(self, loss):
        self.fail_in("backward")

    def on_before_optimizer_step(self, optimizer):
        self.fail_in("update")

    def on_train_batch_end(self, *_):
        self.fail_in("end")

    def on_validation_batch_start(self, *_):
        self.fail_in("validation")

    def on_train_epoch_end(self):
        self.fail_in("epoch end")


def fit(out, fault=None, *, steps=40, every=600, model=Logged, folder="saved", strategy=None, callbacks=(), **options):
    """Log each step to `out/steps`, and write the final weights to `out/weights`. An epoch has seven steps."""
    pl.seed_everything(0, verbose=False)
    out.mkdir(exist_ok=True)
    strategy = strategy or dp.DistPlugStrategy(exact_train=True, micro_batch_size=4)
    options = {**QUIET, "accelerator": "cpu", "max_steps": steps, "num_sanity_val_steps": 0, **options}
    trainer = pl.Trainer(strategy=strategy, callbacks=[dp.Preemptible(folder, every), *callbacks], **options)
    loaders = DataLoader(ROWS[:84] / 4, 12, shuffle=True), DataLoader(ROWS[84:90], 2)
    trainer.fit(module := model(out / "steps", fault), *loaders, ckpt_path="last")
    if trainer.is_global_zero:
        torch.save(weights(module), out / "weights")


def logged(out):
    """Return the step, the rank count and the time of each step that rank 0 has started."""
    lines = (out / "steps").read_text().split("\n")[:-1] if (out / "steps").exists() else []
    return [(int(step), int(ranks), float(moment)) for step, ranks, moment in map(str.split, lines)]


def steps_in(out):
    return [step for step, _, _ in logged(out)]


def saved_in(node):
    return sorted(os.listdir(Path(node, "saved")))


def assert_one_devices_weights(out, **options):
    unbroken = out.with_name(f"{out.name} unbroken")
    assert launch({unbroken: 1}, fit, unbroken, **options) == [0]
    # If rank 0 is lost, the last update of BatchNorm's running statistics is a survivor's. Their count is compared.
    ours, expected = (
        {name: each for name, each in torch.load(folder / "weights").items() if "running" not in name}
        for folder in (out, unbroken)
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
