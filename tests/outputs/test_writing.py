"""Each sample is in the folder once, under its number, whatever the loader and the ranks."""

import contextlib
import io
import json
import re
import shutil
import sys
import time
import warnings
from collections import UserList
from pathlib import Path

import lightning.pytorch as pl
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter, TQDMProgressBar
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler

import lightning_distplug as dp
from benchmarks.measure import peak_bytes
from lightning_distplug.compat.patches import patched
from tests.commands import ROOT
from tests.outputs.support import Counting, Steps, embed, embedded, numbers, on_disk, run, trainer_with, write
from tests.ranks import QUIET, run_ranks
from tests.same import assert_same
from tests.test_docs import blocks


def test_each_sample_once_in_dataset_order(hardware):
    def check():
        for strategy in ("distplug", "ddp"):
            for stage in ("predict", "validate", "test"):
                folder, counts = f"{strategy}-{stage}", [29, 3 if (strategy, stage) == ("ddp", "predict") else 1, 7, 11]
                data = [
                    numbers(counts[0]),
                    numbers(counts[1]),
                    numbers(counts[2], sampler=range(7)[::-1]),
                    numbers(counts[3], sampler=DistributedSampler(range(11))),
                ]
                trainer = hardware.trainer(strategy, callbacks=[dp.WriteOutputs(folder, stage, rows_per_file=5)])
                getattr(trainer, stage)(Steps(embed), data)
                assert_same(dp.read_outputs(folder), [*map(embedded, counts)], folder)
                assert on_disk(folder) == sorted(each for count in counts for each in range(count))
        assert patched() == []

    hardware.run(3, check)


def test_other_programs_read_the_folder_as_it_is(tmp_path):
    import datasets
    import duckdb
    import pandas as pd

    def rich(ids):
        ragged = [torch.ones(n % 3, 2) for n in ids.tolist()]
        return {**embed(ids), "half": ids.half(), "brain": ids.bfloat16(), "ragged": ragged, "index": -ids}

    folder = tmp_path / "out [1] é"
    run_ranks(3, write, folder, rich, numbers(29), rows_per_file=7)
    assert sorted(pq.read_metadata(path).num_rows for path in folder.glob("*.parquet")) == [2, 3, 3, 7, 7, 7]
    assert_same(dp.read_outputs(folder), [rich(torch.arange(29))])
    folder = folder.rename(tmp_path / "out")
    ids = list(range(29))
    expected = {
        **dict.fromkeys(["index", "half", "brain"], ids),
        "vector": [[n] * 3 for n in ids],
        "name": embedded(29)["name"],
        "ragged": [[[1, 1]] * (n % 3) for n in ids],
        "output_index": [-n for n in ids],
    }
    assert pq.read_table(folder).sort_by("index").to_pydict() == expected
    assert pd.read_parquet(folder).set_index("index")["name"].to_dict() == dict(enumerate(expected["name"]))
    query = duckdb.execute("select * from read_parquet(?) order by index", [f"{folder}/*.parquet"])
    assert dict(zip([each[0] for each in query.description], map(list, zip(*query.fetchall())))) == expected  # noqa: B905
    loaded = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "cache"))
    assert loaded.sort("index").to_dict() == expected


def test_the_manuals_calls_keep_the_columns_of_every_loader_and_stage():
    import duckdb

    class Differing(Steps):
        def validation_step(self, ids, batch_idx, dataloader_idx):
            return {"name": list(map(str, ids.tolist()))} if dataloader_idx else {"score": ids}

    trainer, model = trainer_with([dp.WriteOutputs("squares", "validate, test")]), Differing(None)
    model.function = lambda ids: {"score": ids + 0.5, "vector": ids[:, None]}
    trainer.validate(model, [numbers(1), numbers(1)], verbose=False)
    trainer.test(model, numbers(1), verbose=False)
    expected = {"score": [0.5, 0, None], "name": [None, None, "0"], "vector": [[0], None, None]}

    page, names = ROOT / "docs" / "outputs.md", {"pq": pq}
    exec(next(each for each in blocks(page, "python") if "hive" in each), names)
    assert names["table"].select([*expected, "stage", "dataloader_idx"]).to_pydict() == {
        **expected,
        "stage": ["test", "validate", "validate"],
        "dataloader_idx": [None, 0, 1],
    }
    found = duckdb.sql(blocks(page, "sql")[0]).order("filename")
    assert found.select(*expected).fetchall() == list(zip(*expected.values(), strict=True))


