from typing import get_args

from torchtitan_lite.core.manifest import Expect, LintId
from torchtitan_lite.report.explanations import explanation, explanations
from torchtitan_lite.results.model import DiagnosisKind
from torchtitan_lite.suite.entries import _CHECK_NAMES

NAMES = {*_CHECK_NAMES, "dry_run", *get_args(LintId), *get_args(DiagnosisKind)}


def test_every_check_and_lint_is_explained():
    assert [name for name in (*NAMES, *Expect.model_fields, "feature:tp", "metric:x") if not explanation(name)] == []
    assert explanations().keys() == NAMES | {"feature:*", "metric:*"}


def test_a_key_of_expect_gets_the_section_of_its_check():
    assert explanation("max_recompiles") == explanation("budgets") != explanation("expectations")
    assert explanation("precision") == explanation("expectations") != explanation("checked_gradients")


def test_a_section_ends_at_the_next_heading():
    assert [name for name, text in explanations().items() if "\n#" in text] == []


def test_explain_prints_a_lint_or_a_check(command):
    code, text = command("explain", "lint:same_data")
    assert code == 0 and "DistributedSampler" in text and "repeated_data" not in text
    code, text = command("explain", "replay")
    assert code == 0 and "It proves" in text and "It cannot see" in text and "](" not in text
    assert "same_data" in command("explain")[1].splitlines()


def test_an_unknown_id_gets_a_suggestion(command):
    code, text = command("explain", "same_date")
    assert code == 2 and "there is no check or lint 'same_date'; did you mean 'same_data'" in text
