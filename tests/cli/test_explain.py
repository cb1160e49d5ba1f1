from typing import get_args

from torchtitan_lite.core.manifest import LintId
from torchtitan_lite.report.explanations import explanation
from torchtitan_lite.suite.entries import _CHECK_NAMES


def test_every_check_and_lint_is_explained():
    assert [
        name for name in (*_CHECK_NAMES, *get_args(LintId), "feature:tp", "metric:x") if not explanation(name)
    ] == []


def test_explain_prints_a_lint_or_a_check(command):
    code, text = command("explain", "lint:same_data")
    assert code == 0 and "DistributedSampler" in text and "repeated_data" not in text
    code, text = command("explain", "replay")
    assert code == 0 and "It proves" in text and "It cannot see" in text and "](" not in text
    assert "same_data" in command("explain")[1].splitlines()


def test_an_unknown_id_gets_a_suggestion(command):
    code, text = command("explain", "same_date")
    assert code == 2 and "there is no check or lint 'same_date'; did you mean 'same_data'" in text
