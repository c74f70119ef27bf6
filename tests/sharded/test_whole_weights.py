"""Whole weights go into a module that we have sharded, and come out of it."""

import torch

from tests.ranks import run_ranks
from tests.sharded.support import LM, Mesh, error_of, loader, needs_fsdp, texts, weights

pytestmark = needs_fsdp


def fit(model, strategy="distplug_fsdp", **options):
    trainer = Mesh("2x1").trainer(strategy=strategy, max_epochs=1, **options)
    trainer.fit(model, loader(8, 2))
    return trainer


def test_whole_weights_load_after_a_fit_and_train_on():
    def run():
        model, start = LM(), LM().state_dict()
        fit(model).save_checkpoint("end.ckpt")
        end = weights(model)

        model(texts(1))  # this leaves the parameters outside the blocks gathered
        model.load_state_dict(start)
        assert not any(hasattr(each, "to_local") for each in start.values())
        torch.testing.assert_close(weights(model), weights(LM()), rtol=0, atol=0)
        fit(model)
        torch.testing.assert_close(weights(model), end)

        model.net.blocks[1].load_state_dict(LM().net.blocks[1].state_dict())
        assert torch.equal(weights(model)["net.blocks.1.up.weight"], start["net.blocks.1.up.weight"])
        model.load_state_dict(torch.load("end.ckpt")["state_dict"])
        model.load_state_dict(model.state_dict())
        torch.testing.assert_close(weights(model), end)
        return error_of(model.load_state_dict, {**start, "net.blocks.0.up.bias": torch.ones(3)})

    assert all("size mismatch for net.blocks.0.up.bias" in error for error in run_ranks(2, run))
