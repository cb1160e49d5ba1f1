import pytest

from torchtitan_lite.runner.machine import find_gpus


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) and len(find_gpus()) < (needed := marker.kwargs.get("count", 1)):
        pytest.skip(f"needs {needed} CUDA device(s)")
