"""What DDP cannot take from a sharded run, and a sharded run from the Trainer."""

from typing import Any

from torch import nn

from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.compat.sharded import ignored_by_ddp, is_dtensor
from lightning_distplug.sharding.storage import is_folder_of_shards


def refuse_sharded_module(module: nn.Module) -> None:
    ignored = ignored_by_ddp(module)
    if sharded := [name for name, each in module.named_parameters() if is_dtensor(each) and name not in ignored]:
        raise ValueError(
            f"{sharded[0]!r} is sharded, by `fully_shard` or `parallelize_module`, and this strategy is DDP, which "
            'needs whole parameters. Set strategy="distplug_fsdp", or `DistPlugModelParallelStrategy(...)`.'
        )


def refuse_sharded_checkpoint(path: Any) -> None:
    if is_folder_of_shards(path):
        raise ValueError(
            f'{path} is a sharded checkpoint. Open it with strategy="distplug_fsdp", which runs on one device too, and '
            "whose `trainer.save_checkpoint` writes a single file."
        )


def refuse_trainer_options(trainer: Any) -> None:
    if trainer.scaler is not None:
        raise ValueError("A sharded model cannot use a loss scaler. Set precision='bf16-mixed'.")
    for each in trainer.callbacks if trainer.state.fn == "fit" else ():
        if is_lightning(each, "WeightAveraging") or is_lightning(each, "StochasticWeightAveraging"):
            raise ValueError(
                f"{type(each).__name__} keeps a whole copy of the model, which cannot take sharded weights. Make the "
                'average a submodule and update it in `on_train_batch_end`, or set strategy="distplug".'
            )
