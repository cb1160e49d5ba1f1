"""Reads text and TOML in any Unicode encoding, and writes files atomically."""

import gzip
import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli

from torchtitan_lite.core.errors import UsageError

MAX_TEXT_BYTES = 16 * 1024 * 1024


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text with `\\n` line ends, from UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(f"{path}:{line}: not valid {error.encoding.upper()} text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: not valid TOML: {error.msg}") from None
    except RecursionError:
        raise UsageError(f"{path}: tables or arrays are nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file that replaces `path` in one step. After an error, the old content stays."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def compress(path: Path, level: int = 5) -> None:
    """Replace the file with `<name>.gz`."""
    with replacing(Path(f"{path}.gz")) as draft, path.open("rb") as plain, gzip.open(draft, "wb", level) as packed:
        shutil.copyfileobj(plain, packed)
    path.unlink()


def packaged_folder(name: str) -> Path:
    """A wheel holds the folder inside the package, and a checkout beside it."""
    package = Path(__file__).resolve().parent.parent
    return package / name if (package / name).is_dir() else package.parent / name
