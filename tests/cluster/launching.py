import json
import os
import re
import sys
from pathlib import Path

from tests.commands import Job
from tests.ranks import run_ranks

SCRIPT = Path(__file__).with_name("job.py")


def start(folder, *arguments, launcher=(), env=None, script=SCRIPT):
    return Job([sys.executable, *launcher, script], folder, {"JOB_ARGUMENTS": json.dumps(arguments), **(env or {})})


def fork_from_a_fresh_process(folder, *arguments):
    """The fork launcher needs no new interpreter, which saves its imports."""

    def main():
        from tests.cluster import job

        os.chdir(folder)
        sys.argv[1:] = []
        job.main(arguments)

    run_ranks(1, main, backend=None, deadline=30)


def assert_all_rows(folder, ranks, reporting):
    reports = [json.loads(path.read_text()) for path in folder.glob("report*.json")]
    assert reports == [{"ranks": ranks, "id": list(range(29)), "name": list(map(str, range(29)))}] * reporting


def logging_ranks(output):
    return sorted(map(int, re.findall(r"finished epoch 1 of rank (\d+)", output)))
