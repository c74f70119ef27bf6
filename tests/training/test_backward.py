"""What happens in and around the backward pass: constant losses, line searches, failures and unused parameters."""

import functools
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import lightning_distplug as dp
from benchmarks.replicas import comparison_cost
from tests.evaluation.scoring import warnings_given
from tests.hardware import exhaustive_on
from tests.ranks import QUIET, RankFailure, run_ranks
from tests.training.support import (
    OWN_DATA,
    ROWS,
    Manual,
    Model,
    by_hand,
    loss_of,
    make_net,
    make_trainer,
    numbers,
    own_loader,
    weights,
)


def on_one_device(model, loader, **options):
    pl.Trainer(accelerator="cpu", devices=1, **{**QUIET, "max_epochs": 2, **options}).fit(model, loader)
    return model


def in_order(rows, batch_size):
    """Lightning's own sampler would shuffle."""
    return DataLoader(rows, batch_size, sampler=DistributedSampler(rows, shuffle=False))


def test_a_constant_loss_in_manual_optimisation_leaves_that_rank_out_of_the_mean():
    class Constant(Manual):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            loss = torch.zeros((), requires_grad=True) if self.is_bad(batch) else loss_of(self.net, batch)
            self.manual_backward(loss)
            self.optimizers().step()
            self.lr_schedulers().step()

    def fit(bad):
        make_trainer("distplug", **OWN_DATA).fit(model := Constant(bad=bad), own_loader([16, 16]))
        return weights(model)

    cases = [20], [0, 20], [4, 20]  # on one rank, on each in turn, and on both at once
    for found in run_ranks(2, lambda: [fit(bad) for bad in cases]):
        torch.testing.assert_close(found, [by_hand([16, 16], bad=bad) for bad in cases])


class Probing(Model):
    """For a batch with a row in `bad`, the loss reaches only a tensor that no optimizer of the Trainer holds."""

    def __init__(self, **options):
        super().__init__(**options)
        self.probe, self.hooks = torch.ones((), requires_grad=True), []

    def training_step(self, batch):
        return self.probe * 3 if self.is_bad(batch) else loss_of(self.net, batch)

    def on_before_backward(self, loss):
        self.hooks.append(("before", round(loss.item(), 4)))

    def on_after_backward(self):
        self.hooks.append("after")

    def on_train_batch_end(self, outputs, *_):
        self.hooks.append(("end", round(outputs["loss"].item(), 4)))


def test_a_loss_that_reaches_no_parameter_has_its_backward_pass_and_hooks_as_under_stock():
    def fit(strategy, bad):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(strategy, **OWN_DATA).fit(model := Probing(bad=bad), own_loader([16, 16]))
        assert not any("returned `None`" in str(each.message) for each in caught)
        return weights(model), model.probe.grad, model.hooks

    results = run_ranks(2, lambda: [fit("distplug", [4, 20]), fit("ddp", [4, 20]), fit("distplug", [20])])
    for ours, stock, _ in results:
        torch.testing.assert_close(ours[:2], stock[:2], rtol=0, atol=0)
        assert ours[2] == stock[2] and ours[1] == 6
    # Stock DDP hangs if only one rank's loss is such.
    found, gradient, hooks = results[1][2]
    torch.testing.assert_close(found, by_hand([16, 16], bad=[20]))
    assert gradient == 6 and hooks[3:6] == [("before", 3), "after", ("end", 3)]


