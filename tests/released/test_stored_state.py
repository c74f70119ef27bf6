"""Files that earlier releases wrote. They must stay as they are."""

import itertools
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from lightning_utilities.core.imports import RequirementCache

import lightning_distplug as dp
from lightning_distplug.cli import main
from tests.ranks import run_ranks
from tests.released import program_0_2, program_0_3, program_0_4, program_0_5
from tests.released.program import PLANS, fit

RELEASE = Path(__file__).parent / "0.1.1"
RELEASE_0_2 = RELEASE.with_name("0.2.1")
RELEASE_0_3 = RELEASE.with_name("0.3.0")
RELEASE_0_4 = RELEASE.with_name("0.4.0")
RELEASE_0_5 = RELEASE.with_name("0.5.0")


@pytest.mark.parametrize("plan", PLANS)
def test_a_checkpoint_resumes_as_under_its_release(plan):
    expected = torch.load(RELEASE / "resumed_weights.pt")[plan]
    for weights in run_ranks(2, fit, plan, 2, resume=RELEASE / f"{plan}.ckpt"):
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "ranks"), [("exact", 2), ("exact", 3), ("stateful", 2)])
def test_a_checkpoint_from_mid_epoch_resumes_as_under_its_release(kind, ranks):
    expected = torch.load(RELEASE_0_2 / "resumed_weights.pt")[kind]
    for weights in run_ranks(ranks, program_0_2.fit, kind, resume=RELEASE_0_2 / f"{kind}.ckpt"):
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "ranks"), [("shuffled", 2), ("stream", 2), ("micro", 3)])
def test_a_checkpoint_with_a_place_resumes_as_its_release_went_on(kind, ranks):
    expected = torch.load(RELEASE_0_3 / "unbroken_weights.pt")[kind]
    for weights in run_ranks(ranks, program_0_3.fit, kind, resume=RELEASE_0_3 / f"{kind}.ckpt"):
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


def test_a_checkpoint_with_scores_gradients_and_stops_resumes_as_its_release_went_on():
    def resume_each():
        return {kind: program_0_4.fit(resume=RELEASE_0_4 / f"{kind}.ckpt")[1] for kind in program_0_4.KINDS}

    expected = dict.fromkeys(program_0_4.KINDS, torch.load(RELEASE_0_4 / "unbroken_run.pt"))
    for found in run_ranks(2, resume_each):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_checkpoint_with_the_states_of_loader_workers_resumes_as_its_release_went_on():
    for weights in run_ranks(2, program_0_5.fit, resume=RELEASE_0_5 / "workers.ckpt"):
        torch.testing.assert_close(weights, torch.load(RELEASE_0_5 / "unbroken_weights.pt"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_output_folders_are_read_and_resumed(ranks, tmp_path):
    ids, folder = range(program_0_2.SAMPLES), shutil.copytree(RELEASE_0_2 / "unfinished", tmp_path / "out")
    missing = set(ids) - set(pq.read_table(folder)["index"].to_pylist())
    assert 0 < len(missing) < len(ids)
    assert sorted(itertools.chain(*run_ranks(ranks, program_0_2.predict, folder))) == sorted(missing)
    for (outputs,) in map(dp.read_outputs, (folder, RELEASE_0_2 / "finished")):
        assert outputs["square"].tolist() == [each**2 for each in ids]
        assert outputs["name"] == [f"sample {each}" for each in ids]


def leaves(tree, path=()):
    if isinstance(tree, dict | list):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(branch, (*path, key))
    else:
        yield path, tree


@pytest.mark.skipif(
    not (RequirementCache("torch>=2.13") and RequirementCache("lightning>=2.6.6")),
    reason="the config has options that an older torch or Lightning lacks",
)
def test_a_saved_config_keeps_every_value(monkeypatch, capsys):
    config = RELEASE / "config.yaml"
    monkeypatch.setattr(sys, "argv", ["distplug", "fit", "--config", str(config), "--print_config"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="0"):
        main()
    saved, read = (dict(leaves(yaml.safe_load(text))) for text in (config.read_text(), capsys.readouterr().out))
    assert {path: read.get(path, "lost") for path in saved} == saved
