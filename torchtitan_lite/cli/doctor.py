"""`titan-test doctor`."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchtitan_lite.cli.run import on_stop_signals
from torchtitan_lite.core.devices import DEVICE_CHOICES, DEVICE_HELP, Device
from torchtitan_lite.core.text import one_line, plural, printable
from torchtitan_lite.doctor import Row, machine, problem
from torchtitan_lite.doctor.jobs import job_rows, simulated_row, suite_text
from torchtitan_lite.launch.compile_cache import missing_compiler
from torchtitan_lite.launch.environment import has_gpu_driver
from torchtitan_lite.launch.simulated import device_library
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.runner.machine import allowed_gpus
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Criteria, load_tests, select
from torchtitan_lite.simulated_gpu.build import BuildError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=str.lower, choices=DEVICE_CHOICES, default="auto", help=DEVICE_HELP)
    add("--launcher", type=str.lower, choices=["warm", "torchrun"], default="warm", help="how to start the jobs")


def execute(args: argparse.Namespace) -> int:
    folder = Path(tempfile.mkdtemp(prefix="titan-test-doctor-"))
    problems = 0
    try:
        for row in _rows(args, folder):
            problems += row.status == "problem"
            print(printable(f"{row.status:<11}{row.subject:<17}{row.detail}"), flush=True)
            if row.fix:
                print(f"{'':<28}fix: {row.fix}", flush=True)
    finally:
        keeps_logs = problems and (folder / "out").exists()
        if not keeps_logs:
            shutil.rmtree(folder, ignore_errors=True)
    logs = f" The jobs' logs and reports are in {folder}." if keeps_logs else ""
    print(f"\n{plural(problems, 'problem')} found.{logs}" if problems else "\nNo problem found.")
    return 1 if problems else 0


def _rows(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    yield machine.installation_row()
    torch = machine.ask_torch()
    if isinstance(torch, Row):
        yield torch
        yield Row("jobs", "not tried", "they need torch")
        return
    yield machine.torch_row(torch)
    yield machine.gpu_row(torch, args.device, has_gpu_driver(), are_hidden=not allowed_gpus(1))
    yield from machine.space_rows(Path.cwd())
    yield machine.isolation_row(Path.cwd())

    no_compiler = missing_compiler()

    def run(out: str, device: Device, only: list[str] | None = None) -> RunResult:
        ranks = min(2, len(torch.gpus)) if device == "cuda" else 2
        (folder / "suite.toml").write_text(suite_text(ranks, can_compile=not no_compiler), encoding="utf-8")
        selection = select(load_tests([folder / "suite.toml"]), Criteria(ngpu=ranks), only=only)
        runner = Runner(RunOptions(folder / out, ranks, device, args.launcher))
        with on_stop_signals(runner.interrupt), runner:
            result = runner.run(selection)
        if runner.interrupted:
            raise KeyboardInterrupt
        return result

    if args.device != "simulated":
        yield from job_rows(run("out", "cuda" if torch.gpus and args.device != "cpu" else "cpu"), no_compiler)
    try:
        device_library(None, print)
    except BuildError as error:
        yield problem("simulated GPUs", one_line(str(error), 600), "install g++ 10 or later")
        return
    if args.device == "simulated":
        yield from job_rows(result := run("out", "simulated"), no_compiler)
    else:
        result = run("simulated", "simulated", only=["correct"])
    yield simulated_row(result)
