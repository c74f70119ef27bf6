"""Payloads come back as what they were, or are refused by name. The caller's own are never changed or shared."""

import collections
import dataclasses
import pickle
import threading
import types
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from lightning_distplug.collectives.payload.copies import moved
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.payload.tree import Tree
from tests.monai_peer import monai_helpers
from tests.ranks import run_ranks
from tests.same import assert_same

CPU = torch.device("cpu")
SHARES = [[0, 1], [2, 3, 4]]


class ReadOnly(Mapping):
    __slots__ = ("note", "wrapped")

    def __init__(self, wrapped, note):
        self.wrapped, self.note = wrapped, note

    def __getitem__(self, key):
        return self.wrapped[key]

    def __iter__(self):
        return iter(self.wrapped)

    def __len__(self):
        return len(self.wrapped)


class Wrapper(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self.wrapped[key] = value

    def __delitem__(self, key):
        del self.wrapped[key]

    def __getattr__(self, name):
        return self.wrapped[name]


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Attributes(dict):
    def __init__(self, entries):
        super().__init__(entries)
        self.__dict__ = self


class Names(list):
    def __init__(self, names, note):
        super().__init__(names)
        self.note = note


@dataclasses.dataclass
class Scores:
    x: object

    def __post_init__(self):
        self.logits, self.note = self.x, ["kept"]


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


class Boxes(torch.Tensor):
    pass


def tagged(values, unit="mm"):
    array = np.array(values).view(Tagged)
    array.unit = unit
    return array


def boxes(values, **attributes):
    tensor = torch.as_tensor(values).as_subclass(Boxes)
    vars(tensor).update(attributes)
    return tensor


def of_objects(values):
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return array


def round_trips(make, check):
    """Check `make(ids)` through each call against `make` of the ids that should come back."""
    rank = dist.get_rank()
    mine, start = SHARES[rank], SHARES[rank][0]
    data = make(mine)
    check(dp.gather(data), make(range(5)))
    for piece, ids in zip(dp.gather(data, concat=False), SHARES, strict=True):
        check(piece, make(ids))
    shuffled, permutation = dp.shuffle(data, seed=0)
    assert permutation.indices.tolist() != list(range(5))
    check(shuffled, make(permutation.indices[start : start + len(mine)].tolist()))
    check(dp.unshuffle(shuffled, permutation), make(mine))
    check(moved(data, CPU), make(mine))
    check(data, make(mine))


def test_containers_keep_their_class_and_attributes():
    def make(ids):
        def entries():
            return {"x": torch.tensor(list(ids)), "name": list(map(str, ids))}

        return (
            Wrapper(entries(), ["kept"]),
            ReadOnly(entries(), ["kept"]),
            Scores(entries()["x"]),
            Names(map(str, ids), ["kept"]),
            Dotted(entries()),
            Attributes(entries()),
            collections.defaultdict(list, entries()),
            collections.OrderedDict(entries()),
            collections.UserDict(entries()),
            collections.ChainMap({}, entries()),
            types.MappingProxyType(entries()),
            torch.tensor(list(ids))[:, None].max(1),
        )

    def check(actual, expected):
        assert_same(actual, expected)
        assert [each.note for each in actual[:4]] == [["kept"]] * 4
        assert actual[2].logits is actual[2].x
        assert actual[5].x is actual[5]["x"]
        assert actual[6].default_factory is list

    def on_rank():
        round_trips(make, check)
        data = make([0])
        assert not any(ours.note is theirs.note for ours, theirs in zip(dp.gather(data)[:4], data, strict=False))
        size = torch.Size([dist.get_rank(), 3])
        assert_same(dp.gather({"size": size}), {"size": [torch.Size([0, 3]), torch.Size([1, 3])]})
        assert_same(dp.shuffle((torch.ones(2), size))[0], (torch.ones(2), size))

    run_ranks(2, on_rank)


def test_arrays_keep_their_class_dtype_and_mask():
    def make(ids):
        ids = np.array(list(ids))
        return {
            "tagged": tagged(ids),
            "tagged text": tagged(ids.astype("U3")),
            "text": np.stack([ids, ids], 1).astype("U9"),
            "lists": of_objects([[each, each] for each in ids.tolist()]),
            "masked": np.ma.array(ids, mask=ids % 2, fill_value=-7),
            "records": np.rec.fromarrays([ids, ids / 2], names="a,b"),
            "dates": ids.astype("datetime64[D]"),
            "big-endian": ids.astype(">i4"),
            "boxes": boxes(ids, canvas=(3, 2), format="xyxy"),
        }

    def check(actual, expected):
        assert_same(actual, expected)
        assert actual["tagged"].unit == actual["tagged text"].unit == "mm"
        assert (actual["masked"].tolist(), actual["masked"].fill_value) == (expected["masked"].tolist(), -7)
        assert vars(actual["boxes"]) == {"canvas": (3, 2), "format": "xyxy"}

    def on_rank():
        round_trips(make, check)
        for each in dp.gather([make(SHARES[dist.get_rank()])]):
            check(each, make(each["tagged"].tolist()))
        rows = torch.ones(2, requires_grad=True)
        dp.gather(boxes(rows) if dist.get_rank() else rows[:0], sync_grads=True).sum().backward()
        assert rows.grad.tolist() == [2 * dist.get_rank()] * 2

    run_ranks(2, on_rank)


def test_nothing_in_a_result_is_the_callers(hardware):
    def check():
        array, tensor = np.zeros(2), torch.zeros(2, device=hardware.device, requires_grad=True) * 1
        cycle = [array]
        cycle.append(cycle)
        rows = [array, tensor, {"a": [array]}, types.SimpleNamespace(a=array, t=tensor), tagged(array), cycle]
        data = {"rows": rows, "objects": of_objects([array]), "one": rows[3], "array": array, "tensor": tensor}
        results = [dp.gather(data), dp.gather(data, concat=False), moved(data, CPU)]
        before = bytes(pickled(results, "results"))
        array += 1
        tensor.detach().add_(1)
        rows[2]["a"].append(1)
        rows[4] += 1
        assert bytes(pickled(results, "results")) == before
        assert results[0]["rows"][3].t.device == hardware.device
        assert results[2]["one"].t.device == CPU

    for ranks in (1, 2):
        hardware.run(ranks, check)


@pytest.mark.parametrize("rows", [2, 100_000])
def test_the_callers_tensor_can_still_be_resized(rows):
    def check():
        for call in (dp.gather, dp.shuffle, lambda tensor: dp.gather([tensor])):
            call(tensor := torch.ones(rows, 4))
            assert tensor.resize_(2 * rows, 4).numel() == 8 * rows

    run_ranks(2, check)


@pytest.mark.parametrize("width", [2, 100_000])
def test_zeros_that_have_no_memory_travel_as_zeros(hardware, width):
    def check():
        for call in (lambda rows: dp.gather(rows, sync_grads=True), lambda rows: dp.shuffle(rows)[0]):
            rows = torch.ones(4, width, device=hardware.device, requires_grad=True)
            call(rows).sgn().sum().backward()
            assert not rows.grad.any()
            (zeros,) = torch.autograd.grad(rows.sgn().sum(), rows)
            assert not call(zeros).any()
            assert not dp.gather([zeros[1:]])[1 - dist.get_rank()].any()

    hardware.run(2, check)


def test_a_view_of_a_subclass_is_pickled_without_its_storage():
    view = boxes(torch.arange(100_000.0)[:2], format="xyxy")
    content = pickled([view], "data")
    (loaded,) = pickle.loads(content)
    assert len(content) < 1000
    assert_same((loaded, vars(loaded)), (view, {"format": "xyxy"}))


def test_what_cannot_come_back_whole_is_refused_by_name():
    def check():
        rank, rows = dist.get_rank(), torch.ones(2)
        for calls, data, pattern in [
            ("gs", tagged([1, 2], "mm" if rank else "cm"), r'\["x"\] is a Tagged whose __dict__\["unit"\] differs'),
            ("gs", boxes(rows) if rank else rows, r'\["x"\] is plain on rank 0 but a Boxes on rank 1'),
            ("s", boxes(rows, labels=["a", "b"]), r'Boxes whose __dict__\["labels"\] may be for each sample'),
            ("gs", Wrapper({"a": rows}, threading.Lock() if rank else 0), r'on rank 1, .*\["x"\] is a Wrapper, which'),
            ("gs", torch.masked.masked_tensor(rows, rows > 0), r'\["x"\] is a MaskedTensor, which wraps'),
            ("gs", np.array([["a"] * (rank + 1)]), r'\["x"\] is of shape \(\*, 1\) on rank 0 but'),
        ]:
            for letter in calls:
                with pytest.raises(dp.CollectiveError, match=pattern):
                    (dp.gather if letter == "g" else dp.shuffle)({"x": data})
        with pytest.raises(dp.CollectiveError, match="differs between ranks"):
            dp.gather(tagged([1], rank), dst=0)
        assert [piece.unit for piece in dp.gather(tagged([1], rank), concat=False)] == [0, 1]

    run_ranks(2, check)


def test_the_pending_result_of_a_functional_collective_is_a_plain_tensor_with_its_gradient():
    def check():
        from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce

        class Summed(torch.autograd.Function):
            """As a row-parallel layer ends."""

            forward = staticmethod(lambda _, rows: all_reduce(rows, "sum", dist.group.WORLD))
            backward = staticmethod(lambda _, gradient: gradient)

        rows = torch.full((2,), 1.0 + dist.get_rank(), requires_grad=True)
        assert type(Summed.apply(rows)) is AsyncCollectiveTensor
        gathered, shuffled = dp.gather(Summed.apply(rows), sync_grads=True), dp.shuffle(Summed.apply(rows))[0]
        (gathered.sum() + shuffled.sum()).backward()
        assert_same((gathered, shuffled, rows.grad), tuple(torch.full((count,), 3.0) for count in (4, 2, 2)))
        assert_same(dp.gather([Summed.apply(rows.detach())]), [torch.full((2,), 3.0)] * 2)

    run_ranks(2, check)


def through_a_skeleton(data):
    """As a rank without data gets the structure: emptied, pickled and filled again."""
    tree = Tree(data, "data")
    skeleton = pickle.loads(pickle.dumps(tree.rebuild(dict.fromkeys(tree.leaves, 0))))
    return Tree(skeleton, "data").rebuild(tree.leaves)


def check_transformers():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.utils import ModelOutput

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate("01234")}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    output = dataclasses.make_dataclass(
        "Output", [("loss", object, None), ("logits", object, None)], bases=(ModelOutput,)
    )

    def make(ids):
        texts = [f"{each} {(each + 1) % 5}" for each in ids]
        return tokenizer(texts, return_tensors="pt"), tokenizer(texts), output(logits=torch.tensor(list(ids)))

    def check(actual, expected):
        assert_same(actual, expected)
        for ours, theirs in zip(actual[:2], expected[:2], strict=True):
            assert [each.tokens for each in ours.encodings] == [each.tokens for each in theirs.encodings]
        assert actual[2].logits is actual[2]["logits"]

    round_trips(make, check)
    check((*through_a_skeleton(make([3, 1])[:2]), make([3, 1])[2]), make([3, 1]))


