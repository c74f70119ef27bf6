"""Change a submodule's `forward` without changing a name or a key."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from lightning_distplug.compat.patches import Patch

_FORWARD = Patch(
    "chosen submodules' `forward`",
    "a fit with `recompute`, `compile` or `micro_batch_modules`; a sharded run with `bf16-mixed`",
    "A wrapper would change keys.",
)


class Forward:
    """Stands in for a module's `forward`. An object, because a copy of the module would share a closure."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__: Callable[..., Any] = module.forward  # lets `inspect.signature` see through
        self.enabled = True
        self.ran = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self.enabled else self.__wrapped__(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self, fit: ExitStack) -> None:
        fit.enter_context(_FORWARD.set(self.module, "forward", self))
        fit.callback(setattr, self, "enabled", False)  # for whoever has wrapped it since
