import time


def slow_on_rank_1(info):
    time.sleep(1.0 if info.rank == 1 else 0)
