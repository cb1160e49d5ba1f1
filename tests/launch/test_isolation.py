"""No test harms the user's files, at each level of isolation, as root and as another user."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import COMMAND, ROOT, SuiteRun, run_suite, said, titan_test
from tests.launch.project import PROGRAM, USERS, Project, entry, level_of, rotating
from tests.launch.running import Running, is_alive, wait_until
from tests.runner.tiny_suite import HEAD
from tests.runner.tiny_suite import entry as tiny_entry
from torchtitan_lite.launch.isolation.policy import Policy
from torchtitan_lite.launch.isolation.view import open_view
from torchtitan_lite.results.storage import load_results

NOT_ROOT = os.getuid() or 54321
REFUSED = {"overwrite": "data.txt", "save_over": "data.txt", "delete": "folder", "through_link": "data.txt"}
SUITE = "[suite]\nngpu = 1\n" + "".join(
    [
        rotating("rotate"),
        rotating("rotate_too"),
        *map(entry, ["clear_outputs", "fail", "use_caches", "create_elsewhere", *REFUSED]),
        entry("write_allowed", None, "writes = ['../elsewhere/allowed', 'counter.txt', 'exports']"),
    ]
)
REALLY_CHANGED = {
    *(".cache/hub.txt", "hub/model.txt"),
    *("elsewhere/allowed/a.txt", "elsewhere/allowed/b.txt", "project/counter.txt", "project/exports/model.txt"),
}
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root")


def run_in(project, level, suite, *flags, prefix=(), env=None):
    (project.cwd / "suite.toml").write_text(suite)
    command = [*COMMAND, "run", "outputs/run", "--suite", "suite.toml", "--device", "cpu", *flags]
    process = subprocess.run(
        [*prefix, *project.prefix(level), *command],
        cwd=project.cwd,
        env={**os.environ, **project.env, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert process.returncode in (0, 1) and not process.stderr, process.stdout + process.stderr
    return SuiteRun(process, project.cwd / "outputs/run", load_results(project.cwd / "outputs/run"))


def _child(level):
    """Under `python` nothing stops a subprocess, but the script's own workers are guarded."""
    return "spawned" if level == "python" else "subprocess"


def assert_passed(run, *names):
    assert [(run[name].status, run[name].reason) for name in names] == [("passed", None)] * len(names)


def lasting_folder():
    """Temporary folders are not protected, and pytest's folders are there."""
    parents = [folder for folder in ("/opt", Path.home(), ROOT) if os.access(folder, os.W_OK)]
    return tempfile.TemporaryDirectory(prefix="titan-test-", dir=parents[0])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("overlay", 0), marks=needs_root, id="overlay-root"),
        *(pytest.param((level, NOT_ROOT), id=level) for level in ("overlay", "landlock", "python")),
    ],
)
def ran(request):
    level, uid = request.param
    with lasting_folder() as home:
        project = Project(Path(home), uid)
        suite = SUITE + entry(_child(level))
        yield level, project, run_in(project, level, suite, "--retries", "1", "--jobs", "2")


def test_ranks_later_jobs_and_checks_share_changes_that_no_other_test_sees(ran):
    level, _, run = ran
    assert_passed(run, "rotate", "rotate_too")
    assert level_of(run, "rotate") == level and run.check("rotate", "check:sees_changes").passed


def test_only_caches_and_the_paths_under_writes_really_change(ran):
    level, project, run = ran
    assert_passed(run, "use_caches", "write_allowed")
    assert project.changed() == REALLY_CHANGED | ({"elsewhere/run/log.txt"} if level == "python" else set())
    assert (run.out / "use_caches/native.txt").read_text() == "native\n"


def test_a_script_may_empty_the_folder_that_holds_the_output_folder(ran):
    _, _, run = ran
    assert_passed(run, "clear_outputs")
    assert (run.out / "clear_outputs/model.txt").read_text() == "the job's"


def test_a_refused_write_names_the_path_and_the_key(ran):
    level, project, run = ran
    for name, file in (REFUSED | {_child(level): "data.txt"}).items():
        assert run[name].status == "failed"
        assert f"{project.elsewhere}/{file}" in said(run[name]) and "`writes`" in said(run[name])


def test_new_files_elsewhere_are_allowed_unless_landlock_must_refuse_them(ran):
    level, _, run = ran
    if level == "landlock":
        assert "elsewhere/run" in said(run["create_elsewhere"]) and "`writes`" in said(run["create_elsewhere"])
    else:
        assert_passed(run, "create_elsewhere")


def test_a_retry_starts_clean_and_only_a_failure_keeps_its_files(ran):
    _, _, run = ran
    assert all("planted" in attempt.reason for attempt in (run["fail"], *run["fail"].attempts))
    kept = sorted(str(path.relative_to(run.out)) for path in run.out.glob("**/changed_files/**/*"))
    assert kept == ["fail/attempts/1/changed_files/progress.txt", "fail/changed_files/progress.txt"]
    assert not (run.out / "_running").exists()


