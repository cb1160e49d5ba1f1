"""A revision's copy of the working tree, and each test as that revision defines it."""

import filecmp
import os
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import ModuleType

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.file_access import PACKAGE_FOLDER
from torchtitan_lite.core.moves import moved_path, moved_text
from torchtitan_lite.launch.compile_cache import cache_home
from torchtitan_lite.launch.isolation.policy import nearest_folder
from torchtitan_lite.results.output_folder import MARKER, remove_tree
from torchtitan_lite.runner.against.git import Repository
from torchtitan_lite.runner.inputs import NATIVE_SUFFIXES, NEVER_INPUTS, Input, digest
from torchtitan_lite.runner.options import Against
from torchtitan_lite.suite.build import Source
from torchtitan_lite.suite.config_dir import default_config_dir
from torchtitan_lite.suite.loading import load_suite
from torchtitan_lite.suite.model import TestDefinition

# `os.walk` and `rglob` skip a linked folder, so untracked folders are made anew, up to this many entries.
_MOST_LINKS = 20_000
_MOST_NEIGHBOURS = 1000
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def checkouts_folder(out: Path) -> Path:
    """It is outside the output folder, since CI services follow links when they upload that.

    The lock on the output folder covers it. The path is the same in each run, as a cached old side needs.
    """
    home = cache_home() if os.access(nearest_folder(str(cache_home())), os.W_OK) else Path(tempfile.gettempdir())
    return home.resolve() / f"revisions-{os.getuid()}" / digest(str(out.resolve()))[:12]


