"""`read_outputs` gives what `GatherOutputs` does, or the first batch is refused by name."""

import dataclasses
import datetime
import pickle
import sys
import tempfile
from collections import OrderedDict, UserDict, namedtuple
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_distplug as dp
from tests.evaluation.scoring import warnings_given
from tests.outputs.support import Steps, numbers, on_disk, run, trainer_with, write
from tests.ranks import run_ranks
from tests.same import assert_same

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    missing: object = None


TORCH_DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"),
]
NUMPY_DTYPES = ["?", "u1", "i2", "u8", "f2", "f8", "c8", "M8[ns]", "M8[D]", "m8[s]"]


def grid(ids):
    return (ids[:, None, None] + torch.arange(6).view(2, 3)) / 3


def times(ids, unit="M8[ns]"):
    return np.where(ids.numpy() % 4 < 2, np.array("NaT", unit), ids.numpy().astype(unit))


def each(function):
    return lambda ids: [function(number) for number in ids.tolist()]


VALUES = {
    "a bare tensor": grid,
    "torch dtypes": lambda ids: {name: grid(ids).to(getattr(torch, name)) for name in TORCH_DTYPES},
    "numpy dtypes": lambda ids: {name: (3 * grid(ids)).long().numpy().astype(name) for name in NUMPY_DTYPES},
    "views": lambda ids: (
        grid(ids).mT,
        (grid(ids) * 1j).conj(),
        ids[:, None].expand(-1, 2),
        grid(ids).numpy()[:, ::-1],
    ),
    "missing times": lambda ids: {
        **{unit: times(ids, unit) for unit in ("M8[ns]", "M8[us]", "M8[D]", "m8[s]")},
        "pairs": times(ids).repeat(2).reshape(-1, 2),
        "listed": list(times(ids)),
        "in records": [{"at": each} for each in times(ids)],
    },
    "padded batches": lambda ids: ids[:, None].repeat(1, ids.max() // 4 + 1),
    "no columns": lambda ids: (torch.zeros(len(ids), 0), torch.zeros(len(ids), 2, 0, 5)),
    "ragged": each(lambda n: torch.full((n % 3, n % 2, 4), n)),
    "ragged arrays": each(lambda n: np.full((n % 3, 2), n, np.float32)),
    "0-dim entries": lambda ids: (list(ids), list(ids.numpy()), [np.array(n) for n in ids.tolist()]),
    "detections": each(lambda n: {"boxes": torch.ones(n % 3, 4), "masks": torch.ones(n % 3, n + 1, 2).bool()}),
    "text": lambda ids: (
        tuple(f"{n}\t'é\0\n" for n in ids.tolist()),
        np.array([[str(10**n), ""] for n in ids.tolist()]),
        np.array([b"%d" % n for n in ids.tolist()]),
        np.array([None if n % 2 else str(n) for n in ids.tolist()], object),
    ),
    "plain values": each(lambda n: (n, n / 2, n > 2, b"\0\xff", datetime.date(2020, 1, n + 1), None, {}, [[n], []])),
    "times": each(lambda n: datetime.datetime(2020, 1, 1, n, microsecond=7)),
    "types that show late": each(lambda n: {"tags": [{"at": torch.ones(2)}] * (n > 8), "note": "x" if n > 4 else None}),
    "missing rows": each(lambda n: None if n % 3 else {"x": torch.ones(n, 2), 7: [n]}),
    "structures": lambda ids: OrderedDict(
        a=Pair(ids, Box(ids.numpy())), b={1: (ids,), "c": {}}, rows=[Box(1)] * len(ids)
    ),
    "names that clash": lambda ids: {
        "index": -ids,
        "Index": ids,
        "a": {"b": ids},
        "a_b": ids + 1,
        "": ids,
        "step": ids,
    },
    "values for a batch": lambda ids: {"ids": ids, "sum": ids.sum(), "count": len(ids), "max": ids.numpy().max()},
    "torch's tuples": lambda ids: (grid(ids).max(1), grid(ids).shape, [row.shape for row in grid(ids)]),
    "squeezed": lambda ids: ids.squeeze(),
    "parts": lambda ids: [ids.float(), [str(n) for n in ids.tolist()], {"deep": ids}],
    "some steps return None": lambda ids: None if ids[0] == 4 else ids,
    "all steps return None": lambda ids: None,
}


def compare(folder, function, count, batch_size=4, rows_per_file=3):
    gathered = dp.GatherOutputs()
    run([gathered, dp.WriteOutputs(folder, rows_per_file=rows_per_file)], function, numbers(count, batch_size))
    assert_same(dp.read_outputs(folder), gathered.outputs, str(folder))
    if gathered.outputs[0] is not None:
        assert sorted(pq.read_table(folder)["index"].to_pylist()) == on_disk(folder)


@pytest.mark.filterwarnings("ignore:predict returned None")
@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_as_it_is_gathered(name):
    compare("out", VALUES[name], 13)


@pytest.mark.slow
def test_every_value_on_three_ranks():
    run_ranks(3, lambda: [compare(name, function, 13) for name, function in VALUES.items()])


@settings(max_examples=25)
@given(st.data(), st.integers(0, 3), st.integers(1, 5), st.integers(1, 6))
def test_tensors_of_random_shapes(data, ndim, batch_size, rows_per_file):
    shapes = data.draw(st.lists(st.none() | st.tuples(*[st.integers(0, 3)] * ndim), min_size=1, max_size=9))
    rows = [{"t": None if shape is None else torch.rand(shape)} for shape in shapes]
    with tempfile.TemporaryDirectory() as folder:
        write(folder, each(rows.__getitem__), numbers(len(rows), batch_size), rows_per_file=rows_per_file)
        assert_same(dp.read_outputs(folder), [rows])


def test_extreme_floats_keep_their_bits():
    values = torch.tensor([float("nan"), float("inf"), -0.0, 1e-40, 3e38]).bfloat16()
    write("out", lambda ids: values[ids], numbers(5))
    (read,) = dp.read_outputs("out")
    assert read[0].isnan()
    assert read[1:].view(torch.int16).tolist() == values[1:].view(torch.int16).tolist()


def test_whole_numbers_among_floats_become_floats_in_all_files():
    write("out", each(lambda n: n if n < 4 else n / 2), numbers(6))
    assert_same(dp.read_outputs("out"), [[0.0, 1.0, 2.0, 3.0, 2.0, 2.5]])
    assert pq.read_table("out")["output"].to_pylist() == [0, 1, 2, 3, 2, 2.5]


def test_what_is_written_is_a_copy():
    tensor, array, row = torch.zeros(1, 2, requires_grad=True), np.zeros((1, 2)), [0]

    def overwrite(ids):
        tensor.data[:], array[:], row[0] = ids, ids.item(), ids.item()
        return tensor, array, [array[0]], [row]

    write("out", overwrite, numbers(3, 1))
    assert [[each[0] for each in leaf] for leaf in dp.read_outputs("out")[0]] == [[0, 1, 2]] * 4


def test_reading_neither_unpickles_nor_imports(monkeypatch):
    write("out", lambda ids: Box(Pair(ids, ids)), numbers(3))
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    monkeypatch.delitem(sys.modules, __name__)
    (box,) = dp.read_outputs("out")
    assert (type(box).__name__, type(box.content).__name__, box.missing) == ("Box", "Pair", None)
    assert type(box) is not Box
    assert box.content.right.tolist() == [0, 1, 2]


def test_a_model_output_of_transformers():
    from transformers.utils import ModelOutput

    @dataclasses.dataclass
    class Scores(ModelOutput):
        loss: object = None
        logits: object = None

    globals()["Scores"], Scores.__qualname__ = Scores, "Scores"
    write("out", lambda ids: Scores(logits=grid(ids)), numbers(5))
    (read,) = dp.read_outputs("out")
    assert (type(read), read.loss) == (Scores, None)
    assert_same(read.logits, grid(torch.arange(5)))


class Tagged(torch.Tensor):
    pass


class Noted(UserDict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.note = "not an entry"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (each(lambda n: Path("a")), r"\[\*\] is a PosixPath, which Parquet cannot hold"),
        (each(lambda n: {"s": {n}}), r'\[\*\]\["s"\] is a set'),
        (each(lambda n: 2**70), " is a value out of range"),
        (each(lambda n: "\udc80"), " is a value out of range"),
        (each(lambda n: n or "zero"), r"\[\*\] was of type int but is now of type str"),
        (each(lambda n: {n: 1}), r"\[\*\] was a dict of 0 but is now a dict of 1"),
        (each(lambda n: datetime.datetime.now(datetime.timezone.utc)), r"\[\*\] is a datetime with a time zone"),
        (lambda ids: ids.to_sparse(), " is a sparse"),
        (lambda ids: ids.as_subclass(Tagged), " is a Tagged"),
        (lambda ids: np.ma.masked_less(ids.numpy(), 1), " is a MaskedArray"),
        (lambda ids: Noted(ids=ids), " is a Noted with the attribute 'note'"),
        (lambda ids: np.zeros(len(ids), "i4,f4"), " is an array of"),
        (lambda ids: ids.repeat(2), " has 8 rows for a batch of 4 samples"),
        (lambda ids: [ids] * 4, " is a list with as many entries as the batch has samples"),
    ],
)
def test_what_parquet_cannot_hold_is_refused_by_name_at_the_first_batch(value, message):
    model = Steps(lambda ids: {"fine": ids, "odd": value(ids)})
    with pytest.raises(ValueError, match=rf'^WriteOutputs: outputs\["odd"\]{message}'):
        trainer_with([dp.WriteOutputs("out")]).predict(model, numbers(12), return_predictions=False)
    assert (model.computed, on_disk("out")) == ([0, 1, 2, 3], [])


