"""Checkpoints and output folders store these hashes. The values are those of 0.3.0, and must never change."""

import dataclasses

import numpy as np
import pandas as pd
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from lightning_distplug.data.digests import dataset_digest, digest, weights_digest
from lightning_distplug.data.fingerprint import fingerprint_of


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: list


class Files(Dataset):
    def __init__(self):
        self.paths = [f"{number}.png" for number in range(40)]
        self.labels = np.arange(40) % 3
        self.notes = np.array(self.paths, object)
        self.frame = pd.DataFrame({"path": self.paths})

    def __len__(self):
        return 40


def batches():
    return {
        "tensor": torch.arange(6000.0).view(2, 3, 1000),
        "dict": {"text": ["a", "é"], "ids": np.arange(6).reshape(2, 3), "scale": 0.5, "nothing": None},
        "tuple": (torch.ones(3, dtype=torch.bfloat16), [torch.tensor(True), b"bytes"]),
        "dataclass": Pair(torch.arange(2), [1.5, 2.5]),
        "empty": [],
    }


def hashes():
    import datasets

    tensors, net = TensorDataset(torch.arange(100.0).view(50, 2), torch.arange(50)), torch.nn.BatchNorm1d(300)
    stored = {
        "tensors": tensors,
        "subsets": ConcatDataset([Subset(tensors, [4, 2]), Subset(range(9), torch.arange(3))]),
        "files": Files(),
        "table": datasets.Dataset.from_dict({"text": list("abcdefghijklmnopqrst"), "label": range(20)}),
    }
    return {
        **{name: (fingerprint_of([batch]), digest(batch)) for name, batch in batches().items()},
        **{name: dataset_digest(dataset) for name, dataset in stored.items()},
        "weights": weights_digest(net),
    }


def test_hashes_are_those_that_were_stored():
    assert hashes() == {
        "tensor": ((2, 6500698551), "28a024d1d69fb304"),
        "dict": ((3, 4812716097), "e4e324b17f6a04e8"),
        "tuple": ((4, 11787348120), "eee2411dafb661d0"),
        "dataclass": ((2, 3823994401), None),
        "empty": (None, None),
        "tensors": "6ae07d501984a230",
        "subsets": "c7eb33622cf7dce9",
        "files": "a0be05549cb67921",
        "table": "cdd7d93ff93dc2ab",
        "weights": "5b565afd359a5fae",
    }


def test_a_column_of_a_batch_of_one_sample_has_a_fingerprint():
    column = torch.tensor([[0.25, 0.75]])[:, 1]
    assert fingerprint_of([column]) == fingerprint_of([torch.tensor([0.75])]) != fingerprint_of([])
