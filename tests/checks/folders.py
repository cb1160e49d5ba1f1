"""Alters the files of a test's folder, and judges it again."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

from torchtitan_lite.runner.judge import judge


@dataclass
class TestFolder:
    __test__ = False

    out: Path
    name: str

    def judge(self, *references):
        """`references` are the folders of the test's references."""
        return judge(self.out, self.name, {folder: judge(self.out, folder, {}) for folder in references}).result

    def edit_json(self, name, change):
        path = self.out / self.name / "records" / name
        stored = json.loads(path.read_text())
        change(stored)
        path.write_text(json.dumps(stored))

    def edit_records(self, kind, change, rank="*"):
        def rewrite(records):
            for record in records:
                if record["kind"] == kind:
                    change(record)
            return records

        self._rewrite(rewrite, rank)

    def drop_records(self, kind, rank="*"):
        self._rewrite(lambda records: [record for record in records if record["kind"] != kind], rank)

    def _rewrite(self, rewrite, rank):
        for path in (self.out / self.name).glob(f"records/run*/rank{rank}.jsonl.gz"):
            records = rewrite([json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()])
            path.write_bytes(gzip.compress("".join(json.dumps(record) + "\n" for record in records).encode()))
