"""What Lightning's accelerator connector keeps to itself."""

import inspect
from typing import Any

from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ParallelStrategy


def devices_given_to_trainer() -> Any:
    """Return `devices=` as passed to the Trainer that is being built further up the stack, or `None` if none is.

    A strategy is never told: when it has devices of its own, Lightning drops the Trainer's without a word. Nor does
    the connector keep the argument, for it turns "auto" into a count. Only the call's frame still has it.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and frame.f_globals["__name__"].endswith(".accelerator_connector"):
            return frame.f_locals["devices"]
        frame = frame.f_back
    return None


def replace_cluster_environment(strategy: ParallelStrategy, environment: ClusterEnvironment) -> None:
    """Give a built Trainer's strategy another cluster environment, and redo what the connector derived from it."""
    strategy.cluster_environment = environment
    if hasattr(strategy, "set_world_ranks"):
        strategy.set_world_ranks()
    strategy._configure_launcher()
