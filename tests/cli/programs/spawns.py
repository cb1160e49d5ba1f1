"""Starts one worker for each GPU, or with `three_workers` a fixed number."""

import torch
import torch.multiprocessing as mp
from train import on, train

if __name__ == "__main__":
    if "three_workers" in on:
        mp.start_processes(train, args=(3,), nprocs=3, start_method="fork")
    else:
        gpus = torch.cuda.device_count()
        mp.spawn(train, args=(gpus,), nprocs=gpus)
