import codecs
import json
from dataclasses import replace
from pathlib import Path

import pytest

from torchtitan_lite.adapters.base import fill_placeholders
from torchtitan_lite.adapters.llama.jobs import trainer_args
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.runner.selection import load_tests
from torchtitan_lite.suite import model as limits
from torchtitan_lite.suite.config_dir import packaged_config_dir
from torchtitan_lite.suite.entries import suite_json_schema
from torchtitan_lite.suite.model import Expect, Program

SCRIPT = 'script = "train.py"'


def test_a_test_replaces_plain_defaults_and_adds_to_tables_and_lists(write, tmp_path):
    suite = """
        [suite]
        script = "train.py"
        args = ["--out {output_dir}"]
        ngpu = 2
        timeout = 30
        matches = "base"
        tags = "all-ranks"
        env = { A = "1", B = 2 }
        hooks = ["hooks.py:each_step"]
        expect = { max_recompiles = 0, steps = 5 }

        [[test]]
        name = "base"

        [[test]]
        name = "other"
        module = "pkg.train"
        ngpu = 3
        tags = ["more"]
        env = { B = "x" }
        hooks = ["pkg.hooks:more"]
        expect = { steps = 0 }
        runs = [["--title 'two words'", "--a=1"], []]
    """
    base, other = load_tests([write(suite)])
    assert base.program == Program(script=tmp_path / "train.py", args=("--out", "{output_dir}"))
    assert (base.ngpu, base.matches, base.env, base.cwd, base.suite_line) == (
        2,
        None,
        {"A": "1", "B": "2"},
        tmp_path,
        12,
    )
    assert other.program == Program(module="pkg.train", args=base.program.args)
    assert (other.ngpu, other.timeout, other.matches, other.env) == (3, 30, "base", {"A": "1", "B": "x"})
    assert other.tags == ("all-ranks", "more")
    assert other.hooks == (f"{tmp_path}/hooks.py:each_step", "pkg.hooks:more")
    assert other.expect == Expect(max_recompiles=0, steps=0)
    assert other.runs == (("--title", "two words", "--a=1"), ())


def test_python_and_toml_load_into_the_same_tests(load, write):
    from_toml = load("""
        [[test]]
        name = "ckpt"
        description = "Twice"
        ngpu = 2
        model_flavor = "debugmodel"
        tags = ["slow"]
        runs = [["--checkpoint.enable_checkpoint"], ["--training.steps 20"]]
    """)
    source = """
        from collections import defaultdict
        from torchtitan_lite import OverrideDefinitions

        def build_test_list():
            runs = [["--checkpoint.enable_checkpoint"], ("--training.steps 20",)]
            tests = [OverrideDefinitions(runs, "Twice", "ckpt", ngpu=2, tags=("slow",))]
            return RESULT
    """
    for result in ("tests", 'defaultdict(list, {"debug_model.toml": tests})'):
        [test] = load_tests([write(source.replace("RESULT", result), "suite.py")])
        assert test.suite_line == 6
        assert [replace(test, suite_file=from_toml[0].suite_file, suite_line=3)] == from_toml
    assert test.runs[1] == ("--model.flavor", "debugmodel", "--training.steps", "20")


