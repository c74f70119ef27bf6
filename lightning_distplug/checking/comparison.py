"""Turn the runs' records into quantities, and say which are the same."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_distplug.checking.probe import Record

SAME, NOISE, PER_RANK, DIFFERS = "same", "noise", "per rank", "DIFFERS"
TRAINING = ("step", "epoch", "gradients", "weights")

Name = tuple[str, str]  # a phase and a logged key, a stage and an output, or "gradients" or "weights" and ""
Piece = tuple[int, str]  # a step and a tensor's name

_TIMES_NOISE, _CANCELLED = 4, 1e-5
_SLACK = {"gradients": 10, "weights": 100}  # sums cancel in a gradient, and Adam divides by its smallest elements


class Quantity(NamedTuple):
    pieces: dict[Piece, Tensor]
    shown: str
    is_per_rank: bool = False  # a step's value that no one has merged


class Verdict(NamedTuple):
    result: str
    piece: Piece = 0, ""  # the first that differs
    gap: float = 0.0  # of that piece, relative to its size
    names: tuple[str, ...] = ()  # of all tensors that differ in that step


def quantities(records: list[Record], one: Record, samples: dict[tuple[str, int], int]) -> dict[Name, Quantity]:
    """Return what rank 0 would report. `samples` has the count for each evaluation loader."""
    first, found = records[0], dict[Name, Quantity]()
    for name, values in first.logged.items():
        is_per_rank = name[0] == "step" and any(repr(each.logged.get(name)) != repr(values) for each in records)
        found[name] = Quantity({(0, ""): torch.tensor(values, dtype=torch.float64)}, f"{values[-1]:.5g}", is_per_rank)
    for stage, loader, path in first.outputs:
        by_rank = [each.outputs.get((stage, loader, path), []) for each in records]
        is_whole = sum(map(len, by_rank[0])) == samples.get((stage, loader))  # a stream that every rank has read
        batches = by_rank[0] if is_whole else [each for own in by_rank for each in own]
        if len({each.shape[1] for each in batches}) == 1:  # or else they are padded, each in its own way
            rows = torch.cat(batches).sort(dim=0).values
            label = f"{path} of loader {loader}" if loader else path
            if len(records) > 1 or len(rows) == samples.get((stage, loader)):
                found[f"{stage} outputs", label] = Quantity({(0, ""): rows}, f"{len(rows)} rows")
    for kind, pieces in ("gradients", first.gradients), ("weights", _without_rounding(first.updates, one)):
        if pieces:
            found[kind, ""] = Quantity(pieces, "")
    return found


def _without_rounding(updates: dict[Piece, Tensor], one: Record) -> dict[Piece, Tensor]:
    """Where a gradient cancels, as for a bias before a normalisation, Adam takes full steps along its rounding."""
    largest: dict[int, float] = defaultdict(float)
    for (step, _), each in one.gradients.items():
        largest[step] = max(largest[step], each[:-1].abs().max().item() if len(each) > 1 else 0)
    result, cancels = {}, dict[str, Tensor]()
    for (step, name), update in updates.items():
        if (gradient := one.gradients.get((step, name))) is not None:
            cancels[name] = cancels.get(name, True) & (gradient[:-1].abs() < _CANCELLED * largest[step])
        fits = name in cancels and cancels[name].shape == update.shape
        result[step, name] = update.masked_fill(cancels[name], 0) if fits else update
    return result


def gaps(kind: str, one: Quantity, other: Quantity) -> dict[Piece, float]:
    """Return each piece's distance, relative to its size. A tiny one is measured by the step's largest."""
    sizes = {piece: _norm(each) for piece, each in one.pieces.items()}
    largest: dict[int, float] = defaultdict(float)
    for (step, name), size in sizes.items():
        if not name.endswith("num_batches_tracked"):
            largest[step] = max(largest[step], size)
    result = {}
    for piece in {**one.pieces, **other.pieces}:
        own, theirs = one.pieces.get(piece), other.pieces.get(piece)
        if own is None or theirs is None:  # DDP gives an unused parameter zeros
            distance = _norm(theirs if own is None else own)  # type: ignore[arg-type]
        elif own.shape != theirs.shape or not torch.equal(own.isfinite(), theirs.isfinite()):
            distance = math.inf
        else:
            distance = _norm(own - theirs)
        floor = largest[piece[0]] / 100 if kind in _SLACK else 1e-3
        result[piece] = distance / (sizes.get(piece, 0) + floor + 1e-30)
    return result


def judge(name: Name, one: Quantity, many: Quantity, repeats: list[Quantity], tolerance: float) -> Verdict:
    kind, verdict = name[0], Verdict(SAME)
    tolerance *= _SLACK.get(kind, 1)
    repeated, measured = [gaps(kind, one, each) for each in repeats], gaps(kind, one, many)
    noise = {piece: max((each.get(piece, 0) for each in repeated), default=0) for piece in measured}
    for step in sorted({step for step, _ in measured}):
        pieces = [piece for piece in measured if piece[0] == step]
        usual = statistics.median(noise[piece] for piece in pieces)  # a small tensor's own is a poor estimate
        unequal = [piece for piece in pieces if measured[piece] > tolerance]
        if unequal and many.is_per_rank:
            return Verdict(PER_RANK)
        if found := [piece for piece in unequal if measured[piece] > _TIMES_NOISE * max(noise[piece], usual)]:
            return Verdict(DIFFERS, found[0], measured[found[0]], tuple(name for _, name in found))
        verdict = Verdict(NOISE) if unequal else verdict
    return verdict


def _norm(values: Tensor) -> float:
    return values.double().nan_to_num(0, 0, 0).norm().item()
