"""Turn each rank's `Place` into the one `StoredPlace` of a checkpoint."""

import pickle
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_distplug.collectives.agreement import preparing, send_each
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.compat import hook_calls
from lightning_distplug.compat.resumed_scores import MetricState, compact_copy
from lightning_distplug.compat.resuming import monitored_values, stamp_of, step_is_logged
from lightning_distplug.compat.sharded import holds_gradients_back
from lightning_distplug.compat.training_loops import logger_step
from lightning_distplug.data.random_state import without_arrays
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.feeding.positions import LoaderPosition
from lightning_distplug.training.gradients.automatic import AutomaticRunner
from lightning_distplug.training.resume.checkpoint import (
    EPOCH_END,
    RankPart,
    StoredPlace,
    UnfinishedHook,
    random_states_in,
)
from lightning_distplug.training.resume.gradients import mean_gradients
from lightning_distplug.training.resume.hooks import Hooks
from lightning_distplug.training.resume.loader_plan import shape_of
from lightning_distplug.training.resume.places import Place, Places
from lightning_distplug.training.resume.scores import RankScores, Scores

_CALL = "save_checkpoint"


class Saving:
    """
    Attributes:
        stop_settings: This run's, as `stops.stop_settings` gives them.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        channel: Channel,
        data: Channel,
        loaders: Loaders,
        runner: AutomaticRunner,
        places: Places,
        scores: Scores,
        hooks: Hooks,
    ) -> None:
        self._trainer, self._channel, self._data, self._loaders = trainer, channel, data, loaders
        self._runner, self._places, self._scores, self._hooks = runner, places, scores, hooks
        self.stop_settings = ""

    def together(self) -> StoredPlace:
        """All ranks call this. Only rank 0's result has the ranks' parts and the gradients."""
        channel, places = self._channel, self._places
        can_store_gradients = not holds_gradients_back(self._trainer.lightning_module)
        place = places.current() if can_store_gradients else places.without_gradients()
        parts = [_rank_part(place, place.scores)]
        if channel.peers:
            with preparing(channel, _CALL):
                messages = [pickled(parts[0], "a loader's state")] + [b""] * (channel.size - 1)
            received = send_each(channel, _CALL, messages)
            parts = [] if channel.me else _with_equal_states_shared([pickle.loads(each) for each in received])
        return self._stored(place, parts, saved_by=0, has_scores=place.scores is not None)

    def alone(self) -> StoredPlace:
        """Return what this rank knows, with no word to the others. Its own scores would be wrong for the whole."""
        place = self._places.without_gradients()
        return self._stored(place, [_rank_part(place, None)], saved_by=self._channel.me, has_scores=False)

    def _stored(self, place: Place, parts: list[RankPart], saved_by: int, has_scores: bool) -> StoredPlace:
        trainer, module, background = self._trainer, self._trainer.lightning_module, place.background
        gradients: dict[str, Tensor] = {}
        accumulation: Any = None
        if place.gradients is not None:
            gradients = mean_gradients(module, place.gradients, self._data, keeps=self._channel.me == 0)
            accumulation = self._runner.state_dict() if module.automatic_optimization else None
        latest, row = self._latest_values()
        return StoredPlace(
            stage=place.stage,
            counters=list(place.counters),
            stamp=stamp_of(trainer),
            rank_count=(self._channel.size, self._data.size),
            ranks=parts,
            saved_by=saved_by,
            setup_epoch=background.setup_epoch,
            sample_offset=background.sample_offset,
            are_split=self._loaders.are_split,
            shapes=[tuple(shape_of(each.loader)) for each in self._loaders.plain],  # type: ignore[misc]
            has_validated=background.has_validated,
            requires_grad=self._places.frozen_or_unfrozen(),
            gradients=gradients,
            accumulation=accumulation,
            monitored=_on_cpu({**place.monitored, **latest} if self._is_now(place) else place.monitored),
            epoch_end_names=sorted(self._scores.epoch_end_names()),
            lacks_scores=not has_scores and any(self._scores.so_far(is_in_epoch=True)),
            logger_row=_on_cpu(row) if self._is_now(place) else {},
            hook=self._unfinished_hook(latest) if self._is_now(place) or place.stop is not None else None,
            before_stop=None if place.stop is None else place.stop.changed_schedules(trainer),
            changed_after_stop=[] if place.stop is None else place.stop.changed_tensors(trainer),
            stopped_early=self.stop_settings if place.has_stopped_early else None,
        )

    def _is_now(self, place: Place) -> bool:
        """Return whether the running hooks come before `place`. Those of a step that is run again do not."""
        fetched = self._trainer.fit_loop.batch_idx + 1
        return place.stop is None and place.counters.batches == fetched

    def _latest_values(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the values that Lightning has yet to pass to `callback_metrics`, and to the loggers."""
        trainer = self._trainer
        if self._places.is_after_update and not step_is_logged(trainer):
            latest, row = self._scores.latest(on_step=True)
            return latest, {} if logger_step(trainer) is None else row
        if self._hooks.name == hook_calls.EPOCH_END and not trainer.interrupted:
            latest, row = self._scores.latest(on_step=False)
            return latest, row if self._places.stage == EPOCH_END else {}
        return {}, {}

    def _unfinished_hook(self, latest: Mapping[str, Tensor]) -> UnfinishedHook | None:
        if self._hooks.name is None or not (left := self._hooks.left()):
            return None
        monitored = _on_cpu({**monitored_values(self._trainer), **latest})
        updated = list(self._places.updated_in_validation()) if self._hooks.name == hook_calls.VALIDATION_END else []
        return UnfinishedHook(name=self._hooks.name, left=left, monitored=monitored, validation_metrics=updated)


def _rank_part(place: Place, scores: RankScores | None) -> RankPart:
    logged, log_calls, metrics = scores or RankScores({}, {}, {})
    return RankPart(
        random=without_arrays(place.random),
        at_setup=without_arrays(place.background.at_setup),
        at_hooks=without_arrays(place.background.at_hooks),
        at_fetch=without_arrays(place.reading.random),
        private=list(map(without_arrays, place.reading.private)),
        positions=list(map(_as_dict, place.reading.positions)),
        logged=logged,
        log_calls=log_calls,
        metrics={path: compact_copy(state) for path, state in metrics.items() if _can_store(path, state)},
    )


def _as_dict(position: LoaderPosition) -> Any:
    return position._replace(
        starts=list(map(without_arrays, position.starts)),
        generators=without_arrays(position.generators),
        worker_states=list(map(without_arrays, position.worker_states)),
    )._asdict()


def _on_cpu(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value.detach().cpu() for name, value in values.items() if isinstance(value, Tensor)}


def _can_store(path: str, state: MetricState) -> bool:
    if not (is_plain := _is_plain(state)):
        rank_zero_warn(
            f"The metric {path!r} holds objects that `torch.load(weights_only=True)` refuses, so checkpoints leave it "
            "out. After a resume it counts only the steps since then."
        )
    return is_plain


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (torch.Tensor, bool, int, float, str)


def _with_equal_states_shared(parts: list[RankPart]) -> list[RankPart]:
    """Make equal random states one object, which a checkpoint then holds once."""
    known: dict[bytes, Any] = {}
    for part in parts:
        for states in random_states_in(part):
            for name, state in states.items():
                key = state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)
                states[name] = known.setdefault(key, state)
    return parts
