"""results.json on disk."""

import json
from pathlib import Path

from pydantic import ValidationError

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text, write_atomically
from torchtitan_lite.core.folders import RESULTS
from torchtitan_lite.results.model import SCHEMA, RunResult

MAX_RESULTS_BYTES = 1024**3


def save_results(result: RunResult, out: Path) -> None:
    write_atomically(out / RESULTS, result.model_dump_json(by_alias=True) + "\n")


def load_results(path: Path) -> RunResult:
    """Read a results file, or the one in an output folder."""
    file = path / RESULTS if path.is_dir() else path
    try:
        data = json.loads(read_text(file, MAX_RESULTS_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file}: not valid JSON: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("schema"), int) or "tests" not in data:
        raise UsageError(f"{file}: not a results file of titan-test")
    if data["schema"] > SCHEMA:
        raise UsageError(f"{file}: schema {data['schema']} is from a later release; upgrade torchtitan-lite")
    try:
        return RunResult.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
