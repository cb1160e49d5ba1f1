"""Runs the lints on public models, sound and with faults: `python -m benchmarks.public_models [OUT [NAME...]]`."""

import subprocess
import sys
from pathlib import Path

from torchtitan_lite.results.storage import load_results

PROGRAM = Path(__file__).parent / "faults" / "public_models.py"
SOUND = ["llama", "llama_packed", "gpt2", "gemma2", "mamba", "bert_decoder", "mixtral", "switch", "bert", "roberta"]
SOUND += ["sentence_encoder", "t5", "bart", "clip", "vit_mae", "resnet", "swin", "unet", "dit"]
FAULTY = ["gpt2-shifted_twice", "llama_packed-cache_hides_packing", "bert_decoder-not_a_decoder"]
FAULTY += ["sentence_encoder-pools_padding"]


def main(out: Path, names: list[str]) -> int:
    text = f"[suite]\nscript = '{PROGRAM}'\nngpu = 2\nreplay = 1\nallow_unchecked = ['replay']\n"
    text += "preload = ['transformers.modeling_utils', 'transformers.models.auto.modeling_auto']\n"
    text += "".join(f"[[test]]\nname = '{name}'\noverrides = ['{name.replace('-', ' ')}']\n" for name in names)
    out.mkdir(parents=True, exist_ok=True)
    (out / "models.toml").write_text(text, encoding="utf-8")
    command = [sys.executable, "-m", "torchtitan_lite", "run", out, "--suite", out / "models.toml", "--device", "cpu"]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode not in (0, 1, 3):
        return 2
    print("| Model | Status | Leaks ruled out | Lints |\n|---|---|---|---|")
    for test in load_results(out).tests:
        rules = [check.name[5:-5] for check in test.checks if check.passed and check.name.endswith("_leak")]
        print(f"| {test.name} | {test.status} | {', '.join(rules)} | {', '.join(lint.id for lint in test.lints)} |")
    return 0


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "outputs/public_models").absolute()
    sys.exit(main(folder, sys.argv[2:] or SOUND + FAULTY))