def test_dicts_that_could_be_samples_or_parts_are_taken_for_samples_with_a_warning():
    def boxes(count):
        return lambda ids: [{"boxes": torch.full((count,), number)} for number in ids.tolist()]

    for count, warnings in [(4, 2), (3, 0)]:  # of boxes in each sample, and a batch has four samples
        callbacks = [gathered := dp.GatherOutputs(), dp.WriteOutputs(f"out{count}")]
        with warnings_given() as warned:
            trainer_with(callbacks).predict(Steps(boxes(count)), numbers(8))
        assert sum("taken for one sample" in each for each in warned) == warnings
        for outputs in (gathered.outputs, dp.read_outputs(f"out{count}")):
            assert_same(outputs, [boxes(count)(torch.arange(8))])


def test_a_later_step_of_another_type_keeps_the_earlier_rows():
    with pytest.raises(ValueError, match=r"outputs was a 0-dim tensor of int64 but is now a 0-dim tensor of float32"):
        write("out", lambda ids: ids.float() if ids[0] else ids, numbers(12))
    assert on_disk("out") == [0, 1, 2, 3]


def test_every_rank_is_told_also_one_without_a_batch():
    def check():
        with pytest.raises(ValueError, match="outputs is a set"):
            write("sets", lambda ids: {1}, numbers(2))
        with pytest.raises(ValueError, match=r"outputs was a dict of 'a' but is now a dict of 'b'"):
            write("unlike", lambda ids: {"b" if ids[0] else "a": ids}, numbers(12))
        with pytest.raises(ValueError, match="unfinished"):
            dp.read_outputs("unlike")

    run_ranks(3, check)
