import contextlib
import importlib.util
import io
import re

import pytest

from lightning_distplug.cli import main
from tests.ranks import run_ranks


@pytest.mark.slow
def test_the_demo_prints_its_table_and_saves_a_plot(tmp_path):
    def demo():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["demo", "--devices", "3xcpu", "--epochs", "2", "--seed", "1", "--out", str(tmp_path / "100% {new}")])
        return output.getvalue()

    first, *others = run_ranks(3, demo)
    assert others == ["", ""]
    assert re.search(r"rows gathered +517 +517\n", first)
    plain, shuffled = re.search(r"pretext accuracy +([\d.]+)% +([\d.]+)%", first).groups()
    assert plain != shuffled
    assert all(60 < float(score) < 100 for score in re.search(r"few-label accuracy +(.+)% +(.+)%", first).groups())
    assert (tmp_path / "100% {new}" / "moco.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flags", "advice"), [(["--devices", "cpu:4"], "4xcpu"), (["--epochs", "0"], "1 or more")])
def test_bad_flags_get_a_message(flags, advice, capsys):
    with pytest.raises(SystemExit):
        main(["demo", *flags])
    assert advice in capsys.readouterr().err


def test_a_missing_extra_gets_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SystemExit):
        main(["demo"])
    assert 'pip install ".[demo]"' in capsys.readouterr().err
