"""The hooks that shuffle one module's inputs, group its BatchNorm statistics and unshuffle its outputs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from lightning_distplug.collectives.group import rank
from lightning_distplug.collectives.permutation import Permutation, derive_seed
from lightning_distplug.collectives.shuffle import shuffle, unshuffle

_TRACKER = ModuleTracker()


def batch_norms(module: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}


class ShuffledModule:
    """Acts only between `start_step` and `end_step`."""

    def __init__(self, name: str, module: nn.Module, splits: int) -> None:
        self.name, self._splits = name, splits
        self._had_steps = self._was_called = False
        self._step_seed: int | None = None
        self._calls = 0
        self._awaiting_backward: list[int] = []  # the seeds of calls that may be recomputed
        self._permutations: list[Permutation] = []  # of the calls that are running
        self._samples = 0  # in the last call, whose layers may be recomputed after it has ended
        self._other_groups: tuple[Tensor, ...] = ()
        self._handles: list[RemovableHandle] = []
        # The module may be a BatchNorm itself, whose groups must then lie inside the shuffle.
        self._handles.append(module.register_forward_pre_hook(self._shuffle, with_kwargs=True))
        for layer in batch_norms(module).values() if splits > 1 else ():
            self._handles.append(layer.register_forward_pre_hook(self._keep_first_group))
            self._handles.append(layer.register_forward_hook(self._add_other_groups, prepend=True))
        self._handles.append(module.register_forward_hook(self._unshuffle))

    @property
    def was_skipped(self) -> bool:
        return self._had_steps and not self._was_called

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def start_step(self, seed: int) -> None:
        self._had_steps = True
        self._step_seed, self._calls, self._awaiting_backward, self._permutations = seed, 0, [], []

    def after_backward(self) -> None:
        self._awaiting_backward = []

    def end_step(self) -> None:
        self._step_seed = None

    @torch.compiler.disable
    def _shuffle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._step_seed is None:
            return None
        # Positions as keys: a tuple of arguments could be taken for a list of samples.
        inputs, permutation = shuffle({**dict(enumerate(args)), **kwargs}, seed=self._next_seed())
        self._was_called = True
        self._permutations.append(permutation)
        self._samples = permutation.sizes[rank()]
        return tuple(inputs.pop(index) for index in range(len(args))), inputs

    @torch.compiler.disable
    def _unshuffle(self, module: nn.Module, args: tuple[Any, ...], outputs: Any) -> Any:
        return None if self._step_seed is None else unshuffle(outputs, self._permutations.pop())

    def _next_seed(self) -> int:
        if not _TRACKER.is_bw:
            self._calls += 1
            self._awaiting_backward.append(derive_seed(self._step_seed, self.name, self._calls))
        elif len(self._awaiting_backward) != 1:  # activation checkpointing must repeat the first pass's permutation
            raise RuntimeError(
                f"BatchShuffle: {self.name!r} is recomputed in the backward pass and was called several times, so "
                "its permutation is unknown. Recompute the layers inside it, not the module itself or one around it."
            )
        return self._awaiting_backward[-1]

    @torch.compiler.disable
    def _keep_first_group(self, layer: _BatchNorm, args: tuple[Any, ...]) -> Any:
        self._other_groups = ()
        if self._step_seed is None or not layer.training or not self._samples:
            return None
        rows, samples = args[0], self._samples
        if len(rows) % samples:
            raise ValueError(
                f"BatchShuffle: a BatchNorm in {self.name!r} got {len(rows)} rows for {samples} samples, so "
                f"splits={self._splits} cannot group them by sample. Use splits=1."
            )
        # BatchNorm needs two values a channel, which a short last batch may not give each group.
        groups = min(self._splits, samples if rows.numel() > samples * rows.shape[1] else max(1, samples // 2))
        by_sample = rows.unflatten(0, (samples, -1)).tensor_split(groups)
        first, *others = (group.flatten(0, 1) for group in by_sample)
        self._other_groups = tuple(others)
        return (first, *args[1:])

    @torch.compiler.disable
    def _add_other_groups(self, layer: _BatchNorm, args: tuple[Any, ...], first: Tensor) -> Tensor:
        groups, self._other_groups = self._other_groups, ()
        if not groups:
            return first
        # Under DDP, rank 0's running statistics replace the others'; here the first group's are the ones kept.
        tracked, layer.track_running_stats = layer.track_running_stats, False
        try:
            return torch.cat([first, *(layer.forward(group, *args[1:]) for group in groups)])
        finally:
            layer.track_running_stats = tracked
