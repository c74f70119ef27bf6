"""torch's ZeRO optimizer, built from an optimizer that exists already."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """`state` holds this rank's shard."""

    optim: Optimizer

    def __init__(self, base: Optimizer, group: dist.ProcessGroup) -> None:
        # A copy of `base` keeps the settings that its constructor does not put into the groups.
        def for_shard(groups: list[dict[str, Any]]) -> Optimizer:
            local = object.__new__(type(base))
            vars(local).update({key: _own(value) for key, value in vars(base).items() if key != "step"})
            local.param_groups = groups
            owned = {each for group in groups for each in group["params"]}
            local.state = defaultdict(dict, {key: value for key, value in base.state.items() if key in owned})
            return local

        super().__init__(base.param_groups, for_shard, process_group=group)  # type: ignore[arg-type]
        self.state = self.optim.state

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        # torch reads the groups before the closure and writes them back after it, which undoes a rate set in a hook.
        with torch.enable_grad():
            loss = None if closure is None else closure()
        super().step(**kwargs)
        return loss

    def shard_state_dict(self) -> dict[str, Any]:
        """Return this rank's state, numbered as in the unsharded optimizer.

        torch's `consolidate_state_dict` sends every shard to every rank, and rank 0 keeps them all afterwards.
        """
        return Optimizer.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        owned = {each for group in self.optim.param_groups for each in group["params"]}
        parameters = [each for group in self.param_groups for each in group["params"]]
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        mine = {number for number, each in zip(numbers, parameters, strict=False) if each in owned}
        state = {number: value for number, value in state_dict["state"].items() if number in mine}
        Optimizer.load_state_dict(self, {**state_dict, "state": state})
        self.optim.state = self.state


def sharded(base: Optimizer, group: dist.ProcessGroup) -> ShardedOptimizer:
    kind: type = type(base)
    return _named_after(kind)(base, group)


@functools.cache
def _named_after(kind: type) -> type[ShardedOptimizer]:
    """`LearningRateMonitor` makes its keys from the class's name, and numbers the optimizers of one class."""
    return type(kind.__name__, (ShardedOptimizer,), {"__module__": __name__})


def _own(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, dict) else value
