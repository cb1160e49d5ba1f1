"""The file of expected counts."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text, write_atomically


class Expected(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1]
    margin: float = Field(default=0.02, ge=0, allow_inf_nan=False)
    """The share by which a count may exceed the expected one."""
    counts: dict[str, dict[str, dict[int, PositiveInt]]] = {}
    """By kind of count and versions, then by benchmark, then by size."""


def load_expected(path: Path) -> Expected:
    try:
        return Expected.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise UsageError(f"{path}: not a file of expected counts: {where}{first['msg']}") from None


def save_expected(path: Path, expected: Expected) -> None:
    try:
        write_atomically(path, expected.model_dump_json(indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"{path}: cannot write it: {error.strerror or error}") from None
