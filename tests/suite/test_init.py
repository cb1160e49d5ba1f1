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
    assert [len(test.runs) for test in select(load_tests([suite]), Criteria()).tests] == [1, 1, 2]


def test_init_overwrites_nothing(write, command):
    mine = write("# mine", "train_suite.toml")
    code, printed = command("init", "train.py")
    assert (code, mine.read_text()) == (2, "# mine")
    assert "exists already" in printed


def test_init_names_a_missing_script(write, command):
    assert command("init", "trian.py") == (2, "error: there is no script trian.py; did you mean 'train.py'?\n")
