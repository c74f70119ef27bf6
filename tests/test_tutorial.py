"""The tutorial's files, run by its commands, print what the page shows."""

import re
import runpy
import sys

import pytest

from tests.cluster.restarting import launch, supervised
from tests.commands import Job
from tests.marks import exhaustive
from tests.test_docs import DOCS, blocks

PAGE = DOCS / "tutorial.md"
KILLED = "torchrun --standalone --nproc-per-node=2 job.py"  # the one command that must fail
SCORE = re.compile(r"\d+\.\d{4}")


def commands():
    """Return each command of the page with the lines that are shown under it."""
    sessions = re.split(r"(?m)^\$ ", "".join(blocks(PAGE, "console")))[1:]
    return [(command, lines) for command, *lines in map(str.splitlines, sessions)]


def as_typed(command, folder):
    program, *arguments = command.split()
    launcher = {"python": [], "torchrun": ["-m", "torch.distributed.run"]}[program]
    with Job([sys.executable, *launcher, *arguments], folder) as job:
        return job.wait(180) == 0, job.output


def forked(command, folder):
    """Fork the command's ranks from a process that has imported torch already, which is many times as fast."""
    (ranks,) = re.findall(r"\d+", command)
    argv = re.search(r"\w+\.py.*", command)[0].split()

    def rank():
        sys.argv[:], sys.path[:0] = argv, [str(folder)]
        runpy.run_path(argv[0], run_name="__main__")

    output = supervised(lambda: print("has failed:", any(launch({folder: int(ranks)}, rank)), flush=True))
    return "has failed: False" in output, output


def is_shown_as(printed, shown):
    """Another CPU may round a score's last digit the other way. All else must be the same."""
    scores, expected = ([float(each) for each in SCORE.findall(line)] for line in (printed, shown))
    return SCORE.sub("", printed).endswith(SCORE.sub("", shown)) and scores == pytest.approx(expected, abs=1.5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("run", [forked, exhaustive(as_typed)])
def test_each_command_prints_what_the_page_shows(run, tmp_path):
    for code in blocks(PAGE, "python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code, encoding="utf-8")
    for command, shown in commands():
        succeeded, output = run(command, tmp_path)
        assert succeeded == (command != KILLED), f"{command}\n{output}"
        assert shown, f"the page shows no output for {command}"
        unread = iter(output.splitlines())
        for line in shown:
            assert any(is_shown_as(printed, line) for printed in unread), f"{command} did not print {line}\n{output}"
