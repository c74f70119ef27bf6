import pytest

from lightning_distplug.collectives import channel
from tests.ranks import run_ranks


@pytest.fixture(params=["inline", "direct"])
def on_ranks(request):
    """`run_ranks`, once as gloo runs and once with no tensor inside a message, which is the path that NCCL takes."""
    limit = channel.SMALL_BYTES if request.param == "inline" else 0

    def run(world_size, function):
        def limited():
            channel.SMALL_BYTES = limit
            return function()

        return run_ranks(world_size, limited)

    return run
