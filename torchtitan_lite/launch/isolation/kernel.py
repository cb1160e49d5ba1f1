"""The Linux system calls that isolation needs, and that Python 3.10 does not wrap."""

import ctypes
import os
import struct
from collections.abc import Iterable
from contextlib import suppress

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_REC = 0x4000
MS_SLAVE = 0x80000

# These numbers are the same on every architecture that torch supports.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_RDONLY = 1, 4, 1
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
# Landlock's rights. The bits from 4 to 12 remove and create each kind of file.
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14

_libc = ctypes.CDLL(None, use_errno=True)


def _call(subject: str, function: str, *args: int | str | bytes | None) -> int:
    values = [ctypes.c_long(arg) if isinstance(arg, int) else arg and os.fsencode(arg) for arg in args]
    if (result := getattr(_libc, function)(*(b"" if value == "" else value for value in values))) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{subject}: {os.strerror(number)}")
    return result


def unshare(flags: int) -> None:
    _call("cannot make a namespace", "unshare", flags)


def join_namespace(pid: int, kind: str) -> None:
    with open(f"/proc/{pid}/ns/{kind}", "rb") as namespace:
        _call(f"cannot join the test's {kind} namespace", "setns", namespace.fileno(), 0)


def drop_capabilities() -> None:
    _call("cannot drop capabilities", "capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def mount(kind: str | None, target: str, flags: int = 0, options: str | None = None) -> None:
    _call(f"cannot mount {kind or 'anything'} on {target}", "mount", kind, target, kind, flags, options)


def clone_mounts(path: str) -> int:
    """A detached copy of the mounts at and below the path, which later changes of flags do not reach."""
    return _call(f"cannot bind {path}", "syscall", _OPEN_TREE, _AT_FDCWD, path, _OPEN_TREE_CLONE | _AT_RECURSIVE)


def attach_mounts(clone: int, target: str) -> None:
    _call(f"cannot bind {target}", "syscall", _MOVE_MOUNT, clone, "", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)


def make_read_only(path: str) -> None:
    flags = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    _call("cannot make mounts read-only", "syscall", _MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, flags, len(flags))


def _landlock_version() -> int:
    with suppress(OSError):
        return _call("Landlock", "syscall", _LANDLOCK_CREATE_RULESET, None, 0, 1)
    return 0


def has_landlock() -> bool:
    """Version 1 refuses every rename from one folder to another, which sound programs need."""
    return _landlock_version() >= 2


def allow_writes_only_to(paths: Iterable[str]) -> None:
    """For this process and its descendants. The paths must exist."""
    file_rights = _WRITE_FILE | (_TRUNCATE if _landlock_version() >= 3 else 0)
    rights = file_rights | _REMOVE_AND_MAKE | _REFER
    rules = _call("Landlock", "syscall", _LANDLOCK_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for path in paths:
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights if os.path.isdir(path) else file_rights, descriptor)
        _call(f"Landlock cannot allow {path}", "syscall", _LANDLOCK_ADD_RULE, rules, 1, rule, 0)
        os.close(descriptor)
    _call("Landlock", "prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("Landlock", "syscall", _LANDLOCK_RESTRICT_SELF, rules, 0)
    os.close(rules)