def test_judging_again_keeps_the_verdicts(ran, tmp_path):
    _, project, run = ran
    out = shutil.copytree(run.out, tmp_path / "out")
    (out / "report.html").unlink()
    process = titan_test("check", out, cwd=project.cwd)
    assert (process.returncode, process.stderr) == (1, "") and (out / "report.html").exists()
    assert [(test.status, test.reason) for test in load_results(out).tests] == [
        (test.status, test.reason) for test in run.result.tests
    ]


def test_the_doctor_names_the_level(ran):
    level, project, _ = ran
    code = "from torchtitan_lite.doctor.machine import *; print(isolation_row(Path.cwd()).detail)"
    before = set(project.cwd.iterdir())
    detail = subprocess.check_output([*project.prefix(level), sys.executable, "-c", code], cwd=project.cwd, text=True)
    assert detail.startswith(f"{level}: ") and ("cannot make a namespace" in detail) == (level != "overlay")
    assert set(project.cwd.iterdir()) == before


def test_torchrun_in_a_home_folder_below_tmp(tmp_path):
    project = Project(tmp_path, NOT_ROOT)
    (project.cwd / ".cache").mkdir()
    os.chown(project.cwd / ".cache", NOT_ROOT, -1)
    suite = entry("rotate", None, "ngpu = 2") + entry("use_caches", None, "ngpu = 1")
    run = run_in(project, "overlay", suite, "--launcher", "torchrun", env={"HOME": str(project.cwd)})
    assert_passed(run, "rotate", "use_caches")
    assert project.changed() == {"project/.cache/hub.txt", "hub/model.txt"}


@needs_root
@pytest.mark.parametrize(("uid", "level"), [(0, "overlay"), (NOT_ROOT, "landlock")])
def test_a_mount_below_the_working_directory_is_seen_and_protected(tmp_path, uid, level):
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk" / "a.txt").write_text(USERS)
    (tmp_path / "project" / "volume").mkdir(parents=True)
    project = Project(tmp_path, uid)
    mounted = ["unshare", "--mount", "sh", "-c", 'mount --bind ../disk volume && exec "$@"', "sh"]
    run = run_in(project, "overlay", entry("use_volume", None, "ngpu = 1"), prefix=mounted)
    assert_passed(run, "use_volume")
    assert level_of(run, "use_volume") == level and project.changed() == set()


def test_try_leaves_the_users_checkpoints(tmp_path):
    project = Project(tmp_path)
    process = titan_test(
        "try",
        PROGRAM,
        "--ngpu",
        1,
        "--device",
        "cpu",
        "--set=cuda_on_cpu=false",  # The new home has no build of the simulated GPU.
        "--",
        "clear_outputs",
        "{output_dir}",
        cwd=project.cwd,
        env=project.env,
    )
    assert re.search(r"\b1 (passed|inconclusive)", process.stdout), process.stdout + process.stderr
    assert {name for name in project.changed() if not name.startswith("project/outputs/try/")} == set()


def test_the_next_run_clears_what_a_killed_run_changed(tmp_path):
    (tmp_path / "waits.py").write_text("import time\nopen('new.txt', 'w').close()\nprint('waiting')\ntime.sleep(600)\n")
    with Running(tmp_path, "[[test]]\nname = 'waits'\nscript = 'waits.py'\nngpu = 1\n") as running:
        running.wait_for_log("waits", "waiting")
        processes = running.descendants()
        running.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), "the runner's descendants to end")
    assert len(list(tmp_path.rglob("new.txt"))) == 1 and not (tmp_path / "new.txt").exists()
    assert run_suite(tmp_path, HEAD + tiny_entry("other"))["other"].status == "passed"
    assert not (running.out / "_running").exists() and not list(tmp_path.rglob("new.txt"))


def test_the_mount_point_of_a_killed_job_is_removed_and_that_of_a_running_job_stays(tmp_path):
    policies = []
    for name in ("running", "next"):
        paths = [tmp_path / name / part for part in ("own", "staging", "store")]
        for path in paths:
            path.mkdir(parents=True)
        policies.append(Policy(str(tmp_path), str(tmp_path / name), *map(str, paths), [], [], [], []))
    with open_view(policies[0], os.environ) as view:
        in_use, abandoned = os.path.dirname(view.staging), tempfile.mkdtemp(prefix=".titan-test-", dir="/dev/shm")
        for folder in (in_use, abandoned):
            os.utime(folder, (0, 0))
        with open_view(policies[1], os.environ):
            assert os.path.exists(in_use) and not os.path.exists(abandoned)
    assert not os.path.exists(in_use)
