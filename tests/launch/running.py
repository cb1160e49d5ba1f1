"""A runner that a test can act upon while it runs."""

import contextlib
import os
import subprocess
import time

import psutil

from tests.helpers import COMMAND, SuiteRun
from torchtitan_lite.results.storage import load_results

PATIENCE = 300


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Running:
    """`titan-test run` on a suite, as a context manager. `prefix` is a command that runs it."""

    def __init__(self, folder, suite, *flags, prefix=(), env=None):
        (folder / "suite.toml").write_text(suite, encoding="utf-8")
        self.out = folder / "out"
        self._output = folder / "runner.log"
        command = [*prefix, *COMMAND, "run", self.out, "--suite", "suite.toml", "--device", "cpu", *flags]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env={**os.environ, **(env or {})}, stdout=output, stderr=output
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(PATIENCE)

    def wait_for_log(self, test, text, ranks=1):
        logs = [self.out / test / "logs" / "run1" / f"rank{rank}.log" for rank in range(ranks)]

        def is_there():
            assert self.process.poll() is None, self._output.read_text()
            return all(log.exists() and text in log.read_text() for log in logs)

        wait_until(is_there, f"{text!r} in the logs of {test}")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def finish(self):
        code = self.process.wait(2 * PATIENCE)
        output = self._output.read_text()
        assert code in (0, 1, 130), output
        return SuiteRun(subprocess.CompletedProcess([], code, output, ""), self.out, load_results(self.out))
