"""Reads the records that the probe wrote in each rank."""

import gzip
import json
import re
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from torchtitan_lite.errors import UsageError
from torchtitan_lite.folders import JobFolders
from torchtitan_lite.probe.context import RECORDS_VERSION

Record = dict[str, Any]
RankRecords = dict[str, list[Record]]
"""One rank's records by kind, in the order written. A kind that is absent reads as empty."""
JobRecords = dict[int, RankRecords]

_FILE_NAME = re.compile(r"rank(\d+)\.jsonl(\.gz)?")


def read_job_records(folders: JobFolders) -> JobRecords:
    files = {
        int(match[1]): path for path in folders.records.glob("rank*") if (match := _FILE_NAME.fullmatch(path.name))
    }
    return {rank: _read_rank(files[rank]) for rank in sorted(files)}


def _read_rank(path: Path) -> RankRecords:
    records: RankRecords = defaultdict(list)
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rb") as lines:
            for line in lines:
                record = json.loads(line)
                records[record["kind"]].append(record)
    except (ValueError, KeyError, TypeError, EOFError, OSError, zlib.error):
        pass  # A rank that was killed leaves its last line cut short.
    if any(start["version"] > RECORDS_VERSION for start in records["start"]):
        raise UsageError(f"{path}: written by a later release; upgrade torchtitan-lite")
    return records
