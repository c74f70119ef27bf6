"""For what differs: where it starts, and the likely fix."""

import math
import statistics

import torch

from lightning_distplug.checking.comparison import Name, Quantity, Verdict
from lightning_distplug.checking.probe import Record

MICRO = "`DistPlugStrategy(exact_train=True, micro_batch_size=...)`"
_GATHER = "`dp.gather(..., sync_grads=True, with_offset=True)`"
_ITEMS = 'If it is a mean over tokens or pixels, return `{"loss": loss, "num_items": count}`.'
_OFFSET = f"If it couples samples, use {_GATHER}, whose offset takes the place of `rank * len(batch)`."


def about_training(kind: str, verdicts: dict[Name, Verdict], one: Record, many: list[Record], tolerance: float) -> str:
    verdict, weights = verdicts[kind, ""], verdicts.get(("weights", ""), Verdict(""))
    step, name = verdict.piece
    amount = "in its shape or finiteness" if math.isinf(verdict.gap) else f"by {100 * verdict.gap:.2g}%"
    what = f"The gradient of {name!r}" if kind == "gradients" else f"The change of {name!r}"
    text = f"{what} differs first, in step {step}, {amount}. {_cause(kind, step, one, many, tolerance)}"
    untrained = [each for each in weights.names if (step, each) not in one.gradients and weights.piece[0] == step]
    if kind == "gradients" and untrained:
        text += f" {untrained[0]!r} differs by then too. If the step updates it from its batch, use `dp.gather`."
    return text


def _cause(kind: str, step: int, one: Record, many: list[Record], tolerance: float) -> str:
    facts = many[0].facts
    if facts["lossy"]:
        return f"That is the price of {facts['lossy']}. Check without it to see the rest."
    # A step's settings shape its own change of the weights, and only the later gradients.
    if setting := _other_setting(step if kind == "weights" else step - 1, one, many):
        return setting
    if kind == "weights":
        return "The gradients agree so far, so it is changed from one rank's batch alone. Use `dp.gather` for that."
    own, theirs = (_gradient(one, each, step) for each in (one, many[0]))
    factor = float(own @ theirs / (own @ own)) if own.shape == theirs.shape else 1
    if abs(factor - 1) > 0.2 and (theirs - factor * own).norm() < 0.01 * theirs.norm():
        return (
            f"All are {factor:.3g} times one device's, and DDP takes the mean over ranks. Make the loss a mean over "
            "the batch, not a sum. If the step gathers, pass `sync_grads=True`."
        )
    batch = (step - 1) * facts["accumulates"]
    losses = [each.losses[batch] for each in many if batch in each.losses]
    if (facts["micro"] and not facts["micro_modules"]) or batch not in one.losses or not losses:
        return "Look for code that reads the rank, the rank count or the batch's size."
    if math.isclose(statistics.mean(losses), one.losses[batch], rel_tol=tolerance / 10):
        return "The loss is the same, so a gradient is lost on its way. Gather with `sync_grads=True`."
    if facts["exact"] and 1 < step == max(each for each, _ in one.gradients) and facts["plans"]["fit"][0]:
        return f"The steps before agree, and the ranks' parts of the last batch may differ in size. {_OFFSET}"
    if min(losses) < one.losses[batch] < max(losses) and not facts.get("counts_items"):
        return f"The ranks' losses do not average to one device's. {_ITEMS} {_OFFSET}"
    return f"A sample's loss depends on its batch or its rank. {_OFFSET} Random draws need {MICRO}."


def _other_setting(last_step: int, one: Record, many: list[Record]) -> str | None:
    """Name the first of the optimizers' settings, up to `last_step`, that some rank does not share with one device."""
    for key, own in one.settings.items():
        step, *_, name = key
        for rank, record in enumerate(many):
            theirs = record.settings.get(key, own)
            if step <= last_step and not all(map(math.isclose, own, theirs)):
                what = "learning rate" if name == "lr" else f"optimizer's {name!r}"
                shown = [", ".join(f"{number:.5g}" for number in each) for each in (own, theirs)]
                return (
                    f"The gradients agree up to step {step}, but in that step the {what} is {shown[0]} on one device "
                    f"and {shown[1]} on {f'rank {rank}' if rank else 'many'}. Both runs take the same global batches, "
                    "so it must not depend on the rank, on `trainer.world_size` or on one rank's batch size."
                )
    return None


