"""Starts one worker for each GPU."""

import torch
import torch.multiprocessing as mp
from train import train

if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    mp.spawn(train, args=(gpus,), nprocs=gpus)
