"""After any end of a job, `resume=True` computes what is missing and each sample is there once."""

import os
import random
import re
import resource
import shutil
import signal
import threading
import uuid
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.memory import MemoryFileSystem
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lightning_distplug as dp
from lightning_distplug.outputs.parquet.folder import Folder
from tests.marks import exhaustive
from tests.outputs.support import (
    Counting,
    Steps,
    embed,
    embedded,
    kill_once_written,
    numbers,
    on_disk,
    run,
    trainer_with,
    write,
)
from tests.ranks import RankFailure, run_ranks
from tests.same import assert_same


def failing_at(number):
    return lambda ids: 1 / 0 if number in ids else embed(ids)


def test_a_killed_job_resumes_on_other_rank_counts(tmp_path):
    folder = tmp_path / "out"

    def job(strategy, stop_at):
        steps = []

        def step(ids):
            steps.append(ids)
            if len(steps) == 4 and stop_at is not None:
                kill_once_written(folder, stop_at)
            return embed(ids)

        return write(folder, step, numbers(101), strategy, resume=True, rows_per_file=5)

    for ranks, strategy, stop_at in [(3, "distplug", 30), (2, "ddp", 40)]:
        with pytest.raises(RankFailure, match="ended with code -9"):
            run_ranks(ranks, job, strategy, stop_at)
        if stop_at == 30:
            with pytest.raises(ValueError, match=r"has 30 of 101 samples and lacks 30-100\. Run again"):
                dp.read_outputs(folder)
    missing = sorted(set(range(101)) - set(on_disk(folder)))
    computed = run_ranks(4, job, "distplug", None)
    assert sorted(each for rank in computed for each in rank) == missing
    assert all(computed)
    assert on_disk(folder) == [*range(101)]
    assert_same(dp.read_outputs(folder), [embedded(101)])
    assert sorted(path.name for path in folder.glob(".*")) == [".claims", ".outputs.json"]


LOADERS = {
    "plain": lambda size: numbers(23, size),
    "shuffled": lambda size: numbers(23, size, shuffle=True),
    "workers": lambda size: numbers(23, size, sampler=range(23)[::-1], num_workers=1),
    "distributed": lambda size: numbers(23, size, sampler=DistributedSampler(range(23))),
    "two": lambda size: [numbers(23, size), numbers(23, size + 1)],
}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [exhaustive(1), 3])
def test_random_files_are_lost_and_exactly_their_samples_are_computed_again(ranks):
    def check():
        draw = random.Random(ranks)
        for name, make in LOADERS.items():
            for attempt, strategy in enumerate(["distplug", "ddp", "distplug", "distplug"]):
                loaders = 2 if name == "two" else 1
                before = on_disk(name)
                dist.barrier()
                torch.manual_seed(attempt)
                computed = write(name, embed, make(draw.randint(1, 5)), strategy, resume=True, rows_per_file=3)
                assert sorted(dp.gather(computed) + before) == on_disk(name) == sorted([*range(23)] * loaders), name
                assert_same(dp.read_outputs(name), [embedded(23)] * loaders)
                files = sorted(Path(name).rglob("*.parquet"))
                lost = draw.sample(files, draw.randint(1, len(files) - 1)) if attempt < 2 else []
                dist.barrier()
                for path in lost if dist.get_rank() == 0 else []:
                    path.unlink()
                dist.barrier()

    run_ranks(ranks, check)


def test_a_full_disk_leaves_whole_files():
    def wide(ids):
        return torch.rand(len(ids), 20_000 if ids[0] >= 8 else 10, generator=torch.Generator().manual_seed(0))

    def check():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
        with pytest.raises(OSError, match=r"cannot write to 'out': File too large.*`resume=True` continues"):
            write("out", wide, numbers(40), rows_per_file=4)
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert on_disk("out") == [*range(8)]
        assert not list(Path("out").glob(".draft*"))
        assert not [thread for thread in threading.enumerate() if "distplug" in thread.name]
        assert write("out", wide, numbers(40), resume=True) == [*range(8, 40)]
        assert_same(dp.read_outputs("out"), [[row for ids in numbers(40) for row in wide(ids)]])

    run_ranks(1, check, backend=None)


