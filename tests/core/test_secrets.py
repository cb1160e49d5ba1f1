"""Secrets in arguments and variables reach no stored file, and ordinary arguments stay readable."""

import gzip
import json
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.helpers import DEBUG_MODEL, run_suite, titan_test
from tests.runner.tiny_suite import TINY, entry, statuses
from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.manifest import JobManifest, Manifest
from torchtitan_lite.core.secrets import fill_variables, hide_in_json, name_secrets, redact, redact_args
from torchtitan_lite.evidence.traces.files import find_tlparse
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.store import without_secrets


@pytest.mark.parametrize(
    "form",
    [
        "--hf-token {}",
        "--token={}",
        "--api_key={}",
        "--wandb.apiKey {}",
        "--aws-secret-access-key {}",
        "--db-password {}",
        "hub.token={}",
        "--env HF_TOKEN={}",
        """--config '{{"lr": 1, "api_key": "{}"}}'""",
        "--header 'Authorization: Bearer {}'",
        "--data https://host/file?part=1&token={}&x=2",
        "--data https://{}@host/repo",
        "--cache redis://user:{}@host",
    ],
)
@pytest.mark.parametrize("secret", ["abc", "hf_made_up_value"])
def test_a_secret_argument_is_masked_or_named(form, secret):
    args = shlex.split(form.format(secret))
    assert redact_args(args, {}) == shlex.split(form.format("***"))
    named, variables = name_secrets(args, {})
    [(name, value)] = variables.items()
    assert value == secret and named == shlex.split(form.format(f"{{env:{name}}}"))
    assert [fill_variables(arg, variables) for arg in named] == args
    assert redact_args(named, variables) == named and name_secrets(named, variables) == (named, {})


def test_a_secret_is_named_after_its_option_or_the_variable_that_holds_it():
    env = {"API_KEY": "another", "MY_TOKEN": "held-value"}
    args = "--hf-token one --api-key two --db-password held-value --login me:held-value --hf-token one"
    named, variables = name_secrets(args.split(), env)
    assert " ".join(named[1::2]) == "{env:HF_TOKEN} {env:API_KEY_2} {env:MY_TOKEN} me:{env:MY_TOKEN} {env:HF_TOKEN}"
    assert variables == {"HF_TOKEN": "one", "API_KEY_2": "two", "MY_TOKEN": "held-value"}
    assert name_secrets(["SERVICE_KEY=made-up"], {}) == (["SERVICE_KEY={env:SERVICE_KEY}"], {"SERVICE_KEY": "made-up"})


def test_masking_keeps_json_valid():
    data = {"123456": [1234567, "is 123456", "\nabcdef"]}
    masked = hide_in_json(json.dumps(data), ["123456", "nabcdef"])
    assert json.loads(masked) == {"123456": [1234567, "is ***", "\nabcdef"]}


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer sentencepiece --max-tokens 512 --pad-token-id 0 --key-dim 64",
        "--eos-token endoftext --new-token <|user|> --some-token 50256 --tokens-per-batch 1048576",
        "--text-key content --metric_key=eval_loss --key validation --password-file /run/secret",
        "--use-auth-token True --hf-token --steps 100000 --forward-pass chunked",
        "--repo ssh://git@host/repo --data abfs://container@account/file https://host/a@b?page=2",
    ],
)
def test_an_ordinary_argument_stays(text):
    assert redact_args(text.split(), {}) == text.split()
    assert name_secrets(text.split(), {}) == (text.split(), {})


@pytest.mark.parametrize("spell", [repr, json.dumps, shlex.quote, lambda text: json.dumps(repr([text + '"']))])
def test_an_escaped_secret_is_masked(spell):
    secret = "it's\\é\tplanted"
    assert "planted" not in redact(spell(secret), {"MY_PASSWORD": secret})


def test_masking_keeps_what_checks_read_back(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "bfloat16")
    settings = {"config": {"precision": "bfloat16", "description": "in bfloat16"}}
    jobs = [JobManifest(overrides=["bfloat16"], command="", settings=settings)]
    manifest = Manifest(name="bfloat16", adapter="llama", ngpu=1, device="cpu", jobs=jobs)
    masked = without_secrets(manifest)
    assert masked.name == "bfloat16" and masked.jobs[0].overrides == ["***"]
    assert masked.jobs[0].settings == {"config": {"precision": "bfloat16", "description": "in ***"}}


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_backslash_before_a_line_break_joins_the_lines(end):
    text = f"--a 1 \\{end}  --b\\{end}c \"d\\{end}e\" 'f\\{end}' g\\\\{end}h"
    assert split_args([text]) == ("--a", "1", "--bc", "de", f"f\\{end}", "g\\", "h")


