import os

import pytest

from torchtitan_lite.runner.machine import find_gpus

# With a fixed seed, a run needs one warm server instead of up to four. tests/launch/test_forks.py covers the default.
os.environ.setdefault("PYTHONHASHSEED", "0")


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) and len(find_gpus()) < (needed := marker.kwargs.get("count", 1)):
        pytest.skip(f"needs {needed} CUDA device(s)")
