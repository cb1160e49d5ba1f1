from types import SimpleNamespace

from torchtitan_lite.checks import base
from torchtitan_lite.core.errors import MissingEvidence


def test_a_failure_outlives_evidence_that_is_missing_later(monkeypatch):
    monkeypatch.setattr(base, "REGISTRY", [])

    def slip(_evidence):
        yield base.found("wrong in job 1", None, 1)
        raise MissingEvidence("job 2 wrote no record")

    base.check()(slip)
    base.lint(reports_all=True)(slip)
    manifest = SimpleNamespace(allow_unchecked=[], fail_on=[])
    evidence = SimpleNamespace(why_unknown=None, manifest=manifest, training=SimpleNamespace(steps=[1]))
    assert [[result.passed for result in check.run(evidence)] for check in base.REGISTRY] == [[False, None]] * 2
