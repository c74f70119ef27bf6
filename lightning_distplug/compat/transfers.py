"""Count a device's sends and receives for `collective_count`. NCCL's own sequence number leaves them out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.process_groups import DEVICE_TRANSFERS

_COUNTED = Patch(
    "`send` and `recv` of `ProcessGroup`",
    "a run on a device other than the CPU",
    "NCCL does not count them, so a step that only sends would seem to need no other rank.",
)


@contextmanager
def counting_transfers(device: torch.device) -> Iterator[None]:
    """`send`, `isend`, `recv`, `irecv` and `batch_isend_irecv` all end in these two methods."""
    with ExitStack() as stack:
        for name in ("send", "recv") if device.type != "cpu" else ():
            stack.enter_context(_COUNTED.wrap(dist.ProcessGroup, name, _counted))
        yield


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def counted(group: dist.ProcessGroup, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        if not tensors[0].is_cpu:
            DEVICE_TRANSFERS[group.group_name] += 1
        return method(group, tensors, *args, **kwargs)

    return counted
