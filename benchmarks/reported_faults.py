"""Runs ten faults from public reports, and prints what catches each: `python -m benchmarks.reported_faults [OUT]`.

Each fault is in the program itself, so its one-rank reference has it too, as a user's would.
"""

import subprocess
import sys
from pathlib import Path

from torchtitan_lite.results.model import TestResult
from torchtitan_lite.results.storage import load_results

PROGRAM = Path(__file__).parent / "faults" / "reported.py"
# fault: (description, the report on GitHub)
REPORTS = {
    "wrapper_bypassed": ("The forward pass bypasses DDP's wrapper", "jingyaogong/minimind/pull/854"),
    "mean_of_means": ("A mean of the ranks' means over unequal token counts", "meta-pytorch/torchtune/pull/1875"),
    "gather_without_gradient": ("A contrastive loss over a gather with no gradient", "JohnGiorgi/DeCLUTR/pull/212"),
    "tie_lost": ("`to_empty()` unties the embedding", "verl-project/verl/pull/7835"),
    "clipped_before_unscaling": ("Clipping before unscaling", "Lightning-AI/pytorch-lightning/issues/9599"),
    "reentrant_checkpoint": (
        "Reentrant recomputation after frozen layers",
        "huggingface/transformers/issues/26221",
    ),
    "left_in_eval": ("Eval mode from a validation to the epoch's end", "fartashf/vsepp/issues/4"),
    "workers_share_a_generator": ("Loader workers share the dataset's generator", "wolny/pytorch-3dunet/issues/32"),
    "workers_repeat_a_stream": ("Every loader worker yields the whole stream", "huggingface/datasets/issues/3423"),
    "labels_shifted_twice": ("Labels shifted twice", "huggingface/transformers/issues/47394"),
}
# Dropout and random augmentation differ between layouts even in a sound program, so these get no reference.
RANDOM = ("left_in_eval", "workers_share_a_generator")


def suite_text() -> str:
    text = f"[suite]\nscript = '{PROGRAM}'\n"
    for fault in ["sound", *REPORTS]:
        keys = f"overrides = ['{fault}']\n"
        if fault not in RANDOM:
            text += f"[[test]]\nname = '{fault}-one'\nngpu = 1\n{keys}"
            keys += f"matches = '{fault}-one'\n"
        text += f"[[test]]\nname = '{fault}'\nngpu = 2\nreplay = true\n{keys}"
    return text


def findings(result: TestResult) -> tuple[str, str]:
    checks = ", ".join(f"`{check.name}`" for check in result.checks if check.passed is False)
    step = f"step {result.divergence.step}: " if result.divergence else ""
    return step + checks, ", ".join(dict.fromkeys(f"`{lint.id}`" for lint in result.lints))


def main(out: Path) -> int:
    out.mkdir(parents=True, exist_ok=True)
    (out / "reported.toml").write_text(suite_text(), encoding="utf-8")
    command = [sys.executable, "-m", "torchtitan_lite", "run", str(out), "--suite", str(out / "reported.toml")]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode not in (0, 1):
        return 2
    results = {result.name: result for result in load_results(out).tests}
    if results["sound"].status != "passed" or results["sound"].lints or any(r.diagnosis for r in results.values()):
        print(f"the sound program was not quiet, or a job did not finish; see {out}", file=sys.stderr)
        return 1
    print("| Reported fault | Report | Failed checks | Lints |\n|---|---|---|---|")
    for fault, (description, path) in REPORTS.items():
        _, repository, _, number = path.split("/")
        checks, lints = findings(results[fault])
        link = f"[{repository} {number}](https://github.com/{path})"
        print(f"| {description} | {link} | {checks or ('' if lints else 'missed')} | {lints} |")
    caught = sum(any(findings(results[fault])) for fault in REPORTS)
    print(f"| **Caught, of {len(REPORTS)}** | | **{caught}** | |")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "outputs/reported_faults").absolute()))
