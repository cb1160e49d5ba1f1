"""Tells the saves that concern the tests from all other changes of files, such as what the jobs write."""

import os
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from torchtitan_lite.core.file_access import Access, written_files
from torchtitan_lite.launch.isolation.policy import is_inside
from torchtitan_lite.runner.inputs import NATIVE_SUFFIXES, NEVER_INPUTS, Disk, Input, TooManyFiles, inputs_of
from torchtitan_lite.runner.plan import PlannedTest
from torchtitan_lite.runner.project import folders_of, is_scratch, project_roots
from torchtitan_lite.runner.variables import filled_texts
from torchtitan_lite.suite.model import TestDefinition

# A job may be about to read such a file for the first time, or may have a compiler or a shell read it.
_CODE = (".py", ".toml", ".yaml", ".yml", ".so", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_NO_FILES = ("/dev/", "/proc/", "/sys/", "/run/")


def changed_since(path: str, since_ns: int) -> bool:
    """A time in the future comes from another machine's clock, and would count as a change for ever."""
    with suppress(OSError):
        return since_ns <= max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns) <= time.time_ns()
    return False


class Saves:
    """What the tests are known to read and write. All paths are real ones."""

    def __init__(self, ours: Iterable[Path]) -> None:
        """`ours` are the folders that the runner writes into."""
        self.libraries: set[str] = set()
        """Installed packages, as files or folders."""
        self._ours = [os.path.realpath(path) for path in ours]
        self._inputs: set[Input] = set()
        """Those that this round has added. A link may lead elsewhere in the next."""
        self._roots: set[str] = set()
        self._code_folders: set[str] = set()
        self._install_folders: set[str] = set()
        self._named_folders: set[str] = set()
        self._files: set[str] = set()
        self._writable: set[str] = set()
        self._written: set[str] = set()
        self._written_folders: set[str] = set()
        self._has_unseen_reads = False

    @property
    def has_files(self) -> bool:
        return any(map(os.path.exists, self._files))

    def add_loading(self, accesses: Sequence[Access]) -> None:
        """What was read to load the suites. A file that was missing, or a new suite, may appear beside those."""
        self._add_writes(written_files(list(accesses)))
        for _, kind, path, _ in accesses:
            if kind in ("read", "listing") and not _is_install_folder(path):
                self._add_file(path)
                self._code_folders.add(os.path.realpath(path if kind == "listing" else os.path.dirname(path)))

    def add_tests(self, tests: Iterable[TestDefinition]) -> None:
        self._inputs.clear()
        for test in [one for selected in tests for one in (selected, *selected.setup_tests)]:
            self._roots.update(project_roots(test))
            self._writable.update(map(os.path.realpath, test.writes))
            for file in filter(None, (test.program.script, test.program.config, test.accelerate_config)):
                self._add_file(str(file))

    def add_accesses(self, test: PlannedTest, accesses: Sequence[Access], is_isolated: bool) -> None:
        """What an isolated job writes in its project stays in its own view, unless `writes` names it."""
        definition, written = test.definition, written_files(list(accesses))
        private = {path for path in written if is_isolated and self._is_only_the_users(path)}
        self._add_writes(written - private)
        self._has_unseen_reads |= any(access.kind == "unseen" for access in accesses)
        texts = [] if test.source else filled_texts(definition, [arg for job in test.trainer.jobs for arg in job.args])
        new = inputs_of(accesses, texts, definition.cwd).keys() - self._inputs
        self._inputs |= new
        for kind, path in new:
            if kind == "file":
                self._add_file(path)
            elif kind == "package":
                self.libraries.add(os.path.realpath(path))
            elif _is_install_folder(path):
                self._install_folders.add(os.path.realpath(path))
            elif kind == "tree" and not is_inside(path := os.path.realpath(path), self._ours):
                self._named_folders.add(path)

    def flat_folders(self) -> set[str]:
        """Those to watch without their subfolders. Output folders and virtual environments are not among them."""
        in_projects = (folder for root in self._roots for folder in folders_of(root))
        self._code_folders.update(
            folder for folder in map(os.path.realpath, in_projects) if not is_inside(folder, self._ours)
        )
        return {*self._code_folders, *self._install_folders, *map(os.path.dirname, self._files)}

    def deep_folders(self, disk: Disk) -> set[str]:
        """Libraries, and the folders that arguments name, unless they hold much else."""
        named = set()
        for folder in self._named_folders:
            if not any(is_inside(other, [folder]) for other in (*self._roots, *self._ours, tempfile.gettempdir())):
                with suppress(TooManyFiles):
                    disk.state(Input("tree", folder))
                    named.add(folder)
        return self.libraries | named

    def is_save(self, path: str, jobs_ended_ns: int | None) -> bool:
        """`jobs_ended_ns` is None during a run. Where jobs may write, a change counts only after their end."""
        if is_inside(path, self._ours) or not NEVER_INPUTS.isdisjoint(path.split(os.sep)):
            return False
        folder, name = os.path.split(path)
        is_after_jobs = jobs_ended_ns is not None and changed_since(path, jobs_ended_ns)
        if self._jobs_may_write(path) and not is_after_jobs:
            return False
        if path in self._files or self._holds_code(path):
            return True
        if is_scratch(f"/{name}"):
            return False
        if folder in self._install_folders or is_inside(path, self.libraries):
            return True
        if folder in self._code_folders and name.endswith(_CODE):
            return True
        may_be_read = folder in self._code_folders and (self._has_unseen_reads or name.endswith(NATIVE_SUFFIXES))
        is_gone = jobs_ended_ns is not None and not os.path.lexists(path)
        return (is_after_jobs and may_be_read) or ((is_after_jobs or is_gone) and is_inside(path, self._named_folders))

    def saved_since(self, since_ns: int) -> set[str]:
        """By the files' own times. An event may be late, and a folder is watched only once a job has read from it."""
        return {path for path in self._files if changed_since(path, since_ns) and not self._jobs_may_write(path)}

    def is_output(self, path: str) -> bool:
        """Whether the runner or the jobs write it."""
        return is_inside(path := os.path.realpath(path), self._ours) or self._jobs_may_write(path)

    def _holds_code(self, path: str) -> bool:
        """A folder that has come or gone whole has no events for its files."""
        if not os.path.isdir(path):
            return path in self._code_folders and any(file.startswith(path + os.sep) for file in self._files)
        is_new = os.path.dirname(path) in self._code_folders and not is_scratch(f"/{os.path.basename(path)}")
        return is_new and self._is_only_the_users(path) and any(Path(path).glob("*.py"))

    def _jobs_may_write(self, path: str) -> bool:
        """Libraries also write outside Python, mostly beside the files that they write through it."""
        if path in self._written:
            return True
        is_beside_written = os.path.dirname(path) in self._written_folders and not self._is_only_the_users(path)
        return not path.endswith(".py") and (is_beside_written or is_inside(path, self._writable))

    def _is_only_the_users(self, path: str) -> bool:
        return is_inside(path, self._roots) and not is_inside(path, self._writable)

    def _add_writes(self, paths: set[str]) -> None:
        paths = {path for path in paths if not is_inside(path, self._ours)}
        self._written |= paths
        self._written_folders.update(map(os.path.dirname, paths))

    def _add_file(self, path: str) -> None:
        """Both a link and its target may change."""
        folder, name = os.path.split(path)
        for one in (os.path.join(os.path.realpath(folder), name), os.path.realpath(path)):
            is_file = os.path.isfile(one) or not os.path.exists(one)
            if is_file and not is_inside(one, self._ours) and not one.startswith(_NO_FILES):
                self._files.add(one)


def _is_install_folder(path: str) -> bool:
    return path.endswith(("/site-packages", "/dist-packages"))
