"""Pipeline schedules from files."""

import re
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.trainer.schedule_csv import read_schedule

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
CLEAN = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1I1,1W1\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("schedules"), count()

    def read(data):
        (path := folder / f"{next(numbers)} plän.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_schedule(path)

    return read


def test_a_schedule_gives_its_stages_and_microbatches(read):
    schedule = read(CLEAN)
    assert (schedule.stage_ranks, schedule.microbatches, schedule.splits_backward) == ((0, 1), 2, True)
    assert list(map(str, schedule.rows[0])) == ["0F0", "0F1", "0B0", "0B1"]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , ").replace("\n", ",,\n\n,,,\n"),
        CLEAN.lower(),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_schedule(read, data):
    assert read(data) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("0F0,0B0\n1F0,1X0", ".csv:2: '1X0' is not an action"),
        ("0F0,0F0,0B0", ".csv:1: 0F0 appears twice"),
        ("0F0,0B0\n1F0", ".csv:2: stage 1 needs F and B"),
        ("0F0,0B0\n2F0,2B0", "no rank runs stage 1"),
        ("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", "deadlock: rank 0 waits at 0B0 for 1B0; rank 1 waits at 1F1 for 0F1"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_place(read, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(text)


def read_or_refuse(read, data):
    try:
        schedule = read(data)
    except UsageError as error:
        assert "plän.csv" in str(error)
    else:
        for row in schedule.rows:
            assert all(action._replace(kind="F") in row[: position + 1] for position, action in enumerate(row))


@seeded
@given(st.integers(0, len(CLEAN)), st.integers(0, 8), st.binary(max_size=4) | st.text("019FBIW,;\n").map(str.encode))
def test_any_damage_gives_a_schedule_or_a_clear_error(read, start, length, patch):
    read_or_refuse(read, CLEAN.encode()[:start] + patch + CLEAN.encode()[start + length :])


@seeded
@given(st.tuples(*(st.permutations(row.split(",")) for row in CLEAN.split())))
def test_any_order_gives_a_schedule_that_can_run_or_a_clear_error(read, rows):
    read_or_refuse(read, "\n".join(map(",".join, rows)))
