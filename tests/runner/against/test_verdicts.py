"""One branch with many changes, each of which only one test of the suite runs into."""

import shutil

import pytest

from tests.helpers import run_tests, said
from tests.runner.against.repositories import PROGRAMS, commit, git, write
from tests.servers import titan_test_in_process
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.against.checkout import checkouts_folder

CASES = "comment renamed reordered fused activation decay average samples summed autocast split"
CASES += " by_dtype clock old_crash absolute"


def suite(root, cases, decay):
    tests = [
        f'{{ name = "{case}", args = ["{case}"], ngpu = {2 if case in ("comment", "summed", "split") else 1} }}'
        for case in cases
    ]
    tests += [f'{{ name = "{name}", args = ["{name}", "{decay}"] }}' for name in ("argument", "intended")]
    hidden_path = str(root / "src/library/model.py")[::-1]
    defaults = f'script = "train.py", ngpu = 1, replicas = false, env = {{ LIBRARY_FILE = "{hidden_path}" }}'
    return f"suite = {{ {defaults} }}\ntest = [{', '.join(tests)}]"


def state_of(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.relative_to(root).parts[0] != "outputs")
    return {path: (path.stat().st_ctime_ns, path.read_bytes()) for path in files if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("against").resolve() / "project"
    model = (PROGRAMS / "model.py").read_text()
    script = f"import sys\nsys.path.insert(0, {str(root / 'src')!r})\n{(PROGRAMS / 'train.py').read_text()}"
    files = {"train.py": script, "src/library/__init__.py": "", "src/library/model.py": model, "data/a.txt": "0.25"}
    commit(root, {**files, "suite.toml": suite(root, CASES.split(), 0.1)})
    git(root, "switch", "--create", "feature")
    commit(root, {"suite.toml": suite(root, [*CASES.split(), "added"], 0.2), "train.py": f"# A comment.\n{script}"})
    git(root, "switch", "main")
    commit(root, {"data/a.txt": "100"}, "Not in the merge base")
    git(root, "switch", "feature")
    write(root, {"data/a.txt": "7"})
    git(root, "stash")
    model = (
        model.replace("IS_NEW = False", "IS_NEW = True")
        .replace(', approximate="tanh"', "")
        .replace("return 1", "return 2")
    )
    write(
        root,
        {
            "src/library/model.py": model,
            "data/extra/b.txt": "0.5",
            "data/extra/last_run.log": "",
            "../scale.txt": "0.25",
        },
    )
    return root


def run_against(root, *flags):
    return run_tests(root / "outputs/pr", "--suite", "suite.toml", "--against", "main", *flags, cwd=root)


@pytest.fixture(scope="module")
def run(root):
    before = state_of(root)
    run = run_against(root, "--accept", "inten*")
    assert state_of(root) == before, "the tree, the index or the stash changed"
    assert not checkouts_folder(run.out).exists()
    run.out = shutil.copytree(run.out, root.parent / "first_run")
    return run


@pytest.mark.parametrize(
    ("name", "status", "verdict", "text"),
    [
        ("comment", "passed", "same", "bit for bit, in 4 steps"),
        ("renamed", "passed", "same", "8 parameters renamed"),
        ("reordered", "passed", "rounding", "in float64 the 4 steps agree"),
        ("fused", "passed", ("same", "rounding"), "main"),
        ("activation", "failed", "changed", "the forward pass first differs in module `body.1`"),
        ("decay", "failed", "changed", "the optimizer's weight_decay is 0 for every parameter, and was 0.01"),
        ("average", "failed", "changed", "the moving average or copy of"),
        ("samples", "failed", "changed", "the model is given other inputs"),
        ("summed", "failed", "changed", "every gradient is 2 times what it was"),
        ("autocast", "failed", "changed", "it computes in bfloat16, and did in float32"),
        ("split", "failed", "changed", "head."),
        ("argument", "failed", "changed", "The suite changed its arguments"),
        ("intended", "passed", "accepted", "weight_decay is 0.2"),
        ("clock", "inconclusive", "not_repeatable", "the same code differ at step 1, in the stage samples"),
        ("by_dtype", "inconclusive", "not_checked", "Look for code that depends on the dtype"),
        ("old_crash", "passed", "new", "not supported yet"),
        ("added", "passed", "new", "its suite has no such test"),
    ],
)
def test_each_change_gets_its_verdict(run, name, status, verdict, text):
    detail = run.check(name, "unchanged").detail
    assert run[name].status == status and run[name].change.verdict in verdict and text in detail, detail


@pytest.mark.parametrize(
    ("name", "step", "stage"),
    [("activation", 1, "forward"), ("average", 2, "state"), ("samples", 3, "samples"), ("summed", 1, "reduction")],
)
def test_a_change_names_its_step_and_stage(run, name, step, stage):
    assert (run[name].findings[0].step, run[name].findings[0].stage) == (step, stage)


def test_a_change_points_at_its_module_and_line(run):
    assert "module `body.1` (Block), src/library/model.py:13" in said(run["activation"])


def test_an_old_side_that_reads_the_working_tree_does_not_pass(run):
    assert run["absolute"].status == "inconclusive"
    assert "it read src/library/model.py from the working tree" in run["absolute"].reason


def test_only_the_changed_lines_that_ran_are_given(run):
    first, *others = run["activation"].change.lines
    assert (first.file, first.line, first.scope) == ("src/library/model.py", 13, "Block.forward")
    assert "tanh" in first.removed[0] and "tanh" not in first.added[0]
    assert [hunk.added for hunk in others] == [hunk.added for hunk in run["decay"].change.lines] == [["IS_NEW = True"]]


def test_the_reports_lead_with_the_changes(run):
    summary = (run.out / "summary.md").read_text()
    assert "8 changed, 1 not repeatable, 2 not compared, 1 accepted, 2 new" in summary.split("\n\n")[1]
    assert "| activation | changed | step 1, forward, body.1 (Block) |" in summary and "```diff" in summary
    assert "@@ src/library/model.py:13 Block.forward" in run.process.stdout
    assert "add --accept activation" in run.process.stdout
    [comparison] = run["activation"].comparisons
    assert len(comparison.steps) == 4 and comparison.steps != run["activation"].steps


def test_a_copied_folder_is_judged_alike(run):
    assert titan_test_in_process("check", run.out).returncode == 1
    again = load_results(run.out)
    assert [(t.status, t.reason, t.change) for t in again.tests] == [
        (t.status, t.reason, t.change) for t in run.result.tests
    ]


def test_a_second_push_runs_only_the_new_side_until_the_data_changes(root, run):
    def started(second):
        return [line.split()[1] for line in second.process.stdout.splitlines() if line.startswith("start")]

    commit(root, {"notes.md": "A second push."})
    second = run_against(root, "--test", "comment,decay")
    assert sorted(started(second)) == ["comment", "decay", "decay@again"]
    assert [test.change.verdict for test in second.result.tests] == ["same", "changed"]
    write(root, {"data/extra/b.txt": "0.75"})
    third = run_against(root, "--test", "decay")
    assert {"decay@old", "decay@old@again"} <= set(started(third)) and third["decay"].change.verdict == "changed"


def test_a_run_in_which_every_test_is_new_is_inconclusive(root, run):
    only_new = run_against(root, "--test", "added")
    assert only_new.process.returncode == 3 and "no test could be compared" in only_new["added"].reason
