"""Reads the records that the probe wrote in each rank."""

import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from torchtitan_lite.core.errors import DamagedEvidence, UsageError
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import (
    RECORD_KINDS,
    RECORDS_VERSION,
    ParameterShard,
    ParametersRecord,
    Record,
    StartRecord,
)

R = TypeVar("R", bound=Record)

_FILE_NAME = re.compile(r"rank(\d+)\.jsonl(\.gz)?")


class RankRecords:
    """One rank's records."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._by_kind: dict[type, list[Any]] = defaultdict(list)
        for record in records:
            self._by_kind[type(record)].append(record)

    def all(self, kind: type[R]) -> list[R]:
        """In the order written. The list may be empty; a check that needs a record uses `JobEvidence.records`."""
        return self._by_kind.get(kind, [])

    @property
    def parameters(self) -> list[ParameterShard]:
        """By parameter number."""
        return [shard for record in self.all(ParametersRecord) for shard in record.parameters]


JobRecords = dict[int, RankRecords]
"""By rank."""


def read_job_records(folders: JobFolders) -> JobRecords:
    paths = sorted(folders.records.glob("rank*"), reverse=True)  # A plain file comes after its compressed copy.
    files = {int(match[1]): path for path in paths if (match := _FILE_NAME.fullmatch(path.name))}
    return {rank: RankRecords(_read_file(files[rank])) for rank in sorted(files)}


def _read_file(path: Path) -> Iterator[Record]:
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    return  # A rank that was killed leaves its last line cut short.
                record = _parse(line, f"{path}:{number}")
                if isinstance(record, StartRecord) and record.version > RECORDS_VERSION:
                    raise UsageError(f"{path}: written by a later release; upgrade torchtitan-lite")
                yield record
    except (OSError, EOFError, zlib.error) as error:
        raise DamagedEvidence(f"{path} cannot be read: {error}") from None


def _parse(line: bytes, place: str) -> Record:
    try:
        fields = json.loads(line)
        return _validator(fields["kind"]).validate_python(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise DamagedEvidence(f"{place}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedEvidence(f"{place} is not a record that this release knows") from None


@cache
def _validator(kind: str) -> TypeAdapter[Record]:
    return TypeAdapter(RECORD_KINDS[kind])