def _gradient(one: Record, record: Record, step: int) -> torch.Tensor:
    found = [record.gradients.get(piece, each * 0)[:-1] for piece, each in one.gradients.items() if piece[0] == step]
    return torch.cat([torch.zeros(0), *found]).double()


def about_value(name: Name, one: Quantity | None, many: Quantity | None, records: list[Record]) -> str:
    phase, key = name
    if one is None or many is None:
        return f"{key} is logged only on {'many devices' if one is None else 'one device'}."
    if phase.endswith("outputs"):
        return (
            f"{key} of {phase.split()[0]} differs, so a sample's result depends on its batch or its rank. For one "
            "device's batches, set `eval_batches='whole'`."
        )
    own, theirs = one.pieces[0, ""], many.pieces[0, ""]
    if own.shape != theirs.shape:
        return f"{key!r} is logged {len(own)} times on one device, and {len(theirs)} times on many."
    at = int((own - theirs).abs().div(own.abs() + 1e-3).nan_to_num(math.inf).gt(1e-5).int().argmax())
    start = f"{key!r} is {own[at]:.5g} on one device and {theirs[at]:.5g} on many"
    if phase == "step":
        return f"{start}, first in step {at + 1}. If it is a mean over tokens, log it with `batch_size=count`."
    typed = key.split("/dataloader_idx")[0]
    by_rank = {each.at_epoch_end.get((phase, typed)) for each in records}
    if by_rank == {None}:
        return (
            f"{start}. Its batches' values are merged as a mean over samples. If it is a mean over something else, log "
            "it with that count as `batch_size`. If it is no mean, use a torchmetrics object or `GatherOutputs`."
            + " For one device's batches, set `eval_batches='whole'`."
            * (phase != "epoch")
        )
    if len(by_rank) == 1:
        return (
            f"{start}. All ranks compute the same at the epoch's end. If that code cuts off padding, delete it: there "
            "is none. If it needs the samples in order, use `GatherOutputs`."
        )
    if lists := records[0].grown_lists.get(phase):
        return (
            f"{start}. Each rank computes it from its own samples. If those are in the lists that its steps fill, add "
            f"the callback `GatherLists({lists})`, and leave the module as it is."
        )
    return (
        f"{start}. Each rank computes it from its own samples. Keep those in a list of the module and name it in the "
        "callback `GatherLists`. Or return them from the step, add `GatherOutputs`, and compute it in "
        "`on_outputs_gathered`."
    )


def about_nothing_compared(one: Record, ignored: list[str]) -> str:
    """Say why each value that the module logged was left out, or else where a value would have been seen."""
    reasons = [about_batch_values(one)]
    if ignored:
        reasons.append(f"`ignore` leaves out {', '.join(map(repr, ignored))}.")
    if one.facts["unjoined"]:
        reasons.append("Training was not compared, and neither was what it logs: see the note.")
    if not any(reasons):
        reasons.append(
            f"In {' and '.join(one.facts['stages'])}, nothing was logged with `self.log`, and no step returned a row "
            "for each sample. What goes to `logger.experiment` is not seen."
        )
    if others := one.facts["other_stages"]:
        reasons.append(f"The module also has {' and '.join(others)}, which `stages` can choose.")
    return " ".join(filter(None, ["There was nothing to compare.", *reasons]))


def about_batch_values(one: Record) -> str:
    """Name the keys that evaluation logs only for single batches. With `on_epoch` too, Lightning adds "_step"."""
    compared = {key for _, key in one.logged}
    keys = [key for key in sorted(one.per_batch) if "_epoch".join(key.rsplit("_step", 1)) not in compared]
    if not keys:
        return ""
    return (
        f"Not compared: {', '.join(map(repr, keys))}. Evaluation logs that for single batches only, and the runs' "
        "batches differ. Log it with `on_epoch=True`."
    )