class Twice(nn.Module):
    """Under reentrant checkpointing, its parameters get two gradients in each backward pass."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layer = nn.Linear(4, 4)

    def forward(self, rows):
        return checkpoint(self.layer, checkpoint(self.layer, rows, use_reentrant=True), use_reentrant=True)


def test_a_static_graph_with_reentrant_checkpointing_takes_a_skip_in_any_step():
    def fit(bad):
        model = Model(Twice(), bad=bad)
        make_trainer(dp.DistPlugStrategy(static_graph=True), **OWN_DATA).fit(model, own_loader([16, 12]))
        return weights(model)

    cases = [[0], [16], [8], [0, 16, 20]]
    for results in run_ranks(2, lambda: [*map(fit, cases)]):
        for bad, found in zip(cases, results, strict=True):
            torch.testing.assert_close(found, by_hand([16, 12], bad=bad, net=make_net(Twice())), msg=str(bad))


class Searching(Model):
    def __init__(self):
        super().__init__()
        self.double()

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=4, line_search_fn="strong_wolfe")


class SearchingByHand(Searching):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := loss_of(self.net, batch))
            return loss

        self.optimizers().step(closure=closure)


def test_a_line_search_gives_one_devices_weights():
    def fit(module, strategy, samples, batch_size):
        make_trainer(strategy, max_epochs=1).fit(model := module(), in_order(ROWS[:samples].double(), batch_size))
        return weights(model)

    def on_ranks():
        in_pieces = dp.DistPlugStrategy(exact_train=True, micro_batch_size=2)
        even = [fit(module, "distplug", 18, 3) for module in (Searching, SearchingByHand)]
        cases = (Searching, "distplug_exact"), (SearchingByHand, "distplug_exact"), (Searching, in_pieces)
        return even, [fit(*each, 20, 9) for each in cases]

    expected = [on_one_device(Searching(), DataLoader(ROWS[:n].double(), 9), max_epochs=1) for n in (18, 20)]
    for results in run_ranks(3, on_ranks):
        for runs, alone in zip(results, expected, strict=True):
            for found in runs:
                torch.testing.assert_close(found, weights(alone), rtol=1e-6, atol=1e-6)


class Failing(nn.Module):
    """Its backward pass runs out of memory when told to, after the layers behind it have got their gradients."""

    fails = False

    def forward(self, rows):
        if self.fails:
            rows.register_hook(self.fail)
        return rows

    def fail(self, _):
        raise torch.OutOfMemoryError("CUDA out of memory")


class Catching(Model):
    """The backward pass fails for a batch with a row in `heavy`: `at` its start, or in its middle."""

    def __init__(self, heavy, at):
        super().__init__(Failing())
        self.heavy, self.at, self.caught = set(heavy), at, []

    def training_step(self, batch):
        is_heavy = bool(self.heavy & set(numbers(batch)))
        self.net[1].fails = is_heavy and self.at == "middle"
        loss = loss_of(self.net, batch)
        if is_heavy and self.at == "start":
            loss.register_hook(self.net[1].fail)
        return loss


class InBackward(Catching):
    def backward(self, loss, *args, **kwargs):
        try:
            loss.backward()
        except torch.OutOfMemoryError:
            self.zero_grad()


class ByHand(Catching):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        try:
            self.manual_backward(super().training_step(batch))
        except torch.OutOfMemoryError as error:
            self.caught.append(str(error))
        else:
            self.optimizers().step()
        self.lr_schedulers().step()


@exhaustive_on("sim")
def test_a_backward_pass_that_one_rank_fails_in_and_catches_skips_the_step_on_all(hardware):
    def fit(module, heavy, at, options):
        model, strategy = module(heavy, at), dp.DistPlugStrategy(bucket_cap_mb=1e-5, **options)
        with warnings_given() as warned:
            hardware.trainer(strategy, **OWN_DATA).fit(model, own_loader([16, 16]))
        return weights(model), [*model.caught, *warned]

    cases = [
        (InBackward, [24], "middle", {}),
        (InBackward, [0], "start", {}),
        (InBackward, [4, 20], "start", {}),
        (InBackward, [20], "middle", {"find_unused_parameters": True}),
        (ByHand, [20], "middle", {}),
        (ByHand, [8], "start", {"find_unused_parameters": True}),
    ]
    for rank, results in enumerate(hardware.run(2, lambda: [fit(*each) for each in cases])):
        for (module, heavy, at, _), (found, told) in zip(cases, results, strict=True):
            whole_step = [heavy[0] % 16, heavy[0] % 16 + 16]
            expected = by_hand([16, 16], bad=whole_step, net=make_net(Failing()))
            torch.testing.assert_close(found, expected, msg=f"{module.__name__} {heavy} {at}")
            if len(heavy) == 1 and heavy[0] // 16 != rank:
                assert f"The backward pass failed on rank {1 - rank}" in told[0]


def test_such_a_step_with_a_collective_in_it_is_refused_by_name_though_the_module_catches_everything():
    class Gathering(ByHand):
        def training_step(self, batch):
            dp.gather(batch)
            try:
                self.manual_backward(Catching.training_step(self, batch))
            except RuntimeError:
                return

    def fit():
        make_trainer(**OWN_DATA).fit(Gathering([20], "middle"), own_loader([16, 16]))

    with pytest.raises(RankFailure, match=r"The backward pass failed on rank 1, .*CUDA out of memory"):
        run_ranks(2, fit, deadline=40)


def test_a_backward_that_averages_its_own_gradients_trains_as_under_stock():
    class OwnGradients(Model):
        def backward(self, loss, *args, **kwargs):
            parameters = list(self.parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter.grad = gradient / 2

        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                dist.all_reduce(parameter.grad)

    def fit(strategy):
        make_trainer(strategy, **OWN_DATA).fit(model := OwnGradients(), own_loader([16, 16]))
        return weights(model)

    for ours, stock in run_ranks(2, lambda: [fit("distplug"), fit("ddp")]):
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)
        torch.testing.assert_close(ours, by_hand([16, 16]))


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.net = nn.ModuleDict({"generator": nn.Linear(2, 1), "critic": nn.Linear(1, 1)})

    def training_step(self, batch):
        generator, critic = self.net.values()
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(sign * (critic(generator(batch[:, :2])) - critic(batch[:, 3:4])).tanh().mean())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.1) for each in self.net.values()]


def test_a_gan_with_toggled_optimizers_is_told_our_strategys_name_which_gives_one_devices_weights():
    def fit(strategy):
        make_trainer(strategy).fit(model := Gan(), in_order(ROWS[:16], 4))
        return weights(model)

    def on_ranks():
        found = fit("distplug_find_unused_parameters_true")
        with pytest.raises(RuntimeError, match=r'toggle_optimizer.*"distplug_find_unused_parameters_true"'):
            fit("distplug")
        return found

    for found in run_ranks(2, on_ranks):
        torch.testing.assert_close(found, weights(on_one_device(Gan(), DataLoader(ROWS[:16], 8))))


class Codebook(Manual):
    def __init__(self, rows_of):
        super().__init__(nn.BatchNorm1d(4))
        self.rows_of = rows_of
        self.register_buffer("average", torch.zeros(3))

    def training_step(self, batch):
        self.average.lerp_(self.rows_of(batch)[:, :3].mean(0), 0.1)
        super().training_step(batch)


def test_a_buffer_that_learns_from_one_ranks_batch_is_named_once():
    def warnings_of(rows_of, strategy=dp.DistPlugStrategy):
        with warnings_given() as warned:
            make_trainer(strategy(), **OWN_DATA).fit(Codebook(rows_of), own_loader([16, 16]))
        return [each for each in warned if "the buffer" in each]

    def on_ranks():
        not_broadcast = functools.partial(dp.DistPlugStrategy, broadcast_buffers=False)
        return warnings_of(torch.clone), warnings_of(dp.gather), warnings_of(torch.clone, not_broadcast)

    (own,), gathered, kept_apart = run_ranks(2, on_ranks)[0]
    assert "'average'" in own and "gather" in own
    assert gathered == kept_apart == []


def test_among_many_ranks_each_receives_only_rank_0s_summary_of_the_weights():
    few, many = (comparison_cost(ranks)[1] for ranks in (8, 1024))
    assert few > 300 * 10 * 4  # rank 0's summary
    assert (many - few) / (1024 - 8) < 64  # three headers from each further rank
