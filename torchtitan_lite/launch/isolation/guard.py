"""Python's part of the isolation, in each rank: it refuses writes clearly, and helps where the kernel cannot.

Under `overlay` the kernel protects the files. Under `python` this module is all there is.
"""

import errno
import functools
import hashlib
import os
import pathlib
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import wrapt

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.launch.isolation import mirror
from torchtitan_lite.launch.isolation.mounts import is_foreign
from torchtitan_lite.launch.isolation.policy import is_inside, nearest_folder
from torchtitan_lite.launch.isolation.view import View

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
# These open a file outside Python, which raises no audit event. Each has its path's keyword; the path comes second.
_NATIVE_WRITERS = {
    ("torch", "save"): "f",
    ("torch.jit", "save"): "f",
    ("safetensors.torch", "serialize_file"): "filename",
}


def install(view: View) -> None:
    guard = _Guard(view)
    handlers: dict[str, Callable[..., object]] = {
        "open": lambda path, _mode, flags: guard.check(path, "write") if flags & _WRITING else None,
        "os.truncate": lambda path, _size: guard.check(path, "write"),
        "os.utime": lambda path, *rest: guard.check(path, "write", rest[-1]),
        "os.chmod": lambda path, _mode, folder: guard.check(path, "write", folder),
        "os.mkdir": lambda path, _mode, folder: guard.check(path, "create", folder),
        "os.symlink": lambda _source, path, folder: guard.check(path, "create", folder),
        "os.link": lambda _source, path, _, folder: guard.check(path, "create", folder),
        "os.remove": lambda path, folder: guard.check(path, "remove", folder),
        "os.rmdir": lambda path, folder: guard.check(path, "remove", folder),
        "os.rename": guard.check_rename,
        "shutil.rmtree": lambda path, *_: guard.check(path, "clear"),
    }

    def audit_hook(event: str, args: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*args)

    def write_natively(keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        guard.check(args[1] if len(args) > 1 else kwargs.get(keyword), "write")
        return original(*args, **kwargs)

    sys.addaudithook(audit_hook)
    wrapt.register_post_import_hook(lambda _: never_trace(audit_hook), "torch")
    for target, keyword in _NATIVE_WRITERS.items():
        intercept(target, functools.partial(write_natively, keyword))
    for name in ("rename", "replace"):
        _wrap(name, functools.partial(_rename, [*view.policy.shared, *view.policy.writes]))
    if view.level == "landlock":
        _keep_folder(view.policy.own)


class _Guard:
    def __init__(self, view: View) -> None:
        self._view = view
        self._policy = view.policy
        self._busy = threading.local()

    def check(self, given: object, action: str, folder: int | None = None) -> None:
        """Raises `PermissionError`, or prepares the path for the action. `folder` is a `dir_fd`."""
        if not isinstance(given, str | bytes | os.PathLike) or vars(self._busy).get("is_set"):
            return
        self._busy.is_set = True
        try:
            refused = None
            with suppress(OSError, ValueError):  # The program's own call will report it.
                path = os.fsdecode(given)
                if not os.path.isabs(path):
                    start = os.getcwd() if folder in (None, -1) else os.readlink(f"/proc/self/fd/{folder}")
                    path = os.path.join(start, path)
                refused = self._refused(path, action)
        finally:
            self._busy.is_set = False
        if refused:
            raise PermissionError(
                errno.EACCES, "the test may not change this path, unless its key `writes` lists it", refused
            )

    def check_rename(self, source: object, target: object, source_folder: int, target_folder: int) -> None:
        self.check(source, "remove", source_folder)
        self.check(target, "replace", target_folder)

    def _refused(self, path: str, action: str) -> str | None:
        view, policy = self._view, self._policy
        if is_inside(path, [view.staging]):
            return None
        if view.level != "overlay":
            mirror.make_private(policy, os.path.normpath(path), with_content=action in ("write", "clear"))
        parent, name = os.path.split(path.rstrip("/"))
        path = os.path.realpath(path) if action == "write" else os.path.normpath(f"{os.path.realpath(parent)}/{name}")
        exists, rule = os.path.lexists(path), policy.rule(path)
        is_pointless = action == "clear" or (exists if action == "create" else action == "remove" and not exists)
        if is_pointless or rule == "shared" or is_inside(path, [policy.store]) or _is_stream(path):
            return None
        if view.level == "overlay":
            if os.statvfs(path if os.path.exists(path) else nearest_folder(path)).f_flag & os.ST_RDONLY:
                return path
            if action == "write" and os.path.isfile(path) and is_foreign(path) and os.access(path, os.W_OK):
                # The kernel cannot copy this file up, but it can replace it.
                os.replace(shutil.copy2(path, f"{path}.{os.urandom(4).hex()}"), path)
            return None
        if rule == "own" or (view.level == "python" and rule == "protected" and self._is_new(path, exists)):
            return None
        return None if view.level == "python" and "/__pycache__" in path else path

    def _is_new(self, path: str, exists: bool) -> bool:
        """Whether this test creates the path, or has created it or a folder above it."""

        def marker(created: object) -> pathlib.Path:
            return pathlib.Path(self._policy.store, f"created-{hashlib.sha256(os.fsencode(str(created))).hexdigest()}")

        if not exists and os.path.isdir(os.path.dirname(path)):
            marker(path).touch()
        return not exists or any(marker(one).exists() for one in (path, *pathlib.Path(path).parents))


def _is_stream(path: str) -> bool:
    """A device, a pipe or a socket."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path))


def _wrap(name: str, around: Callable[..., None]) -> None:
    intercept(("os", name), around)
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 has bound the originals there.
        setattr(accessor, name, getattr(os, name))


def _rename(shared: list[str], original: Callable[..., None], /, src: Any, dst: Any, **folders: int | None) -> None:
    """Copies where the isolation prevents a rename: between two mounts, or of a folder in an unprivileged overlay."""
    try:
        return _replace(original, src, dst, **folders)
    except OSError as error:
        source, target = os.fsdecode(src).rstrip("/"), os.fsdecode(dst).rstrip("/")
        # Removing the source would really delete a shared folder in it.
        holds_shared = any(is_inside(path, [os.path.realpath(source)]) for path in shared)
        if error.errno not in (errno.EXDEV, errno.EOVERFLOW) or any(folders.values()) or holds_shared:
            raise
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    draft = os.path.join(os.path.dirname(target), f".titan-test-{os.urandom(4).hex()}")
    if is_folder:
        shutil.copytree(source, draft, symlinks=True)
    else:
        shutil.copy2(source, draft, follow_symlinks=False)
    remove: Callable[[str], None] = shutil.rmtree if is_folder else os.unlink
    try:
        _replace(original, draft, target)
    except OSError:
        remove(draft)
        raise
    return remove(source)


def _replace(rename: Callable[..., None], source: Any, target: Any, **folders: int | None) -> None:
    """A single file under `writes` is a mount point, which can be written to but not replaced."""
    try:
        rename(source, target, **folders)
    except OSError as error:
        if error.errno != errno.EBUSY or any(folders.values()) or not all(map(os.path.isfile, (source, target))):
            raise
        shutil.copyfile(source, target)
        os.unlink(source)


def _keep_folder(own: str) -> None:
    """Landlock's right to the test's folder would be lost with the folder, so removing it only seems to succeed."""
    removed = threading.Event()

    def is_own(path: Any, options: dict[str, Any]) -> bool:
        return options.get("dir_fd") is None and os.path.realpath(os.fsdecode(path)) == own

    def rmdir(original: Callable[..., None], path: Any, **options: Any) -> None:
        return removed.set() if is_own(path, options) and not os.listdir(own) else original(path, **options)

    def mkdir(original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        return removed.clear() if removed.is_set() and is_own(path, options) else original(path, *args, **options)

    _wrap("rmdir", rmdir)
    _wrap("mkdir", mkdir)
