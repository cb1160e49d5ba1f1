"""A user's hooks and checks."""

import os


def note_step(info):
    with open(os.environ["NOTES"] + str(info.rank), "a") as notes:
        print(info.step, f"{info.lr:.4f}", len(info.optimizers), *info.parameters, file=notes)


def breaks_at_three(info):
    if (info.step, info.rank) == (3, 1):
        raise ValueError("a planted problem")


def has_four_steps(result):
    assert len(result.steps) == 4 and (result.output_dir / "truth.json").exists()


def wants_a_tiny_loss(result):
    assert result.steps[-1].loss < 1e-3, "the loss is too high"
