"""What `check` changes in its own copies of the user's strategy and loaders."""

from typing import Any

from torch.utils.data import DataLoader

from lightning_distplug.compat.loaders import with_attributes


def unplace(strategy: Any, is_alone: bool) -> None:
    """Have the strategy forget its devices and launcher, and keep its other options."""
    strategy.accelerator = strategy.parallel_devices = strategy.cluster_environment = strategy.precision_plugin = None
    strategy._device_spec = strategy._process_group_backend = None
    strategy._start_method = "popen"
    if is_alone and hasattr(strategy, "_tensor_parallel_size"):
        strategy._data_parallel_size = strategy._tensor_parallel_size = 1
        strategy._sizes = 1, 1


def ddp_options(strategy: Any) -> dict[str, Any] | None:
    """Return what the strategy hands to DDP, or `None` if it uses no DDP."""
    return getattr(strategy, "_ddp_kwargs", None)


def changed(loader: DataLoader, **attributes: Any) -> DataLoader:
    """Return a copy. Lightning builds a loader anew from the arguments that it saw, so those change too."""
    if "__pl_saved_args" in (state := vars(loader)):
        new = {name: each for name, each in attributes.items() if name in ("dataset", "collate_fn")}
        by_old = {id(state[name]): each for name, each in new.items()}
        keywords = {name: by_old.get(id(each), each) for name, each in state["__pl_saved_kwargs"].items()}
        if type(loader) is DataLoader:  # a default was not among them
            keywords.update({name: each for name, each in new.items() if name not in state["__pl_saved_arg_names"]})
        attributes["__pl_saved_args"] = tuple(by_old.get(id(each), each) for each in state["__pl_saved_args"])
        attributes["__pl_saved_kwargs"], attributes["__dataset"] = keywords, new.get("dataset", loader.dataset)
    return with_attributes(loader, **attributes)
