import pickle
import re
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_distplug import DeviceSpec, parse_devices
from tests.devices.machines import pretend

MEANINGS = [
    ("cuda:0", "cuda", [0]),
    (torch.device("cuda", 0), "cuda", [0]),
    ("cuda:0,2", "cuda", [0, 2]),
    ("gpu:1-3", "cuda", [1, 2, 3]),
    ("cuda:2,cuda:0", "cuda", [2, 0]),
    ("cuda:[0, 2]", "cuda", [0, 2]),
    ("cuda", "cuda", -1),
    ("cpu", "cpu", 1),
    (torch.device("cpu", 0), "cpu", 1),
    ([torch.device("cpu")] * 2, "cpu", 2),
    ("4xcpu", "cpu", 4),
    ("2 x gpu", "cuda", 2),
    ("3", "auto", 3),
    (3, "auto", 3),
    (np.int64(3), "auto", 3),
    ("3,", "auto", [3]),
    ("[3]", "auto", [3]),
    (["3"], "auto", [3]),
    ("-1", "auto", -1),
    (-1, "auto", -1),
    ("auto", "auto", "auto"),
    ([0, 1], "auto", [0, 1]),
    ((1, 0), "auto", [1, 0]),
    (range(2), "auto", [0, 1]),
    ("[0, 1]", "auto", [0, 1]),
    ("0-1,4", "auto", [0, 1, 4]),
    (["0-1", 4], "auto", [0, 1, 4]),
    (["cuda:1", "cuda:0"], "cuda", [1, 0]),
    ("['cuda:1', 'cuda:0']", "cuda", [1, 0]),
    ('"cuda:0"', "cuda", [0]),
    ("\ufeffcuda:0\u20133\r\n", "cuda", [0, 1, 2, 3]),
    ("2\u00a0\u00d7\u00a0CPU", "cpu", 2),
    ("mps", "mps", 1),
    ("tpu", "tpu", -1),
    ("8xtpu", "tpu", 8),
    (torch.device("xla", 1), "tpu", [1]),
    ("rank:1/cuda:0,rank:0/cuda:2", "cuda", [2, 0]),
    ("rank:0/cpu,rank:1/cpu", "cpu", 2),
    ("4096xcpu", "cpu", 4096),
]


@pytest.mark.parametrize(("typed", "accelerator", "devices"), MEANINGS)
def test_meaning_is_found_without_asking_hardware(typed, accelerator, devices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: pytest.fail("asked the hardware"))
    spec = parse_devices(typed)
    assert (spec.accelerator, spec.devices) == (accelerator, devices)
    assert pickle.loads(pickle.dumps(spec)) == DeviceSpec(accelerator, devices)


@given(st.sampled_from([row for row in MEANINGS if isinstance(row[0], str)]), st.data())
def test_case_and_spaces_do_not_matter(row, data):
    typed, accelerator, devices = row
    tokens = re.findall(r"\d+|.", typed, flags=re.DOTALL)
    space, case = st.sampled_from(["", " ", "\t", "\r\n"]), st.sampled_from([str.lower, str.upper])
    messy = "".join(data.draw(space) + data.draw(case)(token) for token in tokens) + data.draw(space)
    assert parse_devices(messy) == DeviceSpec(accelerator, devices)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("cuda:0,0", "index 0 is repeated"),
        ("0-2,1", "index 1 is repeated"),
        ("rank:0/cuda:1,rank:1/cuda:1", "index 1 is repeated"),
        ("cdua:0", "Did you mean 'cuda'?"),
        ("2xgpus", "Did you mean 'gpu'?"),
        ("atuo", "Did you mean 'auto'?"),
        ("cpu:4", "'4xcpu'"),
        ("cpu:0-3", "'4xcpu'"),
        ("4cpu", "'4xcpu'"),
        ("gpu x 2", "'2xgpu'"),
        ("cuda0", "'cuda:0'"),
        ("cuda:", "no index follows"),
        ("cuda:3-1", "runs backward. Write '1-3'"),
        ("cuda:0,cpu", "mixes cuda and cpu"),
        (True, "bool"),
        ([0, True], "bool"),
        ("0", "'0,'"),
        (0, "'0,'"),
        ("0xcpu", "zero"),
        ("1:2", "Write '1-2'"),
        ("0 1", "comma"),
        ("1[2]", "not a number"),
        ("-2", "negative"),
        ([-1], "negative"),
        ("cuda,cuda:1", "List every index"),
        ("2xmps", "several ranks"),
        ("mps:0,1", "several ranks"),
        ("auto,1", "stands alone"),
        ("", "names no device"),
        ([], "names no device"),
        (None, "NoneType"),
        (2.0, "float"),
        ([[0]], "flat list"),
        ("rank:0", "names no device"),
        ("rank:0/cuda:0,rank:2/cuda:1", "rank:1 has no device"),
        ("rank:0/cuda:0,rank:0/cuda:1", "more than one device"),
        ("rank:0/cuda", "more than one device"),
        ("rank:0/cuda:0,a/cuda:1", "mixes ranks and hosts"),
        ("cuda:0,a/cuda:1", "names no rank or host"),
        ("a/cuda:0,b/cuda:0-1", "a has 1 but b has 2"),
        ("a/cuda:0,b/cpu", "mixes cuda and cpu"),
        ("{0}%s", "cannot read"),
    ],
)
def test_refusal_quotes_the_input_and_gives_the_fix(typed, advice):
    with pytest.raises(ValueError, match=re.escape(advice)) as refusal:
        parse_devices(typed)
    assert str(refusal.value).startswith(f"devices={typed!r}: ")
    assert isinstance(refusal.value, MisconfigurationException)


