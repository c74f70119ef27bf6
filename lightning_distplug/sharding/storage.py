"""Where a sharded run's checkpoints lie: in a file or a folder, on a local disk or behind a URL such as `s3://`."""

from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_distplug.compat.sharded import REST_OF_CHECKPOINT, saves_shards


def is_url(path: Any) -> bool:
    return isinstance(path, str) and "://" in path


def rest_file_of(folder: str | Path) -> str:
    """Return the file in a folder of shards that holds all but the weights and the optimizers' states."""
    return f"{str(folder).rstrip('/')}/{REST_OF_CHECKPOINT}"


def is_folder_of_shards(path: Any) -> bool:
    if not isinstance(path, str | Path) or str(path).startswith(("http://", "https://")):
        return False
    filesystem = get_filesystem(path)
    filesystem.invalidate_cache()  # another rank may have written the folder since this one listed it
    return filesystem.isfile(rest_file_of(path))


def save_to_url(strategy: Any, checkpoint: dict[str, Any], url: str) -> None:
    """Write what Lightning's strategy writes to a local disk. It would take `s3://bucket` for a folder named `s3:`."""
    from torch.distributed import checkpoint as dcp

    url, filesystem = strategy.broadcast(url), get_filesystem(url)
    if not saves_shards(strategy):
        if strategy.is_global_zero:
            if is_folder_of_shards(url):  # it would be loaded in the new file's place
                filesystem.rm(url, recursive=True)
            strategy.checkpoint_io.save_checkpoint(checkpoint, url)
        return
    if strategy.is_global_zero and filesystem.isfile(url):
        filesystem.rm(url)
    strategy.barrier()
    optimizers = {f"optimizer_{index}": state for index, state in enumerate(checkpoint.pop("optimizer_states", []))}
    dcp.save({"state_dict": checkpoint.pop("state_dict"), **optimizers}, checkpoint_id=url)
    if strategy.is_global_zero:  # last, since this file marks the folder as complete
        strategy.checkpoint_io.save_checkpoint(checkpoint, rest_file_of(url))