def test_loaders_without_global_numbers_come_as_they_are_gathered():
    def check():
        rank = dist.get_rank()
        keyed = DataLoader({f"k{n}": n for n in range(9)}, 2, sampler=[f"k{n}" for n in range(rank, 9, 3)])
        data = [
            DataLoader(Counting(*[(0, 5), (5, 5), (5, 9)][rank]), 2),
            DataLoader(range(3 * rank, 3 * rank + 3), 2),
            DataLoader(range(3 * rank, 3 * rank + 3), batch_sampler=UserList([[0], [1, 2]])),
            numbers(9, 2, sampler=range(rank, 9, 3)),
            keyed,
            [torch.arange(3) + 3 * rank],
        ]
        gathered = dp.GatherOutputs()
        run([dp.WriteOutputs("own"), gathered], lambda ids: ids, data, "ddp", use_distributed_sampler=False)
        assert_same(dp.read_outputs("own"), gathered.outputs)
        assert [each.tolist() == [*range(9)] for each in gathered.outputs] == [True] * 4 + [False, True]
        stream = pq.read_table("own/dataloader_idx=0").sort_by("index")
        assert stream["output"].to_pylist() == [*range(9)]

        write("whole batches", embed, DataLoader(list(numbers(13)), batch_size=None, num_workers=1), rows_per_file=3)
        assert_same(dp.read_outputs("whole batches"), [embedded(13)])
        model = Steps(embed)
        model.validation_step = lambda batch: embed(batch[1])
        for mode, other, count in [
            ("min_size", 13, 13),
            ("min_size", 12, 12),
            ("min_size", 30, 13),
            ("max_size", 6, 12),
            ("max_size_cycle", 6, 29),
        ]:
            combined, folder = CombinedLoader([numbers(other), numbers(count)], mode), f"{mode} {other}"
            trainer_with([dp.WriteOutputs(folder, "validate"), gathered]).validate(model, combined)
            assert_same([dp.read_outputs(folder), gathered.outputs], [[embedded(count)]] * 2, folder)

    run_ranks(3, check)


def test_each_stage_and_each_validation_in_fit_has_a_subfolder():
    def check():
        model = Steps(None)
        model.function = lambda ids: ids - model.weight

        def trainer(**options):
            return trainer_with([dp.WriteOutputs("out", "validate, Test", **options)], max_epochs=2)

        first = trainer()
        first.fit(model, numbers(16), numbers(7))
        runs = sorted({str(path.parent) for path in Path("out").rglob("*.parquet")})
        assert runs == ["out/stage=fit/epoch=0/step=2", "out/stage=fit/epoch=1/step=4"]
        assert_same([dp.read_outputs(each) for each in (runs[0], "out")], [[torch.arange(7.0) + n] for n in (2, 4)])
        assert pq.read_table("out")["step"].to_pylist() == [2] * 7 + [4] * 7
        first.test(model, numbers(3))
        first.predict(model, numbers(5))
        assert_same([dp.read_outputs("out"), dp.read_outputs("out/stage=test")], [[torch.arange(3.0) + 4]] * 2)

        with pytest.raises(ValueError, match="has outputs already"):
            trainer().fit(model, numbers(16), numbers(7))
        assert model.weight == -4
        trainer(resume=True).fit(model, numbers(16), numbers(7))
        assert_same(dp.read_outputs(runs[0]), [torch.arange(7.0) + 6])

    run_ranks(2, check)


def test_one_device_inside_a_larger_job_and_the_other_namespace():
    def check():
        import pytorch_lightning as other

        import lightning_distplug.pytorch_lightning as other_dp

        class Module(other.LightningModule):
            def predict_step(self, ids):
                return embed(ids)

        if dist.get_rank() == 1:
            gathered = dp.GatherOutputs()
            trainer = pl.Trainer(accelerator="cpu", devices=1, callbacks=[dp.WriteOutputs("alone"), gathered], **QUIET)
            trainer.predict(Steps(embed), numbers(9))
            assert_same([dp.read_outputs("alone"), gathered.outputs], [[embedded(9)]] * 2)
        gathered = other_dp.GatherOutputs()
        callbacks = [other_dp.WriteOutputs("other"), gathered]
        trainer = other.Trainer(accelerator="cpu", devices=2, strategy="distplug", callbacks=callbacks, **QUIET)
        trainer.predict(Module(), numbers(9))
        assert_same([other_dp.read_outputs("other"), gathered.outputs], [[embedded(9)]] * 2)

    run_ranks(2, check)


def test_forked_ranks_write_for_the_main_process():
    def main():
        callbacks = [dp.WriteOutputs("out")]
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="distplug_fork", callbacks=callbacks, **QUIET)
        trainer.predict(Steps(embed), numbers(9))
        assert_same(dp.read_outputs("out"), [embedded(9)])

    run_ranks(1, main, backend=None)


def test_a_folder_may_be_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/out"
    write(url, embed, numbers(9), trainer={"limit_predict_batches": 1})
    assert write(url, embed, numbers(9), resume=True, rows_per_file=2) == [4, 5, 6, 7, 8]
    assert_same(dp.read_outputs(url), [embedded(9)])
    assert list(tmp_path.iterdir()) == []


