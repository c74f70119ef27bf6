"""No loader or sampler of torchdata, Hugging Face, webdataset or PyG loses or repeats a sample in silence."""

import datasets
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.libraries.reading import read
from tests.ranks import run_ranks


def restored(make, batches):
    first, second = make(), make()
    steps = iter(first)
    for _ in range(batches):
        next(steps)
    second.load_state_dict(first.state_dict())
    return second


def test_torchdata():
    def run():
        torch.manual_seed(0)
        results = []
        for options in ({}, {"shuffle": True}, {"num_workers": 1}):
            loader = restored(lambda options=options: StatefulDataLoader(range(12), 2, **options), 2)
            results += [read(loader), read(loader)]
        return results

    def with_its_sampler():
        def make():
            return StatefulDataLoader(range(13), 2, sampler=StatefulDistributedSampler(range(13), shuffle=False))

        assert [(sorted(ids), warned) for ids, warned in (read(make()), read(restored(make, 1)))] == [
            (list(range(13)), []),
            (list(range(6, 13)), []),
        ]
        return run()

    oracle = run()
    assert oracle[:2] == [(list(range(4, 12)), []), (list(range(12)), [])]
    assert run_ranks(3, with_its_sampler) == [oracle] * 3


def test_hugging_faces_datasets_and_samplers():
    from transformers import trainer_pt_utils as samplers

    def run():
        rank, table = dist.get_rank(), datasets.Dataset.from_dict({"id": range(12)}).with_format("torch")
        everything = list(range(12))
        assert read(DataLoader(table, 4)) == (everything, [])
        own = DataLoader(split_dataset_by_node(table, rank, 2), 4)
        (warning,) = read(own)[1]
        assert "different data" in warning and "use_distributed_sampler=False" in warning
        assert read(own, use_distributed_sampler=False) == (everything, [])
        (warning,) = read(DataLoader(TensorDataset(torch.arange(6) + 6 * rank), 4))[1]
        assert "different data" in warning

        stream = table.to_iterable_dataset(4).with_format("torch")
        assert read(DataLoader(stream, 4)) == (sorted(2 * everything), [])
        ids, warned = read(DataLoader(stream, 4), shard_streams=True)
        assert (sorted(ids), warned) == (everything, [])
        assert sorted(read(DataLoader(split_dataset_by_node(stream, rank, 2), 4))[0]) == everything

        rows = range(13)
        for sampler in (
            samplers.DistributedSamplerWithLoop(rows, 4),
            samplers.DistributedLengthGroupedSampler(4, lengths=list(rows)),
            samplers.ShardSampler(rows, 4, num_processes=2, process_index=rank),
            samplers.LengthGroupedSampler(4, lengths=list(rows)),
        ):
            ids, warned = read(DataLoader(rows, 4, sampler=sampler))
            assert (sorted(ids), warned) == (list(rows), []), sampler

    run_ranks(2, run)


def test_webdataset(tmp_path):
    import webdataset

    for number, ids in enumerate((range(7), range(7, 9), range(9, 14))):
        with webdataset.TarWriter(str(tmp_path / f"{number}.tar")) as file:
            for each in ids:
                file.write({"__key__": str(each), "cls": each})

    def run():
        files = [str(path) for path in sorted(tmp_path.glob("*.tar"))]
        samples = webdataset.WebDataset(files, shardshuffle=False, nodesplitter=webdataset.split_by_node)
        return read(DataLoader(samples.decode().to_tuple("cls"), 4))

    assert [(sorted(ids), warned) for ids, warned in run_ranks(2, run)] == [(list(range(14)), [])] * 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyG cannot be imported without TorchScript")
def test_pyg():
    from torch_geometric import data, loader

    def run():
        graphs = [data.Data(x=torch.ones(each + 1, 2), id=torch.tensor([each])) for each in range(11)]
        prefetched = loader.PrefetchLoader(loader.DataLoader(graphs, 2), torch.device("cpu"))
        assert read(loader.DataLoader(graphs, 2)) == (list(range(11)), [])
        ids, (warning,) = read(prefetched, times=2)  # it is no DataLoader, so it counts as under stock DDP
        assert ids == sorted([*range(11)] * 2) and "the same samples" in warning
        ids, warned = read(prefetched, shard_streams=True)
        assert (sorted(ids), warned) == (list(range(11)), [])

    run_ranks(2, run)
