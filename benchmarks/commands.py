"""Every command on a small, a long and a deep job, against plain torchrun: `python -m benchmarks.commands [SIZE]`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# Layers and steps.
SIZES = {"small": (2, 8), "long": (2, 2000), "deep": (400, 8)}
COMMITS = 8
TORCHRUN = "torch.distributed.run"
SCRIPT = """
import argparse
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
args = parser.parse_args()
dist.init_process_group("gloo")
torch.manual_seed(0)


class Block(nn.Linear):
    def forward(self, inputs):
        return inputs + super().forward(inputs).tanh() / {layers}


model = nn.parallel.DistributedDataParallel(nn.Sequential(*(Block(32, 32) for _ in range({layers}))))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.01)
data = torch.utils.data.TensorDataset(torch.randn(16 * {steps}, 32))
sampler = torch.utils.data.DistributedSampler(data)
for (inputs,) in torch.utils.data.DataLoader(data, args.batch_size, sampler=sampler):
    nn.functional.mse_loss(model(inputs), inputs.roll(1, 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
print("last step done", flush=True)
dist.destroy_process_group()
"""
SUITE = '[[test]]\nname = "t"\nscript = "train.py"\nngpu = 2\nreference = true\n'


def seconds(folder: Path, module: str, words: str) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", module, *words.split()], cwd=folder, capture_output=True, text=True)
    # Under plain torchrun, a gloo thread often aborts a rank as it exits.
    if done.returncode and (module != TORCHRUN or done.stdout.count("last step done") < 2):
        raise SystemExit(f"{words} exited with {done.returncode}, so its time says nothing:\n{done.stdout[-3000:]}")
    return time.perf_counter() - began


def commit(folder: Path, script: str) -> None:
    (folder / "train.py").write_text(script)
    for words in ("init -q", "add train.py suite.toml", "-c user.name=benchmark -c user.email= commit -qm change"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)


def time_commands(folder: Path, layers: int, steps: int) -> Iterator[tuple[str, float]]:
    def ours(words: str) -> float:
        return seconds(folder, "torchtitan_lite", words)

    script, run = SCRIPT.format(layers=layers, steps=steps), "run outputs/new --suite suite.toml"
    (folder / "suite.toml").write_text(SUITE)
    commit(folder, script)
    yield "torchrun", seconds(folder, TORCHRUN, "--standalone --nproc_per_node 2 train.py")
    yield "`try`", ours(f"try train.py --steps {steps}")
    yield "`run`", ours("run outputs/old --suite suite.toml")
    yield "pytest", seconds(folder, "pytest", "suite.toml -p no:cacheprovider")
    (folder / "train.py").write_text(f"{script}# An edit.\n")
    yield "`run --against`", ours(f"{run} --against HEAD")
    yield "`run --against`, with the old side cached", ours(f"{run} --against HEAD")
    yield "`check`", ours("check outputs/old")
    yield "`report`", ours("report outputs/old")
    yield "`compare`", ours("compare outputs/old outputs/new")
    for number in range(COMMITS):
        commit(folder, f"{script.replace('0.01', '0.1' if number > 2 else '0.01')}# Commit {number}.\n")
    yield f"`bisect` over {COMMITS} commits", ours(f"bisect t --suite suite.toml --good HEAD~{COMMITS}")


def main() -> None:
    columns = {}
    for size in sys.argv[1:] or SIZES:
        with tempfile.TemporaryDirectory() as folder:
            columns[size] = dict(time_commands(Path(folder), *SIZES[size]))
    print(f"| Seconds, and their ratio to torchrun's | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for command in columns[size]:
        cells = (f"{times[command]:.1f} ({times[command] / times['torchrun']:.2f})" for times in columns.values())
        print(f"| {command} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
