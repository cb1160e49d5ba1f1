"""Folders for tapes. They hold the user's samples and weights, so they are private, and outlive no runner."""

import shutil
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

from torchtitan_lite.launch.compile_cache import cache_home

_MOST_BYTES = 16 << 30
# Its input ends when the runner does, also after SIGKILL. Ranks may write a moment longer.
_REMOVER = """
import os, shutil, sys, time
sys.stdin.read()
for _ in range(100):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


class Tapes:
    def __init__(self, spans_machines: bool) -> None:
        self._parent = cache_home() if spans_machines else None
        self._root: Path | None = None

    def folder(self, test: str, name: str) -> Path:
        if self._root is None:
            if self._parent:
                self._parent.mkdir(parents=True, exist_ok=True)
            self._root = Path(tempfile.mkdtemp(prefix="titan-test-tapes-", dir=self._parent))
            command = [sys.executable, "-I", "-S", "-c", _REMOVER, str(self._root)]
            quiet = subprocess.DEVNULL
            self._remover = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            )
        (folder := self._root / _short(test) / _short(name)).mkdir(parents=True, exist_ok=True)
        return folder

    def remove(self, test: str) -> None:
        if self._root:
            shutil.rmtree(self._root / _short(test), ignore_errors=True)

    def close(self) -> None:
        if self._root:
            self._remover.communicate()


def room(folder: Path) -> int:
    """In bytes, for one tape."""
    return min(_MOST_BYTES, shutil.disk_usage(folder).free // 4)


def _short(name: str) -> str:
    return sha256(name.encode()).hexdigest()[:16]
