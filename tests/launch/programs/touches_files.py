"""Trains for two steps, after treating the files around it as its first argument says."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

habit, own = sys.argv[1], Path(sys.argv[2])
elsewhere = Path(os.environ["ELSEWHERE"])
rank = int(os.environ["RANK"])


def shell(command):
    subprocess.run(["sh", "-c", command], check=True)


def rotate():
    """Every test that does this must find the user's files, and then see only its own changes."""
    dist.init_process_group("gloo")
    assert (os.getuid(), Path("../beside.txt").read_text()) == (int(os.environ["USER_ID"]), "the user's")
    if "second" not in sys.argv:
        assert sorted(os.listdir("ckpt")) == ["best.pt", "step1.pt"] and not Path("last.pt").exists()
        assert Path("ckpt/best.pt").read_text().startswith("the user's") and len(os.listdir("data")) == 1500
        dist.barrier()
        if rank == 0:
            torch.save(torch.ones(2), "ckpt/best.pt")
            os.remove("ckpt/step1.pt")
            os.rename("old", "older")
            Path("data/7").write_text("changed")
        else:
            shell("echo changed > notes.txt; echo new > last.pt")
            with tempfile.NamedTemporaryFile("w", delete=False) as file:
                file.write("moved in")
            os.replace(file.name, "moved.txt")
            Path("team/plan.txt").write_text("changed")
            Path("team/deep/new.txt").write_text("new")
        dist.barrier()
    assert os.listdir("ckpt") == ["best.pt"] and torch.load("ckpt/best.pt").sum() == 2
    assert Path("older/sub/a.txt").read_text() == "the user's" and not Path("old").exists()
    texts = [
        Path(name).read_text().strip() for name in ("notes.txt", "last.pt", "moved.txt", "team/plan.txt", "data/7")
    ]
    assert texts == ["changed", "new", "moved in", "changed", "changed"]


def clear_outputs():
    shutil.rmtree("outputs")
    os.makedirs("outputs")
    shutil.rmtree(own, ignore_errors=True)
    own.mkdir(parents=True)
    (own / "model.txt").write_text("the job's")


def fail():
    assert not Path("progress.txt").exists(), "an earlier attempt shows"
    Path("progress.txt").write_text("the job's")
    raise RuntimeError("planted")


def use_caches():
    cache = Path.home() / ".cache"
    (cache / "hub.txt").write_text("changed")
    Path(os.environ["HF_HOME"]).mkdir(exist_ok=True)
    Path(os.environ["HF_HOME"], "model.txt").write_text("new")
    torch.ones(2).share_memory_()
    Path(os.devnull).write_text("nothing")
    shell(f"echo native > {own}/native.txt")


def create_elsewhere():
    (elsewhere / "run").mkdir()
    for text in ("first", "second"):
        (elsewhere / "run" / "log.txt").write_text(text)


def write_allowed():
    (elsewhere / "allowed" / "a.txt").write_text("changed")
    Path("draft.txt").write_text("changed")
    os.replace("draft.txt", elsewhere / "allowed" / "b.txt")
    with open("counter.txt", "a") as counter:
        counter.write(" and more")
    Path("exports").mkdir(exist_ok=True)
    Path("exports/model.txt").write_text("new")


def overwrite(_worker=0):
    (elsewhere / "data.txt").write_text("changed")


def use_volume():
    assert Path("volume/a.txt").read_text() == "the user's"
    Path("volume/a.txt").write_text("changed")
    shell("echo new > volume/b.txt; echo changed > notes.txt")


if __name__ == "__main__":
    {
        "rotate": rotate,
        "clear_outputs": clear_outputs,
        "fail": fail,
        "use_caches": use_caches,
        "create_elsewhere": create_elsewhere,
        "write_allowed": write_allowed,
        "use_volume": use_volume,
        "spawned": lambda: torch.multiprocessing.spawn(overwrite),
        "overwrite": overwrite,
        "save_over": lambda: torch.save(torch.ones(2), elsewhere / "data.txt"),
        "delete": lambda: shutil.rmtree(elsewhere / "folder"),
        "through_link": lambda: Path("link/data.txt").write_text("changed"),
        "subprocess": lambda: shell(f"echo changed > {elsewhere}/data.txt"),
    }[habit]()

    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(2):
        weight.square().sum().backward()
        if dist.is_initialized():
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
