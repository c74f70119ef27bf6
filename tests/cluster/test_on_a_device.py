"""Several ranks on a device: with its own backend, with gloo beside that for the CPU, and on a GPU with gloo alone."""

import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from lightning_distplug.compat.process_groups import collective_count
from tests.evaluation.scoring import Scorer, evaluate, loader, numbers
from tests.same import assert_same

pytestmark = pytest.mark.parametrize(
    ("hardware", "backend"),
    [
        ("sim", "simccl"),
        ("sim", "cpu:gloo,sim:simccl"),
        *(pytest.param("cuda", each, marks=pytest.mark.cuda) for each in ("nccl", "cpu:gloo,cuda:nccl", "gloo")),
    ],
    indirect=["hardware"],
    scope="module",
)
RANKS = 2


def test_gather_and_shuffle_keep_devices_and_gradients(hardware, backend):
    def check():
        rank = dist.get_rank()
        for width in (2, 50_000):
            whole = torch.arange(3.0 * RANKS, device=hardware.device)[:, None].repeat(1, width)
            mine = whole.chunk(RANKS)[rank].clone().requires_grad_()
            result = dp.gather({"gpu": mine, "cpu": mine.detach().cpu(), "rows": [whole[0]]}, sync_grads=True)
            assert_same(result, {"gpu": whole, "cpu": whole.cpu(), "rows": [whole[0]] * RANKS})
            assert_same(dp.gather(mine, dst="rank:0/cpu"), None if rank else whole.cpu())
            shuffled, permutation = dp.shuffle(mine)
            assert_same(shuffled, whole[permutation.indices].chunk(RANKS)[rank])
            (dp.unshuffle(shuffled, permutation).square().sum() + result["gpu"].sum()).backward()
            assert_same(mine.grad, 2 * mine.detach() + RANKS)

    hardware.run(RANKS, check, backend=backend)


def test_a_fit_and_uneven_evaluation(hardware, backend):
    def check():
        from tests.cluster.job import Model

        def trainer(*callbacks):
            return hardware.trainer(callbacks=list(callbacks), max_epochs=1)

        outputs = dp.GatherOutputs()
        trainer(dp.BatchShuffle("encoder", splits=2), outputs).fit(Model())
        assert_same(outputs.outputs[0]["id"], torch.arange(29))
        scoring = trainer()
        scoring.validate(Scorer(), [loader(1), loader(11)])
        return numbers(scoring.callback_metrics)

    oracle = evaluate(lambda: [loader(1), loader(11)])["metrics"]
    assert hardware.run(RANKS, check, backend=backend) == [pytest.approx(oracle, abs=1e-5)] * RANKS


def test_a_step_that_only_sends_is_seen_to_communicate(hardware, backend):
    if backend == "gloo":
        pytest.skip("gloo cannot send a GPU's tensors")

    class Sends(Scorer):
        def validation_step(self, *args):
            before, rank = collective_count(), self.global_rank
            (dist.send if rank else dist.recv)(torch.ones(1, device=self.device), 1 - rank)
            self.was_seen = collective_count() > before

    def check():
        hardware.trainer(dp.DistPlugStrategy(exact_eval=False)).validate(model := Sends(), loader(2), verbose=False)
        return model.was_seen

    assert hardware.run(RANKS, check, backend=backend) == [True] * RANKS
