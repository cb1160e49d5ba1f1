"""Under `preload = "auto"`, a later job starts with what an earlier one imported, unless that could change the job."""

import json

import pytest

from tests.helpers import ONE_SERVER, run_suite

SHARED = {
    "plain": "",
    "sets_its_own": "import os\nos.environ.setdefault('OWN', '1')\nimport reads_own",
    "reads_own": "import os\nos.environ['OWN']",
    "dependency": "",
    "last": "",
}
NOT_SHARED = {
    "reads_rank": "import os\nimport dependency\nVALUE = os.environ.get('RANK')",
    "reads_programs": "import os\nVALUE = os.environ.get('MODE')",
    "reads_tests": "import os\nVALUE = os.environ.get('FLAVOR')",
    "parses": "import argparse\nVALUE = argparse.ArgumentParser().parse_known_args()[1][1]",
    "draws": "import torch\nVALUE = torch.rand(1).shape[0]",
    "starts_thread": "import threading\nthreading.Timer(0.2, int).start()\nVALUE = 1",
    "trains": "import torch\ntorch.optim.SGD([torch.ones(1, requires_grad=True)])\nVALUE = 1",
}
SCRIPT = f"""
import importlib, json, os, sys
names = {["plain", "sets_its_own", *NOT_SHARED, "last"]}
preloaded = [name for name in {[*SHARED, *NOT_SHARED]} if name in sys.modules]
os.environ["MODE"] = "fast"
values = {{name: getattr(importlib.import_module(name), "VALUE", None) for name in names}}
json.dump([preloaded, values], open(f"{{sys.argv[1]}}/{{sys.argv[2]}}.json", "w"))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    (installed := folder / "site-packages").mkdir()
    for name, source in (SHARED | NOT_SHARED).items():
        (installed / f"{name}.py").write_text(source)
    (folder / "train.py").write_text(SCRIPT)
    text = """
        [suite]
        script = "train.py"
        args = ["{output_dir}"]
        ngpu = 1
        env = { FLAVOR = "small" }
        expect = { steps = 0 }
        [[test]]
        name = "auto"
        preload = "auto"
        runs = [["first"], ["second"]]
        [[test]]
        name = "default"
        runs = [["first"], ["second"]]
    """
    return run_suite(folder, text, env={**ONE_SERVER, "PYTHONPATH": str(installed)})


def seen(run, test, job):
    assert run[test].status == "passed" and not run[test].warnings, run[test]
    return json.loads((run.out / test / f"{job}.json").read_text())


def test_a_later_job_starts_with_what_forks_can_share(run):
    assert seen(run, "auto", "first")[0] == []
    assert seen(run, "auto", "second")[0] == list(SHARED)


def test_every_module_sees_what_it_would_in_a_new_interpreter(run):
    assert seen(run, "auto", "second")[1] == seen(run, "default", "second")[1]
    assert seen(run, "auto", "second")[1].items() >= {"reads_programs": "fast", "parses": "second"}.items()


def test_nothing_is_preloaded_without_the_key(run):
    assert seen(run, "default", "second")[0] == []
