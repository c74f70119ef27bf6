"""Strict comparison of nested data: types, dtypes, shapes and values."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch


def assert_same(actual, expected, path="data"):
    assert type(actual) is type(expected), f"{path}: {actual!r} is not like {expected!r}"
    if isinstance(expected, torch.Tensor):
        if expected.is_nested:
            return assert_same(actual.unbind(), expected.unbind(), path)
        assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device), path
        assert actual.tolist() == expected.tolist(), f"{path}: {actual} is not {expected}"
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, err_msg=path, strict=True)
    elif isinstance(expected, Mapping):
        assert set(actual) == set(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), f"{path}: {actual!r} is not {expected!r}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(expected, np.generic):
        assert_same(np.asarray(actual), np.asarray(expected), path)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected), path)
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"
