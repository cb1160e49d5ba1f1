"""Runs the commands of the CI files, each job in a new checkout, with artifacts passed on as the services do."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from fnmatch import filter as filter_by_glob
from pathlib import Path

import pytest
import yaml

from tests.helpers import ONE_SERVER, ROOT, run_tests
from tests.runner.against.repositories import TINY_SUITE, commit, git, tiny
from torchtitan_lite.results.storage import load_results

SUITE = """
suite = { script = "train.py", ngpu = 2 }
test = [
    { name = "one", ngpu = 1 },
    { name = "two", matches = "one" },
    { name = "three", ngpu = 3, matches = "one" },
    { name = "summed", matches = "one", overrides = ["--bucket 1 --overlap"] },
    { name = "known", ngpu = 1, overrides = ["--crash"], xfail = "a damaged shard" },
    { name = "later", skip = "not written yet" },
]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The suite lies where users' recipes look for it, and where this project's workflow does."""
    root = tmp_path_factory.mktemp("repository")
    for folder in (root, root / "train_configs"):
        folder.mkdir(exist_ok=True)
        (folder / "suite.toml").write_text(SUITE)
        shutil.copy(Path(__file__).parents[1] / "suite" / "programs" / "train.py", folder)
    return root


def verdicts(result):
    return {
        test.name: (test.status, test.divergence, test.steps, [(check.name, check.passed) for check in test.checks])
        for test in result.tests
    }


@pytest.fixture(scope="module")
def one_run(repository, tmp_path_factory):
    found = verdicts(run_tests(tmp_path_factory.mktemp("whole"), cwd=repository).result)
    assert [status for status, *_ in found.values()] == ["passed", "passed", "passed", "failed", "xfailed", "skipped"]
    return found


def shell(script, cwd, env):
    """Whether it succeeded. Exit code 1 is a failed test; any other means that the recipe is wrong."""
    outer = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")} | ONE_SERVER
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    env = {**outer, "PATH": path, "CUDA_VISIBLE_DEVICES": "", **env}
    process = subprocess.run(["bash", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True, timeout=1200)
    assert process.returncode in (0, 1) and "Traceback" not in process.stderr, process.stdout + process.stderr
    return process.returncode == 0


def run_github_job(job, checkout, artifacts, matrix, variables=None):
    def filled(text):
        text = re.sub(r"\$\{\{ contains\(.*?\}\}", "", text)  # The pull request has no label.
        return re.sub(r"\$\{\{ matrix\.(\w+) \}\}", lambda match: str(matrix[match[1]]), text)

    is_green = True
    for step in job["steps"]:
        action, inputs = step.get("uses", ""), step.get("with", {})
        if step.get("name") == "Install" or not (is_green or step.get("if") == "always()"):
            continue
        if "run" in step:
            env = {name: filled(value) for name, value in step.get("env", {}).items()}
            is_green &= shell(
                filled(step["run"]), checkout, {**env, **(variables or {}), "GITHUB_OUTPUT": "output.txt"}
            )
        elif action.startswith("actions/upload-artifact@"):
            assert inputs["include-hidden-files"], "a checkpoint's .metadata would be lost"
            shutil.copytree(checkout / inputs["path"], artifacts / filled(inputs["name"]))
        elif action.startswith("actions/cache/save@"):
            shutil.copytree(checkout / inputs["path"], artifacts.with_name("cache"), dirs_exist_ok=True)
        elif action.startswith("actions/cache/restore@") and artifacts.with_name("cache").exists():
            shutil.copytree(artifacts.with_name("cache"), checkout / inputs["path"])
        elif action.startswith("actions/download-artifact@"):
            assert inputs["merge-multiple"]
            for name in filter_by_glob(os.listdir(artifacts), inputs["pattern"]):
                shutil.copytree(artifacts / name, checkout / inputs["path"], dirs_exist_ok=True)
    return is_green


@pytest.mark.parametrize("workflow", [".github/workflows/ci.yml", "examples/ci/github.yml"])
def test_three_github_shards_merged_equal_one_run(workflow, repository, one_run, tmp_path):
    jobs, artifacts = yaml.safe_load((ROOT / workflow).read_text())["jobs"], tmp_path / "artifacts"

    def run(name, **matrix):
        checkout = shutil.copytree(repository, tmp_path / f"{name}{matrix.get('index', '')}")
        return run_github_job(jobs[name], checkout, artifacts, matrix)

    assert run("plan")
    shards = json.loads((tmp_path / "plan" / "output.txt").read_text().removeprefix("matrix="))["include"]
    assert sorted(run("shard", **shard) for shard in shards) == [False, True, True]
    assert jobs["shard"]["strategy"]["fail-fast"] is False
    assert jobs["merge"]["if"].startswith("always()")
    assert not run("merge")
    assert verdicts(load_results(artifacts / "report")) == one_run
    assert (artifacts / "report" / "report.html").is_file()


def test_three_gitlab_shards_merged_equal_one_run(repository, one_run, tmp_path):
    jobs = yaml.safe_load((ROOT / "examples/ci/gitlab.yml").read_text())
    shard, merge = jobs["shard"], jobs["merge"]
    assert (shard["artifacts"]["when"], merge["when"], merge["artifacts"]["when"]) == ("always",) * 3
    merging = shutil.copytree(repository, tmp_path / "merge")
    for index in range(1, shard["parallel"] + 1):
        checkout = shutil.copytree(repository, tmp_path / f"shard{index}")
        env = {"CI_NODE_INDEX": str(index), "CI_NODE_TOTAL": str(shard["parallel"])}
        shell("\n".join(shard["script"]), checkout, env)
        for path in shard["artifacts"]["paths"]:
            shutil.copytree(checkout / path, merging / path, dirs_exist_ok=True)
    assert not shell("\n".join(merge["script"]), merging, {})
    assert verdicts(load_results(merging / "outputs")) == one_run
    assert (merging / merge["artifacts"]["reports"]["junit"]).is_file()


@pytest.fixture
def pull_request(tmp_path):
    """Gives a function that pushes a script to a branch, and returns a new checkout at the same path."""
    origin, checkout = tmp_path / "origin", tmp_path / "checkout"
    commit(origin, {"train.py": tiny(), "suite.toml": TINY_SUITE})
    git(origin, "switch", "--create", "feature")

    def push(script):
        commit(origin, {"train.py": script})
        shutil.rmtree(checkout, ignore_errors=True)
        git(tmp_path, "clone", origin, checkout)
        return checkout

    return push


def test_the_github_job_fails_a_change_and_caches_the_old_side(pull_request, tmp_path):
    job = yaml.safe_load((ROOT / "examples/ci/github.yml").read_text())["jobs"]["against"]
    old_jobs = []
    for number, (script, verdict) in enumerate(
        [(tiny(imports="# A comment."), "1 the same"), (tiny("0.2"), "1 changed")]
    ):
        artifacts, summary = tmp_path / f"push{number}", tmp_path / f"summary{number}.md"
        variables = {"GITHUB_BASE_REF": "main", "GITHUB_RUN_ID": str(number), "GITHUB_STEP_SUMMARY": str(summary)}
        assert run_github_job(job, pull_request(script), artifacts, {}, variables) == (number == 0)
        assert verdict in summary.read_text().split("\n\n")[1]
        old_jobs.append((artifacts / "against/_references/tiny@old/records/run1/outcome.json").read_text())
    assert old_jobs[0] == old_jobs[1]


def test_the_gitlab_job_accepts_a_change_that_has_the_label(pull_request):
    job, checkout = yaml.safe_load((ROOT / "examples/ci/gitlab.yml").read_text())["against"], pull_request(tiny("0.2"))
    variables = {"CI_MERGE_REQUEST_DIFF_BASE_SHA": git(checkout, "rev-parse", "origin/main")}
    for labels, is_green in [("bug", False), ("bug,changes-training", True)]:
        assert shell("\n".join(job["script"]), checkout, {**variables, "CI_MERGE_REQUEST_LABELS": labels}) == is_green
    assert (checkout / job["artifacts"]["reports"]["junit"]).is_file()