def test_one_bar_counts_the_samples_of_all_ranks_while_they_run():
    def predict(strategy, limit):
        screen, own = io.StringIO(), TQDMProgressBar()

        def waiting(ids):
            # Rank 0's first step ends only once its bar shows the samples that the others have done.
            while limit is None and dist.get_rank() == 0 and not re.search(r"\b(2[4-9]|3\d)/36", screen.getvalue()):
                time.sleep(0.05)
            return ids

        with contextlib.redirect_stdout(screen):
            callbacks = [own, dp.WriteOutputs(strategy, resume=True)]
            run(callbacks, waiting, numbers(36), strategy, enable_progress_bar=True, limit_predict_batches=limit)
        assert own.is_enabled == (dist.get_rank() == 0)
        assert "DataLoader" not in screen.getvalue()
        counts = re.findall(r"(\d+/\d+) \[", screen.getvalue())
        return counts[:1] + counts[-1:]

    def check():
        return [predict(strategy, limit) for strategy in ("distplug", "ddp") for limit in (1, None)]

    assert run_ranks(3, check) == [[["0/12", "12/12"], ["12/36", "36/36"]] * 2, [[]] * 4, [[]] * 4]


def test_memory_is_flat():
    def growth():
        def predict(count):
            data = numbers(count, 1000, collate_fn=torch.tensor)
            model = Steps(None)
            model.predict_step = lambda ids: ids[:, None].float().expand(-1, 32)
            trainer_with([dp.WriteOutputs(str(count))]).predict(model, data, return_predictions=False)

        predict(1000)
        few, many = (peak_bytes(lambda: predict(count), torch.device("cpu")) for count in (200_000, 2_000_000))  # noqa: B023
        assert pq.read_table("2000000", columns=["index"]).num_rows == 2_000_000
        return many - few

    (more,) = run_ranks(1, growth)
    assert more < 50e6  # the rows are 270 MB, and Lightning's list of their indices would be 80 MB


def test_keeping_the_predictions_too_is_told_and_a_prediction_writer_still_gets_its_indices():
    class Indices(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.seen = indices

    writer = Indices("epoch")
    with pytest.warns(UserWarning, match="Pass `return_predictions=False`"):
        returned = trainer_with([dp.WriteOutputs("kept"), writer]).predict(Steps(lambda ids: ids), numbers(5))
    assert [each.tolist() for each in returned] == writer.seen[0] == [[0, 1, 2, 3], [4]]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "WriteOutputs")
        write("dropped", embed, numbers(5))


@pytest.mark.filterwarnings("ignore:Total length")
def test_an_empty_dataset_is_finished():
    write("out", embed, numbers(0))
    assert dp.read_outputs("out") == []


def test_reading_refuses_what_it_cannot_vouch_for():
    with pytest.raises(FileNotFoundError, match="has no run of WriteOutputs"):
        dp.read_outputs("out")
    write("out", embed, numbers(12), rows_per_file=4)
    first, second, _ = sorted(Path("out").glob("*.parquet"))
    shutil.copy(first, "out/copy.parquet")
    with pytest.raises(ValueError, match=r"not from this run of WriteOutputs, such as copy\.parquet"):
        dp.read_outputs("out")
    Path("out/copy.parquet").unlink()
    second.write_bytes(second.read_bytes()[:-9])
    with pytest.raises(ValueError, match=rf"{second.name} in 'out' is damaged.*Delete it"):
        dp.read_outputs("out")
    second.unlink()
    with pytest.raises(
        ValueError, match=rf"lacks 1 of its files, such as {second.name}.* 8 of 12 samples and lacks 4-7"
    ):
        dp.read_outputs("out")
    assert write("out", embed, numbers(12), resume=True) == [4, 5, 6, 7]
    assert_same(dp.read_outputs("out"), [embedded(12)])

    manifest = Path("out/.outputs.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2, "more": 1}))
    for use in (dp.read_outputs, lambda folder: write(folder, embed, numbers(12), resume=True)):
        with pytest.raises(ValueError, match=r"has format 2.*reads up to 1\. Upgrade"):
            use("out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folder": " "}, "folder=' ' is not valid"),
        ({"folder": None}, "folder=None is not valid"),
        ({"stages": "fit"}, "Name one or more of"),
        ({"resume": "no"}, "resume='no' is not a bool"),
        ({"rows_per_file": 0}, "rows_per_file=0 is not valid"),
        ({"rows_per_file": True}, "rows_per_file=True is not valid"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dp.WriteOutputs(**{"folder": "out", **options})


def test_without_pyarrow_the_error_says_what_to_install():
    def check():
        assert not [name for name in sys.modules if name.startswith("lightning_distplug.outputs.parquet")]
        from lightning_distplug.callbacks import write_outputs

        write_outputs._PARQUET_EXTRA = False
        for use in (dp.WriteOutputs, dp.read_outputs):
            with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[parquet\]"'):
                use("out")

    run_ranks(1, check, backend=None)
