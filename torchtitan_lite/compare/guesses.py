"""A split by hand that the one-rank job only guessed proves itself by an equal forward pass."""

import json

from torchtitan_lite.compare.steps import WrongStep
from torchtitan_lite.core.layouts import without_numbers
from torchtitan_lite.core.records import GuessedSplit
from torchtitan_lite.core.text import name_list


def unproved_split(step: WrongStep, has_same_loss: bool) -> tuple[str, str] | None:
    """Why a guess is in doubt and what to declare, if a wrong guess could be the cause of the difference."""
    splits, earlier = step.theirs.evidence.training.splits, step.theirs.evidence.training.steps[: step.number - 1]
    if not splits or step.gradient_factor is not None or not step.gradients_differ:
        return None
    # A layer of zeros hides the layers before it for a step.
    proved = {name for one in earlier for name, row in one.gradients.items() if row[0]}
    guesses = [guess for guess in splits.guesses if guess.name not in proved]
    if not guesses or (has_same_loss and step.first_wrong.direction != "forward"):
        return None
    where = f" from module `{module}` on" if (module := step.first_wrong.module) else ""
    for guess in (guess for guess in guesses if guess.padded_size):
        size = step.theirs.evidence.training.shapes[guess.name][guess.dim or 0]
        return (
            f"the ranks pad {guess.name} to {guess.padded_size} along dimension {guess.dim}, one rank has {size}, and "
            f"the first forward pass differs{where}",
            "give one rank the same padding with reference_args",
        )
    entries = dict.fromkeys(f"{json.dumps(without_numbers(guess.name))} = {_declaration(guess)}" for guess in guesses)
    fused = " (leave out `fused` for a single projection)" if any(guess.fused > 1 for guess in guesses) else ""
    return (
        f"how the ranks split {name_list([guess.name for guess in guesses])} is only a guess, and the first forward "
        f"pass differs{where}",
        f"if they are split so, declare shards = {{ {', '.join(entries)} }}{fused}",
    )


def _declaration(guess: GuessedSplit) -> str:
    if guess.dim is None:
        return '"modules"'
    return f"{{ dim = {guess.dim}, fused = {guess.fused} }}" if guess.fused > 1 else str(guess.dim)
