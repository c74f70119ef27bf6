"""`GatherOutputs` never changes what a step returned, keeps a view of it, or drops part of it."""

from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.monai_peer import monai_helpers
from tests.outputs.support import Steps, numbers, run, trainer_with
from tests.ranks import run_ranks
from tests.same import assert_same

IDS = torch.arange(7)


def gathered(function, strategy="distplug", data=None):
    """Seven samples in reverse, which stock DDP pads."""
    outputs = dp.GatherOutputs()
    run([outputs], function, data or numbers(7, 2, sampler=range(7)[::-1]), strategy, "validate")
    return outputs.outputs[0]


def everywhere(check):
    def both():
        check("distplug")
        check("ddp")

    run_ranks(3, both)
    check("auto")


class Wrapping(MutableMapping):
    def __init__(self, entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Rows(list):
    pass


class Measured(np.ndarray):
    pass


class Tagged(torch.Tensor):
    pass


def tagged(value, tag):
    value = value.as_subclass(Tagged) if isinstance(value, torch.Tensor) else value.view(Measured)
    value.tag = tag
    return value


def arrays(ids):
    values = ids.tolist()
    objects = np.fromiter(({"n": [n]} for n in values), object)
    return {
        "text": np.array(["x" * n for n in values]),
        "objects": objects,
        "masked": np.ma.masked_array(ids.numpy(), ids % 3 == 0, fill_value=-1),
        "records": np.array([(n, n / 2) for n in values], "i4,f8"),
        "dates": ids.numpy().astype("M8[D]"),
        "in lists": Rows([np.full(3, n)] for n in values),
        "measured": tagged(ids.numpy(), "metres"),
        "tagged": tagged(ids, {"unit": ["s"]}),
    }


def test_arrays_subclasses_and_wrapping_mappings():
    def check(strategy):
        returned = []

        def step(ids):
            for earlier_ids, earlier in returned:
                assert earlier["text"].tolist() == arrays(earlier_ids)["text"].tolist()
                earlier["objects"][0]["n"][0] = earlier["in lists"][0][0][0] = earlier["masked"][0] = 99
                earlier["tagged"].tag["unit"].clear()
            returned.append((ids.clone(), Wrapping(arrays(ids))))
            return returned[-1][1]

        result, expected = gathered(step, strategy), arrays(IDS)
        assert type(result) is Wrapping
        assert_same(dict(result), expected)
        assert (result["masked"].tolist(), result["masked"].fill_value) == (expected["masked"].tolist(), -1)
        assert (result["measured"].tag, result["tagged"].tag) == ("metres", {"unit": ["s"]})
        assert all(len(each["text"]) == len(ids) for ids, each in returned)

        with pytest.raises(dp.CollectiveError, match=r'outputs is a Tagged whose .*"tag".* differs between batches'):
            gathered(lambda ids: tagged(ids, ids[0].item()), strategy)
        ragged = gathered(lambda ids: tagged(ids[:, None].repeat(1, ids[0] + 1), "kept"), strategy)
        assert [(type(row), row[0].item(), row.tag) for row in ragged] == [(Tagged, n, "kept") for n in range(7)]
        with pytest.raises(dp.CollectiveError, match="outputs cannot be copied"):
            gathered(lambda ids: [iter(each for each in ids)] * len(ids), strategy)

    everywhere(check)


@pytest.mark.slow
def test_monai_volumes_keep_their_own_metadata_and_texts_their_own_tokens():
    def check():
        monai_helpers()
        from monai.data import MetaTensor, list_data_collate
        from tokenizers import Tokenizer, models
        from transformers import BatchEncoding

        def volume(n, size):
            return MetaTensor(torch.full((1, size), n), torch.eye(4) * (n + 1), {"file": f"{n}.nii"})

        words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(7)}, "w0"))

        def tokenize(ids):
            return BatchEncoding({"input_ids": ids[:, None]}, words.encode_batch([f"w{n}" for n in ids.tolist()]))

        for strategy in ("distplug", "ddp"):
            for sizes, batch_size in [([2] * 7, 2), (range(1, 8), 1)]:
                volumes = [volume(n, size) for n, size in enumerate(sizes)]
                data = DataLoader(volumes, batch_size, sampler=range(7)[::-1], collate_fn=list_data_collate)
                model, outputs = Steps(None), dp.GatherOutputs()
                model.validation_step = lambda batch: batch * 2
                trainer_with([outputs], strategy).validate(model, data, verbose=False)
                found = [(row.max().item(), row.affine[0, 0].item(), row.meta["file"]) for row in outputs.outputs[0]]
                assert found == [(2 * n, n + 1, f"{n}.nii") for n in range(7)]
            tokens = gathered(tokenize, strategy)
            assert [tokens.tokens(n) for n in range(7)] == [[f"w{n}"] for n in range(7)]
        with pytest.raises(ValueError, match="outputs is a BatchEncoding with the attribute '_encodings'"):
            run([dp.WriteOutputs("out")], tokenize, numbers(7))

    run_ranks(2, check, deadline=300)
