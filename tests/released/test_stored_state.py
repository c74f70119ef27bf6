"""Files that version 0.1.1 wrote. They must stay as they are."""

import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning_utilities.core.imports import RequirementCache

from lightning_distplug.cli import main
from tests.ranks import run_ranks
from tests.released.program import PLANS, fit

RELEASE = Path(__file__).parent / "0.1.1"


@pytest.mark.parametrize("plan", PLANS)
def test_a_checkpoint_resumes_as_under_its_release(plan):
    expected = torch.load(RELEASE / "resumed_weights.pt")[plan]
    for weights in run_ranks(2, fit, plan, 2, resume=RELEASE / f"{plan}.ckpt"):
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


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
