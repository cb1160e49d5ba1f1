"""A classifier under DistributedDataParallel. It knows nothing of the runner."""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = 8
GLOBAL_BATCH = 16


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
    parser.add_argument("--stop-after", type=int, default=STEPS)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    points = torch.randn(STEPS * GLOBAL_BATCH, 16)
    dataset = TensorDataset(points, points[:, :4].argmax(dim=1))
    sampler = DistributedSampler(dataset, seed=0)
    loader = DataLoader(dataset, batch_size=GLOBAL_BATCH // dist.get_world_size(), sampler=sampler)

    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=STEPS)

    done = 0
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        schedule.load_state_dict(saved["schedule"])
        done = saved["step"]

    for step, (inputs, labels) in islice(enumerate(loader, 1), done, args.stop_after):
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        done = step
        print(f"step {step}  loss {loss.item():.4f}")

    if args.checkpoint and dist.get_rank() == 0:
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"step": done, **{name: part.state_dict() for name, part in parts.items()}}, args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
