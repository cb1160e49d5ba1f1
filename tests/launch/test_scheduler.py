import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_lite.launch.scheduler import Scheduler, visible_gpus

POOL = ["3", "5", "GPU-a", "GPU-b"]


def filled(gpus, max_jobs, **jobs):
    scheduler = Scheduler(gpus, max_jobs)
    for key, (ranks, priority) in jobs.items():
        scheduler.add(key, ranks, priority)
    return scheduler


def test_small_jobs_run_side_by_side_and_fill_spare_gpus():
    scheduler = filled(POOL, 9, low=(2, 1), large=(4, 2), high=(2, 3))
    assert scheduler.take() == [("high", ("3", "5")), ("low", ("GPU-a", "GPU-b"))]
    scheduler.release("high")
    assert scheduler.take() == []
    scheduler.release("low")
    assert scheduler.take() == [("large", tuple(POOL))]


def test_on_the_cpu_only_the_number_of_jobs_limits():
    assert filled(None, 2, a=(8, 1), b=(8, 2), c=(8, 2)).take() == [("b", ()), ("c", ())]


def test_a_job_that_could_never_start_is_refused():
    with pytest.raises(ValueError, match="needs 5 GPUs"):
        filled(POOL, 1, huge=(5, 0))


@pytest.mark.parametrize("priority", [0, 9])
def test_a_large_job_starts_although_small_ones_keep_coming(priority):
    scheduler = filled(POOL, 9, first=(1, 9), large=(4, 5))
    running = [key for key, _ in scheduler.take()]
    for number in range(10):
        scheduler.add(number, 1, priority)
        running += [key for key, _ in scheduler.take()]
        if "large" in running:
            return
        scheduler.release(running.pop(0))
    pytest.fail("the large job starved")


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.integers(1, 8), st.integers(1, 6), st.randoms(use_true_random=False))
def test_every_job_runs_once_on_gpus_of_its_own(size, max_jobs, random):
    pool = [f"GPU-{index}" for index in range(size)]
    jobs = [(random.randint(1, size), random.randint(0, 3)) for _ in range(random.randint(1, 25))]
    scheduler, unborn = Scheduler(pool, max_jobs), list(range(len(jobs)))
    waiting, running, finished = set(), {}, []
    while unborn or waiting or running:
        if unborn and (not running or random.randint(0, 1)):
            waiting.add(key := unborn.pop())
            scheduler.add(key, *jobs[key])
        else:
            finished.append(key := random.choice(sorted(running)))
            del running[key]
            scheduler.release(key)
        for key, gpus in scheduler.take():
            waiting.remove(key)
            running[key] = gpus
            assert len(gpus) == jobs[key][0]
        busy = [gpu for gpus in running.values() for gpu in gpus]
        assert len(busy) == len(set(busy))
        assert set(busy) <= set(pool)
        assert len(running) <= max_jobs
        assert running or not waiting
        if len(running) < max_jobs and waiting:
            assert max(jobs[key][0] for key in waiting) > size - len(busy), "GPUs idle although every job would fit"
    assert sorted(finished) == list(range(len(jobs)))


@pytest.mark.parametrize(
    ("setting", "gpus"),
    [
        (None, ["0", "1", "2"]),
        ("7, 2,5,1", ["7", "2", "5"]),
        ("GPU-8932f937,MIG-1a2b", ["GPU-8932f937", "MIG-1a2b"]),
        ("1,01,2", ["1", "2"]),
        ("1,-1,2", ["1"]),
        ("", []),
    ],
)
def test_the_pool_stays_within_what_the_user_allows(setting, gpus):
    assert visible_gpus({} if setting is None else {"CUDA_VISIBLE_DEVICES": setting}, 3) == gpus


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 5), max_size=20), st.sampled_from([None, POOL]), st.integers(1, 4))
def test_jobs_of_one_size_start_by_priority_and_then_in_order(priorities, gpus, ranks):
    scheduler = filled(gpus, 3, **{f"job{number}": (ranks, priority) for number, priority in enumerate(priorities)})
    order = []
    while started := scheduler.take():
        for key, _ in started:
            order.append(int(key.removeprefix("job")))
            scheduler.release(key)
    assert order == sorted(range(len(priorities)), key=lambda number: -priorities[number])
