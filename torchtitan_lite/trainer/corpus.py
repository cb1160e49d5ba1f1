"""Text as bytes, which are the tokens. Does not import torch."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text
from torchtitan_lite.trainer.config import file_stamp
from torchtitan_lite.trainer.options import JobConfig, Training, Validation

BUILTIN_CORPUS = Path(__file__).with_name("corpus.txt")
BUILTIN_VALIDATION_TEXT = Path(__file__).with_name("validation.txt")
MAX_DATASET_BYTES = 1024 * 2**20
END_OF_DOCUMENT = "\0"


def training_tokens(training: Training) -> bytes:
    return _load("training", training, BUILTIN_CORPUS, training.seq_len)


def validation_tokens(config: JobConfig) -> bytes:
    return _load("validation", config.validation, BUILTIN_VALIDATION_TEXT, config.training.seq_len)


def _load(section: str, settings: Training | Validation, builtin: Path, seq_len: int) -> bytes:
    """The whole dataset, long enough for one sample at least."""
    path, kind = settings.dataset_path or builtin, _format(section, settings)
    try:
        tokens = _read(path, kind, file_stamp(path))
    except UsageError as error:
        raise UsageError(f"{section}.dataset_path {error}") from None
    if len(tokens) <= seq_len:
        raise UsageError(
            f"{path}: {len(tokens)} bytes of text are too few for one sample of training.seq_len {seq_len}; "
            f"name a longer file in {section}.dataset_path"
        )
    return tokens


def _format(section: str, settings: Training | Validation) -> str:
    dataset, path = settings.dataset, settings.dataset_path
    if path is None:
        if dataset in ("txt", "jsonl"):
            raise UsageError(f"{section}.dataset {dataset} needs {section}.dataset_path")
        return "txt"
    if dataset not in ("auto", "txt", "jsonl"):
        raise UsageError(f"{section}.dataset {dataset} takes no {section}.dataset_path; use {section}.dataset auto")
    kind = path.suffix.lower()[1:] if dataset == "auto" else dataset
    if kind not in ("txt", "jsonl"):
        raise UsageError(
            f"{section}.dataset_path {path}: expected a .txt or .jsonl file, or {section}.dataset to say which"
        )
    return kind


@lru_cache(maxsize=4)
def _read(path: Path, kind: str, stamp: object) -> bytes:
    text = read_text(path, MAX_DATASET_BYTES)
    if kind == "jsonl":
        text = "".join(document + END_OF_DOCUMENT for document in _documents(text, path))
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
