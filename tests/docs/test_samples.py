"""Validates and runs the code samples of the docs. tests/docs/pages.py describes the options of a sample.

Each page gets a project folder with programs/train.py, the files of train_configs, and the page's titled samples.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import jsonschema
import pytest
import tomli
import yaml

from tests.docs.pages import PAGES, SAMPLES, Sample, broken_links, commands_of
from tests.helpers import ONE_SERVER, ROOT, run_tests, titan_test
from torchtitan_lite.cli.main import COMMANDS, main

SHELLS = ("sh", "bash", "console")
# The recipes of this page change the package, so they have a test of their own.
RECIPES = ROOT / "docs" / "architecture.md"
# A suite with one of these needs a server, a cluster or another interpreter.
NEEDS_OTHER_MACHINES = re.compile(r"\b(remote_cache|slurm|nnodes|python) *=")
QUICK_COMMANDS = ("init", "list", "report", "compare", "check", "profile", "compile-trace")

# These give the shell samples a compile trace and a profile to read.
TRACED_SUITE = """
[suite]
script = "train.py"
ngpu = 1
[[test]]
name = "1d_compile"
overrides = ["--compile"]
[[test]]
name = "profiled"
profile = true
"""


def in_language(*languages):
    return [sample for sample in SAMPLES if sample.language in languages]


def python_kind(sample):
    if sample.page == RECIPES:
        return "recipe"
    if found := re.search(r"^def (build_test_list|build_benchmarks|test_)", sample.text, re.MULTILINE):
        return {"build_test_list": "suite", "build_benchmarks": "benchmarks", "test_": "pytest"}[found[1]]
    return "file" if sample.title else "statements"


def python_samples(kind):
    return [sample for sample in in_language("python") if sample.may_run and python_kind(sample) == kind]


def schema(name):
    return json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text())


def make_project(folder, page):
    shutil.copytree(ROOT / "train_configs", folder, dirs_exist_ok=True)
    for name in ("train_configs", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(Path(__file__).parent / "programs" / "train.py", folder)
    for sample in SAMPLES:
        if sample.page == page and sample.title:
            (folder / sample.title).parent.mkdir(parents=True, exist_ok=True)
            write(sample, folder)
    return folder


def write(sample, folder):
    path = folder / (sample.title or f"{sample}.{'py' if sample.language == 'python' else sample.language}")
    path.write_text(sample.text, encoding="utf-8")
    return path


def suite_text(sample, folder):
    """A whole suite for a sample, which may be some tests, a few keys of one test, a job config, or statements."""
    one_test = '[[test]]\nname = "sample"\n'
    if sample.language == "python":
        return f'[suite]\nscript = "train.py"\n{one_test}ngpu = 2\nargs = ["--sample {write(sample, folder).name}"]'
    text, keys = sample.text, tomli.loads(sample.text)
    if "suite" not in keys and not isinstance(keys.get("test"), list):
        is_job_config = re.match(r"(\s*#.*)*\s*\[(?!test\.)", text)
        text = one_test + (f'config = "{write(sample, folder).name}"' if is_job_config else text)
    elif "test" not in keys:
        text += one_test
    if "suite" not in keys:
        text = "[suite]\n" + text
    if not re.search(r"^(config|script|module) *=", text, re.MULTILINE):
        has_trainer_options = re.search(r"--\w+\.\w|model_flavor", text)
        program = 'config = "debug_model.toml"' if has_trainer_options else 'script = "train.py"'
        text = text.replace("[suite]", f"[suite]\n{program}\n", 1)
    return text


def write_suite(sample, folder):
    """Test names get the sample's name as a prefix, so that all samples can share one run."""
    if sample.language == "python" and python_kind(sample) == "suite":
        return write(sample, folder)
    names = re.compile(r'^((?:name|matches|setup) *= *")', re.MULTILINE)
    text = names.sub(rf"\g<1>{sample}-", suite_text(sample, folder))
    (path := folder / f"{sample}_suite.toml").write_text(text, encoding="utf-8")
    return path


def is_quick_to_run(sample):
    """A suite of the built-in trainer takes many seconds for each test, and the main job runs plenty of those."""
    uses_the_trainer = re.search(r"--\w+\.\w|model_flavor|^config *=|^\[(?!suite|test|\[test)", sample.text, re.M)
    return sample.may_run and not uses_the_trainer and not NEEDS_OTHER_MACHINES.search(sample.text)


