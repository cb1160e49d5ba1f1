"""A runner that keeps its warm servers from one save to the next, and drops a run that a save overtakes."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.file_access import Access, watching_this_thread
from torchtitan_lite.launch.job import Launcher
from torchtitan_lite.launch.preload import module_warned_of
from torchtitan_lite.results.events import Event, Listener, RunFinished, TestJudged
from torchtitan_lite.results.model import PROBLEMS, RunResult, TestResult
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.against.checkout import checkouts_folder
from torchtitan_lite.runner.against.sides import Sides
from torchtitan_lite.runner.inputs import Disk, Input
from torchtitan_lite.runner.options import RunOptions, Watching
from torchtitan_lite.runner.plan import PlannedTest
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.watch.events import FolderWatch
from torchtitan_lite.runner.watch.saves import Saves
from torchtitan_lite.runner.watch.stale import OwnImports, ServerInputs, drop_bytecode
from torchtitan_lite.suite.model import Selection


class NeedsNewProcess(Exception):
    """The runner itself has imported this file, which has changed, and cannot load it again."""


class WatchingRunner(Runner):
    """Call `begin`, then `run` any number of times, then `end` and `wait`. That is one round."""

    def __init__(self, options: RunOptions, say: Callable[[str], None]) -> None:
        super().__init__(options)
        self.stopped = False
        self._say = say
        self._imports = OwnImports()
        self._saves = Saves([self._options.out, self._cache.folder, checkouts_folder(self._options.out)])
        self._servers: ServerInputs | None = None
        self._why_restart: str | None = None
        self._flat = FolderWatch(False, self._on_change, say)
        self._deep = FolderWatch(True, self._on_change, say)
        self._lock = threading.RLock()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._saved: set[str] = set()
        self._runs_everything = False
        self._rounds = 0
        self._began_ns = 0
        self._jobs_ended_ns: int | None = None
        self._checked_libraries: set[str] = set()
        self._feeds: dict[str, dict[str, bool]] = {}
        self._joins: dict[str, bool] = {}
        self._failed: set[str] = set()
        with suppress(UsageError):
            self._failed = {test.name for test in load_results(self._options.out).tests if test.status in PROBLEMS}

    def __enter__(self) -> "WatchingRunner":
        super().__enter__()
        for watch in (self._flat, self._deep):
            self._resources.enter_context(closing(watch))
        return self

    @property
    def has_files_to_watch(self) -> bool:
        """False when no suite or script exists that a save could repair."""
        return self._rounds > 1 or self._saves.has_files

    def has_input_saved_since(self, since_ns: int) -> bool:
        with self._lock:
            return bool(self._saves.saved_since(since_ns))

    def stop(self) -> None:
        """Safe in a signal handler."""
        self.stopped = True
        self.interrupt()
        self._wake.put(None)

    def run_everything(self) -> None:
        """Start a round that reuses nothing, unless one is in progress."""
        with self._lock:
            self._runs_everything |= self._jobs_ended_ns is not None
        self._wake.put(None)

    def begin(self) -> None:
        self._began_ns = time.time_ns()
        self._disk = Disk(self._options.out)
        self._derived_folders.clear()
        with self._lock:
            saved, self._saved, self._jobs_ended_ns = self._saved, set(), None
            reuses, self._runs_everything = bool(self._rounds) and not self._runs_everything, False
            self.interrupted = False
        if self.stopped:
            self.interrupt()
        drop_bytecode(saved)
        if self._servers:
            self._servers.contexts.begin_round()
        if self._rounds and (file := self._imports.forget()):
            self._imports.restore_variables()
            raise NeedsNewProcess(file)
        changed = reuses if self._rounds else self._options.changed
        self._options = replace(self._options, changed=changed, watch=Watching(reuses))
        self._rounds += 1

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the loading of suites, to learn which files that reads."""
        with watching_this_thread() as watcher:
            try:
                yield
            finally:
                with self._lock:
                    self._saves.add_loading(list(watcher.accesses))

    def run(
        self, selection: Selection, listener: Listener = lambda event: None, sides: Sides | None = None
    ) -> RunResult:
        with self._lock:
            self._saves.add_tests([*selection.tests, *selection.references.values()])
        self._follow_project()
        self._restart_outdated_servers()
        assert self._options.watch
        watch = replace(self._options.watch, failed=frozenset(self._failed), feeds=dict(self._feeds))
        self._options = replace(self._options, watch=watch)

        def unless_overtaken(event: Event) -> None:
            if isinstance(event, TestJudged | RunFinished):
                self._look_for_saves()
                if self.interrupted:
                    return
            if isinstance(event, TestJudged):
                self._remember(event.result)
            listener(event)

        return super().run(selection, unless_overtaken, sides)

    def end(self) -> None:
        """The jobs are gone. Returns once no later save can be missed."""
        with self._lock:
            self._jobs_ended_ns = time.time_ns()
        if self.interrupted:
            return
        self._follow_project()
        self._look_for_saves()
        self._deep.follow(self._saves.deep_folders(self._disk))
        disk, new = Disk(self._options.out), self._saves.libraries - self._checked_libraries
        self._checked_libraries |= new
        times = {path: disk.state(Input("package", path)).changed_ns for path in new}
        self._note_saves({path for path, changed in times.items() if self._began_ns <= changed <= time.time_ns()})

    def wait(self) -> list[str]:
        """Until the next round is due, or `stop`. Returns the files that were saved."""
        while not (self.stopped or self._saved or self._runs_everything):
            self._wake.get()
            if not (self.stopped or self._saved):
                self._follow_project()  # It has a new folder.
        with self._lock:
            return sorted(self._saved)

    def _follow_project(self) -> None:
        with self._lock:
            folders = self._saves.flat_folders()
        self._flat.follow(folders)

    def _on_change(self, paths: set[str]) -> None:
        with self._lock:
            self._note_saves({path for path in paths if self._saves.is_save(path, self._jobs_ended_ns)})
        if any(map(os.path.isdir, paths)) and self._wake.empty():
            self._wake.put(None)

    def _look_for_saves(self) -> None:
        with self._lock:
            self._note_saves(self._saves.saved_since(self._began_ns))

    def _note_saves(self, paths: set[str]) -> None:
        if paths:
            with self._lock:
                self._saved |= paths
                self.interrupt()
            self._wake.put(None)

    def _on_accesses(self, test: PlannedTest, accesses: Sequence[Access], of_checks: bool) -> None:
        self._joins[test.relative_folder] = test.controls.joins_batches
        is_isolated = not of_checks and not adapter_for(test.definition).plain_fork
        with self._lock:
            self._saves.add_accesses(test, accesses, is_isolated)
        self._look_for_saves()
        if not self._servers or of_checks:
            return
        file = self._servers.add(accesses, self._disk)
        if test.definition.learns_imports and not test.definition.moves and not self.interrupted:
            file = file or self._servers.contexts.add(accesses)
        if file:
            self._why_restart = f"{file} changed"
            self._note_saves({file})

    def _remember(self, test: TestResult) -> None:
        (self._failed.add if test.status in PROBLEMS else self._failed.discard)(test.name)
        decided = {check.name for check in test.checks if check.passed is not None}
        for comparison in test.comparisons:
            if comparison.check in decided and "@taped" in (folder := comparison.folder or ""):
                purpose = (feed := folder.rpartition(".")[2]).rstrip("0123456789")
                others = {name: joins for name, joins in self._feeds.get(test.name, {}).items() if purpose not in name}
                self._feeds[test.name] = others | {feed: self._joins.get(folder, False)}
        for module in (module_warned_of(text) for text in test.warnings if "importing it raised" in text):
            self._why_restart = self._why_restart or (module and f"{module} could not be preloaded")

    def _restart_outdated_servers(self) -> None:
        if self._servers is None:
            return
        why = self._why_restart or self._servers.why_outdated(self._disk)
        if why := why or self._servers.contexts.why_outdated():
            self._say(f"The warm servers start again, because {why}.")
            self._launcher_resources.close()
            self._launcher = self._servers = self._why_restart = None

    def _open_launcher(self, tests: Sequence[PlannedTest]) -> Launcher:
        self._servers = self._servers or ServerInputs(self._saves.is_output, self._began_ns)
        return super()._open_launcher(tests)
