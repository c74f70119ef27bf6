"""Bytes, time, memory and accuracy of each optimisation, beside stock DDP and torch's parts wired by hand.

python -m benchmarks.optimizations [--devices cuda:0-1] [--quick]
"""

import argparse
import ctypes
import re
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch as pl
import psutil
import torch

from benchmarks.measure import Machine, table
from benchmarks.optimizations_workload import (
    BATCH,
    BY_HAND,
    OURS,
    STEPS,
    STOCK,
    TRAIN_ROWS,
    VARIANTS,
    Digits,
    build_trainer,
    load_data,
)
from lightning_distplug.optimizations import DGC

WARM_EPOCHS = -(-DGC().warmup_steps // STEPS)  # left out of bytes and times: compiling, and DGC's warm-up


class Turns:
    """Lets fits in several threads take one step each in turn, so that a slow spell hits them all alike."""

    def __init__(self, names):
        self.queue, self.gates = deque(names), {name: threading.Semaphore(0) for name in names}
        self.gates[self.queue[0]].release()

    def wait(self, name):
        self.gates[name].acquire()

    def hand_over(self, again):
        name = self.queue.popleft()
        if again:
            self.queue.append(name)
        if self.queue:
            self.gates[self.queue[0]].release()


class Meter(pl.Callback):
    """Records seconds and bytes from the start of one step to the start of the next."""

    def __init__(self, name, turns):
        self.name, self.turns, self.started, self.steps = name, turns, None, []

    def read(self, module):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        return torch.tensor([time.perf_counter(), psutil.Process().io_counters().write_chars], dtype=torch.float64)

    def on_train_end(self, trainer, module):
        if self.started is not None:
            self.steps.append(self.read(module) - self.started)

    def on_train_batch_start(self, trainer, module, *_):
        self.on_train_end(trainer, module)
        self.turns.hand_over(again=True)
        self.turns.wait(self.name)
        trainer.strategy.barrier()
        self.started = self.read(module)


def train_in_turns(names, data, hardware, epochs, seed=0):
    turns = Turns(names)

    def train(name):
        turns.wait(name)
        try:
            torch.set_num_threads(1)
            model, meter = Digits(VARIANTS[name], data, seed=seed), Meter(name, turns)
            trainer = build_trainer(VARIANTS[name], hardware, max_epochs=epochs, callbacks=[meter])
            trainer.fit(model)
            state = [each for entry in trainer.optimizers[0].state.values() for each in entry.values()]
            return {
                "epochs": torch.stack(meter.steps).view(epochs, STEPS, 2).mean(1)[WARM_EPOCHS:],
                "accuracy": model.accuracy(),
                "state": sum(each.nbytes for each in state if torch.is_tensor(each)),
            }
        finally:
            turns.hand_over(again=False)

    with ThreadPoolExecutor(len(names)) as pool:
        return dict(zip(names, pool.map(train, names), strict=True))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(name, data, hardware, batch):
    """Return how far a fit's steps raise memory above what the process held before it built the model."""
    on_gpu = isinstance(hardware["accelerator"], pl.accelerators.CUDAAccelerator)
    # Fix glibc's M_MMAP_THRESHOLD, so that a freed tensor leaves the resident set.
    ctypes.CDLL(None).mallopt(-3, 32768)

    class AfterWarmUp(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2 and on_gpu:
                torch.cuda.reset_peak_memory_stats()
            elif trainer.global_step == 2:
                Path("/proc/self/clear_refs").write_text("5")

    before, variant = resident("RssAnon"), VARIANTS[name]
    trainer = build_trainer(variant, hardware, max_epochs=1, max_steps=4, callbacks=[AfterWarmUp()])
    trainer.fit(Digits(variant, data, batch))
    if on_gpu:
        return torch.cuda.max_memory_allocated()
    return resident("VmHWM") - resident("RssFile") - resident("RssShmem") - before


def run(devices: str = "cpu", quick: bool = False) -> str:
    """`quick` trains for three epochs and leaves out `compile`: enough to see it work, too few to judge accuracy."""
    machine, ranks = Machine(devices), 2
    backend = machine.hardware.backend
    data, epochs = load_data(), WARM_EPOCHS + (1 if quick else 8)
    names = [name for name in VARIANTS if not (quick and name.startswith("compile"))]
    shown = [name for name in (STOCK, *OURS) if name in names]

    def on_ranks(function, chosen, size):
        return machine.run(ranks, lambda _: function(chosen, data, machine.trainer_args(), size))

    results = on_ranks(train_in_turns, names, epochs)
    per_epoch = {name: torch.stack([each[name]["epochs"] for each in results]) for name in names}
    seconds = {name: each[..., 0].amax(0) for name, each in per_epoch.items()}
    sent = {name: each[..., 1].mean().item() for name, each in per_epoch.items()}
    state = {name: max(each[name]["state"] for each in results) for name in names}
    accuracy = {name: results[0][name]["accuracy"] for name in names}
    peak = {name: max(on_ranks(peak_memory, name, BATCH)) for name in shown}
    activations = {name: max(on_ranks(peak_memory, name, TRAIN_ROWS)) - peak[name] for name in (STOCK, "recompute")}
    counts_bytes = backend == "gloo"

    rows = [
        [
            name,
            f"{sent[name] / 1e6:.3f}" if counts_bytes else "not measured",
            f"{1000 * seconds[name].median():.1f}",
            f"{peak[name] / 1e6:.0f}",
            f"{state[name] / 1e6:.1f}",
            f"{accuracy[name]:.1f}",
        ]
        for name in shown
    ]

    by_hand = [
        [name, *(f"{(seconds[ours] / seconds[f'{name} by hand']).median():.3f}x" for ours in (name, f"{name} alone"))]
        for name in filter(names.__contains__, BY_HAND)
    ]

    size = sum(each.numel() for each in Digits(VARIANTS[STOCK], data).parameters())
    return "\n\n".join(
        [
            f"A residual MLP of {size / 1e6:.1f} million parameters on scikit-learn's digits ({TRAIN_ROWS} to train, "
            f"{len(data[1]) - TRAIN_ROWS} held out): {ranks} {backend} ranks of {BATCH} samples, {epochs * STEPS} "
            "steps, one seed, default options. All use SGD with momentum at one rate, except that `lars` and `lamb` "
            "(on AdamW) have their own. The fits take their steps in turn. Bytes are what a rank writes to its "
            f"sockets. Bytes and times leave out the first {WARM_EPOCHS * STEPS} steps, and with them DGC's warm-up. "
            "On CPU, memory is the rise of the resident set, which for `compile` includes the compiler.",
            table(["technique", "MB sent a step", "ms a step", "peak MB", "optimizer MB", "accuracy, %"], rows),
            f"Activation memory is the rise in peak memory from a batch of {BATCH} to one of {TRAIN_ROWS}: "
            f"{activations[STOCK] / 1e6:.0f} MB for stock DDP and {activations['recompute'] / 1e6:.0f} MB with "
            "`recompute`.",
            "A step's time as a multiple of torch's own technique, set up by hand under stock DDP. By default ours "
            "also pays for the messages of [uneven training](#training).",
            table(["technique", "by default", "with `uneven_train=False`"], by_hand),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--quick", action="store_true")
    print(run(**vars(parser.parse_args())))
