"""Shard a module that does not shard itself: its repeated blocks, and then the rest."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_distplug.collectives.agreement import require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.tensor_bytes import as_bytes, is_dense
from lightning_distplug.compat.sharded import REST, ignored_by_ddp, is_dtensor, laid_out_like
from lightning_distplug.data.digests import digest
from lightning_distplug.sharding.precision import float32_layers, suits_bfloat16
from lightning_distplug.submodules.selection import repeated_blocks

_OWN_SHARDING = "Or call `fully_shard` yourself in `configure_model`."


class Rest(nn.Module):
    """FSDP's root. It holds the parameters outside the blocks, and stands outside the module as DDP does.

    They are gathered for a whole step, so the step may call any child or method. Outside a step, calling a module
    that has some gathers them.

    Attributes:
        bfloat16_blocks: The blocks that a run with `bf16-mixed` gathers in bfloat16.
        float32_layers: The layers of those blocks that this unit holds in their place.
        is_running: Whether a step is.
    """

    def __init__(self, module: nn.Module, bfloat16_blocks: list[nn.Module]) -> None:
        super().__init__()
        self.module, self.bfloat16_blocks = module, bfloat16_blocks
        # FSDP does not look into a block that is sharded already, so it must find these layers by another path.
        self.float32_layers = nn.ModuleList(layer for block in bfloat16_blocks for layer in float32_layers(block))
        self.is_running = False
        self._gathered_for: nn.Module | None = None
        self._parameter: Callable[[], Tensor | None] = lambda: None  # one of them, as it is registered now

    def forward(self, function: Callable[[], Any]) -> Any:
        self.is_running = True
        try:
            return function()
        finally:
            self.is_running = False

    def serve(self, parameters: set[nn.Parameter]) -> None:
        """Call this before it is sharded."""
        # A hook inside a block would break its compiled graph, and the block's own hook has run by then.
        inner = {layer for block in self.bfloat16_blocks for child in block.children() for layer in child.modules()}
        for each in self.module.modules():
            if each not in inner and not parameters.isdisjoint(each.parameters()):
                each.register_forward_pre_hook(self._before_call, prepend=True)
                each.register_forward_hook(self._after_call, always_call=True)
        name = next((name for name, each in self.module.named_parameters() if each in parameters), "")
        owner, leaf = self.module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
        self._parameter = lambda: getattr(owner, leaf, None)

    @torch.compiler.disable
    def _before_call(self, module: nn.Module, _: Any) -> None:
        if not self.is_running and is_dtensor(self._parameter()):
            self(lambda: None)
            self._gathered_for = module

    @torch.compiler.disable
    def _after_call(self, module: nn.Module, *_: Any) -> None:
        if self._gathered_for is module:
            self._gathered_for = None
            if not torch.is_grad_enabled():  # or a backward pass needs them
                self.reshard()  # type: ignore[operator]


def rest_of(module: nn.Module) -> Rest | None:
    return vars(module).get(REST)


def shard_automatically(
    module: nn.Module, mesh: Any, channel: Channel, device: torch.device, is_bf16_mixed: bool
) -> None:
    from torch.distributed.fsdp import fully_shard

    if lazy := [name for name, each in module.named_parameters() if nn.parameter.is_lazy(each)]:
        raise ValueError(f"{lazy[0]!r} has no shape yet, so it cannot be sharded. Run the module once in `setup`.")
    ignored = ignored_by_ddp(module)
    left = {each: name for name, each in module.named_parameters() if not each.ndim or name in ignored}
    if left and torch.__version__ < "2.7":
        raise ValueError(f"Before torch 2.7, FSDP cannot leave {next(iter(left.values()))!r} whole. {_OWN_SHARDING}")
    _copy_rank_zeros(module, ignored, channel, device)
    blocks = _blocks(module)
    rest = vars(module)[REST] = Rest(module, [block for block in blocks if is_bf16_mixed and suits_bfloat16(block)])
    not_in_blocks = {*left, *rest.float32_layers.parameters()}
    in_blocks = {each for block in blocks for each in block.parameters()} - not_in_blocks
    others = {each for each in module.parameters() if each not in in_blocks and each not in left}
    kinds = ", ".join(f"{count} {name}" for name, count in Counter(type(each).__name__ for each in blocks).items())
    rest.serve(others)
    for unit, skipped in (*((block, not_in_blocks) for block in blocks), (rest, set(left))):
        options: dict[str, Any] = {"ignored_params": skipped} if skipped else {}  # torch 2.6 lacks the argument
        fully_shard(unit, mesh=mesh, **options)
    rank_zero_info(
        f"Sharded over {channel.size} ranks: {kinds or 'no repeated block'} ({_count(in_blocks)}), and the rest as one "
        f"unit ({_count(others)})." + f" Left whole: {', '.join(left.values())}." * bool(left)
    )


def accept_whole_weights(module: nn.Module) -> None:
    """Let `load_state_dict` take whole tensors, as it did before we sharded the module, also on any of its children.

    Call this once FSDP has run, so that its own hook comes first and puts the sharded parameters in place.
    """
    for layer in module.modules():
        if any(map(is_dtensor, layer.parameters(recurse=False))):
            layer.register_load_state_dict_pre_hook(_take_own_parts)


def _take_own_parts(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`state` is torch's copy of the caller's dict. A value of the wrong shape is left for torch to report."""
    for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and not is_dtensor(value) and value.shape == parameter.shape:
            state[prefix + name] = laid_out_like(value, parameter)


