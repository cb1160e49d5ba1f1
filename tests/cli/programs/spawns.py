"""Starts one worker for each GPU, or with `three_workers` a fixed number."""

import torch
import torch.multiprocessing as mp
from train import on, train

if __name__ == "__main__":
    gpus = 3 if "three_workers" in on else torch.cuda.device_count()
    mp.start_processes(train, args=(gpus,), nprocs=gpus, start_method="fork")
