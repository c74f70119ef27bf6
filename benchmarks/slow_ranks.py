"""What `balance=True` gains when one of two ranks is slow, and what it costs when none is, beside stock DDP."""

import time
from collections import Counter
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import lightning_distplug as dp
from benchmarks.measure import Machine, ms, now, table, worst
from benchmarks.micro_batches import Timed, fit, ratios

RANKS, PIECES, MICRO_BATCH, WIDTH, SLOWDOWN = 2, 16, 96, 384, 3
SETTLING_STEPS = 18  # that are not timed


class Slowed(Timed):
    """The slow rank sleeps before each micro-batch, for twice as long as its last one took.

    Args:
        slow_rank: `None` if all ranks are equal.
        changes_at: The step from which the other rank is the slow one.
    """

    def __init__(self, slow_rank: int | None, changes_at: float = float("inf")) -> None:
        super().__init__()
        torch.manual_seed(0)
        blocks = [(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.1)) for _ in range(2)]
        self.net = nn.Sequential(*blocks[0], *blocks[1], nn.Linear(WIDTH, 1))
        self.slow_rank, self.changes_at = slow_rank, changes_at
        self.pieces: Counter[int] = Counter()  # by step
        self._started = self._piece_seconds = 0.0

    def training_step(self, batch: Tensor) -> Tensor:
        step = self.global_step
        if self.slow_rank is not None and self.global_rank == (self.slow_rank + (step >= self.changes_at)) % RANKS:
            if self.pieces[step] and self._started:  # before a step's first micro-batch, the rank may have waited
                self._piece_seconds = now() - self._started
            time.sleep((SLOWDOWN - 1) * self._piece_seconds)
            self._started = now()
        if step == SETTLING_STEPS and not self.pieces[step]:
            self.start = now()
        self.pieces[step] += 1
        return (self.net(batch) - batch[:, :1]).square().mean()


class Rows:
    """Gives a batch at once, so that the time is the model's."""

    def __init__(self, steps: int) -> None:
        self._steps, self._table = steps, torch.randn(4096, WIDTH, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self._steps * PIECES * MICRO_BATCH

    def __getitem__(self, indices: list[int]) -> Tensor:
        return self._table[torch.tensor(indices) % len(self._table)]


def train(machine: Machine, model: Slowed, kind: str, steps: int) -> float:
    """Return the seconds for a step. `kind` is "stock", "even" or "balanced"."""
    rows = Rows(SETTLING_STEPS + steps)
    if kind == "stock":
        own = DistributedSampler(rows, shuffle=False)
        loader = DataLoader(rows, None, sampler=BatchSampler(own, MICRO_BATCH, drop_last=False))
        options = {"accumulate_grad_batches": PIECES // RANKS, "use_distributed_sampler": False}
        return fit(machine, model, "ddp", loader, **options) / steps
    loader = DataLoader(rows, None, sampler=BatchSampler(range(len(rows)), PIECES * MICRO_BATCH, drop_last=False))
    strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=MICRO_BATCH, balance=kind == "balanced")
    return fit(machine, model, strategy, loader) / steps


def compare(device: torch.device, machine: Machine, slow_rank: int | None, steps: int, rounds: int) -> dict[str, float]:
    models: dict[str, Slowed] = {}

    def contender(kind: str) -> float:
        models[kind] = Slowed(slow_rank)
        return train(machine, models[kind], kind, steps)

    found = ratios({kind: partial(contender, kind) for kind in ("stock", "even", "balanced")}, rounds)
    if dist.get_rank() == 0:  # whose running statistics are the model's
        torch.testing.assert_close(models["balanced"].state_dict(), models["even"].state_dict(), atol=1e-4, rtol=1e-3)
    return found


def steps_to_follow(device: torch.device, machine: Machine, steps: int) -> int | None:
    """Return the steps from a change of the slow rank until the fast rank has two thirds of the micro-batches."""
    model = Slowed(slow_rank=0, changes_at=SETTLING_STEPS)
    train(machine, model, "balanced", steps)
    return next((step for step in range(steps) if model.pieces[SETTLING_STEPS + step] >= 2 * PIECES / 3), None)


def run(devices: str, quick: bool) -> str:
    machine, rows = Machine(devices), []
    for name, slow_rank, steps, rounds in (("rank 0", 0, 10, 1), ("rank 1", 1, 10, 1), ("none", None, 20, 5)):
        found = worst(machine.run(RANKS, compare, machine, slow_rank, *((2, 1) if quick else (steps, rounds))))
        speeds = 1 / found["even"], 1 / found["balanced"], found["even"] / found["balanced"]
        rows.append([name, ms(found["stock"]), *(f"{each:.2f}x" for each in speeds)])
    followed = machine.run(RANKS, steps_to_follow, machine, 2 if quick else 50)[0]
    header = ["slow", "stock DDP's step, ms", "our speed", "with `balance`", "`balance` beside ours without"]
    return f"""On {RANKS} ranks, of which one sleeps so that it is {SLOWDOWN} times as slow. A step has {PIECES}
micro-batches of {MICRO_BATCH} samples, for a network with BatchNorm and dropout; stock DDP accumulates as many batches.
The best split would be 2x as fast as an even one. The first {SETTLING_STEPS} steps are not timed. The weights with and
without `balance` are checked to be the same.

{table(header, rows)}

When the other rank becomes the slow one, the fast rank has two thirds of the work after
{"more steps than were run" if followed is None else f"{followed} steps"}."""
