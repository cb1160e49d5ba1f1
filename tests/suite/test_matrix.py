from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.runner.selection import Criteria, select
from torchtitan_lite.suite.matrix import pairwise_rows

GRID = """
    [[test]]
    name = "grid"
    overrides = ["--training.steps 4"]
    {keys}
    [test.matrix]
    ngpu = [1, 2]
    ac = ["--activation_checkpoint.mode none", "--activation_checkpoint.mode=full"]
    tp = {{ off = "", on = "--training.tensor_parallel_degree 2" }}
    compile = ["", "--training.compile"]
"""


def pairs(rows):
    return {pair for row in rows for pair in combinations(enumerate(row), 2)}


def test_the_product_has_readable_names_and_lists_what_does_not_fit(load):
    tests = load(GRID.format(keys='matrix_exclude = [{ compile = "--training.compile" }, { ngpu = 1, ac = "full" }]'))
    selected = select(tests, Criteria(tests=["grid"])).tests
    assert [test.name for test in selected] == [
        "grid-ngpu_1-ac_none-tp_off-compile_off",
        "grid-ngpu_1-ac_none-tp_on-compile_off",
        "grid-ngpu_2-ac_none-tp_off-compile_off",
        "grid-ngpu_2-ac_none-tp_on-compile_off",
        "grid-ngpu_2-ac_full-tp_off-compile_off",
        "grid-ngpu_2-ac_full-tp_on-compile_off",
    ]
    assert [bool(test.skip) for test in selected] == [False, True, False, False, False, False]
    assert "tensor_parallel_degree 2" in selected[1].skip
    assert selected[-1].ngpu == 2
    assert " ".join(selected[-1].runs[0]) == (
        "--training.steps 4 --activation_checkpoint.mode=full --training.tensor_parallel_degree 2"
    )


def test_pairwise_covers_every_pair_that_can_run_with_tests_that_run(load):
    def runnable(keys):
        tests = select(load(GRID.format(keys=keys)), Criteria()).tests
        return [test.name.split("-")[1:] for test in tests if not test.skip], sum(bool(test.skip) for test in tests)

    (full, _), (cover, misfits) = runnable(""), runnable('matrix_cover = "pairwise"')
    assert pairs(cover) == pairs(full)
    assert len(cover) < len(full)
    assert misfits == 1


def test_a_label_follows_from_its_choice_and_names_the_option_only_to_tell_two_apart(load):
    tests = load('[[test]]\nname = "m"\nmatrix = { x = ["--tp 2", "--pp 2", "--pp 4", "lr=1e-3", "--data a/b"] }')
    assert [test.name for test in tests] == ["m-x_tp_2", "m-x_pp_2", "m-x_4", "m-x_1e-3", "m-x_a_b"]


def test_a_typo_in_a_matrix_is_an_error_and_no_misfit(load):
    with pytest.raises(UsageError, match="unknown option"):
        select(load('[[test]]\nname = "m"\nmatrix = { x = ["--training.stpes 2"] }'), Criteria())


def axes(count, size):
    return "\n".join(f"matrix.a{axis} = {[f'--a{axis} {n}' for n in range(size)]}" for axis in range(count))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("matrix = { a = [] }", "not empty"),
        ("matrix = { a = [1, 2] }", "takes override strings"),
        ('matrix = { ngpu = ["--x"] }', "takes numbers of ranks"),
        ("matrix = { ngpu = [0] }", "numbers of ranks"),
        ('matrix = { a = ["--x", "--x"] }', "two choices labelled 'x'"),
        ('matrix = { a = { "../up" = "" } }', "a name cannot hold '/'"),
        ('matrix = { a = [""], exclude = [{ a = "" }] }', "exclusions go in 'matrix_exclude'"),
        ('matrix = { ac = [""] }\nmatrix_exclude = [{ acc = "off" }]', "did you mean 'ac'"),
        ('matrix = { a = [""] }\nmatrix_exclude = [{ a = "on" }]', "its labels are off"),
        ('matrix = { a = [""] }\nmatrix_exclude = [{ a = "off" }]', "leaves no combination"),
        ('matrix_cover = "pairwise"', "need a 'matrix'"),
        (axes(20, 10), "100,000,000,000,000,000,000 combinations, over the limit"),
        (axes(20, 50) + '\nmatrix_cover = "pairwise"', "pairs of choices, over the limit"),
    ],
    ids=range(13),
)
def test_a_bad_matrix_is_explained(load, keys, message):
    with pytest.raises(UsageError, match=message):
        load(f'[[test]]\nname = "m"\n{keys}')


def test_pairwise_tames_a_product_that_is_over_the_limit(load):
    tests = load(f'[[test]]\nname = "m"\nmatrix_cover = "pairwise"\n{axes(13, 3)}', 'script = "train.py"')
    assert len(pairs(test.name.split("-")[1:] for test in tests)) == 78 * 9
    assert len(tests) <= 25


@st.composite
def constrained_matrices(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=3, max_size=5))
    cell = st.integers(0, len(sizes) - 1).flatmap(
        lambda axis: st.tuples(st.just(axis), st.integers(0, sizes[axis] - 1))
    )
    rules = st.lists(st.lists(cell, min_size=1, max_size=3).map(dict), max_size=4)
    return sizes, draw(rules), draw(rules)


@settings(derandomize=True, deadline=None, database=None)
@given(constrained_matrices())
def test_pairwise_misses_no_possible_pair_and_uses_no_excluded_row(matrix):
    sizes, exclusions, misfits = matrix

    def avoids(rules):
        return lambda row: not any(all(row[axis] == choice for axis, choice in rule.items()) for rule in rules)

    allowed = list(filter(avoids(exclusions), product(*map(range, sizes))))
    rows = pairwise_rows(sizes, exclusions, avoids(misfits))
    assert set(rows) <= set(allowed)
    assert pairs(rows) == pairs(allowed)
    assert pairs(filter(avoids(misfits), rows)) == pairs(filter(avoids(misfits), allowed))
