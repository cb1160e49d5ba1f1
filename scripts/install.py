"""Installs torch, and then the project, into the environment of the Python that runs this."""

import argparse
import compileall
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OLDEST_TORCH = (2, 11)


def has_gpu() -> bool:
    return Path("/dev/kfd").exists() or (
        shutil.which("nvidia-smi") is not None and subprocess.run(["nvidia-smi"], capture_output=True).returncode == 0
    )


def newest_cpu_build() -> str | None:
    """The CUDA build runs on a CPU too, but it is several GB."""
    listing = subprocess.run([*PIP, "index", "versions", "torch"], capture_output=True, text=True).stdout
    versions = [tuple(map(int, found)) for found in re.findall(r"(\d+)\.(\d+)\.(\d+)\+cpu", listing)]
    newest = max((version for version in versions if version >= OLDEST_TORCH), default=None)
    return ".".join(map(str, newest)) + "+cpu" if newest else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extras", default="")
    parser.add_argument("--torch", default="", help="a version; one that is already installed stays otherwise")
    args = parser.parse_args()
    version = args.torch or (None if find_spec("torch") or has_gpu() else newest_cpu_build())
    project = f"{ROOT}[{args.extras}]" if args.extras else str(ROOT)
    # pip compiles no editable project. Under PYTHONDONTWRITEBYTECODE, every runner and rank would then compile it anew.
    compileall.compile_dir(ROOT / "torchtitan_lite", quiet=1)
    return subprocess.run([*PIP, "install", *([f"torch=={version}"] if version else []), "-e", project]).returncode


if __name__ == "__main__":
    sys.exit(main())
