"""Runs `titan-test` inside the pytest worker, on warm servers that all of the worker's runs share."""

import atexit
import io
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout

import pytest

from torchtitan_lite.cli.main import main
from torchtitan_lite.launch import local
from torchtitan_lite.launch.environment import base_environment

_launchers = {}
_other_servers = {}


class _KeptLauncher(local.WarmLauncher):
    """Its servers outlive a run."""

    def __init__(self, settings):
        super().__init__(settings)
        atexit.register(super().close)

    def _server(self, device_library, number):
        """Only the first server has the imports, so the others can serve every launcher with these variables."""
        own = super()._server(device_library, number)
        return _other_servers.setdefault((frozenset(self._env.items()), device_library, number), own) if number else own

    def close(self):
        pass


def _shared_launcher(settings):
    """Runs share servers only if their own servers would have had the same imports and variables."""
    key = tuple(settings.preload), frozenset(base_environment(settings.env).items())
    if key not in _launchers:
        _launchers[key] = _KeptLauncher(settings)
    return _launchers[key]


def titan_test_in_process(*words, cwd=None):
    """Like `helpers.titan_test`, without the seconds that a new command and its servers take to start."""
    time.sleep(0.05)  # `--changed` distrusts a file that was written within a clock tick of the run's start.
    arguments = [str(word) for word in words]
    stdout, stderr = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.chdir(cwd or os.curdir)
        patch.delenv("PYTEST_CURRENT_TEST", raising=False)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(local, "WarmLauncher", _shared_launcher)
        code = main(arguments)
    if code == 130:
        raise KeyboardInterrupt
    return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.getvalue())
