"""Run a real command line, with a deadline, and check that it leaves no process behind."""

import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """A command and everything it starts. Leaving the `with` block kills whatever is left."""

    def __init__(self, command, cwd, env=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        # A marker in the environment finds descendants that left the session or lost their parent.
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), **(env or {})}
        self.process = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            env={**environment, "DISTPLUG_TEST_JOB": self._log.name},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background shells ignore Ctrl-C
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [each for each in everyone if (each.info["environ"] or {}).get("DISTPLUG_TEST_JOB") == self._log.name]

    def wait(self, deadline):
        """Return the exit code once every process of the job has ended."""
        end = time.monotonic() + deadline
        while self.process.poll() is None or self.processes():
            assert time.monotonic() < end, f"still running after {deadline} s: {self.processes()}\n{self.output}"
            time.sleep(0.2)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()


def run_command(command, cwd, *, env=None, deadline=180, succeeds=True):
    """Return what the command printed."""
    with Job(command, cwd, env) as job:
        assert (job.wait(deadline) == 0) == succeeds, job.output
        return job.output


EXAMPLES = ROOT / "examples"


def example(name):
    sys.path.insert(0, str(EXAMPLES))
    return importlib.import_module(name)
