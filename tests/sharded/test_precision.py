"""`bf16-mixed` gives DDP's weights, and no rank holds the whole model at the end of a forward pass."""

import warnings

import pytest
import torch
from torch import nn

from tests.ranks import run_ranks
from tests.sharded.support import LM, WIDTH, Block, Mesh, error_of, loader, needs_fsdp, texts, weights

pytestmark = [needs_fsdp, pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP cannot leave a layer out")]
HIDDEN = 64


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.statistics = nn.LayerNorm(WIDTH), nn.BatchNorm1d(HIDDEN)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        hidden = self.statistics(self.up(self.norm(x)).transpose(1, 2)).transpose(1, 2)
        return x + self.down(hidden.tanh())


def spectral():
    block = Block()
    nn.utils.parametrizations.spectral_norm(block.up)
    return block


class Stack(LM):
    """Its first block is frozen for an epoch, and a hook calls the model outside Lightning's autocast."""

    def __init__(self, block=Normed):
        super().__init__()
        self.net.blocks = nn.ModuleList(block() for _ in range(3))
        self.net.blocks[0].requires_grad_(False)

    def on_train_epoch_end(self):
        self.net.requires_grad_(True)

    def on_validation_epoch_end(self):
        self.sample = self(texts(2))


def trainer_for(strategy="distplug_fsdp", **options):
    return Mesh("2x1").trainer(strategy=strategy, **{"precision": "bf16-mixed", "max_epochs": 2, **options})


def test_the_weights_are_those_of_ddp_and_the_module_is_float32_afterwards():
    def run():
        def fit(strategy, block):
            model, start = Stack(block), weights(Stack(block))
            trainer_for(strategy).fit(model, loader(8, 2), loader(3, 1))  # rank 1 stands in
            return model, {name: each - start[name] for name, each in weights(model).items()}

        for block in (Normed, spectral, lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0, batch_first=True)):
            (sharded, found), (whole, expected) = fit("distplug_fsdp", block), fit("distplug", block)
            torch.testing.assert_close(found, expected)
            assert sharded.sample.dtype == whole.sample.dtype == torch.float32
            sharded.load_state_dict(whole.state_dict())
            with torch.no_grad():
                torch.testing.assert_close(sharded.eval()(texts(2)), whole.eval()(texts(2)))

    run_ranks(2, run)


def test_no_blocks_weights_are_kept_for_the_backward_pass():
    class Watched(Stack):
        def loss(self, tokens):
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
                loss = super().loss(tokens)
            matrices = [each for each in saved if sorted(each.shape) == [WIDTH, HIDDEN]]
            self.held = len(matrices), sum(each.untyped_storage().nbytes() > 0 for each in matrices)
            return loss

    def run():
        trainer_for().fit(model := Watched(), loader(4, 2))
        return model.held

    assert run_ranks(2, run) == [(6, 0)] * 2


def test_code_that_turns_autocast_off_is_told():
    class Router(Block):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    class Precise(LM):
        def loss(self, tokens):
            with torch.autocast("cpu", enabled=False):
                return super().loss(tokens)

    def run():
        with warnings.catch_warnings(record=True) as caught:
            trainer_for().fit(Precise(), loader(4, 2))
        return [str(each.message) for each in caught], error_of(trainer_for().fit, Stack(Router), loader(4, 2))

    (warned, error), _ = run_ranks(2, run)
    assert any("calls a Block with autocast turned off" in each for each in warned)
    assert "a sharded Router are gathered in bfloat16" in error and "`fully_shard` yourself" in error
