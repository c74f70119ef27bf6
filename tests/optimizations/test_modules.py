"""Recompute and compile: stock DDP's result, from a module that is handed back as it came."""

import copy
import inspect
import pickle
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_distplug.compat.patches import patched
from lightning_distplug.optimizations import Compile, Recompute
from lightning_distplug.optimizations.techniques.recompute import _segments
from lightning_distplug.submodules.selection import repeated_blocks, select
from tests.hardware import exhaustive_on
from tests.optimizations.support import (
    BATCHES,
    Block,
    Model,
    adamw,
    assert_same,
    batch_for,
    blocks,
    caught_warnings,
    distance,
    fit,
    stock_fit,
    trainer_for,
    weights,
)
from tests.ranks import run_ranks


def noisy():
    return blocks(dropout=0.3)


def deep():
    layers = [each for _ in range(15) for each in (nn.Linear(12, 12), nn.BatchNorm1d(12), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers, nn.Linear(12, 3))


class Repeats(nn.Module):
    """A layer whose output depends on a buffer that its forward changes."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12))
        self.second = nn.Linear(12, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls = self.calls + 1
        return self.second((self.first(inputs) * self.calls).tanh())


@pytest.mark.slow
@exhaustive_on("sim")
def test_stock_weights_and_buffers_also_with_accumulation_and_a_static_graph(hardware):
    plans = [["recompute"], ["sharding"], ["recompute", Compile(backend="aot_eager"), "sharding"]]

    def work():
        for flags in ({}, {"accumulate_grad_batches": 4}):
            flags.update(on=hardware, max_epochs=2)
            expected = stock_fit(Model(noisy, adamw), **flags)
            for plan in [["recompute", "sharding"]] if hardware.simulated else plans:
                for static in (False, True):
                    assert_same(fit(Model(noisy, adamw), plan, {"static_graph": static}, **flags), expected, 1e-8)

    hardware.run(2, work, deadline=240)


def test_recompute_runs_layers_again_and_changes_nothing():
    def work():
        for net in (deep, Repeats):
            model, calls = Model(net), []
            first = next(each for each in model.modules() if isinstance(each, nn.Linear))
            first.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
            # The inputs need no gradient, which leaves the first layer untrained in torch's reentrant mode.
            assert_same(fit(model, ["recompute"]), stock_fit(Model(net)))
            assert len(calls) == 2 * BATCHES
        mixed = {"precision": "bf16-mixed"}
        actual = fit(Model(noisy, dtype=torch.float32), [Recompute("net.1")], **mixed)
        assert_same(actual, stock_fit(Model(noisy, dtype=torch.float32), **mixed), 0)

    run_ranks(2, work)


def test_recompute_with_keywords_a_retained_graph_and_a_mode_that_changes_before_backward():
    class Awkward(Model):
        def training_step(self, batch, batch_idx):
            inputs, targets = batch_for(self.global_rank, batch_idx)
            self.net.train()
            hidden = self.net[1](inputs=self.net[0](inputs))
            loss = nn.functional.mse_loss(self.net[3](self.net[2](hidden)), targets)
            self.net.eval()
            (slope,) = torch.autograd.grad(loss, self.net[0].bias, retain_graph=True)
            return loss * (1 + slope.norm())

    run_ranks(1, lambda: assert_same(fit(Awkward(noisy), [Recompute([Block])]), stock_fit(Awkward(noisy))))


def test_recompute_repeats_the_devices_dropout_when_inputs_are_inside_an_object(hardware):
    @dataclass
    class Graph:
        nodes: torch.Tensor

    class OnGraph(Block):
        def forward(self, graph):
            return super().forward(graph.nodes)

    class Wrapping(Model):
        def loss(self, rank, number):
            nodes = self.net[0](batch_for(rank, number)[0].to(self.device))
            return self.net[1](Graph(nodes)).square().mean()

    def build():
        return Wrapping(lambda: nn.ModuleList([nn.Linear(12, 24), OnGraph(dropout=0.5)]))

    hardware.run(
        1, lambda: assert_same(fit(build(), [Recompute("net.1")], on=hardware), stock_fit(build(), on=hardware))
    )


def test_recompute_stores_under_half_of_the_activations():
    class Counting(Model):
        def training_step(self, batch, batch_idx):
            storages = {}

            def note(tensor):
                if len(tensor.shape) == 2 and len(tensor) == 8:
                    storages[tensor.data_ptr()] = tensor
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                loss = super().training_step(batch, batch_idx)
            self.stored = sum(each.numel() for each in storages.values())
            return loss

    def work():
        plain, recomputed = Counting(deep), Counting(deep)
        fit(plain, max_steps=1)
        fit(recomputed, "recompute", max_steps=1)
        assert 0 < recomputed.stored < plain.stored / 2

    run_ranks(1, work)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(12, 24)
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, inputs):
        return self.layers[1](self.layers[0](self.embed(inputs)))


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        (None, ["net.layers.0", "net.layers.1"]),
        ([Block], ["net.layers.0", "net.layers.1"]),
        (["Block", "net.layers.0.first"], ["net.layers.0", "net.layers.1"]),
        (["net.layers"], ["net.layers.0", "net.layers.1"]),
        (["net.layers.*"], ["net.layers.0", "net.layers.1"]),
        (["torch.nn.BatchNorm1d"], ["net.layers.0.norm", "net.layers.1.norm"]),
        (["net", Block], ["net"]),
    ],
)
def test_which_modules_are_chosen(selectors, expected):
    model = Model(Encoder)
    chosen = repeated_blocks(model) if selectors is None else select(model, selectors, "recompute")
    assert [name for name, module in model.named_modules() if module in chosen] == expected


def test_plain_layers_are_cut_ahead_of_weights():
    net = deep()
    segments = _segments(net)
    assert [layer for segment in segments for layer in segment] == list(net)
    assert [type(segment[0]) for segment in segments] == [nn.Linear] * 4


def test_what_cannot_be_recomputed_is_reported():
    class Bypass(Model):
        def loss(self, rank, number):
            return self.net[0](batch_for(rank, number)[0]).square().mean()

    def work():
        with pytest.raises(ValueError, match=r"'encoder' matches no submodule.*net, net.0"):
            fit(Model(), [Recompute(["encoder"])])
        with pytest.raises(RuntimeError, match="ReLU changes its input in place"):
            fit(Model(deep), [Recompute([nn.ReLU])])
        for options in (Recompute("net"), Compile(backend="eager")):
            with caught_warnings() as texts:
                fit(Bypass(lambda: nn.Sequential(nn.Linear(12, 3))), [options])
            assert sum(f"{options.name} did nothing" in text for text in texts) == 1

    run_ranks(1, work)


@pytest.mark.slow
def test_names_keys_and_copies_during_a_fit_and_nothing_left_after_it():
    class Inspect(pl.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            bare = Model(blocks)
            assert list(dict(model.named_parameters())) == list(dict(bare.named_parameters()))
            assert list(model.state_dict()) == list(bare.state_dict())
            assert list(inspect.signature(model.net[1].forward).parameters) == ["inputs"]
            if trainer.global_step == 1:
                for twin in (copy.deepcopy(model.net), pickle.loads(pickle.dumps(model.net))):
                    for each in (*twin.parameters(), *bare.parameters()):
                        nn.init.constant_(each, 0.1)
                    inputs = batch_for(0, 0)[0]
                    assert_same(twin(inputs), bare.net(inputs))
            if trainer.global_step == 3 * BATCHES:
                assert "forward" in patched()
                raise ZeroDivisionError

        def on_exception(self, *_):
            raise KeyError  # Lightning then skips all teardown

    class Tested(Model):
        def test_step(self, batch, batch_idx):
            assert not any("forward" in vars(each) for each in self.net.modules())

    def work():
        model, stock = Tested(blocks), Model(blocks)
        trainer = trainer_for(["recompute", Compile(backend="eager"), "sharding"], callbacks=[Inspect()])
        callbacks = list(trainer.callbacks)
        for epochs in (1, 2):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(model)
            trainer.test(model, [0], verbose=False)
        stock_trainer = trainer_for(strategy=pl.strategies.DDPStrategy())
        for epochs in (1, 2):
            stock_trainer.fit_loop.max_epochs = epochs
            stock_trainer.fit(stock)
        assert_same(dict(model.named_parameters()), dict(stock.named_parameters()))
        trainer.fit_loop.max_epochs = 3
        with pytest.raises(KeyError) as raised:
            trainer.fit(model)
        assert isinstance(raised.value.__context__, ZeroDivisionError)
        assert patched() == []
        assert not any("forward" in vars(each) for each in model.net.modules())
        assert trainer.callbacks == callbacks
        assert pickle.loads(pickle.dumps(model.net)).state_dict().keys() == model.net.state_dict().keys()

    run_ranks(2, work)


def test_more_modules_than_dynamos_recompile_limit_and_a_bare_sequential_are_compiled():
    graphs = []

    def work():
        def counting(graph, inputs):
            graphs.append(graph)
            return graph

        torch._dynamo.register_backend(counting, name="counting")
        fit(Model(), [Compile(backend="counting")])
        assert len(graphs) == 1
        widths = [12, *range(4, 14), 3]
        model = Model(lambda: nn.Sequential(*map(nn.Linear, widths, widths[1:])))
        fit(model, [Compile([nn.Linear], backend="counting", dynamic=False)], max_steps=1)
        assert len(graphs) == 1 + 11

    run_ranks(1, work)


@pytest.mark.slow
def test_inductor_gives_stock_weights_and_buffers_with_dropout():
    def work():
        actual = fit(Model(noisy, dtype=torch.float32), ["compile"])
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1
        assert_same(actual, stock_fit(Model(noisy, dtype=torch.float32)), 1e-4)
        assert distance(actual, weights(Model(noisy, dtype=torch.float32))) > 0.01

    run_ranks(2, work, deadline=400)
