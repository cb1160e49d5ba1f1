"""The plan's graph, without running it."""

from tests.runner.tiny_suite import HEAD, entry
from torchtitan_lite.runner.plan import plan_tests
from torchtitan_lite.runner.selection import Criteria, load_tests, select


def plan(folder, entries, *names):
    (folder / "suite.toml").write_text(HEAD + "".join(entries))
    selection = select(load_tests([folder / "suite.toml"]), Criteria(tests=names))
    return {test.name: test for test in plan_tests(selection, folder / "out", "cpu")}


def test_a_derived_reference_does_not_share_the_folder_of_a_test_of_its_name(tmp_path):
    entries = [entry("a-unbroken", "scale 2"), entry("a", "train", "resume_at = [1]", 'matches = "a-unbroken"')]
    references = plan(tmp_path, entries, "a")["a"].references
    assert references["matches"].folder != references["resume"].folder
    assert [references[check].definition.runs for check in ("matches", "resume")] == [(("scale", "2"),), (("train",),)]


def test_only_the_two_sides_of_a_resume_record_their_state(tmp_path):
    entries = [entry("one"), entry("same", "train", 'matches = "one"'), entry("resumed", "train", "resume_at = [1]")]
    tests = plan(tmp_path, entries)
    assert {name for name, test in tests.items() if test.record_state} == {"resumed", "resumed-unbroken"}
    assert {name for name, test in tests.items() if test.is_script_resume} == {"resumed"}