class Checkout:
    """It has the revision's files, and links to the working tree's untracked ones."""

    def __init__(self, repository: Repository, commit: str, out: Path, with_untracked_code: bool = False) -> None:
        """Untracked Python files are uncommitted changes, unless the working tree is neither side."""
        self.commit, self.tree, self.root = commit, repository.tree(commit), repository.root
        self._out = out.resolve()
        if self._out == self.root:
            raise UsageError(f"the output folder {out} is the repository itself; choose another one")
        self._folder = checkouts_folder(out) / self.tree[:12]
        self._ours = (self._out, self._folder.parents[1])
        # It ends in the working tree's own path, so that `../data` can lead where it did.
        self.path = self._folder / self.root.relative_to("/")
        self.links: list[str] = []
        self._environments: list[str] = []
        self._suites: dict[Path, dict[str, TestDefinition] | UsageError] = {}
        self.remove()
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.files = set(repository.export(commit, self.path))
            tracked, untracked, code = repository.working_files()
            self.working_files = {*tracked, *(() if with_untracked_code else code)}
            self._link(untracked)
            self._link_neighbours()
        except OSError as error:
            raise UsageError(f"cannot copy the revision {commit[:12]} to {self._folder}: {error}") from None

    def remove(self) -> None:
        remove_tree(self._folder)

    def _link(self, untracked: Iterable[str]) -> None:
        to_enter = {str(parent) for name in self.working_files for parent in Path(name).parents}
        pending, room = deque(untracked), _MOST_LINKS
        while pending:
            name = pending.popleft()
            source, target = self.root / name, self.path / name
            is_tracked = name in self.working_files or not self.files.isdisjoint([name, *map(str, Path(name).parents)])
            if is_tracked or source.name in NEVER_INPUTS or source in self._ours:
                continue
            holds_ours = any(folder.is_relative_to(source) for folder in self._ours)
            is_folder = source.is_dir() and not source.is_symlink()
            if is_folder and os.path.exists(source / MARKER) and not holds_ours:
                entries = None  # Another run's output.
            elif is_folder and any(os.path.exists(source / mark) for mark in _ENVIRONMENT_MARKS):
                entries = None
                self._environments.append(str(source))
            else:
                must_enter = name in to_enter or target.is_dir() or holds_ours
                entries = _entries(source, None if must_enter else room) if is_folder else None
            with suppress(FileExistsError, NotADirectoryError):  # The revision has a file in its place.
                (target.parent if entries is None else target).mkdir(parents=True, exist_ok=True)
                if entries is not None:
                    pending += [f"{name}/{entry}" for entry in entries]
                    room = max(room - len(entries), 0)
                    continue
                if source.suffix == ".py" and source.is_file():  # Python looks for imports beside a link's target.
                    shutil.copy2(source, target)
                else:
                    target.symlink_to(source)
                self.links.append(name)

    def _link_neighbours(self) -> None:
        for parent in self.root.parents:
            for name in _entries(parent, _MOST_NEIGHBOURS) or ():
                with suppress(FileExistsError):
                    (self._folder / parent.relative_to("/") / name).symlink_to(parent / name)

    def moves(self, copies: Iterable[tuple[str, str]] = ()) -> tuple[tuple[str, str], ...]:
        """`copies` are installed copies of the repository's packages, each with its path in the repository."""
        prefixes = [prefix for prefix in (sys.prefix,) if Path(prefix).parent.is_relative_to(self.root)]
        kept = dict.fromkeys([*map(str, self._ours), PACKAGE_FOLDER, *prefixes, *self._environments])
        return (
            (str(self.root), str(self.path)),
            *((path, path) for path in kept),
            *((installed, str(self.path / name)) for installed, name in copies),
        )

    def outside_inputs(self, inputs: Mapping[Input, bool]) -> dict[Input, bool]:
        """What a job read beyond the revision's own files, in a form that outlasts a push to another CI machine."""
        found = {}
        for (kind, path), is_generated in inputs.items():
            path = os.path.normpath(path)
            name = os.path.relpath(path, self.path)
            if kind == "package":
                found[Input("sizes", path)] = False
            elif not Path(path).is_relative_to(self._folder):
                is_tracked_folder = kind in ("listing", "native") and any(
                    file.startswith(f"{os.path.relpath(path, self.root)}/".removeprefix("./")) for file in self.files
                )
                if not is_tracked_folder and path != sys.executable:
                    found[Input(kind, path)] = is_generated
            elif not Path(real := os.path.realpath(path)).is_relative_to(self._folder):
                found[Input(kind, real)] = is_generated
            elif kind != "listing" and name not in self.files:
                below = (link for link in self.links if name == "." or f"{link}/".startswith(f"{name}/"))
                for link in (self.root / link for link in below if kind != "native" or link.endswith(NATIVE_SUFFIXES)):
                    found[Input("tree" if link.is_dir() else "file", str(link))] = is_generated
        return found

    def relocated(self, test: TestDefinition) -> TestDefinition:
        """Today's definition, on this revision's files."""
        moves, program = self.moves(), test.program

        def path(value: Path) -> Path:
            return Path(moved_path(str(value), moves))

        def texts(values: Iterable[str]) -> tuple[str, ...]:
            return tuple(moved_text(value, moves) for value in values)

        script, config = (file and path(file) for file in (program.script, program.config))
        return replace(
            test,
            program=replace(program, script=script, config=config, args=texts(program.args)),
            cwd=path(test.cwd),
            runs=tuple(map(texts, test.runs)),
            resume_args=texts(test.resume_args),
            env=dict(zip(test.env, texts(test.env.values()), strict=True)),
            hooks=texts(test.hooks),
            writes=(),
            moves=moves,
        )

    def definition(self, test: TestDefinition, against: Against) -> TestDefinition | str:
        """The test with the program and arguments that this revision's suite gives it, or why there is none.

        A revision that lacks the whole suite gets today's.
        """
        suite = self._suite(test.suite_file, against) if test.suite_file else None
        if suite is None:
            return self.relocated(test)
        if isinstance(suite, UsageError):
            return f"its suite does not load: {str(suite).replace(f'{self.path}/', '')}"
        if (own := suite.get(test.name)) is None or own.skip:
            return "its suite has no such test" if own is None else f"its suite skips the test: {own.skip}"
        if (own.ngpu, len(own.runs), own.resume_at) != (test.ngpu, len(test.runs), test.resume_at):
            return "its suite gives the test other ranks or jobs"
        runs = tuple(run + split_args(against.overrides) for run in own.runs)
        program = replace(own.program, python=test.program.python)
        taken = {"cwd": own.cwd, "env": own.env, "resume_args": own.resume_args, "hooks": own.hooks}
        return self.relocated(replace(test, program=program, runs=runs, **taken))  # type: ignore[arg-type]

    def _suite(self, file: Path, against: Against) -> dict[str, TestDefinition] | UsageError | None:
        ours = self._own_suite(file)
        if ours is None or (file.suffix.lower() == ".toml" and filecmp.cmp(file, ours, shallow=False)):
            return None
        if file not in self._suites:
            config_dir = Path(moved_path(str(against.config_dir or default_config_dir()), self.moves()))
            try:
                with self._own_modules():
                    tests = load_suite(Source(ours, config_dir, lambda test: adapter_for(test).validate(test)))
                self._suites[file] = {test.name: test for test in tests}
            except UsageError as error:
                self._suites[file] = error
        return self._suites[file]

    def _own_suite(self, file: Path) -> Path | None:
        ours = Path(moved_path(str(file), self.moves()))
        return ours if ours.is_relative_to(self.path) and str(ours.relative_to(self.path)) in self.files else None

    @contextmanager
    def _own_modules(self) -> Iterator[None]:
        """A Python suite may import the project's modules, and today's suite has already done so."""
        moves, search_path = self.moves(), list(sys.path)

        def take(is_wanted: Callable[[str], bool]) -> dict[str, ModuleType]:
            files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.items()}
            return {name: sys.modules.pop(name) for name, file in files.items() if file and is_wanted(file)}

        todays = take(lambda file: file.startswith(f"{self.root}/") and moved_path(file, moves) != file)
        sys.path[:] = [moved_path(folder, moves) for folder in sys.path]
        try:
            yield
        finally:
            take(lambda file: file.startswith(f"{self.path}/"))
            sys.path[:] = search_path
            sys.modules.update(todays)


def _entries(folder: Path, most: int | None) -> Sequence[str] | None:
    """None for a folder that has more, or that cannot be read."""
    with suppress(OSError), os.scandir(folder) as listing:
        names = [entry.name for entry in islice(listing, None if most is None else most + 1)]
        return sorted(names) if most is None or len(names) <= most else None
    return None
