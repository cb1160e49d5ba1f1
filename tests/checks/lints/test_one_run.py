"""Faults that one rank has too: leaks, and slips in the loss, the loop and the state. Each has a sound twin."""

from pathlib import Path

import pytest

from tests.helpers import run_suite

PROGRAMS = Path(__file__).parent / "programs"
LEAKS = ("future_leak", "document_leak", "padding_leak", "sample_leak")

# switches: (ranks, whether it is perturbed, the status, the lint, part of its text). Without a lint it is sound.
LANGUAGE = {
    "packed padded to_empty two_ahead_too bfloat16": (1, True, "passed", None, ""),
    "experts frozen_embedding own_clipping": (1, True, "passed", None, ""),
    "fsdp packed": (2, True, "passed", None, ""),
    "mask_off_by_one fsdp": (2, True, "failed", "future_leak", "first in module `blocks.0.attention`"),
    "bidirectional compiled frozen_embedding": (1, True, "failed", "future_leak", "`blocks.0.attention`"),
    "counting": (1, True, "passed", None, ""),
    "chunked": (1, True, "passed", None, ""),
    "chunked bidirectional": (1, True, "passed", "future_leak", "`blocks.0.attention`"),
    "chunked shifted_labels bidirectional": (1, True, "failed", "future_leak", "`blocks.0.attention`"),
    "heads_not_transposed": (1, True, "failed", "future_leak", "`blocks.0.attention`"),
    "packed no_document_mask": (1, True, "failed", "document_leak", "first in module `blocks.0.attention`"),
    "padded no_padding_mask": (1, True, "failed", "padding_leak", "first in module `blocks.0.attention`"),
    "padded padding_in_loss": (1, True, "passed", "padding_leak", "padded positions count in the loss"),
    "experts softmax_over_tokens": (1, True, "failed", "sample_leak", "first in module `blocks.0.mlp`"),
    "to_empty buffer_left_empty": (1, True, "failed", "uninitialized_weights", "gain were never loaded"),
    "unshifted": (1, True, "failed", "wrong_targets", "its own input token"),
    "unshifted bidirectional": (1, True, "passed", "wrong_targets", "its own input token"),
    "shifted_twice": (1, False, "failed", "wrong_targets", "shifted twice"),
    "probabilities": (1, False, "failed", "double_softmax", "from a softmax go into cross_entropy"),
}
REGRESSION = {
    "batch_norm pooler drops_gradient by_hand loads": (1, True, "passed", None, ""),
    "time_first ranking adversarial": (1, True, "passed", None, ""),
    "teacher scaler epochs": (2, False, "passed", None, ""),
    "engine scaler unscales_by_hand with_replacement": (2, False, "passed", None, ""),
    "fsdp": (2, False, "passed", None, ""),
    "stream": (1, False, "passed", None, ""),
    "several_datasets holds_average": (1, False, "passed", None, ""),
    "epochs in_order": (1, False, "passed", None, ""),
    "wrong_view": (1, True, "passed", "sample_leak", "in module `Encoder`"),
    "broadcast": (1, False, "failed", "broadcast_loss", "shape [4, 1] to [4, 4]"),
    "broadcast by_hand": (1, False, "passed", "broadcast_loss", "shape [4, 1] to [4, 4]"),
    "clears_each_pass": (2, False, "failed", "discarded_gradients", "only the last of its 2 backward passes"),
    "clears_each_pass fsdp": (2, False, "failed", "discarded_gradients", "only the last"),
    "engine resets_buffer": (1, False, "failed", "discarded_gradients", "only the last"),
    "forgets_to_clear fsdp": (2, False, "failed", "stale_gradients", "step 6 adds"),
    "scaler never_unscales": (1, False, "failed", "scaled_update", "the loss scale, 65536"),
    "short_schedule": (1, False, "failed", "negative_rate", "negative at step 6"),
    "loads keys_not_renamed": (1, False, "failed", "unloaded_weights", "such as module.first.weight"),
    "teacher only_rank_0_updates": (2, False, "failed", "unshared_state", "`teacher` differ"),
    "teacher local_center": (2, False, "passed", "unshared_state", "criterion.center differs"),
    "teacher teacher_never_moves": (1, False, "passed", "frozen_average", "teacher is a copy"),
    "stream unsplit": (1, False, "failed", "duplicate_samples", "loader workers 0 and 1"),
    "overlapping": (2, False, "failed", "duplicate_samples", "ranks 0 and 1 read the same"),
    "epochs one_order": (1, False, "passed", "repeated_data", "step 7 repeats step 1"),
}
CASES = {("language", key): case for key, case in LANGUAGE.items()}
CASES |= {("regression", key): case for key, case in REGRESSION.items()}


def name_of(program, switches):
    return "-".join([program, *switches.split()])


def entry(name, program, switches, ranks, is_perturbed, keys=""):
    keys += 'replay = 1\nallow_unchecked = ["replay"]\n' if is_perturbed else ""
    return (
        f'[[test]]\nname = "{name}"\nscript = "{PROGRAMS / program}.py"\nngpu = {ranks}\n'
        f'overrides = ["{switches}"]\n{keys}'
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    text = "".join(entry(name_of(*key), *key, *case[:2]) for key, case in CASES.items())
    text += entry("accepted", "regression", "short_schedule", 1, False, 'ignore = ["negative_rate"]\n')
    text += entry("warm_up", "regression", "long_warm_up", 1, False)
    text += entry("named", "language", "bfloat16", 1, False, 'fail_on = ["future_leak", "document_leak"]\n')
    return run_suite(tmp_path_factory.mktemp("one_run"), text)


@pytest.mark.parametrize("key", CASES, ids=lambda key: name_of(*key))
def test_a_fault_raises_its_lint_and_its_twin_is_quiet(run, key):
    test, (_, _, status, lint_id, text) = run[name_of(*key)], CASES[key]
    lints = {lint.id: lint.detail for lint in test.lints}
    assert test.status == status, (test.reason, lints)
    if lint_id is None:
        assert lints == {}
    else:
        assert text in lints.pop(lint_id)
        # Attention over the whole batch also reaches later tokens.
        assert list(lints) == (["future_leak"] if "softmax_over_tokens" in key[1] else [])


def test_each_rule_is_checked_only_where_the_batch_shows_that_it_applies(run):
    def checked(program, switches):
        checks = run[name_of(program, switches)].checks
        return [rule for rule in LEAKS if any(check.name == f"lint:{rule}" and check.passed for check in checks)]

    assert checked("language", "packed padded to_empty two_ahead_too bfloat16") == list(LEAKS)
    assert checked("language", "experts frozen_embedding own_clipping") == ["future_leak", "sample_leak"]
    assert checked("regression", "batch_norm pooler drops_gradient by_hand loads") == ["sample_leak"]


def test_fail_on_asks_for_the_experiment_and_for_its_evidence(run):
    assert run.check("named", "lint:future_leak").passed
    assert run["named"].status == "inconclusive" and run["named"].findings[0].check == "lint:document_leak"


def test_ignore_accepts_a_lint_that_fails(run):
    assert (run["accepted"].status, run["accepted"].lints) == ("passed", [])


def test_a_rate_of_zero_in_every_step_is_inconclusive(run):
    assert run["warm_up"].status == "inconclusive" and "shorten the warm-up" in run["warm_up"].findings[0].fix