RUN_SAMPLES = [*filter(is_quick_to_run, in_language("toml")), *python_samples("suite"), *python_samples("statements")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run of every sample that is run as a suite."""
    folder = tmp_path_factory.mktemp("samples")
    projects = {page: make_project(folder / page.stem, page) for page in PAGES}
    (traced := projects[PAGES[0]] / "traced.toml").write_text(TRACED_SUITE)
    suites = [traced, *(write_suite(sample, projects[sample.page]) for sample in RUN_SAMPLES)]
    return run_tests(folder / "out", "--override", "--training.steps 3", *(f"--suite={suite}" for suite in suites))


def results_of(run, sample):
    names = (f"{sample}_suite.toml", sample.title or f"{sample}.py")
    return [test for test in run.result.tests if Path(test.suite_file).name in names]


def validate_suite(sample, folder):
    suite = write_suite(sample, make_project(folder, sample.page))
    assert main(["list", "--suite", str(suite), "--ngpu", "1024"]) == 0
    if suite.suffix == ".toml":
        jsonschema.validate(tomli.loads(suite.read_text()), schema("suite"))


def parse_command(args):
    """What the real parser makes of the args that follow `titan-test`."""
    parsed = []
    with pytest.MonkeyPatch.context() as patch:
        for module, *_ in COMMANDS.values():
            command = import_module(f"torchtitan_lite.cli.{module}")
            patch.setattr(command, "execute", lambda options: parsed.append(options) or 0)
        assert main(args) == 0, args
    return parsed[0]


def titan_test_commands(sample):
    for args in commands_of(sample):
        if args[0] == "titan-test":
            yield args[1:]
        elif args[:2] == ["python", "test_runner.py"]:
            yield ["run", *args[2:]]


def missing_inputs(options):
    values = [item for value in vars(options).values() for item in (value if isinstance(value, list) else [value])]
    return [path for path in values if isinstance(path, Path) and not path.exists()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


def test_every_sample_is_in_a_language_that_is_tested():
    assert {"toml", "python", "sh", "json"} <= {sample.language for sample in SAMPLES}
    assert [
        str(sample)
        for sample in SAMPLES
        if sample not in in_language("toml", "python", "json", "yaml", "text", *SHELLS)
    ] == []


@pytest.mark.parametrize("sample", in_language("json", "yaml", "python"), ids=str)
def test_a_sample_parses_and_fits_its_schema(sample):
    if sample.language == "python":
        compile(sample.text, str(sample), "exec")
    elif sample.language == "yaml":
        assert yaml.safe_load(sample.text)
    elif sample.title in (None, "results.json"):
        jsonschema.validate(json.loads(sample.text), schema("results"))
    else:
        assert json.loads(sample.text)


@pytest.mark.parametrize("sample", [*in_language("toml"), *python_samples("suite")], ids=str)
def test_a_suite_is_valid(sample, tmp_path):
    validate_suite(sample, tmp_path)


@pytest.mark.parametrize("sample", RUN_SAMPLES, ids=str)
def test_a_sample_passes_in_a_real_job(run, sample):
    tests = [test for test in results_of(run, sample) if test.status != "skipped"]
    assert tests and [(test.name, test.reason) for test in tests if test.status not in ("passed", "xfailed")] == []
    if sample.language == "python" and "log_metrics(" in sample.text:
        assert any(step.metrics for step in tests[0].steps)


@pytest.mark.parametrize("sample", python_samples("file"), ids=str)
def test_a_titled_python_file_is_used_by_a_suite_that_ran(sample):
    suites = "".join(other.text for other in RUN_SAMPLES if other.page == sample.page and other != sample)
    assert sample.title in suites or (sample.title == "train.py" and suites)


@pytest.mark.parametrize("sample", python_samples("pytest"), ids=str)
def test_a_pytest_sample_passes(sample, tmp_path):
    command = [sys.executable, "-m", "pytest", "--titan-device=cpu", write(sample, tmp_path)]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | ONE_SERVER, capture_output=True, text=True)
    assert process.returncode == 0 and "skipped" not in process.stdout, process.stdout


@pytest.mark.parametrize("sample", python_samples("benchmarks"), ids=str)
def test_a_compile_benchmark_is_measured(sample, tmp_path):
    path = write(sample, tmp_path)
    names = [benchmark.name for benchmark in runpy.run_path(str(path))["build_benchmarks"]()]
    process = titan_test("compile-cost", "--benchmarks", path, "--only", ",".join(names), cwd=tmp_path)
    assert process.returncode == 0 and all(name in process.stdout for name in names), process.stdout + process.stderr


@pytest.mark.parametrize("sample", [each for each in in_language(*SHELLS) if any(titan_test_commands(each))], ids=str)
def test_commands_parse_and_the_quick_ones_run(run, sample, tmp_path, monkeypatch):
    """`run` gets --dry-run. A quick command is run when the files and folders that it names exist."""
    monkeypatch.chdir(make_project(tmp_path, sample.page))
    for name in ("outputs", "OUT", "OLD", "NEW"):
        shutil.copytree(run.out, name)
    shutil.copy(next(run.out.glob("profiled/profile_trace/*")), "trace.json.gz")
    for args in titan_test_commands(sample):
        options = parse_command(args)
        if not sample.may_run:
            continue
        if args[0] == "run" and options.launcher != "slurm" and options.device != "cuda":
            assert main([*args, "--dry-run"]) == 0, args
        elif args[0] in QUICK_COMMANDS and not missing_inputs(options):
            assert main(args) in (0, 1), args


def test_a_wrong_link_key_or_flag_is_caught(tmp_path):
    (page := tmp_path / "page.md").write_text("# A `b.c`\n[1](#a-bc) [2](#a-b) [3](page.md#a-bc) ![4](gone.png)")
    assert list(broken_links(page)) == ["#a-b", "gone.png"]
    for number, text in enumerate(["ngpus = 2", 'overrides = ["--training.stepz 2"]', "[training]\nstepz = 2"]):
        with pytest.raises(AssertionError):
            validate_suite(Sample(page, 1, "toml", text), tmp_path / str(number))
    [args] = titan_test_commands(Sample(page, 1, "sh", "A=1 titan-test list \\\n --jsn > out.json  # a comment"))
    assert args == ["list", "--jsn"]
    with pytest.raises(AssertionError):
        parse_command(args)
