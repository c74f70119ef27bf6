"""Under `precision="bf16-mixed"`, have FSDP gather the blocks' weights in bfloat16.

Otherwise autocast makes a 16-bit copy of each gathered weight and keeps it for the backward pass. FSDP cannot free
that copy, so every rank would hold the whole model at the end of the forward pass.

Normalisation layers stay in float32, as under autocast. FSDP gathers a block in one dtype, so they are sharded with
the parameters outside the blocks.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.compat.sharded import gathering_in_bfloat16, units_in
from lightning_distplug.submodules.forwards import Forward

_ADVICE = "To keep it in float32, call `fully_shard` yourself in `configure_model`."


def is_bf16_mixed(plugin: Any) -> bool:
    """Before torch 2.7, FSDP cannot leave a layer out of a block, so the blocks are gathered in float32."""
    return is_lightning(plugin, "MixedPrecision") and plugin.precision == "bf16-mixed" and torch.__version__ >= "2.7"


def float32_layers(block: nn.Module) -> list[nn.Module]:
    """Return the layers that only scale or shift. They are small, and some kernels need their weights in float32."""
    return [
        layer
        for layer in block.modules()
        if (parameters := list(layer.parameters()))
        and (isinstance(layer, nn.LayerNorm) or all(parameter.ndim <= 1 for parameter in parameters))
    ]


def suits_bfloat16(block: nn.Module) -> bool:
    """A layer that computes its weight, as spectral normalisation does, needs the weight's sources in float32."""
    small = float32_layers(block)

    def may_compute_its_weight(layer: nn.Module) -> bool:
        has_state = any(buffer.is_floating_point() for buffer in layer.buffers(recurse=False))
        has_weights = bool(list(layer.parameters(recurse=False)))
        return is_parametrized(layer) or (has_state and has_weights)

    return (
        block not in small
        and all(parameter.dtype == torch.float32 for parameter in block.parameters())
        and not any(may_compute_its_weight(layer) for layer in block.modules() if layer not in small)
    )


def use_bfloat16(blocks: Iterable[nn.Module], plugin: Any, is_in_step: Callable[[], bool], run: ExitStack) -> None:
    """Gather `blocks` in bfloat16 until the run ends. After it, the module is a float32 module again."""
    for block in blocks:
        if all(parameter.dtype == torch.float32 for parameter in block.parameters()):  # it may have been cast since
            run.enter_context(gathering_in_bfloat16(units_in(block)))
            _UnderAutocast(block, plugin, is_in_step).install(run)


class _UnderAutocast(Forward):
    """Lightning turns autocast on for the steps only. A hook that calls the model passes and expects float32."""

    def __init__(self, block: nn.Module, plugin: Any, is_in_step: Callable[[], bool]) -> None:
        super().__init__(block)
        self._plugin, self._is_in_step = plugin, is_in_step
        self._name = type(block).__name__.removeprefix("FSDP")

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(self._plugin.device):
            return self._explaining_errors(*args, **kwargs)
        if self._is_in_step():
            rank_zero_warn(
                f"A step calls a {self._name} with autocast turned off, but under precision='bf16-mixed' a sharded "
                f"block always runs in bfloat16. {_ADVICE}"
            )
        with self._plugin.autocast_context_manager():
            output = self._explaining_errors(*args, **kwargs)
        return apply_to_collection(output, Tensor, _widened, allow_frozen=True)

    def _explaining_errors(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except RuntimeError as error:
            if "BFloat16" not in str(error):
                raise
            raise RuntimeError(
                f"{error}\nUnder precision='bf16-mixed', the weights of a sharded {self._name} are gathered in "
                f"bfloat16. Where it turns autocast off, cast them with `.float()`. {_ADVICE}"
            ) from error


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
