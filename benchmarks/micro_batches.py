"""What micro-batches and known lengths gain and cost, beside stock DDP and the peers that sort by length."""

import ctypes
import random
import re
import statistics
import sys
import timeit
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import lightning_distplug as dp
from benchmarks.measure import Machine, beside_stock, ms, now, peak_bytes, table, times_by_round, worst
from benchmarks.training import images, make_net
from lightning_distplug.data.cuts import Cutter
from lightning_distplug.training.feeding.global_batches import parts_of
from tests.ranks import QUIET

GLOBAL_BATCH, MICRO_BATCH, WORDS, MOST_TOKENS = 64, 8, 4096, 256
M_MMAP_THRESHOLD = -3
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def paragraphs(count: int) -> list[str]:
    """Return paragraphs of Python's language reference, which comes with the interpreter."""
    every = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    return random.Random(0).sample(sorted(every - {""}), count)


def tokens_of(text: str) -> Tensor:
    return torch.tensor([1 + zlib.crc32(each.encode()) % (WORDS - 1) for each in re.findall(r"\w+|\S", text)])[
        :MOST_TOKENS
    ]


class Timed(pl.LightningModule):
    def on_train_start(self) -> None:
        dist.barrier()
        self.start = now()

    def on_train_end(self) -> None:
        self.seconds = now() - self.start

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3, momentum=0.9)


class Transformer(Timed):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        self.words, self.head = nn.Embedding(WORDS, 256), nn.Linear(256, 2)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def training_step(self, batch: Tensor) -> Tensor:
        first = self.layers(self.words(batch), src_key_padding_mask=batch == 0)[:, 0]
        return nn.functional.cross_entropy(self.head(first), batch[:, 0] % 2)


def fit(machine: Machine, model: Timed, strategy: Any, loader: DataLoader, **options: Any) -> float:
    pl.Trainer(strategy=strategy, max_epochs=1, **machine.trainer_args(), **QUIET, **options).fit(model, loader)
    return model.seconds


