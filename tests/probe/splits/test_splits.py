"""Models that are split by hand, and master weights: each layout matches one rank, and each fault is named."""

import re
from pathlib import Path

import pytest

from tests.helpers import run_suite, said

SCRIPT = Path(__file__).parent / "programs" / "train.py"
DIMS = '"*embedding.weight" = 0, "*.down.weight" = 1'
FUSED = f'shards = {{ {DIMS}, "*.up.*" = {{ dim = 0, fused = 2 }} }}'

# By the script's arguments: its ranks, and further keys.
SOUND = {
    "tensor fused contained": (2, ""),
    "tensor own_seed padded": (2, ""),
    "tensor own_seed fused declared": (2, FUSED),
    "tensor pipeline interleaved own_seed fused marked master": (4, ""),
    "tensor same_seed": (2, ""),
    "tensor flat_master": (4, ""),
    "pipeline sliced_master": (4, ""),
    "experts": (2, ""),
}
FAULTS = {
    "tensor wrong_offset": "first differs in module `embedding`",
    "tensor own_seed marked wrong_offset": "first differs in module `embedding`",
    "tensor wrong_shard": "the gradient of (embedding|layers)",
    "pipeline tie_not_reduced": r"embedding\.weight",
    "experts wrong_expert": r"first differs in module `layers\.0`",
    "master stale_embedding": r"the model's embedding\.weight on rank \d differs from the optimizer's copy",
    "sliced_master no_gather": r"each rank updates only its slice of \S+, so the ranks' copies differ",
    "seed_by_rank": "differs between ranks 0 and 1",
}
UNPROVED = {
    "tensor own_seed fused": r'(?s)only a guess.*"layers\.\*\.up\.weight" = \{ dim = 0, fused = 2 \}',
    "tensor own_seed padded padding_counts": r"pad embedding\.weight to 22 along dimension 0, one rank has 21",
}
WITHOUT_A_REFERENCE = {
    "tensor fused alone": ("passed", "12 parameters are equal after every step, and 13 are split by hand"),
    "pipeline interleaved marked alone": ("passed", "the copies of 1 parameter are equal"),
    "pipeline marked tie_not_reduced alone": ("failed", r"embedding\.weight differs between ranks 0 and 1"),
    "seed_by_rank alone": ("failed", "differs between ranks 0 and 1"),
}


def name(words):
    return words.replace(" ", "+")


def entry(words, ngpu=2, keys="", reference="true"):
    return f'[[test]]\nname = "{name(words)}"\noverrides = "{words}"\nngpu = {ngpu}\nreference = {reference}\n{keys}\n'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    entries = [entry(words, *keys) for words, keys in SOUND.items()] + list(map(entry, {**FAULTS, **UNPROVED}))
    entries += [entry(words, reference="false") for words in WITHOUT_A_REFERENCE]
    entries += [entry("tensor misspelled", keys='shards = { "*.fc1.weight" = 0 }', reference="false")]
    return run_suite(tmp_path_factory.mktemp("splits"), f'[suite]\nscript = "{SCRIPT}"\n' + "".join(entries))


@pytest.mark.parametrize("words", SOUND)
def test_a_sound_layout_matches_one_rank(run, words):
    test = run[name(words)]
    assert test.status == "passed", test.reason
    assert (
        run.check(test.name, "matches").passed
        and run.check(test.name, "replicas" if "_master" not in words else "master_weights").passed
    )
    assert [lint.id for lint in test.lints] == ["equal_shards"] * ("same_seed" in words)


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_fails_and_is_named(run, words):
    test = run[name(words)]
    assert test.status == "failed" and re.search(FAULTS[words], said(test)), test.reason


@pytest.mark.parametrize("words", UNPROVED)
def test_a_wrong_guess_is_inconclusive_and_says_what_to_do(run, words):
    test = run[name(words)]
    assert test.status == "inconclusive" and re.search(UNPROVED[words], said(test)), test.reason


@pytest.mark.parametrize("words", WITHOUT_A_REFERENCE)
def test_copies_are_told_from_shards_without_a_reference(run, words):
    status, says = WITHOUT_A_REFERENCE[words]
    detail = run.check(name(words), "replicas").detail
    assert run[name(words)].status == status and re.search(says, detail), detail


def test_a_glob_that_matches_nothing_fails(run):
    assert run["tensor+misspelled"].reason == "shards has '*.fc1.weight', which matches no parameter"
