"""The format of training's entry in a checkpoint. All of it loads with `torch.load(weights_only=True)`.

Version 1 (0.2) has no `place`. Versions 2 (0.3) and 3 (0.4) lack the fields that `_from_version_2` and
`_from_version_3` fill in.
"""

from typing import Any, Literal, TypedDict

from torch import Tensor

from lightning_distplug.compat.resumed_scores import LogCall, MetricState
from lightning_distplug.compat.resuming import Counters
from lightning_distplug.data.random_state import RandomState, States
from lightning_distplug.training.feeding.positions import LoaderPosition
from lightning_distplug.training.resume.type_check import require_type

KEY = "distplug_training"
VERSION = 4

# A stage says what is to happen next.
Stage = Literal["start hooks", "step", "validation", "step end", "epoch end"]
START_HOOKS: Stage = "start hooks"  # an epoch's `on_train_epoch_start`
STEP: Stage = "step"  # the next step, or the epoch's end hooks if there is none
VALIDATION: Stage = "validation"  # the validation after the last step, if one is due
STEP_END: Stage = "step end"  # what follows that validation, such as a plateau scheduler's step
EPOCH_END: Stage = "epoch end"  # what follows the module's `on_train_epoch_end`


class RankPart(TypedDict):
    """What differs between ranks."""

    random: States
    at_setup: States  # when the loaders were made
    at_hooks: States  # before this epoch's start hooks
    at_fetch: States  # under which the next batch is loaded
    private: list[States | None]  # for each split stream, the random state that it alone draws from
    positions: list[LoaderPosition]  # each as a dict
    logged: dict[str, tuple[str, str, list[tuple[float, float]]]]  # a key's name, reduction, and weighted values
    log_calls: dict[str, LogCall]
    metrics: dict[str, MetricState]  # by their paths


class UnfinishedHook(TypedDict):
    """The hook in which the checkpoint was saved."""

    name: str
    left: list[str]  # whom it had yet to reach
    monitored: dict[str, Tensor]  # `callback_metrics` at that moment
    validation_metrics: list[str]  # in `on_validation_end`, the paths of those that the validation has updated


class _Steps(TypedDict):
    present: dict[int, float]
    factor: float


class _Items(TypedDict):
    total: float
    divisor: float | None


class _Accumulation(TypedDict):
    """The states of two classes in `gradients/weights.py`."""

    steps: _Steps
    items: _Items


class StoredPlace(TypedDict):
    stage: Stage
    counters: list[int]  # `Counters`
    stamp: list[int]  # of Lightning's own progress, which shows whether someone has edited that
    rank_count: tuple[int, int]  # all ranks, and those with different samples
    ranks: list[RankPart]  # of all ranks, or only of the one that saved after a failure
    saved_by: int
    setup_epoch: int  # in which the loaders were made
    sample_offset: int  # by how many samples this epoch is ahead of its steps, after a resume on another rank count
    are_split: list[bool]
    shapes: list[tuple[int | None, int | None, int | None]]  # each loader's `Shape`
    has_validated: bool
    requires_grad: dict[str, bool]  # for the parameters that hooks have frozen or unfrozen
    gradients: dict[str, Tensor]  # that no optimizer has used yet, as the mean over the ranks
    accumulation: _Accumulation | None  # how those are weighted, in automatic optimisation
    monitored: dict[str, Tensor]  # `callback_metrics`
    epoch_end_names: list[str]  # those of its keys that `on_train_epoch_end` logs
    lacks_scores: bool  # whether the epoch's logged values and metrics had to be left out
    logger_row: dict[str, Tensor]  # of the step or epoch, if the loggers had yet to get it
    hook: UnfinishedHook | None
    before_stop: dict[str, Any] | None  # set if the fit was ending in mid-epoch; see `stops.py`
    changed_after_stop: list[str]  # the names of the module's tensors that have changed since then
    stopped_early: str | None  # the settings under which `EarlyStopping` has ended the fit


class _Order(TypedDict):
    """`exact_train`'s place, which `feeding/global_batches.py` describes."""

    seed: int | None
    sampler_seeds: list[int | None]
    epoch: int
    epoch_offset: int
    steps: int
    checksum: int


# Each of the entry's other keys may be missing.
_ENTRY = {"version": int, "seed": int | None, "order": _Order, "validating": bool, "loaders": list[list[Any]]}


