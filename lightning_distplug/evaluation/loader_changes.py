"""The loop draws from our copy of a loader. What the user sets on the loader later must reach that copy."""

import copy
from typing import Any

from torch.utils.data import DataLoader

from lightning_distplug.adapters.torchdata import without_position
from lightning_distplug.compat.loaders import index_sampler
from lightning_distplug.data.shard import Shard


class LoaderChanges:
    """Follows the loader that the user has made, and its `view`, which is the one in `trainer.val_dataloaders`."""

    def __init__(self, shard: Shard, view: DataLoader) -> None:
        self._shard, self._view = shard, view
        self._of_original, self._of_view = _NewAttributes(shard.original), _NewAttributes(view)
        batched = [] if shard.batch_size is None else [shard.original, view]
        self._of_batch_samplers = [_NewAttributes(index_sampler(loader)) for loader in batched]

    def apply_to(self, own_copy: DataLoader) -> None:
        """Pass on what has been set since the last call. A loader's place in its data stays its own."""
        kept = {"_iterator", *without_position(own_copy)}
        for changes, target in (self._of_original, self._view), (self._of_view, own_copy):
            vars(target).update({name: value for name, value in changes.take().items() if name not in kept})
        for changes in self._of_batch_samplers:
            if (batch_size := changes.take().get("batch_size")) is not None:
                self._shard.source = copy.copy(self._shard.source)
                self._shard.source.batch_size = self._shard.batch_size = batch_size


class _NewAttributes:
    def __init__(self, owner: object) -> None:
        self._owner, self._seen = owner, dict(vars(owner))

    def take(self) -> dict[str, Any]:
        """Return the attributes that have been assigned since the last call."""
        seen, self._seen = self._seen, dict(vars(self._owner))
        return {name: value for name, value in self._seen.items() if name not in seen or seen[name] is not value}
