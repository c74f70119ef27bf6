import pytest
import torch
from torch.utils._pytree import tree_map_only

import lightning_distplug as dp
from lightning_distplug.collectives import channel
from lightning_distplug.collectives.gather.destination import parse_destination


def carried(data, source, target):
    """Return `data` with its plain tensors, which must be on `source`, on `target`."""

    def carry(leaf):
        if isinstance(leaf, dp.Voxels):
            return dp.Voxels(carry(leaf.coords), carry(leaf.features), leaf.batch_size, leaf.batch_column)
        if type(leaf) is not torch.Tensor or leaf.layout != torch.strided:
            return leaf
        assert leaf.device == source
        return leaf.to(target)

    return tree_map_only((torch.Tensor, dp.Voxels), carry, data)


def through_device(call, device):
    """Let a test that is written for CPU tensors hand `call` device tensors."""
    cpu = torch.device("cpu")

    def wrapped(data, *args, **kwargs):
        result = call(carried(data, cpu, device), *args, **kwargs)
        return carried(result, parse_destination(kwargs.get("dst")).device or device, cpu)

    return wrapped


@pytest.fixture(params=["inline", "direct"])
def on_ranks(request, hardware):
    """`hardware.run` with the collectives' tensors on its device. "direct" puts no tensor inside a header."""

    def run(world_size, function):
        def prepared():
            if direct:
                channel.SMALL_BYTES = channel.FEW_RANKS = 0
            if hardware.name != "cpu":
                for name in ("gather", "shuffle", "unshuffle"):
                    setattr(dp, name, through_device(getattr(dp, name), hardware.device))
            return function()

        return hardware.run(world_size, prepared)

    direct = request.param == "direct"
    return run


def pytest_collection_modifyitems(items):
    """Device tensors are never inside a header, so there one way is enough."""

    def is_repeat(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("on_ranks", "inline") != "inline" and params["hardware"] != "cpu"

    items[:] = [item for item in items if not is_repeat(item)]
