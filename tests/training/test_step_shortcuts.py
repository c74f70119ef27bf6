"""What a step leaves out to save time changes nothing that a user can see."""

import random
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

from lightning_distplug.compat.empty_hooks import NAMES, EmptyHooks
from lightning_distplug.data.random_state import FrequentRandomState, without_arrays
from tests.ranks import run_ranks
from tests.training.support import ROWS, Model, make_trainer


def test_hooks_that_appear_during_a_fit_or_in_lightnings_classes_are_called_as_under_stock():
    def calls_under(strategy):
        calls = []

        def noting(text):
            return lambda *_: calls.append((text, model.global_step))

        class Late(pl.Callback):
            on_before_optimizer_step = noting("new callback")

        class Changing(Model):
            def training_step(self, batch):
                if self.global_step == 1:
                    self.on_after_backward = noting("module")
                    self.trainer.callbacks[0].on_before_backward = noting("callback")
                    self.trainer.callbacks.append(Late())
                return super().training_step(batch)

        with mock.patch.object(pl.LightningModule, "on_before_zero_grad", noting("class")):
            trainer = make_trainer(strategy, max_steps=3, callbacks=[pl.Callback()])
            trainer.fit(model := Changing(), DataLoader(ROWS[:24], 2))
        return calls

    for ours, stock in run_ranks(2, lambda: (calls_under("distplug"), calls_under("ddp"))):
        assert ours == stock
        assert {text for text, _ in ours} == {"new callback", "module", "callback", "class"}


@pytest.mark.parametrize("name", NAMES)
def test_lightnings_hooks_are_empty_and_a_profiler_still_sees_them(name):
    for profiler, is_left_out in [(None, True), (SimpleProfiler(), False)]:
        trainer = pl.Trainer(accelerator="cpu", barebones=not profiler, profiler=profiler, logger=False)
        trainer.callbacks = [pl.Callback()]
        trainer.strategy.connect(pl.LightningModule())
        empty = EmptyHooks(trainer)
        assert empty.in_module(name) == empty.in_all_callbacks(name) == is_left_out


def test_numpys_state_is_current_after_any_draws():
    draw, frequent = random.Random(0), FrequentRandomState(torch.device("cpu"))
    actions = [lambda: None, np.random.rand, np.random.randn, lambda: np.random.rand(312), lambda: np.random.seed(1)]
    for _ in range(300):
        draw.choice(actions)()
        assert without_arrays(frequent.get()["numpy"]) == without_arrays(np.random.get_state())
