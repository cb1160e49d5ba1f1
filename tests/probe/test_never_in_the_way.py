"""The probe never changes, crashes or fails a sound script."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import run_suite

PROGRAMS = Path(__file__).parent / "programs"
CASES = "28"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    text = f"[suite]\nngpu = 1\n[[test]]\nname = 'odd'\nscript = '{PROGRAMS / 'odd_tensors.py'}'\n"
    text += f"overrides = ['{{output_dir}}/digests.json {CASES}']\n"
    for kind in ("probe_error", "graph_capture", "large_parameters"):
        text += f"[[test]]\nname = '{kind}'\nscript = '{PROGRAMS / 'stresses.py'}'\noverrides = ['{kind}']\n"
    return run_suite(tmp_path_factory.mktemp("stresses"), text)


def test_a_probed_run_equals_the_plain_one_for_any_tensor_and_optimizer(run, tmp_path):
    command = [sys.executable, PROGRAMS / "odd_tensors.py", tmp_path / "digests.json", CASES]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert run["odd"].status == "passed", run["odd"].reason
    plain, probed = (json.loads((folder / "digests.json").read_text()) for folder in (tmp_path, run.out / "odd"))
    assert plain == probed and len(set(plain["digests"])) == int(CASES) and all(plain["pickles"])


def test_what_cannot_be_read_is_not_checked_and_is_no_error(run):
    recording = run.check("odd", "recording")
    assert recording.passed is None and "its storage was freed" in recording.detail
    assert "probe failed" not in recording.detail


def test_an_error_in_the_probe_is_reported_as_its_own(run):
    result = run["probe_error"]
    assert (result.status, len(result.steps)) == ("inconclusive", 3)
    assert run.check("probe_error", "trained").passed is None
    assert any("probe failed at step 1 (steps): IndexError: a planted bug" in text for text in result.warnings)


def test_nothing_is_copied_to_the_host_while_a_graph_is_captured(run):
    assert (run["graph_capture"].status, len(run["graph_capture"].steps)) == ("passed", 1), run["graph_capture"].reason
    assert "steps in a CUDA graph" in run.check("graph_capture", "recording").detail


def test_a_parameter_of_40_mb_adds_under_100_mb_whatever_its_shape(run):
    result = run["large_parameters"]
    assert result.status == "passed" and len(result.steps) > 1, result.reason
    assert float(re.search(r"added (\S+)", (run.out / result.jobs[0].logs[0]).read_text())[1]) < 100
