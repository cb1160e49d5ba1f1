"""Secrets in arguments and variables reach no stored file, and ordinary arguments stay readable."""

import gzip
import json
import shlex

import pytest

from tests.helpers import DEBUG_MODEL, run_suite, titan_test
from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.manifest import JobManifest, Manifest
from torchtitan_lite.core.secrets import redact, redact_args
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
def test_a_secret_argument_is_masked(form, secret):
    assert redact_args(shlex.split(form.format(secret)), {}) == shlex.split(form.format("***"))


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
    files = {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}
    files = {path: gzip.decompress(data) if path.suffix == ".gz" else data for path, data in files.items()}
    assert [path for path, data in files.items() if b"PLANTED" in data] == []
    assert titan_test("check", run.out).returncode == 1
    assert load_results(run.out).tests == run.result.tests
