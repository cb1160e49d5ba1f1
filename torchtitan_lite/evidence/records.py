"""Reads the records that the probe wrote in each rank."""

import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from torchtitan_lite.core.errors import DamagedEvidence, MissingEvidence, UsageError
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import (
    RECORD_KINDS,
    RECORDS_VERSION,
    GpuRequest,
    GpuRequestsRecord,
    NotRecordedRecord,
    ParameterShard,
    ParametersRecord,
    ParameterTable,
    Record,
    StartRecord,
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
        """In the order written. It raises if the probe lost some, so that no check passes on what is left."""
        for gap in self.written(NotRecordedRecord):
            if gap.error_traceback and (kind.kind in gap.kinds or not gap.kinds):
                raise MissingEvidence(f"torchtitan-lite's probe failed with {gap.detail}")
        return self.written(kind)

    def written(self, kind: type[R]) -> list[R]:
        """Also after the probe has failed. For what describes a job, and not for a check."""
        return self._by_kind.get(kind, [])

    @property
    def parameters(self) -> list[ParameterShard]:
        """By parameter number."""
        return [shard for record in self.written(ParametersRecord) for shard in record.parameters]


JobRecords = dict[int, RankRecords]
"""By rank."""


class _TableFile(SpooledTemporaryFile[str]):
    """Its tables share it, so it is closed when the last of them is gone."""

    def __del__(self) -> None:
        self.close()


class _SpooledTable(ParameterTable):
    def __init__(self, table: ParameterTable, file: IO[str]) -> None:
        self.parameters, self.width, self.dtype, self._file = table.parameters, table.width, table.dtype, file
        self._offset, self._length = file.tell(), file.write(table.values)

    @property
    def values(self) -> str:  # type: ignore[override]
        self._file.seek(self._offset)
        return self._file.read(self._length)


def read_job_records(folders: JobFolders) -> JobRecords:
    paths = sorted(folders.records.glob("rank*"), reverse=True)  # A plain file comes after its compressed copy.
    files = {int(match[1]): path for path in paths if (match := _FILE_NAME.fullmatch(path.name))}
    return {rank: RankRecords(_read_file(files[rank])) for rank in sorted(files)}


def gpu_requests(jobs: Iterable[JobRecords]) -> set[GpuRequest]:
    records = (record for job in jobs for rank in job.values() for record in rank.written(GpuRequestsRecord))
    return {request for record in records for request in record.requests}


def _read_file(path: Path) -> Iterator[Record]:
    opener = gzip.open if path.suffix == ".gz" else open
    tables = _TableFile(_TABLE_BYTES_IN_MEMORY, "w+", encoding="ascii")
    same_list: Callable[[tuple[int, ...]], list[int]] = cache(list)
    try:
        with opener(path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    return  # A rank that was killed leaves its last line cut short.
                record = _parse(line, f"{path}:{number}")
                if isinstance(record, StartRecord) and record.version > RECORDS_VERSION:
                    raise UsageError(f"{path}: written by a later release; upgrade torchtitan-lite")
                for name, table in vars(record).items():
                    if isinstance(table, ParameterTable):
                        table.parameters = table.parameters and same_list(tuple(table.parameters))
                        setattr(record, name, _SpooledTable(table, tables))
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
