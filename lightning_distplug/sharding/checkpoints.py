"""Checkpoints that open on any mesh. A single file is one device's, and a folder is Lightning's."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lightning_distplug.compat.sharded import index_of_shards, is_dtensor, laid_out_like, saves_shards, whole
from lightning_distplug.compat.trainer_state import run_store
from lightning_distplug.component import Component
from lightning_distplug.sharding.storage import is_folder_of_shards, is_url, rest_file_of, save_to_url

_log = logging.getLogger(__name__)

Proceed = Callable[..., Any]

_PATIENCE = 10.0  # seconds for all ranks to arrive at a checkpoint after an exception


def _as_written(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


class Checkpoints(Component):
    """It restores in DDP's order, so that the place in the data is known before the loaders are made.

    Lightning's own loading pairs optimizer states with the wrong parameters unless an optimizer has them all.
    """

    _folder: str | Path | None = None
    _weights: tuple[Mapping[str, Any], bool] | None = None  # that wait for the sharding
    _store: dist.Store | None = None
    _is_set_up = _is_given_up = False
    _attempts = 0

    def start(self, run: ExitStack) -> None:
        self._store = run_store(self.trainer, "sharded") if self.trainer.world_size > 1 else None

    def load_checkpoint(self, proceed: Proceed, path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._folder = (path if is_url(path) else Path(path)) if is_folder_of_shards(path) else None
        if self._folder is not None:
            with get_filesystem(path).open(rest_file_of(path), "rb") as file:
                rest = torch.load(file, map_location="cpu", weights_only=weights_only)
            # Lightning asks for this key. The states are read once there are optimizers.
            return {**rest, "optimizer_states": []} if "lr_schedulers" in rest else rest
        if Path(path).is_file():  # mapped, so that a host's ranks share one copy
            return torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
        # Lightning 2.5 has no such argument, and never passes it.
        options = {} if weights_only is None else {"weights_only": weights_only}
        return self.trainer.strategy.checkpoint_io.load_checkpoint(path, **options)

    def load_model_state_dict(self, proceed: Proceed, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._weights = checkpoint, strict
        if self._is_set_up:
            self._load_weights()

    def setup(self, proceed: Proceed, trainer: pl.Trainer) -> None:
        proceed(trainer)
        self._is_set_up = True
        if self._weights is not None:
            self._load_weights()

    def _load_weights(self) -> None:
        assert self._weights is not None
        (checkpoint, strict), self._weights, module = self._weights, None, self.trainer.lightning_module
        own = module.state_dict()
        names = {_as_written(name): name for name in own}
        if self._folder is not None:
            read = self._read("state_dict", lambda path: own.get(names.get(_as_written(path[0]), "")))
            stored = _nested(read)
        else:
            stored = checkpoint["state_dict"]
        stored = {names.get(_as_written(name), name): value for name, value in stored.items()}
        module.load_state_dict({name: _fitted(value, own.get(name)) for name, value in stored.items()}, strict=strict)

    def load_optimizer_state_dict(self, proceed: Proceed, checkpoint: Mapping[str, Any]) -> None:
        for index, optimizer in enumerate(self.trainer.optimizers):
            stored = checkpoint["optimizer_states"][index] if self._folder is None else self._read_optimizer(index)
            keys = (key for group in stored["param_groups"] for key in group["params"])
            parameters = dict(zip(keys, _parameters(optimizer), strict=False))  # torch checks the lengths
            state = {
                key: apply_to_collection(entry, Tensor, _fitted, parameters.get(key))
                for key, entry in stored["state"].items()
            }
            optimizer.load_state_dict({**stored, "state": state})

    def _read_optimizer(self, index: int) -> dict[str, Any]:
        named = {_as_written(name): each for name, each in self.trainer.lightning_module.named_parameters()}
        stored = _nested(self._read(f"optimizer_{index}", lambda path: named.get(path[1])))
        if "param_groups" not in stored:
            raise KeyError(f"{self._folder} has no state of optimizer {index}. Resume with those that wrote it.")
        return {"state": stored.get("state", {}), "param_groups": stored["param_groups"]}

    def _read(self, top: str, like: Callable[[tuple[Any, ...]], Any]) -> dict[tuple[Any, ...], Any]:
        """Return what the folder has under `top`, by its path. A tensor is sharded as what `like` returns for that."""
        from torch.distributed import checkpoint as dcp

        index = index_of_shards(self._folder)
        paths = {key: path[1:] for key, path in index.planner_data.items() if path[0] == top}
        entries: dict[str, Any] = dict.fromkeys(paths)
        for key, path in paths.items():
            form: Any = index.state_dict_metadata[key]
            if hasattr(form, "size"):
                dtype, model = form.properties.dtype, like(path)
                is_sharded = is_dtensor(model) and model.shape == form.size
                entries[key] = (
                    torch.empty_like(model, dtype=dtype) if is_sharded else torch.empty(form.size, dtype=dtype)
                )
        dcp.load(entries, checkpoint_id=self._folder)
        return {path: entries[key] for key, path in paths.items()}

    def lightning_module_state_dict(self, proceed: Proceed) -> dict[str, Any]:
        self._is_given_up = self.trainer.interrupted and not self._all_arrive()
        if self._is_given_up:
            _log.error(
                "No checkpoint is saved on this exception: it needs every rank's shards, and some rank is stuck."
            )
            return {}
        if saves_shards(self.trainer.strategy):
            return proceed()
        return self._on_rank_zero(self.trainer.lightning_module.state_dict())

    def optimizer_state(self, proceed: Proceed, optimizer: Optimizer) -> dict[str, Any]:
        if self._is_given_up:
            return {}
        return proceed(optimizer) if saves_shards(self.trainer.strategy) else self._on_rank_zero(optimizer.state_dict())

    def save_checkpoint(
        self, proceed: Proceed, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if not self.trainer.is_global_zero and "state_dict" in checkpoint:  # or any rank's buffers might be stored
            checkpoint["state_dict"] = {key: each for key, each in checkpoint["state_dict"].items() if is_dtensor(each)}
        if self._is_given_up:
            return
        if is_url(filepath) and storage_options is None:  # Lightning refuses those options
            save_to_url(self.trainer.strategy, checkpoint, filepath)
        else:
            proceed(checkpoint, filepath, storage_options)

    def _on_rank_zero(self, state: Any) -> Any:
        """The other ranks keep the keys, for the hooks that edit a checkpoint."""

        def on_host(tensor: Tensor) -> Tensor:
            if not is_dtensor(tensor):
                return tensor
            full = whole(tensor.to(self.trainer.strategy.root_device))
            return full.cpu() if self.trainer.is_global_zero else tensor

        return apply_to_collection(state, Tensor, on_host)

    def _all_arrive(self) -> bool:
        if self._store is None:
            return True
        self._attempts += 1
        store, end = dist.PrefixStore(str(self._attempts), self._store), time.monotonic() + _PATIENCE
        with suppress(RuntimeError):  # the store ends with rank 0
            store.add("arrived", 1)
            while (missing := store.add("arrived", 0) < self.trainer.world_size) and time.monotonic() < end:
                time.sleep(0.05)
            return store.compare_set("verdict", "", "some" if missing else "all") == b"all"  # type: ignore[arg-type]
        return False


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _fitted(value: Any, like: Any) -> Any:
    if not isinstance(value, Tensor) or is_dtensor(value):
        return value
    # A mapped file may be overwritten by the next checkpoint.
    return laid_out_like(value, like) if is_dtensor(like) and like.shape == value.shape else value.clone()


def _nested(entries: Mapping[tuple[Any, ...], Any]) -> Any:
    """Undo torch's flattening, in which a number is a place in a list."""
    if () in entries:
        return entries[()]
    children: dict[Any, dict[tuple[Any, ...], Any]] = defaultdict(dict)
    for path, value in entries.items():
        children[path[0]][path[1:]] = value
    if children and all(isinstance(key, int) for key in children):
        return [_nested(children[key]) for key in sorted(children)]
    return {key: _nested(each) for key, each in children.items()}