def add_entry(checkpoint: dict[str, Any], state: dict[str, Any]) -> None:
    if state:
        checkpoint[KEY] = {"version": VERSION, **state}


def saved_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the entry, with all but its place checked. Every rank reads the same file, so all raise alike."""
    entry = checkpoint.get(KEY, {})
    if isinstance(entry, dict) and isinstance(version := entry.get("version"), int) and version > VERSION:
        raise ValueError(
            f"The checkpoint's {KEY!r} has version {version}, and this lightning_distplug reads up to "
            f"{VERSION}. Upgrade lightning-distplug, or delete that key to resume without it."
        )
    try:
        require_type(entry, dict[str, Any], "it")
        for name in entry.keys() & _ENTRY.keys():
            require_type(entry[name], _ENTRY[name], name)
    except ValueError as error:
        raise ValueError(_damaged(error, "delete that key")) from None
    return entry


def place_in(entry: dict[str, Any]) -> StoredPlace:
    """Return the entry's place in the present version."""
    try:
        place = _from_version_2(entry["place"]) if entry["version"] < 3 else entry["place"]
        place = _from_version_3(place) if entry["version"] < 4 else place
        require_type(place, StoredPlace, "place")
        _check_parts(place)
    except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(_damaged(error, "set `DistPlugStrategy(exact_resume=False)`")) from error
    return place


def _damaged(error: Exception, fix: str) -> str:
    return (
        f"The checkpoint's entry {KEY!r} is damaged ({type(error).__name__}: {error}). Resume from another "
        f"checkpoint, or {fix} to resume as Lightning does, which repeats some of the epoch's samples."
    )


def _from_version_2(place: dict[str, Any]) -> Any:
    def rank_part(part: dict[str, Any]) -> dict[str, Any]:
        positions = [{**position, "first_indices": None, "passed_over": 0} for position in part["positions"]]
        return {**part, "positions": positions, "log_calls": {}, "metrics": {}}

    return {
        "gradients": {},
        "accumulation": None,
        **place,
        "ranks": list(map(rank_part, place["ranks"])),
        "saved_by": 0,
        "epoch_end_names": [],
        "lacks_scores": False,
        "logger_row": {},
        "hook": None,
        "before_stop": {},  # it does not say whether its epoch's end has run, so a fit at its limit does not run that
        "stopped_early": None,
    }


def _from_version_3(place: dict[str, Any]) -> Any:
    def rank_part(part: dict[str, Any]) -> dict[str, Any]:
        unknown = {"worker_states": [], "worker_batches": 0, "worker_keys": []}
        positions = [{**position, **unknown} for position in part["positions"]]
        return {**part, "positions": positions}

    return {**place, "ranks": list(map(rank_part, place["ranks"])), "changed_after_stop": []}


def _check_parts(place: StoredPlace) -> None:
    """Check what the types alone do not say."""
    (ranks, data_ranks), parts = place["rank_count"], place["ranks"]
    if min(Counters(*place["counters"])) < 0:  # type: ignore[arg-type]
        raise ValueError("a counter is negative")
    if len(parts) not in (1, ranks) or not (0 <= place["saved_by"] < ranks and 0 < data_ranks <= ranks):
        raise ValueError(f"it has the parts of {len(parts)} of {ranks} ranks")
    if place["shapes"] and len(place["are_split"]) != len(place["shapes"]):
        raise ValueError("its lists of loaders differ in length")
    with (random := RandomState()).kept():
        for part in parts:
            if len(part["positions"]) != len(place["shapes"]):
                raise ValueError(f"a rank has positions in {len(part['positions'])} of {len(place['shapes'])} loaders")
            positions: list[Any] = part["positions"]
            if not all(0 <= each["worker_batches"] <= max(each["batches"], 0) for each in positions):
                raise ValueError("a loader's workers are ahead of it")
            for states in random_states_in(part):
                random.set(states)


def random_states_in(part: RankPart) -> list[States]:
    positions: list[Any] = part["positions"]
    starts = [states for position in positions for states in [*position["starts"], *position["worker_states"]]]
    return [
        part["random"],
        part["at_setup"],
        part["at_hooks"],
        part["at_fetch"],
        *starts,
        *filter(None, part["private"]),
    ]
