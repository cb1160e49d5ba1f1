"""Follows a set of folders that changes, on a thread."""

import os
import threading
from collections.abc import Callable, Iterable

import watchfiles
from watchfiles._rust_notify import WatchfilesRustInternalError

# An editor's writes and renames for one save arrive together. An installer's take longer.
_QUIET_MS = {False: 15, True: 200}
_LONGEST_BATCH_MS = 500


class FolderWatch:
    def __init__(self, recursive: bool, on_change: Callable[[set[str]], None], warn: Callable[[str], None]) -> None:
        """`on_change` gets the paths that were written, created or deleted."""
        self._recursive = recursive
        self._on_change = on_change
        self._warn = warn
        self._folders: set[str] = set()
        self._has_failed = False
        self._threads: dict[threading.Thread, threading.Event] = {}

    def follow(self, paths: Iterable[str]) -> None:
        """Returns once no later change in these folders can be missed. It may stop following the others."""
        folders = {path for path in paths if os.path.isdir(path) and path == path.encode(errors="replace").decode()}
        if folders <= self._folders or (self._has_failed and self._recursive):  # Polling libraries would take a core.
            return
        self._threads = {thread: stop for thread, stop in self._threads.items() if thread.is_alive()}
        earlier = list(self._threads.values())
        try:
            self._start(folders)
        except (OSError, WatchfilesRustInternalError) as error:
            if all(map(os.path.isdir, folders)):  # Otherwise one has just been deleted.
                if self._has_failed:
                    raise
                self._has_failed = True
                instead = "libraries are compared only at a save" if self._recursive else "saves are found by polling"
                self._warn(f"The system refused to watch some folders, so {instead}: {str(error)[:200]}")
            return self.follow(folders)
        for stop in earlier:  # It goes on for a moment, to deliver the events that it holds.
            timer = threading.Timer(2 * _LONGEST_BATCH_MS / 1000, stop.set)
            timer.daemon = True
            timer.start()

    def close(self) -> None:
        for stop in self._threads.values():
            stop.set()
        for thread in self._threads:
            thread.join()

    def _start(self, folders: set[str]) -> None:
        stop = threading.Event()
        batches = watchfiles.watch(
            *folders,
            watch_filter=None,
            debounce=_LONGEST_BATCH_MS,
            step=_QUIET_MS[self._recursive],
            stop_event=stop,
            rust_timeout=1,
            yield_on_timeout=True,
            force_polling=self._has_failed or None,
            recursive=self._recursive,
            ignore_permission_denied=True,
        )
        first = next(batches)  # It may be empty, and shows that the watches are set.
        self._folders = folders
        self._deliver(first)

        def deliver_all() -> None:
            for batch in batches:
                self._deliver(batch)

        thread = threading.Thread(target=deliver_all, name="titan-watch", daemon=True)
        self._threads[thread] = stop
        thread.start()

    def _deliver(self, batch: set[tuple[watchfiles.Change, str]]) -> None:
        # A folder that is deleted loses its watch, also if it is made again.
        self._folders.difference_update(path for change, path in batch if change == watchfiles.Change.deleted)
        if paths := {path for change, path in batch if change != watchfiles.Change.modified or not os.path.isdir(path)}:
            self._on_change(paths)
