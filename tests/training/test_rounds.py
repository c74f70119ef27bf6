"""An ordinary step has one round between the hosts, which holds up neither pass. Unusual steps stay right."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.collectives.transport.host_plane import HostPlane
from tests.ranks import run_ranks
from tests.training.support import (
    OWN_DATA,
    ROWS,
    Manual,
    Model,
    Recorder,
    by_hand,
    loss_of,
    make_trainer,
    numbers,
    own_loader,
    shards,
    weights,
)


def events_of_a_step(model, data, strategy="distplug", **options):
    """Return what happens from the third step's `on_train_batch_start` to the fourth's."""
    events, start_swap = [], HostPlane.start_swap

    def noting(plane, slots):
        wait = start_swap(plane, slots)
        events.append("send")
        return lambda: (events.append("wait"), wait())

    model.net.register_forward_hook(lambda *_: events.append("forward"))
    model.net[0].weight.register_hook(lambda _: events.append("backward"))
    hooks = LambdaCallback(on_train_batch_start=lambda *_: events.append("|"))
    with mock.patch.object(HostPlane, "start_swap", noting):
        make_trainer(strategy, callbacks=hooks, max_epochs=1, enable_progress_bar=True, **options).fit(model, data)
    return " ".join(events).split(" | ")[3]


def test_one_round_is_sent_after_the_forward_pass_and_awaited_after_the_backward_pass():
    class Logs(Model):
        def training_step(self, batch):
            self.log("loss", loss := super().training_step(batch), sync_dist=True)
            return loss

    class Ends(Logs):
        def on_train_batch_end(self, *_):
            self.log("local", 1.0, rank_zero_only=True)

    class Starts(Model):
        def on_train_batch_start(self, *_):
            pass

    def check():
        data, ordinary = DataLoader(ROWS[:64], 4, shuffle=True), "forward send backward wait"
        assert events_of_a_step(Model(), data) == ordinary
        assert events_of_a_step(Logs(nn.BatchNorm1d(4)), data, accumulate_grad_batches=3) == ordinary
        assert events_of_a_step(Logs(), data, dp.DistPlugStrategy(exact_train=True)) == ordinary
        (partly_frozen := Model()).net[0].bias.requires_grad_(False)
        assert events_of_a_step(partly_frozen, data) == ordinary
        # These send a second message, which a rank that goes on reads only after the next backward pass.
        assert events_of_a_step(Model(), own_loader([32, 32], stream=True)) == f"{ordinary} wait send"
        assert events_of_a_step(Starts(), data) == f"send {ordinary} wait"
        assert events_of_a_step(Ends(), data) == f"{ordinary} wait send"

    run_ranks(2, check)


def test_values_from_late_hooks_are_merged_for_their_own_step(hardware):
    class Late(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx in (2, 4):
                self.log("late", 10.0 * batch_idx + self.global_rank, sync_dist=True)

    def check():
        logger = Recorder()
        hardware.trainer(logger=logger, log_every_n_steps=1, max_epochs=1).fit(Late(), DataLoader(ROWS[:48], 4))
        # As under stock, Lightning logs a value again in later steps that lack it.
        assert list(zip(logger.steps, logger.column("late"), strict=True)) == [(2, 20.5), (4, 40.5), (5, 40.5)]

    hardware.run(2, check)


def test_more_logged_values_than_a_message_holds_beside_a_rank_that_skips():
    class Talkative(Model):
        def training_step(self, batch):
            self.log_dict({f"{'key ' * 20}{at}": float(self.global_rank) for at in range(200)}, sync_dist=True)
            return super().training_step(batch)

    def check():
        model, trainer = Talkative(bad=[9]), make_trainer(**OWN_DATA)
        trainer.fit(model, own_loader([16, 16]))
        assert_close(weights(model), by_hand([16, 16], bad=[9]))
        assert {value.item() for value in trainer.callback_metrics.values()} == {0.5}

    run_ranks(2, check)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loader_that_first_yields_none_in_mid_epoch_or_ends_before_its_length(accumulate):
    class Overstated(DataLoader):
        def __len__(self):
            return 5

    def dropping(rows):
        return None if any(row[4] == 9 for row in rows) else torch.stack(rows)

    def check():
        options = {"accumulate_grad_batches": accumulate, **OWN_DATA}
        model = Model()
        make_trainer(**options).fit(model, DataLoader(shards([20, 20])[dist.get_rank()], 4, collate_fn=dropping))
        assert_close(weights(model), by_hand([20, 20], accumulate=accumulate, bad=[9]))
        model, sizes = Model(), [12, 20]
        make_trainer(**options).fit(model, Overstated(own_loader(sizes, stream=True).dataset, 4))
        assert_close(weights(model), by_hand(sizes, accumulate=accumulate))

    run_ranks(2, check)


def test_hooks_after_the_backward_pass_see_the_final_gradient_on_uneven_data():
    class Watching(Model):
        def on_after_backward(self):
            self.early = self.net[0].weight.grad.clone()

        def on_before_optimizer_step(self, optimizer):
            assert torch.equal(self.early, self.net[0].weight.grad)

    def check():
        model = Watching()
        make_trainer(**OWN_DATA).fit(model, own_loader([8, 16]))
        assert_close(weights(model), by_hand([8, 16]))

    run_ranks(2, check)


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_metric_that_is_computed_and_reset_every_two_steps(stage):
    class Windowed(Model):
        def __init__(self):
            super().__init__()
            self.batches, self.windows = {"count": tm.SumMetric()}, []

        def validation_step(self, batch, batch_idx):
            self.batches["count"].update(1)
            if batch_idx % 2:
                self.windows.append(self.batches["count"].compute().item())
                self.batches["count"].reset()

        def training_step(self, batch, batch_idx):
            self.validation_step(batch, batch_idx)
            return loss_of(self.net, batch)

    def run():
        model = Windowed()
        getattr(make_trainer(use_distributed_sampler=False, max_epochs=1), stage)(model, own_loader([24, 12]))
        return model.windows

    assert run_ranks(2, run)[0] == [4, 3, 2]


@pytest.mark.parametrize("base", [Model, Manual])
def test_a_step_that_pops_from_its_batch_can_be_run_again(base):
    class Popping(base):
        def training_step(self, batch):
            rows = batch["inner"].pop("rows")
            if base is Model and not self.is_bad(rows):
                dist.all_reduce(torch.zeros(()))
            return super().training_step(rows)

    def check():
        model, rows = Popping(bad=[9]), shards([16, 16])[dist.get_rank()]
        make_trainer(**OWN_DATA).fit(model, DataLoader([{"inner": {"rows": row}} for row in rows], 4))
        assert_close(weights(model), by_hand([16, 16], bad=[9]))

    run_ranks(2, check)


def test_an_epoch_value_from_steps_is_merged_without_sync_dist():
    class Logs(Model):
        def training_step(self, batch):
            self.log("row", sum(numbers(batch)) / len(batch), on_step=False, on_epoch=True)
            return super().training_step(batch)

    def fit():
        trainer = make_trainer(**OWN_DATA)
        trainer.fit(Logs(), own_loader([6, 14]))
        return trainer.callback_metrics["row"].item()

    assert run_ranks(2, fit) == [9.5] * 2