def test_a_rank_that_outlives_its_job_adds_nothing(tmp_path):
    def overtaken(ids):
        if ids[0] == 8:
            run_ranks(2, write, tmp_path, embed, numbers(16), resume=True)
        return embed(ids)

    with pytest.raises(ValueError, match="a later job has taken over"):
        write(tmp_path, overtaken, numbers(16))
    assert on_disk(tmp_path) == [*range(16)]
    assert_same(dp.read_outputs(tmp_path), [embedded(16)])


def test_an_error_keeps_all_that_was_computed_and_other_data_is_refused(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write(tmp_path, failing_at(9), numbers(20))
    assert on_disk(tmp_path) == [*range(8)]

    def check():
        for function, data, resume, message in [
            (embed, numbers(20), False, "has outputs already.*Set `resume=True`"),
            (embed, numbers(21), True, "length in loader 0 was 20, and is now 21"),
            (embed, [numbers(20)] * 2, True, "number of loaders was 1, and is now 2"),
            (lambda ids: {"vector": ids}, numbers(20), True, "other columns: outputs was a dict of 'vector', 'name'"),
            (lambda ids: {**embed(ids), "vector": ids}, numbers(20), True, r'other columns: outputs\["vector"\] was'),
        ]:
            with pytest.raises(ValueError, match=message):
                write(tmp_path, function, data, resume=resume)
            assert on_disk(tmp_path) == [*range(8)]
        return write(tmp_path, embed, numbers(20), resume=True)

    assert run_ranks(2, check) == [[*range(8, 20, 2)], [*range(9, 20, 2)]]
    assert_same(dp.read_outputs(tmp_path), [embedded(20)])


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + torch.rand(()) / 2).long()


def test_other_weights_or_data_are_refused_but_not_augmentation_or_another_batch_size(tmp_path):
    def predict(weight=0.0, first=0, batch_size=4, **options):
        model, data = Steps(embed), DataLoader(Augmented(torch.arange(first, first + 20)), batch_size)
        model.weight.data.fill_(weight)
        trainer_with([dp.WriteOutputs(tmp_path, resume=True)], **options).predict(model, data, return_predictions=False)

    def check():
        for change, what in [({"weight": 1e-3}, "weights"), ({"first": 1}, "data")]:
            with pytest.raises(ValueError, match=f"was written with other {what}"):
                predict(**change)
            assert on_disk(tmp_path) == [*range(8)]
        predict(batch_size=3)

    predict(limit_predict_batches=2)
    run_ranks(2, check)
    assert_same(dp.read_outputs(tmp_path), [embedded(20)])


@pytest.mark.parametrize("resume", [False, True])
def test_of_two_jobs_that_start_together_one_is_refused(tmp_path, resume):
    def job(folder, batch_size, together):
        stock = Folder.read_manifest

        def at_once(self):
            found = stock(self)
            if together:
                together.pop()
                dist.barrier()
            return found

        writer = dp.WriteOutputs(folder, resume=resume, rows_per_file=batch_size)
        with mock.patch.object(Folder, "read_manifest", at_once):
            try:
                run([writer], embed, numbers(40, batch_size), "auto", devices=1)
            except ValueError as error:
                return str(error)

    def check():
        return [job(tmp_path / str(each), 3 + dist.get_rank(), [True] * 2) for each in range(5)]

    for number, errors in enumerate(zip(*run_ranks(2, check), strict=True)):
        assert any(errors)
        for error in filter(None, errors):
            assert re.search("a later job has taken over|has outputs already", error), error
        write(tmp_path / str(number), embed, numbers(40), resume=True)
        assert on_disk(tmp_path / str(number)) == [*range(40)]


def test_a_folder_that_has_samples_twice_is_neither_read_nor_resumed():
    write("out", embed, numbers(8), rows_per_file=4)
    first = min(Path("out").glob("*.parquet"))
    shutil.copy(first, first.with_name("part-0000000000000000-0-1-0.parquet"))
    with pytest.raises(ValueError, match="has 4 samples twice"):
        write("out", embed, numbers(8), resume=True)
    with pytest.raises(ValueError, match="unfinished"):
        dp.read_outputs("out")


