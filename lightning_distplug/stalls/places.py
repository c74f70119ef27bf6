"""Put a rank's stack into words: what it does, and at which of the user's lines."""

import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from lightning_distplug.compat.stacks import LIGHTNING, Frame, Stack

FETCHING, RUNNING, WAITING = "fetching", "running", "waiting"

_US = "lightning_distplug"
_FRAMEWORKS = (*LIGHTNING, "lightning_utilities", "torch", "torchmetrics", _US)
_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed"
_SYNCING = (
    "torch.distributed",
    _DDP,
    *(f"{_US}.{name}" for name in ("collectives", "lockstep", "training", "evaluation")),
)
_OUR_CALLS = ("gather", "shuffle", "unshuffle", "evenly_divisible_all_gather", "string_list_all_gather")
_LOG = "self.log(sync_dist=True)"
_LIGHTNINGS_CALLS = {
    "log": _LOG,
    "log_dict": _LOG,
    "all_gather": "self.all_gather",
    "save_checkpoint": "save_checkpoint",
    **{name: f"strategy.{name}" for name in ("barrier", "broadcast", "reduce", "reduce_boolean_decision")},
}


class Place(NamedTuple):
    kind: str
    lines: str
    when: str
    collective: str = ""
    worker: str = ""
    on_device: bool = False


def is_own(frame: Frame) -> bool:
    return _may_be_own(frame) and "site-packages" not in frame.file and "dist-packages" not in frame.file


def _may_be_own(frame: Frame) -> bool:
    return not frame.is_in(*_FRAMEWORKS) and not _is_pythons(frame)


def _is_pythons(frame: Frame) -> bool:
    return frame.module.partition(".")[0] in sys.stdlib_module_names


def place_of(stack: Stack, when: str, on_device: bool) -> Place:
    frames = [frame for frame in stack.frames if not _is_pythons(frame)]
    # What a collective calls is not the user's code, though a backend written in Python may look like it.
    calls = [index for index, frame in enumerate(frames) if frame.is_in(_C10D) and _collective(frame)]
    frames = frames[: calls[0] + 1] if calls else frames
    # The user's project may be an installed package.
    own = list(filter(is_own, frames)) or list(filter(_may_be_own, frames))
    below = frames[len(frames) - frames[::-1].index(own[-1]) :] if own else frames
    shown = [own[-1], own[0]] if own else [stack.callback_hook] if stack.callback_hook else []
    if below and below[-1].is_in("torch.autograd"):
        return Place(WAITING, _spell(shown), when, "the backward pass", on_device=on_device)
    if below and below[-1].awaits_prepared_data:
        return Place(WAITING, "", when, "the barrier after prepare_data", on_device=on_device)
    if below and below[-1].is_in(*_SYNCING):
        index, name = next(
            ((index, name) for index, frame in enumerate(below) if (name := _collective(frame))),
            (len(below), "a sync of all ranks"),
        )
        callers = [frame for frame in below[:index] if frame.is_in(*LIGHTNING)]
        return Place(WAITING, _spell(shown or callers[-1:]), when, name, on_device=on_device)
    if stack.worker is not None:
        worker = "DataLoader worker {} (process {})".format(*stack.worker)
        return Place(FETCHING, _spell(shown), when, worker=worker, on_device=on_device)
    kind = FETCHING if any(frame.fetches for frame in frames) else RUNNING
    return Place(kind, _spell(shown if own else frames[-1:] + shown), when, on_device=on_device)


def _collective(frame: Frame) -> str | None:
    """Name the collective that a frame starts, as the user would call it."""
    if frame.holds_logged_values:
        return _LOG
    if frame.is_in(_US) and frame.function in _OUR_CALLS:
        return f"{_US}.{frame.function}"
    if frame.is_in(_US, *LIGHTNING):
        return _LIGHTNINGS_CALLS.get(frame.function)
    if frame.is_in("torchmetrics") and frame.function in ("sync", "compute"):
        return "a metric's compute"
    if frame.is_in(_DDP):
        return "DDP's sync of weights and buffers"
    if frame.is_in(_C10D) and not frame.function.startswith("_"):
        return f"torch.distributed.{frame.function}"
    return None


def _spell(frames: Sequence[Frame]) -> str:
    return ", from ".join(
        f"{os.path.basename(frame.file)}:{frame.line} in {frame.function}" for frame in dict.fromkeys(frames)
    )