def check_monai():
    monai_helpers()
    from monai.data import MetaTensor, list_data_collate

    def sample(each):
        meta = {"filename_or_obj": f"{each}.nii", "spatial_shape": np.array([each, 2]), "pair": [each, 7]}
        operations = [{"class": "Flip", "id": each}]
        return MetaTensor(torch.full((1, 2, 2, 2), float(each)), torch.eye(4) * (each + 1), meta, operations)

    def make(ids):
        return list_data_collate(list(map(sample, ids)))

    def check(actual, expected):
        assert_same((actual, vars(actual)), (expected, vars(expected)))

    round_trips(make, check)
    mine = SHARES[dist.get_rank()]
    for actual, each in zip(dp.gather(list(map(sample, mine))), range(5), strict=True):
        check(actual, sample(each))
    assert dp.gather(make(mine).sum()).tolist() == [8, 72]
    with pytest.raises(dp.CollectiveError, match=r"data is a MetaTensor whose .* differs"):
        dp.gather(sample(dist.get_rank()))
    assert type(dp.evenly_divisible_all_gather(sample(dist.get_rank()))) is torch.Tensor


def check_tensordict():
    from tensordict import NonTensorStack, TensorDict, lazy_stack

    def make(ids):
        x = torch.tensor(list(ids))
        inner = TensorDict({"y": x[:, None].repeat(1, 3)}, [len(x), 3], names=["sample", None])
        entries = {"x": x, "inner": inner, "name": NonTensorStack(*map(str, ids)), "split": "val", "empty": {}}
        return TensorDict(entries, [len(x)], "cpu", ["sample"]).lock_()

    def check(actual, expected):
        def facts(each):
            forms = each.batch_size, each["inner"].batch_size, each.names, each.device, each.is_locked
            return type(each), *forms, each.to_dict()

        assert_same(facts(actual), facts(expected))

    round_trips(make, check)
    check(through_a_skeleton(make([3, 1])), make([3, 1]))
    lazy = lazy_stack([TensorDict(x=torch.ones(1))] * 2)
    with pytest.raises(dp.CollectiveError, match=r"data is a LazyStackedTensorDict.*to_tensordict"):
        dp.gather(lazy)
    assert [type(each) for each in dp.gather([lazy])] == [type(lazy)] * 2


@pytest.mark.parametrize("check", [check_transformers, check_monai, check_tensordict])
def test_other_libraries_batches(check):
    run_ranks(2, check, deadline=240)