class Bucket(MemoryFileSystem):
    """An object store, under a role that may not create the bucket."""

    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def makedirs(self, path, exist_ok=False):
        raise PermissionError("CreateBucket")


@pytest.mark.parametrize("name", ["run[1]", "run*", "run?"])
def test_a_url_is_no_pattern_and_needs_no_folders(name):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    url = f"bucket://{uuid.uuid4().hex}/{name}"
    write(url, embed, numbers(9), trainer={"limit_predict_batches": 1})
    assert write(url, embed, numbers(9), resume=True) == [*range(4, 9)]
    assert_same(dp.read_outputs(url), [embedded(9)])


def test_a_folder_with_other_parquet_files_is_left_alone():
    os.mkdir("out")
    Path("out/theirs.parquet").write_text("theirs")
    with pytest.raises(ValueError, match=r"not from this run of WriteOutputs, such as theirs\.parquet"):
        write("out", embed, numbers(4), resume=True)
    assert os.listdir("out") == ["theirs.parquet"]


def test_a_sampler_that_repeats_samples_is_written_whole_but_not_resumed():
    def data():
        return numbers(4, 2, sampler=[0, 1, 2, 3, 0, 1])

    write("whole", lambda ids: ids, data())
    assert dp.read_outputs("whole")[0].tolist() == [0, 0, 1, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        write("out", failing_at(2), data())
    with pytest.raises(ValueError, match="had 2 samples, but this run drew them 4 times"):
        write("out", embed, data(), resume=True)
    with pytest.raises(ValueError, match="unfinished"):
        dp.read_outputs("out")


def test_a_limit_counts_the_batches_that_are_on_disk():
    limited = {"limit_predict_batches": 2}
    write("out", embed, numbers(20), trainer={"limit_predict_batches": 1})
    assert write("out", embed, numbers(20), trainer=limited, resume=True) == [4, 5, 6, 7]
    assert write("out", embed, numbers(20), trainer=limited, resume=True) == []
    assert_same(dp.read_outputs("out"), [embedded(8)])


def test_a_stream_resumes_as_it_was_written(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write("one", failing_at(9), DataLoader(Counting(14), 4))
    with pytest.raises(ValueError, match="has 8 samples, and its end was not reached"):
        dp.read_outputs("one")
    with pytest.raises(ValueError, match=r"batch size and worker count.* was \[4, 0\], and is now \[3, 0\]"):
        write("one", embed, DataLoader(Counting(14), 3), resume=True)
    assert write("one", embed, DataLoader(Counting(14), 4), resume=True) == [*range(8, 14)]
    assert_same(dp.read_outputs("one"), [embedded(14)])

    def own_shares(limit=None):
        data = DataLoader(Counting(7 * dist.get_rank(), 7 * dist.get_rank() + 7), 4)
        return write(tmp_path / "two", embed, data, trainer={"limit_predict_batches": limit}, resume=True)

    assert run_ranks(2, lambda: own_shares(1) and own_shares()) == [[4, 5, 6], [11, 12, 13]]
    with pytest.raises(ValueError, match="number of ranks that each had their own share in loader 0 was 2"):
        write(tmp_path / "two", embed, DataLoader(Counting(14), 4), resume=True)
    assert_same(dp.read_outputs(tmp_path / "two"), [embedded(14)])


def test_numbers_that_need_all_the_data_still_get_it():
    with pytest.raises(ZeroDivisionError):
        write("test", failing_at(9), numbers(12), stage="test")
    model = Steps(lambda ids: model.log("mean", ids.float().mean()) or embed(ids))
    assert trainer_with([dp.WriteOutputs("test", "test", resume=True)]).test(model, numbers(12)) == [{"mean": 5.5}]

    with pytest.raises(ZeroDivisionError):
        write("predict", failing_at(9), numbers(12))
    gathered = dp.GatherOutputs()
    run([dp.WriteOutputs("predict", resume=True), gathered], embed, numbers(12, 5))
    assert_same([dp.read_outputs("test"), dp.read_outputs("predict"), gathered.outputs], [[embedded(12)]] * 3)
