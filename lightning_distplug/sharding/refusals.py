"""What DDP cannot take from a sharded run."""

from pathlib import Path
from typing import Any

from torch import nn

from lightning_distplug.compat.sharded import REST_OF_CHECKPOINT, ignored_by_ddp, is_dtensor


def refuse_sharded_module(module: nn.Module) -> None:
    ignored = ignored_by_ddp(module)
    if sharded := [name for name, each in module.named_parameters() if is_dtensor(each) and name not in ignored]:
        raise ValueError(
            f"{sharded[0]!r} is sharded, by `fully_shard` or `parallelize_module`, and this strategy is DDP, which "
            'needs whole parameters. Set strategy="distplug_fsdp", or `DistPlugModelParallelStrategy(...)`.'
        )


def refuse_sharded_checkpoint(path: Any) -> None:
    if isinstance(path, str | Path) and Path(path, REST_OF_CHECKPOINT).is_file():
        raise ValueError(
            f'{path} is a sharded checkpoint. Open it with strategy="distplug_fsdp", which runs on one device too, and '
            "whose `trainer.save_checkpoint` writes a single file."
        )
