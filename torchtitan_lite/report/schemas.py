"""The published JSON Schemas. `python -m torchtitan_lite.report.schemas schemas` rewrites them."""

import json
import sys
from pathlib import Path

from torchtitan_lite.results.model import RunResult
from torchtitan_lite.suite.entries import suite_json_schema


def schema_files() -> dict[str, str]:
    suite = suite_json_schema()
    results = {
        "$schema": suite["$schema"],
        **RunResult.model_json_schema(by_alias=True),
        "title": "results.json of titan-test",
        "required": ["schema", "tests"],
    }
    schemas = {"results.schema.json": results, "suite.schema.json": suite}
    return {name: json.dumps(schema, indent=2) + "\n" for name, schema in schemas.items()}


if __name__ == "__main__":
    for name, text in schema_files().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
