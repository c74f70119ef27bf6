"""The strategy's options for training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.data.lengths import lengths_of
from lightning_distplug.submodules.selection import Selector


class TrainingOptions(NamedTuple):
    exact: bool
    exact_resume: bool
    shard_streams: bool | None
    micro_batch_size: int | None
    micro_batch_modules: Sequence[Selector]
    is_sharded: bool
    balance: bool = False

    def cuts_by_length(self, loaders: Sequence[Any]) -> bool:
        """Warn if the loaders have lengths that cannot be used."""
        if all(lengths_of(each) is None for each in loaders):
            return False
        if self.micro_batch_size is None:
            reason = "it needs `DistPlugStrategy(exact_train=True, micro_batch_size=...)`"
        elif self.micro_batch_modules:
            reason = "with `micro_batch_modules`, a rank's samples are collated as one batch"
        elif len(loaders) > 1:
            reason = "sorting would part the samples of combined loaders"
        else:
            return True
        rank_zero_warn(f"with_lengths has no effect on the training loader: {reason}.")
        return False
