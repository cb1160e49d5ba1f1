"""Each lint and each cause on a planted slip, and silence on the sound twins. All share one run."""

import re
from pathlib import Path
from typing import get_args

import pytest

from tests.checks.lints.test_one_run import CASES, LEAKS
from tests.helpers import ROOT, badly_worded, pointed_at, run_suite, said, titan_test
from torchtitan_lite.checks import REGISTRY
from torchtitan_lite.compare.comparer import compare
from torchtitan_lite.compare.tolerances import tolerances_for
from torchtitan_lite.core.manifest import LintId
from torchtitan_lite.core.records import SiteRecord
from torchtitan_lite.evidence.load import read_evidence

PROGRAMS = Path(__file__).parent / "programs"

# name: (ranks, switches, more keys)
SLIPS = {
    "one": (1, "", ""),
    "sound": (2, "scaler history to_empty validates_with_gradients", 'matches = "one"\nfail_on = "all"'),
    "sound_random": (2, "dropout noise augment workers", 'fail_on = "all"'),
    "sound_workers": (1, "own_generator workers seed_workers critic", 'fail_on = "all"'),
    "sound_frozen_statistics": (1, "batch_norm frozen_statistics", 'fail_on = "all"'),
    "same_data": (2, "same_data", ""),
    "same_data_fails": (2, "same_data no_set_epoch", 'fail_on = ["same_data"]\nignore = ["repeated_data"]'),
    "no_sampler": (2, "no_sampler", ""),
    "no_set_epoch": (2, "no_set_epoch", ""),
    "reseeded": (1, "no_sampler reseeded", ""),
    "same_masks": (2, "dropout same_seed", ""),
    "same_noise": (2, "noise same_seed", ""),
    "same_augmentation": (2, "augment workers same_seed", ""),
    "copied_generator": (1, "own_generator workers", ""),
    "detached": (1, "detached", ""),
    "pure_bf16": (1, "pure_bf16", ""),
    "idle_critic": (1, "critic idle_critic", ""),
    "left_in_eval": (1, "dropout left_in_eval", ""),
    "leak": (1, "history leak", ""),
    "tie_lost": (1, "to_empty tie_lost", ""),
    "saves_untrained": (1, "saves_untrained", ""),
    "saves_transposed": (1, "saves_transposed", ""),
    "saves_mask_rcnn": (1, "saves_untrained mask_rcnn", ""),
    "sound_other_files": (1, "saves_others", 'fail_on = "all"'),
    "scaled_clipping": (1, "scaler scaled_clipping", ""),
    "scaled_clipping_fused": (1, "scaler scaled_clipping fused", ""),
    "local_metric": (1, "local_metric", 'matches = "one"'),
    "named_metric": (1, "local_metric", 'matches = "one"\ntolerance = { sentiment_score = 1e-5 }'),
    "named_metrics": (1, "", 'matches = "one"\ntolerance = { sentiment_score = 1e-5, accuracy = 0.1 }'),
    "skips_a_batch": (2, "skips_a_batch", ""),
    "skips_an_update": (2, "skips_an_update", ""),
    "one_dropout": (1, "dropout", ""),
    "one_batch_norm": (1, "batch_norm", ""),
    "why_seed": (1, "seed_first", 'matches = "one"'),
    "why_buffer": (1, "to_empty buffer_lost", 'matches = "one"'),
    "why_settings": (1, "more_decay", 'matches = "one"'),
    "why_batch": (2, "batch_per_rank", 'matches = "one"'),
    "one_margin": (1, "margin", ""),
    "why_batch_with_one_loss": (2, "margin batch_per_rank", 'matches = "one_margin"'),
    "why_backward_with_one_loss": (2, "margin detached", 'matches = "one_margin"'),
    "why_same_data": (2, "same_data", 'matches = "one"'),
    "why_samples": (1, "other_order", 'matches = "one"'),
    "why_epoch": (1, "no_set_epoch", 'matches = "one"'),
    "why_dropout": (2, "dropout", 'matches = "one_dropout"'),
    "why_batch_norm": (2, "batch_norm", 'matches = "one_batch_norm"'),
    "why_limit": (1, "tight_clip", 'matches = "one"'),
    "why_backward": (1, "detached", 'matches = "one"'),
}
LAYOUTS = {
    "plain": (1, "plain", ""),
    "plain_clips": (1, "plain clips", ""),
    "sound_fsdp_tp": (4, "fsdp_tp saves_shards", 'matches = "plain"\nfail_on = "all"'),
    "sound_hand_tp": (2, "hand_tp", 'replicas = false\nfail_on = "all"'),
    "equal_shards": (2, "hand_tp equal_shards", 'reference = true\nignore = ["same_data"]'),
    "shards_like_copies": (2, "hand_tp equal_shards", "reference = true"),
    "same_data_fsdp_tp": (4, "fsdp_tp same_data", ""),
    "sound_flat": (2, "flat", 'matches = "plain"\nfail_on = "all"'),
    "same_data_flat": (2, "flat same_data", ""),
    "saves_one_shard": (2, "fsdp saves_one_shard", ""),
    "hidden_calls": (2, "plain compiled_function", 'fail_on = ["same_data"]\nexpect = { max_graph_breaks = 0 }'),
    "why_factor": (2, "plain summed", 'matches = "plain"'),
    "why_apart": (2, "plain seed_by_rank", 'matches = "plain"'),
    "why_local_norm": (2, "plain clips_first", 'matches = "plain_clips"'),
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    text = "".join(
        f'[[test]]\nname = "{name}"\nscript = "{PROGRAMS / script}"\nngpu = {ranks}\n'
        f'overrides = ["{{output_dir}} {switches}"]\n{keys}\n'
        for script, tests in [("slips.py", SLIPS), ("layouts.py", LAYOUTS)]
        for name, (ranks, switches, keys) in tests.items()
    )
    text += f'[[test]]\nname = "lost_draws"\nscript = "{PROGRAMS.parents[1] / "programs/preempted.py"}"\nngpu = 1\n'
    text += 'args = "{output_dir}"\nmax_steps = 6\nresume_at = [4]\nresume_args = "resume lose_random"\n'
    return run_suite(tmp_path_factory.mktemp("lints"), text)


FOUND = {
    "same_data": ("same_data", 1, "ranks 0 and 1 read the same samples in every step"),
    "same_data_fsdp_tp": ("same_data", 1, "ranks 0 and 2 read the same samples"),
    "same_data_flat": ("same_data", 1, "ranks 0 and 1 read the same samples"),
    "no_sampler": ("same_data", 2, "each in its own order"),
    "no_set_epoch": ("repeated_data", 5, "step 5 repeats step 1: DistributedSampler"),
    "reseeded": ("repeated_data", 3, "step 3 repeats step 1: RandomSampler"),
    "lost_draws": ("random_state", 5, "the random state of torch"),
    "same_masks": ("same_seed", 1, "dropout masks"),
    "same_noise": ("same_seed", 1, "for an input of the model"),
    "same_augmentation": ("same_seed", 1, "and rank 1's loader worker"),
    "copied_generator": ("same_seed", 1, "from dataset.rng"),
    "detached": ("not_learning", None, "mix.bias and mix.weight get no gradient"),
    "pure_bf16": ("not_learning", None, "norm.weight gets gradients and never changes"),
    "idle_critic": ("not_learning", None, "their optimizer never steps"),
    "left_in_eval": ("eval_mode", 5, "in eval mode in module `drop`"),
    "leak": ("memory_growth", 3, "MB a step"),
    "tie_lost": ("tie_lost", 1, "embed.weight and head.weight were tied"),
    "saves_untrained": ("saved_weights", 8, "still has its starting values"),
    "saves_mask_rcnn": ("saved_weights", 8, "in mask_rcnn.pt"),
    "saves_transposed": ("saved_weights", 8, "mix.weight has values that the model never had"),
    "saves_one_shard": ("saved_weights", 4, "0.weight has shape [8, 8], but the model's has [16, 8]"),
    "equal_shards": ("equal_shards", 1, "0.weight, 0.bias and 2.weight start with the same values"),
    "scaled_clipping": ("scaled_clipping", 1, "the loss scale, 1024"),
    "scaled_clipping_fused": ("scaled_clipping", 1, "the loss scale, 1024"),
    "local_metric": ("metric_differs", 4, "sentiment_score is"),
}
# name: (step, stage, whether the two tests were given different things, part of the reason)
CAUSES = {
    "why_seed": (1, "start", True, "it starts from other weights"),
    "why_apart": (1, "start", True, "the ranks began with different weights"),
    "why_buffer": (1, "start", True, "the buffer positions starts with other values"),
    "why_settings": (1, "settings", False, "weight_decay is 0.5 for embed.weight"),
    "why_batch": (1, "samples", True, "saw 32 samples a step, and the reference 16"),
    "why_batch_with_one_loss": (1, "samples", True, "saw 32 samples a step, and the reference 16"),
    "why_backward_with_one_loss": (1, "backward", False, "the loss agrees, which points at the backward pass"),
    "why_same_data": (1, "samples", True, "ranks 0 and 1 read the same samples"),
    "why_samples": (1, "samples", True, "it read other samples than the reference"),
    "why_epoch": (5, "samples", True, "how the next is shuffled"),
    "why_dropout": (1, "draws", True, "dropout (module `drop`) drew other random numbers"),
    "why_batch_norm": (1, "forward", True, "batch norm (module `norm`) averages over 8 samples, and over 16"),
    "why_backward": (1, "backward", False, "the loss agrees, which points at the backward pass"),
    "why_local_norm": (1, "reduction", False, "clip after the gradients are reduced"),
    "why_limit": (1, "clipping", False, "it clips to 0.25, and the reference to 0.5"),
    "why_factor": (1, "reduction", False, "every gradient is 2.00 times the reference"),
}


def evidence_of(folder):
    return read_evidence(folder.parent, folder.name)


def why_incomparable(evidence, reference):
    return compare(evidence, reference, tolerances_for(evidence, reference), "one").why_incomparable


@pytest.mark.parametrize("name", FOUND)
def test_a_slip_raises_its_lint_and_no_other(planted, name):
    test, (lint_id, step, text) = planted[name], FOUND[name]
    status = "failed" if lint_id in ("same_data", "eval_mode", "saved_weights", "scaled_clipping") else "passed"
    assert (test.status, [(lint.id, lint.step) for lint in test.lints]) == (status, [(lint_id, step)])
    assert text in test.lints[0].detail
    assert test.lints[0].detail in test.warnings


@pytest.mark.parametrize("name", [name for name in SLIPS | LAYOUTS if name.startswith(("sound", "one", "plain"))])
def test_a_sound_twin_is_quiet(planted, name):
    assert (planted[name].status, planted[name].warnings) == ("passed", [])


def test_every_lint_is_planted_checked_on_a_sound_twin_and_documented(planted):
    ids = [check.name.removeprefix("lint:") for check in REGISTRY if check.kind == "lint"]
    assert sorted(ids) == sorted(get_args(LintId))
    assert list(get_args(LintId)) == re.findall(r"^## `(\w+)`", (ROOT / "docs/lints.md").read_text(), re.M)
    elsewhere = {"random_state", "split_dependent", "equal_shards"}  # With resumes, one rank, and splits by hand.
    found = {lint_id for lint_id, _, _ in FOUND.values()} | {case[3] for case in CASES.values()}
    assert found - elsewhere == {None, *ids} - elsewhere
    in_every_test = set(ids) - {*LEAKS, "uninitialized_weights"} - elsewhere
    assert all(planted.check("sound", f"lint:{lint_id}").passed for lint_id in in_every_test)


def test_ranks_that_split_a_model_into_equal_shards_may_share_their_samples(planted):
    assert planted["shards_like_copies"].status == "passed", planted["shards_like_copies"].reason


def test_fail_on_fails_and_ignore_silences(planted):
    test = planted["same_data_fails"]
    assert (test.status, [lint.id for lint in test.lints]) == ("failed", ["same_data"])
    assert test.reason.startswith("same_data: data-parallel ranks 0 and 1")


def test_a_required_lint_without_evidence_is_not_checked(planted):
    check = planted.check("hidden_calls", "lint:same_data")
    assert check.passed is None and "compiled function" in check.detail
    assert planted["hidden_calls"].status == "inconclusive"


def test_a_metric_under_tolerance_must_match_and_must_exist(planted):
    test = planted["named_metric"]
    assert (test.status, test.divergence.step, test.divergence.quantity) == ("failed", 4, "sentiment_score")
    assert planted.check("named_metrics", "metric:sentiment_score").passed
    assert "tolerance names 'accuracy'" in planted["named_metrics"].reason


@pytest.mark.parametrize("name", CAUSES)
def test_a_difference_names_its_cause(planted, name):
    test, (step, stage, is_input, text) = planted[name], CAUSES[name]
    assert (test.status, test.divergence.step, test.divergence.stage) == ("failed", step, stage), test.reason
    assert text in said(test)
    cause = why_incomparable(evidence_of(planted.out / name), evidence_of(planted.out / test.comparisons[0].folder))
    assert bool(cause) == is_input


@pytest.mark.parametrize(("name", "evidence"), [("skips_a_batch", "2 batches"), ("skips_an_update", "2 model calls")])
def test_ranks_that_fall_out_of_step_name_the_first_skip(planted, name, evidence):
    assert planted[name].status == "failed"
    assert planted[name].reason == "rank 1 first skipped an update at step 3"
    assert f"rank 1 took {evidence} for that update" in said(planted[name])


def test_a_larger_batch_says_how_to_make_it_equal(planted):
    assert planted["why_batch"].findings[0].fix == "halve the batch size for each rank"


def test_an_error_is_shown_as_an_estimate_that_agrees_with_its_factor(planted):
    test = planted["why_factor"]
    assert "by about 100%" in said(test) and test.divergence.error == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("layout", ["sound_fsdp_tp", "sound_flat"])
def test_a_global_batch_has_one_fingerprint_under_every_layout(planted, layout):
    plain, split = (evidence_of(planted.out / name) for name in ("plain", layout))
    ours, theirs = (side.jobs[0].batches.batch(3).samples[0] for side in (split, plain))
    assert (ours.rows, ours.row_hash, ours.calls) == (8, theirs.row_hash, 4)
    assert why_incomparable(split, plain) is None


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ('fail_on = ["same_date"]', "unknown lint 'same_date'; did you mean 'same_data'"),
        ('ignore = "same_data"', 'should be a list of lints, or "all"'),
        ("tolerance = { gradients = 0.1 }", "did you mean 'gradient'?"),
    ],
)
def test_a_misspelled_lint_or_tolerance_is_refused(tmp_path, key, message):
    (tmp_path / "suite.toml").write_text(f'[[test]]\nname = "a"\nscript = "{PROGRAMS / "slips.py"}"\n{key}\n')
    process = titan_test("list", "--suite", tmp_path / "suite.toml")
    assert process.returncode == 2 and message in process.stderr


def test_no_finding_is_a_chain_of_clauses(planted):
    assert badly_worded(planted) == []


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("same_data", "enumerate(loader"),
        ("why_samples", "enumerate(loader"),
        ("left_in_eval", "= model(tokens"),
        ("scaled_clipping", "clip_grad_norm_("),
        ("why_limit", "clip_grad_norm_("),
        ("why_settings", "torch.optim.AdamW("),
        ("why_factor", ".backward()"),
        ("saves_one_shard", "torch.save("),
        ("lost_draws", "torch.load("),
    ],
)
def test_a_finding_points_at_the_scripts_line_and_says_what_to_do(planted, name, code):
    finding = planted[name].findings[0]
    assert code in pointed_at(finding) and finding.fix


def test_a_line_is_recorded_once_and_not_in_each_step(planted):
    sites = [record.site for record in evidence_of(planted.out / "one").jobs[0].ranks[0].all(SiteRecord)]
    assert sorted(site for site in sites if site != "save") == [
        "backward",
        "batch",
        "clipping",
        "forward",
        "optimizer",
        "update",
    ]
