"""The old side runs the old code, however the project is installed and laid out."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.helpers import COMMAND, ONE_SERVER, run_tests, said, titan_test
from tests.launch.programs import restricted
from tests.runner.against.repositories import TINY_SUITE, commit, git, tiny, write
from tests.servers import titan_test_in_process
from torchtitan_lite.results.storage import load_results

# What setuptools installs for `pip install -e`.
FINDER = """
import sys
from importlib.util import spec_from_file_location

class Finder:
    def find_spec(name, path, target=None):
        return spec_from_file_location(name, {file!r}) if name == "editable" else None

sys.meta_path.append(Finder)
"""
PYTHON_SUITE = """
from torchtitan_lite import OverrideDefinitions
from settings import RATE

def build_test_list():
    return [OverrideDefinitions([[RATE]], "", "from_python", ngpu=1, script="by_argument.py")]
"""
PACKAGES = ("editable", "on_path", "installed", "built", "outdated", "vendored")


def test_each_kind_of_install_gives_the_old_side_its_own_code(tmp_path):
    root, site, inner = tmp_path / "project", tmp_path / "site-packages", tmp_path / "inner"
    places = {"editable": "lib/editable", "on_path": "src/on_path", "installed": "installed", "outdated": "outdated"}
    places["built"] = "built"
    files = {f"{place}/__init__.py": "from .rate import RATE" for place in places.values()}
    files |= {f"scripts/use_{name}.py": tiny("RATE", f"from {name} import RATE") for name in PACKAGES}
    tests = "".join(f'[[test]]\nname = "{name}"\nscript = "scripts/use_{name}.py"\n' for name in PACKAGES)
    files["suite.toml"] = f'[suite]\nngpu = 1\npreload = ["editable", "library", "installed"]\n{tests}'
    files |= {"suite.py": PYTHON_SUITE, "settings.py": "RATE = '0.1'"}
    files["by_argument.py"] = tiny("float(sys.argv[1])", "import sys")
    commit(inner, {"vendored.py": "RATE = 0.1"})
    commit(root, files | {f"{place}/rate.py": "RATE = 0.1" for place in places.values()})
    git(root, "submodule", "add", inner, "third_party")
    commit(root, {".gitignore": "build"})
    shutil.copytree(root / "outdated", site / "outdated")
    write(root, {f"{place}/rate.py": "RATE = 0.25" for place in places.values()} | {"settings.py": "RATE = '0.25'"})
    commit(root / "third_party", {"vendored.py": "RATE = 0.25"})
    shutil.copytree(root / "installed", site / "installed")
    shutil.copytree(root / "built", root / "build/lib/built")
    write(site, {"library.py": "import on_path"})
    write(site, {"sitecustomize.py": FINDER.format(file=str(root / "lib/editable/__init__.py"))})
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, [site, "src", root / "third_party", root / "build/lib"])),
        **ONE_SERVER,
    }

    flags = "--suite", "suite.toml", "--suite", "suite.py", "--against", "HEAD"
    run = run_tests(tmp_path / "out", *flags, cwd=root, env=env)

    for name in ("editable", "on_path", "installed", "built", "vendored", "from_python"):
        assert "lr is 0.25 for every parameter, and was 0.1" in (run[name].reason or ""), name
    first = run["vendored"].change.lines[0]
    assert (first.file, first.added) == ("third_party/vendored.py", ["RATE = 0.25"])
    assert run["built"].change.lines[0].file == "built/rate.py"
    assert run["outdated"].status == "inconclusive" and "out of date" in run["outdated"].reason


def test_another_interpreter_is_compared_and_its_packages_are_named(tmp_path):
    venv.create(tmp_path / "old", symlinks=True)
    site = tmp_path / "old" / os.path.relpath(sysconfig.get_path("purelib"), sys.prefix)
    shared = "\n".join(folder for folder in sys.path if folder.endswith("-packages"))
    write(site, {"shared.pth": shared, "schedules.py": "RATE = 0.5", "schedules-1.0.dist-info/METADATA": ""})
    # The rate of `hashed` shows whether each rank has the same seed of `hash` under torchrun as in a warm fork.
    upgraded = tiny(
        "__import__('schedules').RATE if importlib.util.find_spec('schedules') else 0.1", "import importlib.util"
    )
    suite = f'{TINY_SUITE}[[test]]\nname = "hashed"\nscript = "hashed.py"\nngpu = 2\nreplicas = false'
    write(tmp_path, {"train.py": upgraded, "hashed.py": tiny("hash('a') % 1000 / 1e4 + 0.01"), "suite.toml": suite})
    flags = "--suite", "suite.toml", "--against-python", tmp_path / "old/bin/python"
    run = run_tests(tmp_path / "out", *flags, cwd=tmp_path)
    assert run["tiny"].status == "failed" and "packages that differ: schedules 1.0 -> absent" in said(run["tiny"])
    assert run.result.against.packages == {"schedules": ("1.0", None)}
    assert run["hashed"].change.verdict == "same"


def test_try_compares_uncommitted_changes_and_compare_agrees(tmp_path):
    average = "average = [old.lerp_(new.detach(), {}) for old, new in zip(copy.parameters(), model.parameters())]"
    script = tiny("1e-2").replace(
        "optimizer =", "copy = __import__('copy').deepcopy(model).requires_grad_(False)\noptimizer ="
    )
    commit(tmp_path, {"train.py": f"{script}    {average.format(0.01)}"})
    words = "try", "train.py", "--ngpu", "1", "--set", "cuda_on_cpu=false", "--against", "main", "--out"
    same = titan_test_in_process(*words, "outputs/old", cwd=tmp_path)
    assert same.returncode == 0 and "it trains as it did before" in same.stdout and "No file differs" in same.stdout
    write(tmp_path, {"train.py": f"{script}    {average.format(0.011)}"})
    assert titan_test_in_process(*words, "outputs/new", cwd=tmp_path).returncode == 1
    assert load_results(tmp_path / "outputs/new").tests[0].divergence.stage == "state"
    compared = titan_test_in_process("compare", "outputs/old", "outputs/new", cwd=tmp_path)
    assert compared.returncode == 1 and "in the stage state" in compared.stdout


def test_an_uncommitted_script_is_new(tmp_path):
    commit(tmp_path, {"notes.md": ""})
    write(tmp_path, {"train.py": tiny(), "suite.toml": TINY_SUITE})
    run = run_tests(tmp_path / "out", "--suite", "suite.toml", "--against", "main", cwd=tmp_path)
    assert run.process.returncode == 3 and "it has no train.py" in run["tiny"].reason


def test_a_shallow_clone_is_told_the_fetch_that_mends_it(tmp_path):
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    base = commit(origin, {"train.py": tiny(), "suite.toml": TINY_SUITE})
    git(origin, "switch", "--create", "feature")
    commit(origin, {"notes.md": ""})
    git(tmp_path, "clone", "--depth=1", origin.as_uri(), clone)
    refused = titan_test("run", "out", "--suite", "suite.toml", "--against", "main", cwd=clone)
    assert refused.returncode == 2 and "shallow clone" in refused.stderr
    subprocess.run(refused.stderr.partition("run: ")[2], shell=True, cwd=clone, check=True, capture_output=True)
    run = run_tests(clone / "out", "--suite", "suite.toml", "--against", "main", cwd=clone)
    assert (run.result.against.commit, run["tiny"].change.verdict) == (base, "same")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--against", "mian"], "has no such revision; did you mean 'main'?"),
        (["--against=--output=x"], "has no such revision"),
        (["--against", ""], "--against is empty"),
        (["--accept", "tiny"], "--accept needs --against"),
        (["--against", "main", "--accept", "tinny"], "no test is named 'tinny'; did you mean 'tiny'?"),
        (["--against", "main", "--fake-world", "4"], "--fake-world trains nothing"),
        (["--against-python", "no/python"], "no/python cannot be run"),
    ],
)
def test_bad_flags_are_refused(flags, message, write, command, tmp_path):
    commit(tmp_path, {"train.py": tiny(), "suite.toml": TINY_SUITE})
    code, printed = command("run", "out", "--suite", "suite.toml", *flags)
    assert code == 2 and message in printed


def test_a_folder_outside_git_is_refused(write, command, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    code, printed = command("run", "out", "--suite", write(TINY_SUITE), "--against", "main")
    assert code == 2 and "needs a git repository" in printed


@pytest.mark.parametrize("level", ["landlock", "python"])
def test_without_an_overlay_the_old_side_may_write_over_untracked_files(level, tmp_path):
    script = "open('runs/log.txt', 'w').write('new'); torch.save({}, 'runs/last.pt'); from rate import RATE"
    commit(tmp_path, {"train.py": tiny("RATE", script), "rate.py": "RATE = 0.1", "suite.toml": TINY_SUITE})
    write(tmp_path, {"rate.py": "RATE = 0.25", "runs/log.txt": "mine", "runs/last.pt": "mine" * 100_000})
    words = "run", "out", "--suite", "suite.toml", "--device", "cpu", "--against", "main"
    command = [sys.executable, restricted.__file__, level, str(os.getuid()), *COMMAND, *words]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, **ONE_SERVER}, capture_output=True)
    [test] = load_results(tmp_path / "out").tests
    assert test.change.verdict == "changed" and [hunk.file for hunk in test.change.lines] == ["rate.py"], test.checks
    assert all((tmp_path / "runs" / name).read_text().startswith("mine") for name in ("log.txt", "last.pt"))


def test_a_cached_old_side_is_repeated_on_simulated_gpus(tmp_path):
    on_gpu = "torch.set_default_device('cuda')"
    commit(tmp_path, {"train.py": tiny(imports=on_gpu), "suite.toml": f"{TINY_SUITE}cuda_on_cpu = true"})
    for rate, verdict in [("0.1", "same"), ("0.2", "changed")]:
        write(tmp_path, {"train.py": tiny(rate, on_gpu)})
        run = run_tests(tmp_path / "out", "--suite", "suite.toml", "--against", "main", cwd=tmp_path)
        assert run["tiny"].change.verdict == verdict, run["tiny"].reason
    assert "The old side of 1 test is cached" in run.process.stdout
