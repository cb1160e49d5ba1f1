"""Reads the records that the probe wrote in each rank."""

import gzip
import json
import os
import re
import tempfile
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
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
    ParameterTable,
    Record,
    StartRecord,
    StepRecord,
)

R = TypeVar("R", bound=Record)

_FILE_NAME = re.compile(r"rank(\d+)\.jsonl(\.gz)?")
_TABLE_BYTES_IN_MEMORY = 2 << 20
"""For each rank. Later tables go to a temporary file, so that memory does not grow with the steps."""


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


class _TableFile:
    """Keeps the values of one rank's step tables."""

    def __init__(self) -> None:
        self._bytes_seen = 0
        self._parameter_lists: dict[tuple[int, ...], list[int]] = {}

    @cached_property
    def descriptor(self) -> int:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def move_tables(self, step: StepRecord) -> None:
        for name, table in vars(step).items():
            if isinstance(table, ParameterTable):
                if table.parameters:
                    table.parameters = self._parameter_lists.setdefault(tuple(table.parameters), table.parameters)
                self._bytes_seen += len(table.values)
                if self._bytes_seen > _TABLE_BYTES_IN_MEMORY:
                    setattr(step, name, _TableInFile(table, self))


class _TableInFile(ParameterTable):
    def __init__(self, table: ParameterTable, file: _TableFile) -> None:
        self.parameters, self.width, self.dtype, self._file = table.parameters, table.width, table.dtype, file
        with open(file.descriptor, "ab", closefd=False) as stream:
            self._offset = stream.tell()
            self._length = stream.write(table.values.encode())

    @property
    def values(self) -> str:  # type: ignore[override]
        return os.pread(self._file.descriptor, self._length, self._offset).decode()


def read_job_records(folders: JobFolders) -> JobRecords:
    paths = sorted(folders.records.glob("rank*"), reverse=True)  # A plain file comes after its compressed copy.
    files = {int(match[1]): path for path in paths if (match := _FILE_NAME.fullmatch(path.name))}
    return {rank: RankRecords(_read_file(files[rank])) for rank in sorted(files)}


def _read_file(path: Path) -> Iterator[Record]:
    opener = gzip.open if path.suffix == ".gz" else open
    tables = _TableFile()
    try:
        with opener(path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    return  # A rank that was killed leaves its last line cut short.
                record = _parse(line, f"{path}:{number}")
                if isinstance(record, StartRecord) and record.version > RECORDS_VERSION:
                    raise UsageError(f"{path}: written by a later release; upgrade torchtitan-lite")
                if isinstance(record, StepRecord):
                    tables.move_tables(record)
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
