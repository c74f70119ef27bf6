"""What the ranks hold apart, put into a checkpoint and back."""

import time
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import move_data_to_device

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.group import Group, rank, world_size
from lightning_distplug.compat.trainer_state import run_store
from lightning_distplug.optimizations.fit import Fit

KEY = "distplug_optimizations"
VERSION = 1
PATIENCE = 10.0  # seconds that a failed rank waits for the others to fail too


class Checkpointer:
    """Saves on all ranks together, or on one alone if that one has failed."""

    def __init__(self, fit: Fit, group: Group, applied: list[str]) -> None:
        self.fit = fit
        self.applied = applied
        self.group = group
        self._store = run_store(fit.trainer, "interrupted") if fit.trainer.world_size > 1 else None
        self._all_interrupted: bool | None = None
        self._world_size = world_size(self.group)

    def before_weights(self) -> None:
        if self.fit.reducer is not None and self._together():
            self.fit.reducer.before_checkpoint()

    def merge_shards(self, shard: dict[str, Any]) -> dict[str, Any]:
        """Return, on rank 0, the state dict that the unsharded optimizer would have."""
        if not self._together():
            return shard
        state = {number: value for each in self._collect(shard["state"]) for number, value in each.items()}
        return {**shard, "state": dict(sorted(state.items()))}

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        if not self.applied or "optimizer_states" not in checkpoint:
            return
        saved: dict[str, Any] = {"version": VERSION, "applied": self.applied, "reducer": None}
        reducer = self.fit.reducer
        if reducer is not None:
            ranks = self._collect(reducer.rank_state()) if self._together() else []
            saved["reducer"] = {"name": reducer.name, "kept": reducer.kept, "ranks": ranks}
        saved["shards_missing"] = "sharding" in self.applied and not self._together()
        if (reducer is not None or "sharding" in self.applied) and not self._together():
            warnings.warn("The other ranks are not saving, so this checkpoint lacks their state.", stacklevel=1)
        checkpoint[KEY] = saved

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        """Call this after the optimizers are restored. Every rank reads the same file, so all decide alike."""
        saved = checkpoint.get(KEY, {"applied": [], "reducer": None, "shards_missing": False})
        reducer, before = self.fit.reducer, saved["reducer"]
        notes = []
        if saved["applied"] != self.applied:
            notes.append(f"it was trained with optimizations {saved['applied']}, and this run has {self.applied}")
        if saved["shards_missing"]:
            notes.append("rank 0 saved it without the other ranks, so the other shards' optimizer state was reset")
        if reducer is not None and (before is None or before["name"] != reducer.name):
            notes.append(f"{reducer.name} starts with its per-rank state reset")
        if before is not None:
            lost = f"so {before['name']}'s per-rank state was reset: {before['kept']}"
            if reducer is None or before["name"] != reducer.name:
                notes.append(f"this run has no {before['name']}, {lost}")
            elif not before["ranks"]:
                notes.append(f"rank 0 saved it without the other ranks, {lost}")
            elif len(before["ranks"]) != world_size(self.group):
                notes.append(f"the rank count was {len(before['ranks'])} and is now {world_size(self.group)}, {lost}")
            else:
                reducer.load_rank_state(before["ranks"][rank(self.group)])
        if notes and rank(self.group) == 0:
            warnings.warn(f"Resuming from a checkpoint: {'; '.join(notes)}. All else was kept.", stacklevel=1)

    def _collect(self, state: dict[Any, Any]) -> list[Any]:
        """Return every rank's state on rank 0's CPU, and nothing on the others."""
        own = move_data_to_device(state, torch.device("cpu"))
        return gather_over(Channel(self.group), [own], dst=0, call="checkpoint", root="state") or []

    def _together(self) -> bool:
        """Tell whether every rank is saving. After an exception, the others may be deep in another collective."""
        if world_size(self.group) != self._world_size:
            return False  # the process group has been destroyed since the fit
        if not self.fit.trainer.interrupted or self._store is None:
            return True
        if self._all_interrupted is None:
            self._all_interrupted = self._all_arrive(self._store)
        return self._all_interrupted

    def _all_arrive(self, store: dist.Store) -> bool:
        deadline = time.monotonic() + PATIENCE
        # Ranks that stopped at different places have nothing that can be joined.
        place = f"{self.fit.trainer.global_step}/{sorted(self.fit.reducer.apart) if self.fit.reducer else []}"
        present = store.add(place, 1)
        while present < world_size(self.group) and time.monotonic() < deadline:
            time.sleep(0.05)
            present = store.add(place, 0)
        # The first verdict stands, so a rank that comes late cannot wait for one that has given up.
        verdict = store.compare_set("verdict", "", "all" if present == world_size(self.group) else "some")
        return verdict == b"all"


def require_known_version(checkpoint: Mapping[str, Any]) -> None:
    version = checkpoint.get(KEY, {}).get("version", VERSION)
    if version > VERSION:
        raise ValueError(
            f"The checkpoint's {KEY!r} has version {version}, and this lightning_distplug reads up to {VERSION}. "
            "Upgrade lightning-distplug, or delete that key to resume without it."
        )
