"""What each check shows when it passes, for readers who do not know the checks' names."""

from collections.abc import Sequence

from torchtitan_lite.core.text import name_list

CLAIMS = {
    "trained": "it finishes every step, and its weights move",
    "learning": "its optimizer learns from its gradients",
    "device": "it trains on GPUs",
    "exchange": "the ranks communicate",
    "buffers": "its buffers and moving averages stay finite",
    "recording": "every value was recorded",
    "replay": "its gradients equal those of an unwrapped copy of the model",
    "checked_gradients": "the optimizer gets the right gradients",
    "replicas": "the ranks' copies of each trained weight are equal",
    "master_weights": "the model gets the optimizer's updates",
    "matches": "it trains the same as its reference",
    "loss": "its loss equals its reference's",
    "unchanged": "it trains as it did before",
    "microbatches": "it trains the same without accumulation",
    "restored": "it resumes from a checkpoint",
    "resume": "after a resume it trains the same as an unbroken run",
    "lint:same_data": "the data-parallel ranks read different batches",
    "lint:future_leak": "no output sees the tokens that it predicts",
    "lint:document_leak": "packed documents do not see each other",
    "lint:padding_leak": "padding has no influence on the loss",
    "lint:sample_leak": "the samples of a batch do not see each other",
    "lint:uninitialized_weights": "every weight is initialized",
}


def could_not_check(names: Sequence[str]) -> str:
    if "trained" in names and names[1:]:
        return "could not check its training"
    return f"could not check {name_list([f'that {CLAIMS[name]}' if name in CLAIMS else name for name in names])}"
