"""The hooks that shuffle one module's inputs, group its BatchNorm statistics and unshuffle its outputs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group
from lightning_distplug.collectives.permutation import Permutation, derive_seed
from lightning_distplug.collectives.shuffle import shuffle, unshuffle
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.training import STATISTICS, batch_norms

_TRACKER = ModuleTracker()
_HOOKS = Patch(
    "the shuffled module's hooks and `forward`", "training with `BatchShuffle`", "They shuffle, split and unshuffle."
)


class ShuffledModule:
    """Acts only between `start_step` and `end_step`."""

    def __init__(self, name: str, splits: int, group: Group) -> None:
        self.name, self._splits, self._group = name, splits, group
        self._had_steps = self._was_called = False
        self._step_seed: int | None = None
        self._calls = 0
        self._awaiting_backward: list[int] = []  # the seeds of calls that may be recomputed
        self._permutations: list[Permutation] = []  # of the calls that are running
        self._samples = 0  # in the last call, whose layers may be recomputed after it has ended
        self._other_groups: tuple[Tensor, ...] = ()

    def attach(self, module: nn.Module, run: ExitStack) -> None:
        """Put the hooks on until `run` closes."""
        layers = list(batch_norms(module).values()) if self._splits > 1 else []
        # The module may be a BatchNorm itself, whose groups must then lie inside the shuffle.
        run.enter_context(module.register_forward_pre_hook(self._shuffle, with_kwargs=True))
        for layer in layers:
            run.enter_context(layer.register_forward_pre_hook(self._keep_first_group))
            run.enter_context(layer.register_forward_hook(self._add_other_groups, prepend=True))
        run.enter_context(module.register_forward_hook(self._unshuffle))
        # `torch.compile` would reuse a graph that it traced without hooks, such as the query encoder's. It does not
        # check a module's hooks, but it does check whether the module has a `forward` of its own.
        for each in (module, *layers):
            run.enter_context(_HOOKS.wrap(each, "forward", lambda forward: forward))

    @property
    def was_skipped(self) -> bool:
        return self._had_steps and not self._was_called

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
        batch: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        seed = self._next_seed()
        with self._explained(module):
            inputs, permutation = shuffle(batch, group=self._group, seed=seed)
        self._was_called = True
        self._permutations.append(permutation)
        self._samples = permutation.sizes[Channel.open(self._group, "shuffle").me]  # stand-ins may be left out
        return tuple(inputs.pop(index) for index in range(len(args))), inputs

    @torch.compiler.disable
    def _unshuffle(self, module: nn.Module, args: tuple[Any, ...], outputs: Any) -> Any:
        if self._step_seed is None:
            return None
        with self._explained(module):
            return unshuffle(outputs, self._permutations.pop())

    @contextmanager
    def _explained(self, module: nn.Module) -> Iterator[None]:
        try:
            yield
        except CollectiveError as error:
            raise CollectiveError(
                f"BatchShuffle: each input and output of {self.name!r} needs one row for each sample. If it is a "
                f"wrapper that joins several crops, name the backbone inside it{self._example(module)}. ({error})"
            ) from None

    def _example(self, module: nn.Module) -> str:
        layers = {name: len(batch_norms(child)) for name, child in module.named_children()}
        inner = max(layers, key=layers.__getitem__, default=None)
        return f", as in '{self.name}.{inner}'" if inner and layers[inner] and not inner.isdigit() else ""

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
    def _keep_first_group(self, layer: nn.Module, args: tuple[Any, ...]) -> Any:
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
    def _add_other_groups(self, layer: nn.Module, args: tuple[Any, ...], first: Tensor) -> Tensor:
        groups, self._other_groups = self._other_groups, ()
        if not groups:
            return first
        # Under DDP, rank 0's running statistics replace the others'; here the first group's are the ones kept.
        with STATISTICS.set(layer, "track_running_stats", False):
            return torch.cat([first, *(layer.forward(group, *args[1:]) for group in groups)])
