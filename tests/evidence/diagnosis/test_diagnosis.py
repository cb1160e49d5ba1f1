"""Each planted fault gets its own verdict, and a healthy job that looks suspicious gets none."""

import pytest

from tests.helpers import run_suite, said
from tests.launch.faults import FAULTS, PROGRAMS, STALL_SECONDS, entry, fault_entry

UNDER_TORCHRUN = ("sleep", "segfault", "size")
SLOW_BUT_HEALTHY = ("quiet", "long_compile", "long_checkpoint", "long_evaluation", "starved")


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    limits = {"ngpu": 2, "stall_timeout": STALL_SECONDS}
    entries = [
        *(entry(habit, "habits.py", habit, "{output_dir}/slice", **limits) for habit in SLOW_BUT_HEALTHY),
        entry("endless", "habits.py", "endless", ngpu=1, timeout=20),
        entry("compile_past_deadline", "habits.py", "long_compile", ngpu=1, timeout=15),
        *map(fault_entry, FAULTS),
        entry("in_rank_0", "faulty.py", "sleep", 0, stall_timeout=STALL_SECONDS),
        entry("size_of_two", "faulty.py", "size", ngpu=2),
        entry("missing_of_two", "faulty.py", "missing", ngpu=2),
        entry("cuda_memory", "habits.py", "cuda_memory", ngpu=1),
    ]
    return run_suite(tmp_path_factory.mktemp("warm"), "".join(entries), "--launcher", "warm", "--jobs", 14)


@pytest.fixture(scope="module")
def torchrun(tmp_path_factory):
    # Each rank imports torch here, and three are enough to outvote the faulty one.
    suite = "".join(fault_entry(fault, ngpu=3) for fault in UNDER_TORCHRUN)
    return run_suite(tmp_path_factory.mktemp("torchrun"), suite, "--launcher", "torchrun", "--jobs", 2)


@pytest.mark.parametrize(
    ("launcher", "fault"), [*(("warm", fault) for fault in FAULTS), *(("torchrun", fault) for fault in UNDER_TORCHRUN)]
)
def test_a_fault_names_its_ranks(request, launcher, fault):
    run = request.getfixturevalue(launcher)
    test, expected = run[fault], FAULTS[fault]
    assert expected.text in said(test)
    assert (test.status, test.diagnosis.kind, test.culprit_ranks) == expected[:3]
    assert (test.jobs[0].launcher, test.warnings, run.process.returncode) == (launcher, [], 1)


def test_the_blame_follows_the_fault(warm):
    assert warm["in_rank_0"].culprit_ranks == [0]
    assert "ranks 1, 2 and 3 wait in all_reduce #5" in said(warm["in_rank_0"])


def test_a_size_mismatch_of_two_ranks_names_both(warm):
    assert warm["size_of_two"].culprit_ranks == [0, 1]
    assert "aborted by gloo::EnforceNotMet: op.preamble.length <= op.nbytes" in said(warm["size_of_two"])
    assert warm["size_of_two"].reason == "the ranks gave all_reduce tensors of different sizes or dtypes"


def test_of_two_ranks_the_one_whose_count_changed_is_blamed(warm):
    assert warm["missing_of_two"].culprit_ranks == [1]


def test_a_hang_shows_the_line_the_stacks_and_the_last_collectives(warm):
    diagnosis = warm["sleep"].diagnosis
    line = (PROGRAMS / "faulty.py").read_text().splitlines().index('    if planted("sleep"):') + 2
    assert diagnosis.summary.endswith(f"it is stuck in faulty.py:{line}")
    place = warm["sleep"].findings[0].place
    assert (place.path, place.line) == (str(PROGRAMS / "faulty.py"), line)
    assert [group.ranks for group in diagnosis.stacks] == [[1], [0, 2, 3]]
    assert diagnosis.stacks[0].frames[-1].endswith(f"faulty.py:{line} in misbehave")
    last = {call.rank: (call.sequence, call.finished) for call in diagnosis.collectives}
    assert last == {0: (5, False), 1: (4, True), 2: (5, False), 3: (5, False)}


@pytest.mark.parametrize(("fault", "phase"), [("start_up", "start-up"), ("sleep", "steps"), ("teardown", "teardown")])
def test_a_hang_names_its_phase(warm, fault, phase):
    assert warm[fault].diagnosis.phase == phase


def test_a_crash_shows_its_first_cause_once_and_no_victim(warm):
    diagnosis = warm["raise"].diagnosis
    assert diagnosis.first_error.count("ValueError: the batch is empty") == 1
    assert "Connection" not in diagnosis.first_error + diagnosis.summary
    assert "torchtitan_lite" not in diagnosis.first_error


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_the_collective_that_a_crash_interrupted_is_not_finished(warm, fault):
    last = {call.rank: (call.sequence, call.finished) for call in warm[fault].diagnosis.collectives}
    assert [last[rank] for rank in (0, 2, 3)] == [(5, False)] * 3


def test_cudas_out_of_memory_error_is_named_as_such(warm):
    assert warm["cuda_memory"].diagnosis.kind == "out_of_memory"


@pytest.mark.parametrize("habit", SLOW_BUT_HEALTHY)
def test_a_slow_and_silent_job_is_left_alone(warm, habit):
    assert warm[habit].status == "passed", warm[habit].reason
    assert warm[habit].seconds > 2 * STALL_SECONDS


@pytest.mark.parametrize(("name", "text"), [("endless", "after step"), ("compile_past_deadline", "in compile")])
def test_the_deadline_ends_a_job_that_is_still_running(warm, name, text):
    assert (warm[name].status, warm[name].culprit_ranks) == ("timeout", [])
    assert warm[name].diagnosis.kind == "deadline"
    assert text in warm[name].reason
