"""The JSON Schema of a suite file, for editors."""

from typing import Any

from torchtitan_lite.suite.entries import SuiteFile


def suite_json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **SuiteFile.model_json_schema()}
