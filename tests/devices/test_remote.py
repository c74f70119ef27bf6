import pickle

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.distributed.remote_device import _remote_device

from lightning_distplug import RemoteDevice

PIECES = [*"/:01- ", "rank", "rank:", "cpu", "cuda", "cuda:", "meta", "gpu", "w", "CPU", "\u00b2", "\u0663", "999"]
SPECS = (
    st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
    | st.builds(
        "{}/{}".format,
        st.sampled_from(["rank:0", "rank:01", "rank:", "rank:-1", "rank:1:2", "Rank:1", "w", "w:1", "cuda:0", ""]),
        st.sampled_from(["cpu", "cuda", "cuda:1", "cuda:01", "cuda:-1", "gpu", "0", "", "cpu/cpu"]),
    )
    | st.text(max_size=5)
    | st.sampled_from([torch.device("cpu"), torch.device("cuda", 1), None, 0, b"cpu", ["cpu"]])
)


def outcome(cls, spec):
    try:
        remote = cls(spec)
    except (ValueError, TypeError, RuntimeError) as error:
        return type(error)
    return remote.rank(), remote.worker_name(), remote.device(), repr(remote)


@settings(max_examples=1000)
@given(SPECS)
@example("gpu")
@example("0")
@example("cdua")
@example("rank:\u00b2/cpu")
def test_accepts_and_refuses_what_torch_does(spec):
    assert outcome(RemoteDevice, spec) == outcome(_remote_device, spec)


def test_equality_and_hash_follow_torch():
    specs = ["cpu", torch.device("cpu"), "w", "w/cpu", "w/cuda", "rank:1", "rank:01/cpu", "rank:0/cpu", "cuda:0"]
    for first in specs:
        for second in specs:
            equal = _remote_device(first) == _remote_device(second)
            assert (RemoteDevice(first) == RemoteDevice(second)) == equal
            assert (len({RemoteDevice(first), RemoteDevice(second)}) == 1) == equal
    assert RemoteDevice("cpu") != "cpu"
    assert pickle.loads(pickle.dumps(RemoteDevice("rank:1/cuda:0"))) == RemoteDevice("rank:1/cuda:0")


@pytest.mark.parametrize("spec", ["a/b/cpu", "/cpu", "rank:x/cpu", "rank:0/gpu"])
def test_refusal_quotes_the_input_and_shows_the_forms(spec):
    with pytest.raises((ValueError, RuntimeError), match=f"{spec!r}.*rank:0/cuda:1"):
        RemoteDevice(spec)