def test_a_python_suite_skips_a_config_that_opts_out_and_keeps_its_prints_off_stdout(write, command):
    write("[job]\nuse_for_integration_test = false", "big.toml")
    source = """
        from torchtitan_lite import OverrideDefinitions
        print("noise")
        def build_test_list():
            own = OverrideDefinitions([["--x"]], "", "own", script="train.py")
            return {"big.toml": [OverrideDefinitions(test_name="big"), own]}
    """
    big, own = json.loads(command("list", "--json", "--suite", write(source, "suite.py"))[1])["tests"]
    assert "use_for_integration_test" in big["skip"]
    assert (own["skip"], own["config"], own["runs"]) == (None, None, [["--x"]])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def build_test_list(:", "suite.py:2: not valid Python"),
        ("def build_test_list():\n    return 1 / 0", "suite.py:3: ZeroDivisionError"),
        ("raise SystemExit(0)\ndef build_test_list(): pass", "suite.py:2: SystemExit"),
        ("raise SystemExit('the script ran')", "defines no build_test_list"),
        ("def build_test_list(): pass", "gave NoneType"),
        ("def build_test_list(): return []", "returned no test"),
        ("def build_test_list(): return [3]", "is not torchtitan_lite.OverrideDefinitions"),
        ("def build_test_list(): return [O(['--a 1'])]", "suite.py:2: .* one list of overrides for each job"),
        ("def build_test_list(): return [O(matchs='x')]", "did you mean 'matches'"),
    ],
)
def test_a_bad_python_suite_is_explained(write, body, message):
    with pytest.raises(UsageError, match=message):
        load_tests([write(f"from torchtitan_lite import OverrideDefinitions as O\n{body}", "suite.py")])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("overides = []", r"suite.toml:5: test 't': unknown key 'overides'; did you mean 'overrides'\?"),
        ("expect = { max_recompile = 0 }", "did you mean 'max_recompiles'"),
        ("max_recompiles = 0", "did you mean expect = "),
        ('ngpu = "2"', "suite.toml:5: test 't': 'ngpu' should be a whole number, not a string"),
        ("ngpu = true", "'ngpu' should be a whole number"),
        ("ngpu = 0", "'ngpu' should be greater than or equal to 1"),
        ("ngpu = 1000000", f"less than or equal to {limits.MAX_RANKS}"),
        ("timeout = nan", "'timeout' should be a finite number"),
        ("skip = true", "'skip' takes the reason"),
        ('xfail = " "', "'xfail' is empty"),
        ('overrides = ["--a", 2]', "item 2 of 'overrides' should be a string"),
        ('overrides = ["--a \'b"]', "no closing quotation"),
        ('overrides = ["\\u0000"]', "NUL"),
        ('overrides = ["--a"]\nruns = [[]]', "not both"),
        ("runs = []", "at least 1 item"),
        ('script = "a.py"\nmodule = "a"', "only one of 'script' and 'module'"),
        ('module = "train.py"', "a file goes in 'script'"),
        ('hooks = ["hooks.py"]', "names no function"),
        ('env = { RANK = "0" }', "the runner sets RANK"),
        ('env = { "A=B" = "0" }', "not a variable's name"),
        ('matches = "t"', "cycle: t -> t"),
        ('matches = "u"\n[[test]]\nname = "u"\nmatches = "t"', "cycle: t -> u -> t"),
        ('matches = "basis"\n[[test]]\nname = "basic"', "unknown test 'basis'; did you mean 'basic'"),
        ('[[test]]\nname = "t"', "suite.toml:5: test 't': duplicate name, already used at .*suite.toml:3"),
        ('[[test]]\nname = "T"', "the same folder on some systems"),
        ('[[test]]\nname = "\\u00e9"\n[[test]]\nname = "e\\u0301"', "the same folder on some systems"),
        ("[[test]]\nngpu = 1", "suite.toml:5: test number 2: the key 'name' is missing"),
        ('[[tests]]\nname = "u"', "suite.toml:5: unknown key 'tests'; did you mean 'test'"),
    ],
)
def test_a_bad_entry_is_explained(load, keys, message):
    with pytest.raises(UsageError, match=message):
        load(f'[[test]]\nname = "t"\n{keys}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[suite]\nversion = 2\nnew_key = 1\n[[test]]\nname = "t"', "version 2 is from a later release"),
        ('[suite]\n[[test]]\nname = "t"', "nothing to run"),
        ('[suite]\nruns = [[]]\n[[test]]\nname = "t"', r"suite.toml:2: \[suite\]: the key 'runs' belongs in a"),
        ('script = "train.py"\n[[test]]\nname = "t"', r"put it under \[suite\]"),
        ('[suite]\n[test]\nname = "t"', "suite.toml:2: .* double brackets"),
        ("[suite]", "no ..test.. entry"),
        ("[suite]\n\nngpu = = 2", "suite.toml:3: not valid TOML"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_explained(write, text, message):
    with pytest.raises(UsageError, match=message):
        load_tests([write(text)])


@pytest.mark.parametrize(
    "name",
    ["..", "../up", "/abs", "a\\b", "Results.JSON", "_references", ".lock", "-x", "a,b", "a\nb", "all", "é" * 101],
)
def test_a_name_cannot_leave_the_output_folder_or_collide(load, name):
    with pytest.raises(UsageError, match="name"):
        load(f"[[test]]\nname = {json.dumps(name)}")


def test_messages_never_quote_a_secret(load):
    with pytest.raises(UsageError) as caught:
        load('[[test]]\nname = "t"\nenv = { TOKEN = ["hunter2"] }')
    assert "env.TOKEN" in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: (
            text.replace('"größe"', '" größe "').replace("full", " Full").replace("--a 1", " --a\t1 ").encode()
        ),
    ],
    ids=["bom", "utf-16 and crlf", "utf-16 unmarked", "spaces and case"],
)
def test_a_suite_loads_the_same_however_it_was_saved(write, save):
    text = f'[suite]\n{SCRIPT}\n[[test]]\nname = "größe"\nmatrix_cover = "full"\nmatrix = {{ a = ["--a 1"] }}\n'
    path = write(text, "mein Ordner é/suite.toml")
    clean = load_tests([path])
    path.write_bytes(save(text))
    assert load_tests([path]) == clean
    assert clean[0].name == "größe-a_1"


def test_the_config_folder_is_the_local_one_else_the_packaged_one(write, tmp_path):
    assert {test.cwd for test in load_tests()} == {packaged_config_dir()}
    write("[training]\nsteps = 3", "train_configs/job.toml")
    with pytest.raises(UsageError, match=r"no TOML file here has a \[suite\] table"):
        load_tests()
    write('[suite]\nconfig = "job.toml"\n[[test]]\nname = "b"', "train_configs/b.toml")
    write('[suite]\nconfig = "debug_model.toml"\n[[test]]\nname = "a"', "train_configs/a.toml")
    configs = [test.program.config for test in load_tests()]
    assert configs == [packaged_config_dir() / "debug_model.toml", tmp_path / "train_configs/job.toml"]
    write('[Suite]\n[[Test]]\nname = "c"', "train_configs/c.toml")
    with pytest.raises(UsageError, match="did you mean 'suite'"):
        load_tests()


def test_only_two_placeholders_are_filled_in_and_only_once(load):
    entry = """[[test]]\nname = "t"\nngpu = 2\noverrides = ['{ngpu}x{output_dir} {other} {} $HOME *']"""
    [test] = load(entry, SCRIPT)
    args = fill_placeholders(test, test.runs[0], Path("/a b/{ngpu}"))
    assert args == ("2x/a b/{ngpu}", "{other}", "{}", "$HOME", "*")


def test_the_trainer_gets_its_config_first_and_its_folder_last(load):
    [test] = load('[[test]]\nname = "t"\nargs = ["--training.seed 1"]')
    assert list(trainer_args(test, ["--training.compile"], Path("/out"))) == [
        *("--job.config_file", str(test.program.config), "--training.seed", "1"),
        *("--training.compile", "--job.dump_folder", "/out"),
    ]


def test_every_key_is_described():
    for table in suite_json_schema()["$defs"].values():
        for key, described in table["properties"].items():
            assert "description" in described or "$ref" in json.dumps(described), key
