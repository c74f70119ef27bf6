"""Both callbacks give one device's outputs in each of the strategy's layouts."""

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.outputs.support import Counting, embed, embedded, numbers, on_disk, run, write
from tests.ranks import run_ranks
from tests.same import assert_same


def both(folder, function, data, stage="predict", **options):
    gathered = dp.GatherOutputs()
    run([gathered, dp.WriteOutputs(folder, stage)], function, data, dp.DistPlugStrategy(**options), stage)
    assert_same(dp.read_outputs(folder), gathered.outputs, folder)
    return gathered.outputs


def test_global_batches_stand_ins_and_exact_predict():
    def talking(ids):
        dist.all_reduce(torch.zeros(()))
        return embed(ids)

    def check():
        expected = [embedded(25), embedded(7)]
        for folder, function, stage, options in [
            ("strided", embed, "test", {"eval_batches": "global"}),
            ("stand-ins", talking, "predict", {"eval_batches": "global"}),
            ("default", talking, "validate", {}),
            ("exact", embed, "predict", {"exact_predict": True}),
        ]:
            assert_same(both(folder, function, [numbers(25), numbers(7)], stage, **options), expected, folder)
            assert on_disk(folder) == sorted([*range(25), *range(7)])

    run_ranks(3, check)


def test_a_resumed_predict_in_each_layout():
    def check():
        for name, value in {"eval_batches": "global", "exact_predict": True}.items():
            write(name, embed, numbers(25), trainer={"limit_predict_batches": 1})
            computed = write(name, embed, numbers(25), dp.DistPlugStrategy(**{name: value}), resume=True)
            assert sorted(dp.gather(computed)) == [*range(12, 25)]
            assert_same(dp.read_outputs(name), [embedded(25)])

    run_ranks(3, check)


def test_a_sharded_stream_keeps_its_order_and_resumes_on_any_rank_count(tmp_path):
    def stream():
        return DataLoader(Counting(27), 4)

    def summed(ids):
        return {**embed(ids), "sum": ids.sum()}

    expected = [{**embedded(27), "sum": torch.stack([ids.sum() for ids in stream()])}]
    write(tmp_path, summed, stream(), trainer={"limit_predict_batches": 2})

    def check():
        combined = CombinedLoader([stream()], "sequential")
        for folder in ("first", "again"):
            assert_same(both(folder, summed, combined, shard_streams=True), expected)
            assert on_disk(folder) == [*range(27)]
        gathered = dp.GatherOutputs()
        run([gathered], lambda ids: ids.repeat_interleave(2), stream(), dp.DistPlugStrategy(shard_streams=True))
        assert_same(gathered.outputs, [torch.arange(27).repeat_interleave(2)])
        own = DataLoader(Counting(9 * dist.get_rank(), 9 * dist.get_rank() + 9), 4)
        assert_same(both("shards itself", embed, own, shard_streams=True), [embedded(27)])
        return write(tmp_path, summed, stream(), dp.DistPlugStrategy(shard_streams=True), resume=True)

    assert sorted(each for rank in run_ranks(3, check) for each in rank) == [*range(8, 27)]
    assert_same(dp.read_outputs(tmp_path), expected)
