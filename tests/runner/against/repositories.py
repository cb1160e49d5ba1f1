"""Git repositories for the tests of `--against` and `bisect`."""

import shutil
import subprocess
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
TINY = """
import torch
{imports}
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), {rate})
for _ in range(2):
    model(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TINY_SUITE = '[suite]\nscript = "train.py"\nngpu = 1\n[[test]]\nname = "tiny"\n'


def git(folder, *args):
    settings = ["user.name=Test", "user.email=test@example.com", "protocol.file.allow=always", "commit.gpgsign=false"]
    command = ["git", *(word for setting in settings for word in ("-c", setting)), *map(str, args)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(content, folder / name) if isinstance(content, Path) else (folder / name).write_text(content)


def commit(folder, files, message="Change"):
    """Creates the repository, on the branch main, if there is none."""
    write(folder, files)
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--", *files)
    git(folder, "commit", "--allow-empty", "--message", message)
    return git(folder, "rev-parse", "HEAD")


def tiny(rate="0.1", imports=""):
    return TINY.format(rate=rate, imports=imports)
