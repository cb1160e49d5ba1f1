"""A DDP loop with twelve steps an epoch. `STYLE` in the environment says how it parses options, saves and resumes."""

import argparse
import io
import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

style = set(os.environ["STYLE"].split())
save_every, source = 0, None
folder = Path(os.environ.get("FOLDER", "runs")) / ("" if "by_itself" in style else str(time.time_ns()))
if "globals" in style:
    save_every, init_from, folder = 1000, "scratch", folder.parent
    for argument in sys.argv[1:]:
        name, _, value = argument[2:].partition("=")
        globals()[name] = type(globals()[name])(value)
    source = folder / "last.pt" if init_from == "resume" else None
elif "by_itself" in style:
    save_every, source = 2, folder / "last.pt" if (folder / "last.pt").exists() and "ignores" not in style else None
elif "click" in style:
    import click

    @click.command()
    @click.option("--checkpoint-interval", default=1000)
    @click.option("--resume-from")
    def options(checkpoint_interval, resume_from):
        return checkpoint_interval, resume_from

    save_every, source = options(standalone_mode=False)
else:
    parser = argparse.ArgumentParser()
    parser.add_argument("--save-every", type=int, default=0 if "each_epoch" in style else 1000)
    parser.add_argument("--load" if "fine_tunes" in style else "--resume", dest="source")
    args = parser.parse_args()
    save_every, source = args.save_every, None if "ignores" in style else args.source

dist.init_process_group("gloo")
torch.manual_seed(0)
net, samples = nn.Linear(8, 1), torch.randn(48 * dist.get_world_size(), 8)
optimizer, first = torch.optim.AdamW(net.parameters()), 0
if source:
    saved = torch.load(Path(source) / "last.pt" if "takes_a_folder" in style else source)
    if "loses_weights" not in style:
        net.load_state_dict(saved["wieghts" if "crashes" in style else "weights"])
    if not style & {"fine_tunes", "loses_optimizer"}:
        optimizer.load_state_dict(saved["optimizer"])
    first = 0 if "fine_tunes" in style else saved["step"]
model, sampler = nn.parallel.DistributedDataParallel(net), DistributedSampler(samples)


def save(step):
    state = {"weights": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    folder.mkdir(parents=True, exist_ok=True)
    if "in_memory" in style:
        torch.save(state, buffer := io.BytesIO())
        (folder / "unfinished").write_bytes(buffer.getvalue())
    else:
        torch.save(state, folder / "unfinished")
    (folder / "unfinished").rename(folder / "last.pt")


for epoch in itertools.count(first // 12):
    sampler.set_epoch(epoch)
    for step, batch in enumerate(DataLoader(samples, 4, sampler=sampler), 12 * epoch + 1):
        if step <= first:
            continue
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        is_due = (save_every and step % save_every == 0) or ("each_epoch" in style and step % 12 == 0)
        if is_due and dist.get_rank() == 0:
            save(step)