@pytest.mark.parametrize(
    "typed",
    [4097, "4097xcpu", "0-4096", "cuda:0-99999999999", "0-3000,4000-7000", "9" * 5000, range(10**12), "0," * 50_000],
    ids=lambda typed: str(typed)[:20],
)
def test_too_many_devices_are_refused_before_a_list_is_built(typed):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit of 4096") as refusal:
            parse_devices(typed)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100_000
    assert len(str(refusal.value)) < 600


@pytest.mark.parametrize(
    ("typed", "accelerator", "meaning"),
    [
        (2, "cpu", DeviceSpec("cpu", 2)),
        ("0,", " GPU", DeviceSpec("cuda", [0])),
        ("cuda:1", "gpu", DeviceSpec("cuda", [1])),
        ("mps", "gpu", DeviceSpec("mps", 1)),
        ("auto", "tpu", DeviceSpec("tpu", "auto")),
    ],
)
def test_accelerator_gives_the_kind(typed, accelerator, meaning):
    assert parse_devices(typed, accelerator) == meaning


@pytest.mark.parametrize(
    ("typed", "accelerator", "advice"),
    [
        ("cuda:0", "cpu", "contradicts accelerator='cpu'"),
        ("2xcpu", "gpu", "contradicts accelerator='gpu'"),
        ([0, 1], "cpu", "'2xcpu'"),
        (-1, "cpu", "number of processes"),
        (2, "mps", "several ranks"),
        (1, "cdua", "accelerator='cdua'.*'cuda'"),
    ],
)
def test_accelerator_that_does_not_fit_is_refused(typed, accelerator, advice):
    with pytest.raises(ValueError, match=advice):
        parse_devices(typed, accelerator)


@given(
    st.integers(-2, 12)
    | st.lists(st.integers(-1, 12), max_size=4)
    | st.lists(st.integers(0, 12), max_size=4).map(tuple)
    | st.lists(st.sampled_from(["", "0", "1", " 2", "3 ", "03", "+4", "-1", "11"]), max_size=4).map(",".join)
)
def test_what_lightning_accepts_keeps_its_meaning(typed):
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend(monkeypatch, cuda=12)
        try:
            expected = CUDAAccelerator.parse_devices(typed)
        except (MisconfigurationException, ValueError):
            return
        if expected is not None:
            assert CUDAAccelerator.parse_devices(parse_devices(typed).trainer_args()["devices"]) == expected


@given(st.lists(st.sampled_from([*"012-,:/x[]. ", "cuda", "cpu", "mps", "rank", "auto"]) | st.text(max_size=2)))
def test_any_text_is_read_or_refused_in_our_words(pieces):
    try:
        devices = parse_devices("".join(pieces)).devices
    except MisconfigurationException as refusal:
        assert str(refusal).startswith("devices=")
    else:
        assert devices in ("auto", -1) or 0 < (len(set(devices)) if isinstance(devices, list) else devices) <= 4096


@pytest.mark.parametrize(
    ("host", "devices"), [("node-a", [0, 1, 3]), ("NODE-B", [4, 5, 6]), ("node-a.cluster.test", [0, 1, 3])]
)
def test_each_host_takes_its_own_entry(host, devices, monkeypatch):
    pretend(monkeypatch, cuda=8, host=host)
    spec = parse_devices("Node-A/cuda:0-1,3, node-b.cluster.test/cuda:4-6")
    assert spec.trainer_args() == {"accelerator": "cuda", "devices": devices, "num_nodes": 2}


@pytest.mark.parametrize(
    ("host", "typed", "advice"),
    [
        ("node-c", "node-a/cpu,node-b/cpu", "'node-c', is not named. The hosts named are node-a, node-b"),
        ("node-10", "node-1/cpu,node-2/cpu", "is not named"),
        ("n.west.test", "n.east.test/cpu", "is not named"),
        ("n", "n.east.test/cpu,n.west.test/cpu", "could be n.east.test or n.west.test"),
        ("a", "a/cuda:0-1,b/cuda:1,1", "index 1 is repeated"),  # another host's mistake is an error on this one too
    ],
)
def test_host_errors(host, typed, advice, monkeypatch):
    pretend(monkeypatch, host=host)
    with pytest.raises(ValueError, match=advice):
        parse_devices(typed)
