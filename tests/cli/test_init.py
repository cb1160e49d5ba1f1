import re

import pytest

from torchtitan_lite.runner.selection import Criteria, load_tests, select


def test_init_writes_a_parity_suite_whose_commented_entries_work_too(write, command, tmp_path):
    script = write("", 'my "src"/über train.py')
    code, printed = command("init", script.relative_to(tmp_path), "--", "--steps", "3", "--title", "it's {ngpu}")
    assert code == 0
    assert "--suite 'über train_suite.toml'" in printed
    suite = tmp_path / "über train_suite.toml"
    [two] = select(load_tests([suite]), Criteria()).tests
    assert (two.ngpu, two.reference_args) == (2, ())
    assert (two.program.script, two.program.args) == (script, ("--steps", "3", "--title", "it's {ngpu}"))

    suite.write_text(re.sub(r"^# (?=\w+ = |[\[\] ])", "", suite.read_text(), flags=re.MULTILINE))
    assert [test.resume_at for test in select(load_tests([suite]), Criteria()).tests] == [(), (4,)]


def test_args_that_look_like_our_flags_reach_the_script_as_typed(write, command, tmp_path):
    args = ("--stall_timeout", "--ngpu", "8", "--override", "--", "-h")
    assert command("init", "train.py", "--ngpu", "3", "--", *args)[0] == 0
    assert [(test.ngpu, test.program.args) for test in load_tests([tmp_path / "train_suite.toml"])] == [(3, args)]


def test_init_preloads_the_installed_libraries_that_are_always_imported(write, command, tmp_path):
    write("import os, jinja2.sandbox\nimport train", "model.py")
    source = """
        import json, torch, absent, model
        from pydantic import BaseModel
        def later():
            import rich
            os.environ["A"] = "1"
        if False:
            import wrapt
        import filelock
        def main():
            import tomli
            main()
        if __name__ == "__main__":
            code = int(main())
        os.environ["B"] = "1"
        import psutil
    """
    write(source, "train.py")
    assert command("init", "train.py")[0] == 0
    preload = load_tests([tmp_path / "train_suite.toml"])[0].preload
    assert preload == ("jinja2.sandbox", "pydantic", "pydantic.BaseModel", "filelock", "tomli")


def test_init_overwrites_nothing(write, command):
    mine = write("# mine", "train_suite.toml")
    code, printed = command("init", "train.py")
    assert (code, mine.read_text()) == (2, "# mine")
    assert "exists already" in printed


def test_init_names_a_missing_script(write, command):
    assert command("init", "trian.py") == (2, "error: there is no script trian.py; did you mean 'train.py'?\n")


def test_set_gives_any_key_to_the_tests_that_it_fits(write, command, tmp_path):
    settings = [
        *("timeout=5", "timeout=60", "description=a = b", "tolerance.loss=1e-3", "tolerance={ lr = 0.5 }"),
        *("env.VERSION=3.10", 'env.QUOTED="a"', "fail_on=same_seed", "ngpu=3", "max_steps=5"),
        *("expect.shards=3", "overrides=--tp 3", "reference_args=--tp 1", "allow_unchecked=same_seed"),
    ]
    assert command("init", "train.py", *(f"--set={setting}" for setting in settings))[0] == 0
    [three] = load_tests([tmp_path / "train_suite.toml"])
    assert (three.timeout, three.description, three.max_steps, three.replay) == (60, "a = b", 5, 5)
    assert (three.tolerance.loss, three.tolerance.lr, three.fail_on) == (1e-3, 0.5, ("same_seed",))
    assert three.env == {"VERSION": "3.10", "QUOTED": "a"} and three.reference_args == ("--tp", "1")
    assert (three.ngpu, three.runs, three.expect.shards, three.expect.checked_gradients) == (
        3,
        (("--tp", "3"),),
        3,
        True,
    )
    assert three.allow_unchecked == (
        "replay",
        "matches",
        "lint:same_data",
        "lint:same_seed",
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("timeout", "takes KEY=VALUE"),
        ("timout=3", "did you mean 'timeout'"),
        ("timeout=soon", "'timeout' should be a number"),
        ("tolerance.los=1", "did you mean 'loss'"),
        ("writes=[data]", "not a valid TOML list"),
        ("hooks=absent.py:hook", "there is no file"),
        ("skip=later", "no test can run"),
    ],
)
def test_a_bad_setting_is_explained_and_no_suite_is_saved(write, command, tmp_path, setting, message):
    code, printed = command("try", "train.py", "--device", "cpu", "--write", "saved.toml", "--set", setting)
    assert code == 2 and message in printed
    assert not (tmp_path / "saved.toml").exists()
