"""Name what would make the result depend on how a global batch is cut."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_distplug.compat.namespaces import is_ours
from lightning_distplug.compat.sharded import is_dtensor, local
from lightning_distplug.compat.training import batch_norms, in_place_count, stored_tensors, submodules_as_written
from lightning_distplug.data.digests import DIGESTED_STEPS, digest

MODULES_ADVICE = "Name the encoders in `DistPlugStrategy(micro_batch_modules=[...])`, and the step runs only once."

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout


class StateWatch:
    """Notices a `training_step` that changes parameters or buffers, as a queue or a moving average does."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tensors: list[tuple[str, dict[str, Any], str]] = []
        self._read_at = -1
        self._movable: set[int] = set()

    @contextmanager
    def unchanged(self, step: int) -> Iterator[None]:
        # A change through `.data` shows only in the values, which the host has to wait for.
        by_value = step in DIGESTED_STEPS and step != self._read_at
        if by_value or not self._tensors:
            self._tensors, self._read_at = stored_tensors(self._module), step
            # On CUDA, `flatten_parameters` moves these into one block of memory, which leaves their values alone.
            recurrent = (layer for layer in self._module.modules() if isinstance(layer, nn.RNNBase))
            self._movable = {id(each) for layer in recurrent for each in layer.parameters()}
        before = self._marks(by_value)
        yield
        for (name, _, _), first, last in zip(self._tensors, before, self._marks(by_value), strict=True):
            if first == last or (first and last and first[0] != last[0]):  # FSDP has gathered it, or let it go
                continue
            raise RuntimeError(
                f"micro_batch_size: training_step changes {name!r}, and would do so once for each of a rank's "
                f"micro-batches. {MODULES_ADVICE}"
            )

    def _marks(self, by_value: bool) -> list[Any]:
        def mark(tensor: Tensor) -> tuple[Any, ...]:
            is_shard = is_dtensor(tensor)
            storage = None if is_shard else tensor.data_ptr(), in_place_count(tensor)
            return is_shard, id(tensor) in self._movable or storage, by_value and digest(local(tensor).data)

        tensors = (table.get(key) for _, table, key in self._tensors)
        return [None if each is None else mark(each) for each in tensors]


def refuse_conflicts(trainer: pl.Trainer, named: Collection[nn.Module]) -> None:
    """`named` are the modules that run on micro-batches. Without any, the whole step does."""
    module, conflict = trainer.lightning_module, None
    cut = {each for root in named or [module] for each in root.modules()}
    if synced := [
        name for name, each in batch_norms(module).items() if isinstance(each, nn.SyncBatchNorm) and each in cut
    ]:
        conflict = (
            f"{synced[0]!r} is a SyncBatchNorm, but each micro-batch has statistics of its own. Use plain BatchNorm, "
            "and leave out `Trainer(sync_batchnorm=True)`."
        )
    elif not named and not module.automatic_optimization:
        conflict = f"in manual optimisation, each run of training_step steps the optimizer. {MODULES_ADVICE}"
    elif getattr(trainer.strategy.model, "static_graph", False):
        conflict = "`static_graph=True` syncs the gradients of every micro-batch. Leave that option out."
    for shuffle in (each for each in trainer.callbacks if is_ours(each, "BatchShuffle")):  # type: ignore[attr-defined]
        for name in shuffle.modules:
            if (shuffled := submodules_as_written(module)[name]) not in named and (shuffled in cut or not named):
                conflict = f"BatchShuffle needs the whole batch at {name!r}. Name that in `micro_batch_modules`."
        if shuffle.splits > 1:
            conflict = "the micro-batches are BatchShuffle's statistic groups. Leave out its `splits`."
    if conflict:
        raise ValueError(f"micro_batch_size: {conflict}")


def warn_about_layers(module: nn.Module, named: Collection[nn.Module] | None) -> None:
    """Name the layers that see one rank's part of a batch. `named` is `None` without micro-batches."""
    cut = {each for root in named or () for each in root.modules()}
    layers = {name: layer for name, layer in module.named_modules() if layer.training and layer not in cut}
    advice = (
        "Set `DistPlugStrategy(micro_batch_size=...)` to the samples that one device takes at a time."
        if named is None
        else "Add its module to `micro_batch_modules`."
    )
    plain = (name for name, layer in batch_norms(module).items() if not isinstance(layer, nn.SyncBatchNorm))
    if found := [name for name in plain if name in layers]:
        rank_zero_warn(
            f"exact_train: {found[0]!r} is a BatchNorm, whose statistics cover one rank's part of a batch, so the "
            f"result depends on the rank count. {advice}"
        )
    if found := [name for name, layer in layers.items() if isinstance(layer, _DROPOUTS) and layer.p > 0]:
        rank_zero_warn(
            f"exact_train: {found[0]!r} draws dropout masks on each rank, so runs on different rank counts are alike "
            f"in distribution, not in their weights. {advice}"
        )
