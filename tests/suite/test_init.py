import re

from torchtitan_lite.runner.selection import Criteria, load_tests, select


def test_init_writes_a_parity_suite_whose_commented_entries_work_too(write, command, tmp_path):
    script = write("", 'my "src"/über train.py')
    code, printed = command("init", script.relative_to(tmp_path), "--", "--steps", "3", "--title", "it's {ngpu}")
    assert code == 0
    assert "--suite 'über train_suite.toml'" in printed
    suite = tmp_path / "über train_suite.toml"
    one, two = select(load_tests([suite]), Criteria()).tests
    assert (one.ngpu, two.ngpu, two.matches) == (1, 2, one.name)
    assert (two.program.script, two.program.args) == (script, ("--steps", "3", "--title", "it's {ngpu}"))

    suite.write_text(re.sub(r"^# (?=\w+ = |[\[\] ])", "", suite.read_text(), flags=re.MULTILINE))
    assert [test.resume_at for test in select(load_tests([suite]), Criteria()).tests] == [(), (), (4,)]


def test_args_that_look_like_our_flags_reach_the_script_as_typed(write, command, tmp_path):
    args = ("--stall_timeout", "--ngpu", "8", "--override", "--", "-h")
    assert command("init", "train.py", "--ngpu", "3", "--", *args)[0] == 0
    assert [(test.ngpu, test.program.args) for test in load_tests([tmp_path / "train_suite.toml"])] == [
        (1, args),
        (3, args),
    ]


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
        os.environ["B"] = "1"
        import psutil
    """
    write(source, "train.py")
    assert command("init", "train.py")[0] == 0
    preload = load_tests([tmp_path / "train_suite.toml"])[0].preload
    assert preload == ("jinja2.sandbox", "pydantic", "pydantic.BaseModel", "filelock")


def test_init_overwrites_nothing(write, command):
    mine = write("# mine", "train_suite.toml")
    code, printed = command("init", "train.py")
    assert (code, mine.read_text()) == (2, "# mine")
    assert "exists already" in printed


def test_init_names_a_missing_script(write, command):
    assert command("init", "trian.py") == (2, "error: there is no script trian.py; did you mean 'train.py'?\n")
