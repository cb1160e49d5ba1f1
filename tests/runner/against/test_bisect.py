import pytest

from tests.runner.against.repositories import TINY_SUITE, commit, git, tiny, write
from tests.servers import titan_test_in_process
from torchtitan_lite.results.storage import load_results


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The suite is in no commit, and the working tree cannot run."""
    root = tmp_path_factory.mktemp("history")
    scripts = {
        "first": tiny(),
        "comment": tiny(imports="# A comment."),
        "typo": "def (",
        "mended": tiny(imports="# Mended."),
        "faster": tiny("0.2", "# Mended."),
        "tidied": tiny("0.2"),
        "half done": "import absent",
        "crashes": tiny("0.2", "raise KeyError('x')"),
    }
    commits = {message: commit(root, {"train.py": script}, message) for message, script in scripts.items()}
    write(root, {"suite.toml": TINY_SUITE, "train.py": "uncommitted"})
    return root, commits


def bisect(root, *flags):
    before = git(root, "rev-parse", "HEAD"), git(root, "diff"), git(root, "worktree", "list")
    process = titan_test_in_process("bisect", "tiny", "--suite", "suite.toml", "--device", "cpu", *flags, cwd=root)
    assert (git(root, "rev-parse", "HEAD"), git(root, "diff"), git(root, "worktree", "list")) == before
    return process


def test_it_finds_the_commit_that_changed_training_past_one_that_cannot_run(history):
    root, commits = history
    process = bisect(root, "--good", commits["first"], "--bad", commits["tidied"])
    conclusion = process.stdout.partition("The first bad commit is ")[2]
    assert process.returncode == 0 and commits["faster"] in conclusion, process.stdout + process.stderr
    assert "lr is 0.2 for every parameter, and was 0.1" in conclusion and "Mended" not in conclusion
    assert load_results(root / "outputs/bisect").against.commit == commits["mended"]


def test_it_finds_a_crash_and_names_what_it_had_to_skip(history):
    root, commits = history
    process = bisect(root, "--good", commits["mended"], "--only-failures")
    assert process.returncode == 3 and f"commit    {commits['crashes']}" in process.stdout, process.stdout
    assert "half done, which was skipped" in process.stdout and "KeyError" in process.stdout


def test_wrong_ends_are_refused(history):
    root, commits = history
    assert bisect(root, "--good", commits["first"], "--bad", commits["comment"]).returncode == 1
    assert "is not good" in bisect(root, "--good", commits["typo"]).stderr
    assert "is not older" in bisect(root, "--good", "HEAD", "--bad", "HEAD~").stderr
