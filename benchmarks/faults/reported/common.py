"""What the scripts share: the process group, the options and the loader."""

import argparse

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def start():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-3)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    return parser.parse_args()


def loader_for(args, *tensors):
    data = TensorDataset(*tensors)
    return DataLoader(data, args.batch_size, sampler=DistributedSampler(data), drop_last=True)
