"""MoCo's batch shuffle, as a callback."""

import difflib
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_distplug.batch_shuffle.shuffled_module import ShuffledModule
from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import world_size
from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.compat.namespaces import from_lightning, require_namespace_of
from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.sharded import mesh_groups
from lightning_distplug.compat.trainer_state import group_of
from lightning_distplug.compat.training import batch_norms, submodules_as_written

_STATE_VERSION = 1


class BatchShuffle(pl.Callback):
    """Shuffle a submodule's inputs across ranks in training steps, and return its outputs in the caller's order.

    A sample's key then shares no BatchNorm statistics with its query, which the model could use to cheat.

    Args:
        module: The submodule's dotted name, or several. Each call of each gets its own permutation.
        splits: The number of statistic groups that its BatchNorm layers keep on each rank. One device with
            `splits=N` gives the outputs of N ranks.
        seed: Fixes the permutations. By default they follow rank 0's `torch.initial_seed()`.
    """

    def __init__(self, module: str | Sequence[str], splits: int = 1, seed: int | None = None) -> None:
        names = module.split(",") if isinstance(module, str) else module
        if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f'`module` must be a name such as "encoder_k", or a list of names, not {module!r:.60}.')
        if type(splits) is not int or splits < 1:
            raise ValueError(f"splits={splits!r} is not a count of groups. Pass a whole number from 1.")
        if seed is not None and type(seed) is not int:
            raise TypeError(f"seed={seed!r} is not a whole number. Pass one, or None.")
        self.modules = tuple(name.strip() for name in names)
        self.splits = splits
        self.seed = seed
        self._run_seed: int | None = None
        self._steps = 0
        self._shuffled: list[ShuffledModule] = []
        self._run = ExitStack()

    @property
    def state_key(self) -> str:
        return f"BatchShuffle({', '.join(self.modules)})"

    def state_dict(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION, "seed": self._run_seed, "steps": self._steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > _STATE_VERSION:
            raise ValueError(
                f"The checkpoint's BatchShuffle state has version {state_dict['version']}, and this release reads up "
                f"to {_STATE_VERSION}. Upgrade lightning-distplug."
            )
        self._run_seed, self._steps = state_dict["seed"], state_dict["steps"]

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        require_namespace_of(trainer, self)
        if trainer.global_step == 0:  # a checkpoint's state arrives after this
            self._run_seed, self._steps = None, 0
        # These two hooks run later and may create the submodule.
        is_overridden = from_lightning(trainer, "utilities.model_helpers.is_overridden")
        if not is_overridden("setup", pl_module) and not is_overridden("configure_model", pl_module):
            self._find_modules(pl_module)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for name, module in self._find_modules(pl_module).items():
            layers = batch_norms(module)
            if synced := [path for path, layer in layers.items() if isinstance(layer, nn.SyncBatchNorm)]:
                raise ValueError(
                    f"BatchShuffle: {'.'.join(filter(None, [name, synced[0]]))!r} is a SyncBatchNorm. Its statistics "
                    "cover all ranks' samples in any order, so a shuffle cannot stop them from leaking. Use plain "
                    "BatchNorm there, and leave out `Trainer(sync_batchnorm=True)`."
                )
            if not layers:
                rank_zero_warn(f"BatchShuffle has no effect: {name!r} has no BatchNorm layer. Leave the callback out.")
        ranks = world_size(mesh_groups(trainer)[0])
        if ranks * self.splits == 1 and not getattr(trainer.strategy, "micro_batch_size", None):
            rank_zero_warn("BatchShuffle has no effect on one rank with one statistic group. Pass `splits=4` or more.")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        group, seeds = group_of(trainer), (self.seed, self._run_seed, torch.initial_seed())
        self._run_seed = share(Channel(group), "BatchShuffle", next(seed for seed in seeds if seed is not None))[0]
        self._run.close()
        self._run = until_run_ends(trainer)
        self._run.callback(self._shuffled.clear)
        for name, module in self._find_modules(pl_module).items():
            self._shuffled.append(ShuffledModule(name, self.splits, mesh_groups(trainer)[0]))
            self._shuffled[-1].attach(module, self._run)

    def on_train_batch_start(self, *_: Any) -> None:
        for module in self._shuffled:
            module.start_step(derive_seed(self._run_seed, self._steps))
        self._steps += 1

    def on_after_backward(self, *_: Any) -> None:
        for module in self._shuffled:
            module.after_backward()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        for module in self._shuffled:
            module.end_step()

    def on_train_epoch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.on_train_batch_end(trainer)  # a module can end an epoch between a batch's start and its end
        for module in self._shuffled:
            if module.was_skipped:
                rank_zero_warn(
                    f"BatchShuffle had no effect: no training step called {module.name!r}. Call the module itself, not "
                    "its `forward` or its layers."
                )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._run.close()

    teardown = on_train_end

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shuffled": [], "_run": ExitStack()}

    def _find_modules(self, pl_module: pl.LightningModule) -> dict[str, nn.Module]:
        known = submodules_as_written(pl_module)
        for index, name in enumerate(self.modules):
            if name not in known:
                near = difflib.get_close_matches(name, known) or [child for child in known if "." not in child]
                raise ValueError(
                    f"BatchShuffle: {type(pl_module).__name__} has no submodule {name!r}. "
                    f"Did you mean {' or '.join(map(repr, near[:8]))}?"
                )
            if type(known[name]).forward is nn.Module.forward and "forward" not in vars(known[name]):
                raise ValueError(f"BatchShuffle: {name!r} is a container that is never called. Name what it holds.")
            for other in self.modules[:index]:
                if known[name] in known[other].modules() or known[other] in known[name].modules():
                    raise ValueError(f"BatchShuffle: {other!r} and {name!r} overlap. Name only the outer one, once.")
        return {name: known[name] for name in self.modules}