def _count(parameters: set[Any]) -> str:
    return f"{sum(each.numel() for each in parameters):,} parameters"


def _blocks(root: nn.Module) -> list[nn.Module]:
    """A dict's entries are often chosen by the batch, and a block that shares a parameter cannot own it."""
    stacks = (each for each in root.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
    entries = {entry for stack in stacks for entry in stack}
    blocks = [each for each in repeated_blocks(root) if each in entries]
    kinds = Counter(map(type, blocks))
    uses = Counter(each for owner in root.modules() for each in owner.parameters(recurse=False))
    parents = Counter(child for owner in root.modules() for child in owner.children())

    def is_closed(block: nn.Module) -> bool:
        inside = list(block.modules())
        own_uses = Counter(each for owner in inside for each in owner.parameters(recurse=False))
        own_parents = Counter(child for owner in inside for child in owner.children())
        shared = (child for child, count in own_parents.items() if parents[child] > count)
        return all(uses[each] == count for each, count in own_uses.items()) and not any(
            list(child.parameters()) for child in shared
        )

    return [each for each in blocks if kinds[type(each)] > 1 and is_closed(each)]


def _copy_rank_zeros(module: nn.Module, ignored: set[str], channel: Channel, device: torch.device) -> None:
    """As DDP does. Each rank would otherwise keep its part of another model, unless all were seeded alike."""
    named = [each for each in (*module.named_parameters(), *module.named_buffers()) if each[0] not in ignored]
    forms = digest(repr([(name, tuple(each.shape), each.dtype, each.is_meta) for name, each in named]))
    require_same(
        "A digest of the module's names and shapes",
        dict(enumerate(map(str, share(channel, "sharding", forms)))),
        "Build the same module on every rank.",
    )
    for _, each in named if channel.peers else ():
        if is_dense(each) and each.numel():
            content = as_bytes(each.data).to(device)
            dist.broadcast(content, channel.ranks[0], channel.group)  # type: ignore[arg-type]
            if channel.me:
                each.data.copy_(content.view(each.dtype).view(each.shape))


def marks_of_gathered(module: nn.Module, names: Collection[str]) -> dict[str, str | None]:
    """Digest those of the named parameters that are whole now."""
    named = module.named_parameters()
    return {name: digest(each.data) for name, each in named if name in names and not is_dtensor(each)}