def ratios(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contender returns its own seconds. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    times_by_round({name: lambda name=name: times[name].append(contenders[name]()) for name in contenders}, rounds)
    return beside_stock({name: each[1:] for name, each in times.items()})


def train(device: torch.device, machine: Machine, are_equal: bool, steps: int, rounds: int) -> dict[str, float]:
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

    texts, ranks = [tokens_of(each) for each in paragraphs(steps * GLOBAL_BATCH)], dist.get_world_size()
    texts = [each.repeat(48)[:48] for each in texts] if are_equal else texts
    lengths, load = (
        list(map(len, texts)),
        partial(DataLoader, texts, collate_fn=partial(pad_sequence, batch_first=True)),
    )

    def stock(sampler: Any) -> float:
        options = {"accumulate_grad_batches": GLOBAL_BATCH // MICRO_BATCH // ranks}
        return fit(machine, Transformer(), "ddp", load(MICRO_BATCH, sampler=sampler), **options)

    def ours(loader: DataLoader) -> float:
        return fit(machine, Transformer(), dp.DistPlugStrategy(exact_train=True, micro_batch_size=MICRO_BATCH), loader)

    in_order = partial(stock, DistributedSampler(texts, shuffle=False))
    contenders = {"stock": in_order, "ours": partial(ours, dp.with_lengths(load(GLOBAL_BATCH), lengths))}
    grouped = partial(stock, DistributedLengthGroupedSampler(GLOBAL_BATCH // ranks, lengths=lengths))
    return ratios({**contenders, "other": in_order if are_equal else grouped}, rounds)


def predict(device: torch.device, machine: Machine, count: int, rounds: int) -> dict[str, float]:
    from sentence_transformers import SentenceTransformer

    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from embed_texts import PIECES, TextEmbedder

    texts, model, peer = paragraphs(count), TextEmbedder(ENCODER), SentenceTransformer(ENCODER, device=str(device))
    own = texts[dist.get_rank() :: dist.get_world_size()]

    def run(strategy: str, loader: DataLoader, callbacks: list[pl.Callback]) -> None:
        pl.Trainer(strategy=strategy, callbacks=callbacks, **machine.trainer_args(), **QUIET).predict(model, loader)
        dist.barrier()

    def ours() -> None:
        lengths = [len(PIECES.findall(each)) for each in texts]
        run("distplug", dp.with_lengths(DataLoader(texts, 32), lengths), [outputs])

    outputs = dp.GatherOutputs("predict")
    contenders = {
        "stock": partial(run, "ddp", DataLoader(texts, 32), []),
        "ours": ours,
        "other": lambda: (peer.encode(own, batch_size=32), dist.barrier()),
    }
    found = beside_stock(times_by_round(contenders, rounds))
    expected = peer.encode(texts[:8], convert_to_tensor=True).cpu()
    torch.testing.assert_close(outputs.outputs[0]["embedding"][:8], expected, atol=1e-4, rtol=0)
    return found


class Contrastive(Timed):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = make_net()[:-1]

    def training_step(self, batch: Tensor) -> Tensor:
        own = nn.functional.normalize(self.encoder(batch))
        every, offset = dp.gather(own, sync_grads=True, with_offset=True)
        return nn.functional.cross_entropy(own @ every.T, offset + torch.arange(len(own), device=self.device))


def contrast(device: torch.device, machine: Machine, samples: int, rounds: int) -> dict[str, float]:
    def step(**options: Any) -> float:
        return fit(machine, Contrastive(), dp.DistPlugStrategy(exact_train=True, **options), loader)

    loader = DataLoader(images(samples, 48), samples)
    contenders = {"stock": step, "ours": partial(step, micro_batch_size=32, micro_batch_modules=["encoder"])}
    times = ratios(contenders, rounds)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # so that the resident set has only live tensors
    return {**times, **{f"{name} bytes": peak_bytes(each, device) for name, each in contenders.items()}}


def planning_seconds(ranks: int) -> float:
    batch = list(range(ranks * MICRO_BATCH))
    lengths = np.random.default_rng(0).integers(1, MOST_TOKENS, len(batch)).astype(float)
    return statistics.median(
        timeit.repeat(lambda: parts_of([batch], Cutter(ranks, MICRO_BATCH), lengths, 0, 0), number=1, repeat=31)
    )


def run(devices: str, quick: bool) -> str:
    machine = Machine(devices)
    (ranks,), steps, texts = machine.rank_counts([2]), *((1, 64) if quick else (8, 512))
    uneven = worst(machine.run(ranks, train, machine, False, steps, 1 if quick else 3))
    predicted = worst(machine.run(ranks, predict, machine, texts, 1 if quick else 3))
    equal = worst(machine.run(ranks, train, machine, True, 1 if quick else 4, 1 if quick else 15))
    whole = worst(machine.run(ranks, contrast, machine, 128 if quick else 1024, 1 if quick else 3))
    speeds = [
        [work, f"{found['stock']:.1f}", f"{1 / found['ours']:.2f}x", peer, f"{1 / found['other']:.2f}x"]
        for work, found, peer in (
            (f"{steps} training steps", uneven, "transformers' length-grouped sampler, which changes the batches"),
            (f"predict on {texts} texts", predicted, "sentence-transformers' `encode`, on each rank's share"),
        )
    ]
    memory = f"{whole['ours bytes'] / whole['stock bytes']:.3f}x of {whole['stock bytes'] / 1e6:.0f} MB"
    costs = [
        ["training on texts of one length", "stock with accumulation", ms(equal["stock"]), f"{equal['ours']:.3f}x", ""],
        ["the noise", "stock again", "", f"{equal['other']:.3f}x", ""],
        [
            "a contrastive step on 1,024 images in 32s",
            "the whole batch",
            ms(whole["stock"]),
            f"{whole['ours']:.2f}x",
            memory,
        ],
    ]
    return f"""On {ranks} ranks. The texts are paragraphs of Python's language reference, cut at {MOST_TOKENS} tokens.
Training has a transformer of two layers and width 256, with dropout, and global batches of {GLOBAL_BATCH} in
micro-batches of {MICRO_BATCH}; stock DDP accumulates over the same global batches. Prediction has all-MiniLM-L6-v2 in
batches of 32. Ours counts words and signs for the lengths, where sentence-transformers counts characters, and also
gathers the rows in the dataset's order. Memory is the resident set's, with freed blocks returned at once.

{table(["`with_lengths`", "stock DDP, s", "our speed-up", "peer", "its speed-up"], speeds)}

{table(["work", "beside", "its time, ms", "our time", "our peak memory"], costs)}

Planning a step for 1,024 ranks, with a micro-batch of {MICRO_BATCH} for each, takes rank 0
{ms(planning_seconds(1024))} ms."""
