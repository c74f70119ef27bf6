"""Keep only a call's inputs, and make it again when its gradients are due."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.training import in_place_count

_REPLAY = Patch("a recomputed module's buffers and modes", "its second run", "That run must neither differ nor count.")


def checkpointed(
    module: nn.Module, forward: Callable[..., Any], on_device: Tensor, args: Any, kwargs: dict[str, Any], option: str
) -> Any:
    """torch replays the random state and autocast of the devices among the inputs, so `on_device` is one."""
    before = _Snapshot(module)
    first = True

    def once_more(_: Tensor, keywords: dict[str, Any], *inputs: Any) -> Any:
        nonlocal first
        if first:
            first = False
            return forward(*inputs, **keywords)
        with before.replayed():
            return forward(*inputs, **keywords)

    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and not each.is_inference()]
    versions = [in_place_count(each) for each in tensors]
    output = checkpoint(once_more, on_device, kwargs, *args, use_reentrant=False)
    if versions != [in_place_count(each) for each in tensors]:
        raise RuntimeError(
            f"{option}: {type(module).__name__} changes its input in place, so it cannot be run again. "
            "Pass inplace=False to its first layer, or name other modules."
        )
    return output


class _Snapshot:
    """The buffers and modes that a forward pass started from, so that a second run neither differs nor counts."""

    def __init__(self, root: nn.Module) -> None:
        self.modes = [(module, module.training) for module in root.modules()]
        self.buffers = [
            (module, name, buffer.clone())
            for module, _ in self.modes
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    @contextmanager
    def replayed(self) -> Iterator[None]:
        then = [(module, "training", mode) for module, mode in self.modes if module.training != mode]
        # Cloned again, because a retained graph is replayed more than once.
        replacements = [*then, *((module, name, buffer.clone()) for module, name, buffer in self.buffers)]
        with ExitStack() as stack:
            for module, name, value in replacements:
                stack.enter_context(_REPLAY.assign(module, name, value))
            yield