def read(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def files_with_secrets(out):
    return [path for path in out.rglob("*") if path.is_file() and b"PLANTED" in read(path)]


SCRIPT = """
import json, os, sys
print(sys.argv, json.dumps(os.environ["MY_PASSWORD"]))
raise ValueError(sys.argv, os.environ["MY_PASSWORD"])
"""
SUITE = f"""
[[test]]
name = "script"
script = "leaks.py"
ngpu = 1
args = ["--hf-token PLANTED-1 --api_key=PLANTED-2 --tokenizer visible"]
overrides = ["--data https://host/x?token=PLANTED-3 --repo https://PLANTED-4@host --db redis://me:PLANTED-5@host"]
env = {{ MY_PASSWORD = 'a\\b"é-PLANTED-6' }}

[[test]]
name = "llama"
config = "{DEBUG_MODEL}"
ngpu = 1
overrides = ["--training.steps 2"]
"""


def test_no_secret_is_stored_and_the_folder_can_be_judged_again(tmp_path):
    (tmp_path / "leaks.py").write_text(SCRIPT)
    flags = ["--override", "--job.description https://host/?token=PLANTED-7"]
    run = run_suite(tmp_path, SUITE, *flags)
    assert [test.status for test in run.result.tests] == ["failed", "passed"]
    assert "--tokenizer visible" in run["script"].jobs[0].command
    listed = titan_test("list", "--json", "--suite", "suite.toml", *flags, cwd=tmp_path).stdout
    assert "visible" in listed and "PLANTED" not in listed + run.process.stdout
    assert files_with_secrets(run.out) == []
    assert titan_test("check", run.out).returncode == 1
    assert load_results(run.out).tests == run.result.tests


VARIABLES = {"HUB_TOKEN": "PLANTED-runner", "WHO": "PLANTED-named it's", "PIN": "42", "WHERE": "PLANTED-host"}
NAMED = "named --login {env:WHO} --pin={env:PIN}"
LEAKS = f'[suite]\nscript = "{Path(__file__).parent / "programs" / "leaks.py"}"\nngpu = 1\n' + "".join(
    [
        *(entry(action, action) for action in ("fail", "spawn", "kill")),
        entry("compile", "compile", "profile = true", "expect = { steps = 4 }"),  # A failed test gets tlparse's pages.
        entry("torchrun", "fail", 'env = { PYTHONHASHSEED = "{env:PIN}" }'),
        entry("named", NAMED, 'env = { ADDRESS = "{env:WHERE}/x" }', 'remote_cache = "unix:///{env:WHERE}"'),
    ]
)


@pytest.fixture(scope="module")
def leaks(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("leaks"), LEAKS, "--verbose", env=VARIABLES)


def log(run, name):
    return (run.out / run[name].jobs[0].logs[0]).read_text()


def test_a_secret_that_the_script_sets_or_the_suite_names_is_in_no_file(leaks):
    assert {name for name, status in statuses(leaks.result).items() if status == "passed"} == {"named"}
    assert files_with_secrets(leaks.out) == [] and "PLANTED" not in leaks.process.stdout + leaks.process.stderr
    assert "set ***\n" in log(leaks, "kill") and leaks["torchrun"].jobs[0].launcher == "torchrun"
    for name in ("fail", "spawn", "torchrun"):
        assert "set ***\nchild ***\n" in log(leaks, name) and "refused *** ***" in leaks[name].reason


def test_masked_traces_stay_readable(leaks):
    test, folder = leaks["compile"], leaks.out / "compile"
    assert test.compile.graph_breaks and not test.compile.warnings and len(test.steps) == 3
    assert b"***" in read(next(folder.glob("compile_trace/*.log")))
    assert "call *** ***" in [operator.name for operator in test.profile.ops]
    assert any(folder.glob("compile_trace/tlparse/**/*.html")) == bool(find_tlparse())


def test_the_command_names_the_variables(leaks):
    [job] = leaks["named"].jobs
    assert job.overrides == NAMED.split() and "***/x" in log(leaks, "named")
    assert job.command.endswith('''named --login "$WHO" --pin="$PIN"''') and 'ADDRESS="$WHERE"/x' in job.command
    script = f'torchrun() {{ printenv ADDRESS; printf "%s\\n" "$@" | tail -n 2; }}; {job.command}'
    shell = subprocess.run(["bash", "-c", script], env=VARIABLES, capture_output=True, text=True)
    assert shell.stdout.splitlines() == ["PLANTED-host/x", VARIABLES["WHO"], "--pin=42"]


@pytest.mark.parametrize("name", ["WHO", "WHERE"])
def test_a_missing_variable_stops_only_a_real_run(leaks, tmp_path, name):
    flags, env = ["--suite", leaks.out.parent / "suite.toml", "--test", "named"], VARIABLES | {name: ""}
    process = titan_test("run", tmp_path, *flags, env=env)
    assert process.returncode == 2 and f"test 'named': {{env:{name}}} needs the variable {name}" in process.stderr
    assert f'"${name}"' in titan_test("run", tmp_path, *flags, "--dry-run", env=env).stdout


def test_try_and_init_write_names_and_the_script_gets_the_values(tmp_path):
    check = 'import os, sys\nassert sys.argv[-1][-4:] == "-arg" and os.environ["SERVICE_KEY"][-4:] == "-env"\n'
    (tmp_path / "train.py").write_text(check + TINY.read_text())
    words = ["--ngpu", 1, "--set", "env.SERVICE_KEY=PLANTED-env", "--", "train", "--hf-token", "PLANTED-arg"]
    for command in (["try", "--device", "cpu"], ["try", "--device", "cpu", "--write", "saved.toml"], ["init"]):
        process = titan_test(*command, "train.py", *words, cwd=tmp_path)
        assert "export HF_TOKEN, SERVICE_KEY" in process.stderr and "PLANTED" not in process.stdout + process.stderr
        assert len(load_results(tmp_path / "outputs/try").tests[0].steps) == 2
    assert files_with_secrets(tmp_path) == []
    for suite in ("outputs/try/.titan-try.toml", "saved.toml", "train_suite.toml"):
        assert "--hf-token {env:HF_TOKEN}" in (tmp_path / suite).read_text()
