"""Any input gives tests or a clear error, never a traceback."""

import sys
from contextlib import suppress

import pytest
import tomli
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.runner.selection import Criteria, load_tests, select
from torchtitan_lite.suite.entries import Entry
from torchtitan_lite.suite.toml_suite import override_strings, toml_value

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=250)

SAMPLE = b"""[suite]
config = "debug_model.toml"
env = { A = "1" }
[[test]]
name = "a"
resume_at = [2]
[[test]]
name = "b"
matches = "a"
matrix = { ngpu = [1, 2], tp = ["", "--training.tensor_parallel_degree 2"] }
expect = { steps = 10 }
"""
LIKELY = ["a", "", "~", "x" * 300, "train.py", "train.py:f", "json:dumps", "ngpu", "steps", "--steps 1e999", "--a '"]
texts = st.sampled_from(LIKELY) | st.text(max_size=8)
values = st.recursive(
    texts | st.integers(-1, 5) | st.integers() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
tables = st.dictionaries(st.sampled_from(list(Entry.model_fields)), values, max_size=2)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any")
    (folder / "train.py").touch()
    return folder / "suite.toml"


def load_or_refuse(suite, data):
    suite.write_bytes(data)
    try:
        tests = load_tests([suite])
        select(tests, Criteria(shard=(1, 2)))
    except UsageError as error:
        assert str(error).startswith(str(suite))
    else:
        assert all((suite.parent / test.name).resolve().parent == suite.parent.resolve() for test in tests)


@seeded
@given(st.sampled_from([{"script": "train.py"}, {"config": "debug_model.toml"}]), tables)
def test_any_value_under_any_key(suite, program, table):
    load_or_refuse(suite, f"suite = {toml_value(program)}\ntest = {toml_value([{'name': 't'} | table])}".encode())


@seeded
@given(st.integers(0, len(SAMPLE)), st.integers(0, 12), st.binary(max_size=3) | texts.map(str.encode))
def test_any_damage_to_a_good_file(suite, start, length, patch):
    load_or_refuse(suite, SAMPLE[:start] + patch + SAMPLE[start + length :])


@seeded
@given(st.text(" \t\\'\"#-=ab$"))
def test_any_override_string(text):
    with suppress(UsageError):
        words = split_args([text])
        assert split_args(override_strings(words)) == words


@seeded
@given(values)
def test_what_we_write_as_toml_reads_back(value):
    assert tomli.loads(f"key = {toml_value(value)}")["key"] == value


def test_work_grows_in_proportion_to_the_number_of_tests(write):
    def calls_for(count):
        entries = (f'[[test]]\nname = "t{n}"\nmatches = "t0"\noverrides = ["--seed {n}"]\n' for n in range(1, count))
        suite = write('[suite]\nscript = "train.py"\n[[test]]\nname = "t0"\n' + "".join(entries))
        calls = 0

        def count_call(*_):
            nonlocal calls
            calls += 1

        sys.setprofile(count_call)
        try:
            selection = select(load_tests([suite]), Criteria(tests=["t*"], shard=(1, 1)))
        finally:
            sys.setprofile(None)
        assert len(selection.tests) == count
        return calls

    calls_for(1)
    assert calls_for(2000) < 10.5 * calls_for(200)
