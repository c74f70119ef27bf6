"""With one GPU: NCCL on one rank, and gloo ranks that share the card. With two: NCCL between them as well."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from tests.evaluation.scoring import Scorer, evaluate, loader, numbers
from tests.ranks import QUIET, run_ranks
from tests.same import assert_same

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2), ("nccl", 2)])]


def on_gpus(backend, ranks, function):
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    devices = [torch.device("cuda", rank if backend == "nccl" else 0) for rank in range(ranks)]

    def on_rank():
        torch.cuda.set_device(devices[dist.get_rank()])
        return function(devices)

    return run_ranks(ranks, on_rank, backend=backend, deadline=240)


def test_gather_and_shuffle_keep_devices_and_gradients(backend, ranks):
    def check(devices):
        rank = dist.get_rank()
        for width in (2, 50_000):
            whole = torch.arange(3.0 * ranks, device=devices[rank])[:, None].repeat(1, width)
            mine = whole.chunk(ranks)[rank].clone().requires_grad_()
            result = dp.gather({"gpu": mine, "cpu": mine.detach().cpu(), "rows": [whole[0]]}, sync_grads=True)
            assert_same(result, {"gpu": whole, "cpu": whole.cpu(), "rows": [whole[0]] * ranks})
            assert_same(dp.gather(mine, dst="rank:0/cpu"), None if rank else whole.cpu())
            shuffled, permutation = dp.shuffle(mine)
            assert_same(shuffled, whole[permutation.indices].chunk(ranks)[rank])
            (dp.unshuffle(shuffled, permutation).square().sum() + result["gpu"].sum()).backward()
            assert_same(mine.grad, 2 * mine.detach() + ranks)

    on_gpus(backend, ranks, check)


def test_a_fit_and_uneven_evaluation(backend, ranks):
    def check(devices):
        from tests.cluster.job import Model

        def trainer(*callbacks):
            strategy = dp.DistPlugStrategy(parallel_devices=devices, process_group_backend=backend)
            return pl.Trainer(accelerator="cuda", strategy=strategy, callbacks=list(callbacks), max_epochs=1, **QUIET)

        outputs = dp.GatherOutputs()
        trainer(dp.BatchShuffle("encoder", splits=2), outputs).fit(Model())
        assert_same(outputs.outputs[0]["id"], torch.arange(29))
        scoring = trainer()
        scoring.validate(Scorer(), [loader(1), loader(11)])
        return numbers(scoring.callback_metrics)

    oracle = evaluate(lambda: [loader(1), loader(11)])["metrics"]
    assert on_gpus(backend, ranks, check) == [pytest.approx(oracle, abs=1e-5)] * ranks
