"""What `compat/` assumes about how a run starts and ends, about signals, metrics and raw calls."""

import datetime
import signal

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_distplug as dp
from lightning_distplug.collectives.participants import among
from lightning_distplug.compat import loaders, metrics, raw_calls, signal_handlers, trainer_state
from lightning_distplug.compat.muted_metrics import muted
from lightning_distplug.compat.process_groups import collective_count
from lightning_distplug.compat.run_end import until_run_ends
from tests.evaluation.scoring import Scorer, loader, make_trainer
from tests.ranks import QUIET, run_ranks


def test_a_runs_stack_exits_with_the_exception_ahead_of_the_users_hooks():
    events = []

    class Failing(pl.Callback):
        def setup(self, trainer, *_, **__):
            until_run_ends(trainer).push(lambda kind, *_: events.append(kind))

        def on_validation_start(self, *_):
            raise KeyError

        def on_exception(self, *_):
            events.append("hook")

    with pytest.raises(KeyError):
        make_trainer(callbacks=[Failing()]).validate(Scorer(), loader(4))
    assert events == [KeyError, "hook"]


def test_a_deferred_signal_reaches_us_and_not_lightning():
    taken = []

    class Signalled(Scorer):
        def on_validation_start(self):
            signal.raise_signal(signal.SIGTERM)
            assert not self.trainer.received_sigterm
            signal_handlers.raise_sigterm(self.trainer)

    trainer = make_trainer()
    with (
        signal_handlers.deferred_signals(trainer, lambda number: not taken.append(number), bool),
        pytest.raises(SIGTERMException),
    ):
        trainer.validate(Signalled(), loader(4))
    assert (taken, trainer.received_sigterm) == ([signal.SIGTERM], True)


def test_the_timeout_and_a_wrapped_sampler_are_read_back():
    timeout, sampler = datetime.timedelta(seconds=7), [2, 0, 1]
    trainer = pl.Trainer(accelerator="cpu", strategy=DDPStrategy(timeout=timeout), **QUIET)
    assert trainer_state.strategy_timeout(trainer) == timeout
    assert loaders.wrapped_sampler(DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)) is sampler
    assert loaders.wrapped_sampler(sampler) is None


def test_muted_metrics_give_a_batchs_value_and_keep_nothing():
    def metrics():
        collection = tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary"), tm.AUROC("binary")])
        wrapped = tm.wrappers.MinMaxMetric(tm.Accuracy("binary"))
        return [collection, wrapped, tm.PearsonCorrCoef(), tm.MeanSquaredError() + tm.MeanAbsoluteError()]

    real, extra = (torch.tensor([0.9, 0.2, 0.6]), torch.tensor([1, 1, 0])), (torch.arange(4) / 4, torch.arange(4) % 2)

    def inputs(pair, place):
        return pair if place < 2 else (pair[0], pair[1].float())

    for place, (ours, oracle, fresh) in enumerate(zip(metrics(), metrics(), metrics(), strict=True)):
        for _ in range(2):
            expected = fresh(*inputs(extra, place))
            with muted():
                ours.update(*inputs(extra, place))
                value = ours(*inputs(extra, place))
            assert place == 1 or value == expected
            ours.update(*inputs(real, place))
            oracle.update(*inputs(real, place))
        assert ours.compute() == oracle.compute()


def test_collectives_are_counted_in_any_group_but_our_messages_are_not(hardware):
    def check():
        pair, one = dist.new_group([0, 1]), torch.ones(1, device=hardware.device)
        calls = [lambda: dist.all_reduce(one), lambda: dist.broadcast(one, 0, pair), lambda: dp.gather([1])]
        counts = [collective_count()]
        for call in calls:
            call()
            counts.append(collective_count())
        assert counts[0] < counts[1] < counts[2] == counts[3]

    hardware.run(2, check)


def test_the_only_metrics_that_sync_in_their_own_way_are_covered():
    import torchmetrics.detection.mean_ap  # noqa: F401

    def overriding(cls):
        return {each.__name__ for each in cls.__subclasses__() if {"_sync_dist", "sync"} & vars(each).keys()}.union(
            *map(overriding, cls.__subclasses__())
        )

    assert overriding(tm.Metric) == {"CompositionalMetric", "MeanAveragePrecision"}  # the first syncs its parts
    stock = tm.detection.mean_ap.MeanAveragePrecision._sync_dist
    with metrics.exact_metrics():
        assert tm.detection.mean_ap.MeanAveragePrecision._sync_dist is not stock


def test_every_raw_call_is_seen_first_and_a_runs_store_is_shared():
    def check():
        seen, one, rank = [], torch.ones(1), dist.get_rank()

        class Watcher:
            def before_raw_call(self, group, name, args):
                seen.append(raw_calls.describe(name, args).strip("_").replace("_", "")[:5])

        with among(Watcher()), raw_calls.watching_raw_calls():
            dist.all_reduce(one)
            dist.all_gather([torch.ones(1), torch.ones(1)], one)
            dist.broadcast(one, 0)
            dist.barrier()
            for request in dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, one, 1 - rank)]):
                request.wait()
        assert seen == ["allre", "allga", "broad", "barri", "batch", "recv " if rank else "send "]
        trainer = make_trainer("ddp")
        return [trainer_state.run_store(trainer, "test").add("count", 1) for _ in range(2)]

    assert [sorted(each) for each in zip(*run_ranks(2, check), strict=True)] == [[1, 2]] * 2
