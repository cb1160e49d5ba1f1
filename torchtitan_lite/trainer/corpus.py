"""Text as bytes, which are the tokens. Does not import torch."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text
from torchtitan_lite.trainer.config import file_stamp
from torchtitan_lite.trainer.options import Training

BUILTIN_CORPUS = Path(__file__).with_name("corpus.txt")
MAX_DATASET_BYTES = 1024 * 2**20
END_OF_DOCUMENT = "\0"


def load_tokens(training: Training) -> bytes:
    """The whole dataset, long enough for one sample at least."""
    path = training.dataset_path or BUILTIN_CORPUS
    tokens = _read(path, _format(training), file_stamp(path))
    if len(tokens) <= training.seq_len:
        raise UsageError(
            f"{path}: {len(tokens)} bytes of text are too few for one sample of training.seq_len {training.seq_len}; "
            "name a longer file in training.dataset_path"
        )
    return tokens


def _format(training: Training) -> str:
    dataset, path = training.dataset, training.dataset_path
    if path is None:
        if dataset in ("auto", "builtin"):
            return "txt"
        raise UsageError(f"training.dataset {dataset} needs training.dataset_path")
    if dataset == "builtin":
        raise UsageError("training.dataset builtin takes no training.dataset_path; use training.dataset auto")
    kind = path.suffix.lower()[1:] if dataset == "auto" else dataset
    if kind not in ("txt", "jsonl"):
        raise UsageError(
            f"training.dataset_path {path}: expected a .txt or .jsonl file, or training.dataset to say which"
        )
    return kind


@lru_cache(maxsize=4)
def _read(path: Path, kind: str, stamp: object) -> bytes:
    try:
        text = read_text(path, MAX_DATASET_BYTES)
        if kind == "jsonl":
            text = "".join(document + END_OF_DOCUMENT for document in _documents(text, path))
    except UsageError as error:
        raise UsageError(f"training.dataset_path {error}") from None
    return text.encode("utf-8", "replace")


def _documents(text: str, path: Path) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}:{number}: not valid JSON: {getattr(error, 'msg', error)}") from None
        document = record.get("text") if isinstance(record, dict) else record
        if not isinstance(document, str):
            raise UsageError(f'{path}:{number}: expected a string, or an object with a string under "text"')
        yield document
