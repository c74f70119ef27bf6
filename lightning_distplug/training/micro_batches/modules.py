"""`micro_batch_modules`: only these run on one micro-batch at a time (GradCache, Gao et al. 2021)."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.collectives.permutation import derive_seed
from lightning_distplug.data.cuts import Cut
from lightning_distplug.data.plan import even_runs
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.data.whole_tensors import tensors_of
from lightning_distplug.lockstep.stand_in import is_stand_in
from lightning_distplug.submodules.forwards import Forward
from lightning_distplug.submodules.recomputation import checkpointed
from lightning_distplug.submodules.selection import Selector, select
from lightning_distplug.training.batch_norm import running_statistics_kept

_OPTION = "micro_batch_modules"
_TRACKER = ModuleTracker()


class MicroModules:
    """Acts only between `start_step` and `end_step`."""

    def __init__(self, trainer: pl.Trainer, selectors: Sequence[Selector], fit: ExitStack) -> None:
        root, device = trainer.lightning_module, trainer.strategy.root_device
        self._trainer = trainer
        self.named = select(root, selectors, _OPTION)
        self._names = {each: name for name, each in root.named_modules()}
        self._random, self._on_device = RandomState(device), torch.empty(0, device=device)
        self.cut: Cut | None = None
        self._seed = self._steps = 0
        self._calls: Counter[nn.Module] = Counter()
        for module in self.named:
            _InPieces(module, self).install(fit)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a module, such as an average of its weights, runs as it was written

    def start_step(self, cut: Cut, seed: int) -> None:
        self.cut, self._seed, self._calls = cut, seed, Counter()

    def end_step(self) -> None:
        self.cut = None

    @contextmanager
    def watching_first_step(self) -> Iterator[None]:
        self._steps += 1
        before = self._random.checksums() if self._steps == 1 else None
        yield
        if before is not None and not self._calls:
            rank_zero_warn(
                f"{_OPTION} did nothing in the first step, which called none of the modules. Call a module itself, "
                "not one of its methods or layers."
            )
        elif before is not None and before != self._random.checksums():
            rank_zero_warn(
                f"training_step draws random numbers outside {_OPTION}, so runs on different rank counts are alike in "
                "distribution, not in their weights. Draw them in the dataset, or in one of those modules."
            )

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        cut, name = self.cut, self._names[module]
        assert cut is not None
        if _TRACKER.is_bw:
            raise RuntimeError(
                f"{_OPTION}: {name!r} is recomputed by itself, and now also as a part of something else. Have "
                "`recompute`, or your own checkpointing, take only layers inside it or beside it."
            )
        self._calls[module] += 1
        if is_stand_in(self._trainer):
            cut = _for_any_batch(cut, [*args, *kwargs.values()])
        samples = sum(cut.sizes)
        inputs = Tree({**dict(enumerate(args)), **kwargs}, "input", partial(_is_leaf, samples))
        if not (rows := {path for path, leaf in inputs.leaves.items() if _has_rows(samples, leaf)}):
            raise ValueError(
                f"{_OPTION}: no input of {name!r} has a row for each of this rank's {samples} samples. If the step "
                "joins several views of a batch, call the module once for each."
            )
        outputs, edges = [], itertools.pairwise(itertools.accumulate(cut.sizes, initial=0))
        for place, (start, stop) in zip(cut.places, edges, strict=True):
            own = inputs.rebuild(
                {path: leaf[start:stop] if path in rows else leaf for path, leaf in inputs.leaves.items()}
            )
            own_args = [own.pop(index) for index in range(len(args))]
            seed = derive_seed(self._seed, name, self._calls[module], place)
            piece = partial(self._run_piece, module, forward, seed, start == 0)
            if torch.is_grad_enabled() and len(cut.sizes) > 1:
                outputs.append(checkpointed(module, piece, self._on_device, own_args, own, _OPTION))
            else:
                outputs.append(piece(*own_args, **own))
        return _joined(name, outputs, cut.sizes)

    def _run_piece(
        self, module: nn.Module, forward: Callable[..., Any], seed: int, is_first: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._random.kept(), nullcontext() if is_first else running_statistics_kept(module):
            self._random.seed(seed)
            return forward(*args, **kwargs)


class _InPieces(Forward):
    def __init__(self, module: nn.Module, owner: MicroModules | None) -> None:
        super().__init__(module)
        self._owner = owner

    @torch.compiler.disable
    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self._owner is None or self._owner.cut is None:
            return self.__wrapped__(*args, **kwargs)
        return self._owner.run(self.module, self.__wrapped__, args, kwargs)


def _for_any_batch(cut: Cut, inputs: list[Any]) -> Cut:
    """After a skip, a rank stands in on a borrowed batch, which may have another size than its own part."""
    tensors = [each for each in tensors_of(inputs).leaves.values() if isinstance(each, Tensor) and each.ndim]
    if not tensors or any(len(each) == sum(cut.sizes) for each in tensors):
        return cut
    samples = len(tensors[0])
    sizes = list(map(len, even_runs(range(samples), math.ceil(samples / max(cut.sizes)))))
    return cut._replace(places=range(len(sizes)), sizes=sizes)


def _has_rows(samples: int, leaf: Any) -> bool:
    return (isinstance(leaf, list) or (isinstance(leaf, Tensor) and leaf.ndim > 0)) and len(leaf) == samples


def _is_leaf(samples: int, node: Any) -> bool:
    """A list of crops is structure, and a list of texts is rows."""
    is_structure = isinstance(node, list) and all(
        isinstance(each, Tensor) and _has_rows(samples, each) for each in node
    )
    return isinstance(node, Tensor) or (_has_rows(samples, node) and not is_structure)


def _joined(name: str, outputs: list[Any], sizes: Sequence[int]) -> Any:
    trees = [Tree(each, "output", lambda node: isinstance(node, Tensor)) for each in outputs]
    joined: dict[str, Tensor | None] = {}
    for path in trees[0].leaves:
        parts = [tree.leaves.get(path) for tree in trees]
        if all(part is None for part in parts):
            joined[path] = None
        elif all(isinstance(part, Tensor) and _has_rows(size, part) for part, size in zip(parts, sizes, strict=True)):
            joined[path] = torch.cat(parts) if len(parts) > 1 else parts[0]  # type: ignore[arg-type]
        else:
            raise ValueError(
                f"{_OPTION}: {path} of {name!r} is not a tensor with a row for each sample, so the micro-batches' "
                "cannot be joined. Name a module that returns only such tensors, and compute the loss outside it."
            )
    return trees[0].rebuild(joined)
