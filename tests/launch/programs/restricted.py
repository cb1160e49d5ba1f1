"""`restricted.py LEVEL UID COMMAND...` runs a command as on a machine that offers only that level of isolation.

It forbids system calls as a container does. Root can also become another user.
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

from torchtitan_lite.launch.isolation import kernel

UNSHARE = {"x86_64": 272, "aarch64": 97}[platform.machine()]
LANDLOCK_CREATE_RULESET = 444
FORBIDDEN = {"overlay": [], "landlock": [UNSHARE], "python": [UNSHARE, LANDLOCK_CREATE_RULESET]}
TEAM = 54322


def forbid(calls):
    load_number, jump_if_equal, answer, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | errno.EPERM
    steps = [(load_number, 0, 0, 0)]
    for call in calls:
        steps += [(jump_if_equal, 0, 1, call), (answer, 0, 0, fail)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def become(uid):
    """In a private mount namespace, the closed folders above the interpreter and the test are replaced by open ones."""
    kernel.unshare(kernel.CLONE_NEWNS)
    kernel.mount(None, "/", kernel.MS_REC | kernel.MS_SLAVE)
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, __file__, kernel.__file__, ".")]
    parents = {parent: parent.stat() for path in needed for parent in path.parents}
    for closed in sorted(path for path, status in parents.items() if status.st_uid != uid and not status.st_mode & 1):
        children = {closed / path.relative_to(closed).parts[0] for path in needed if closed in path.parents}
        clones = {child: kernel.clone_mounts(str(child)) for child in children}
        kernel.mount("tmpfs", str(closed), options="mode=755")
        for child, clone in clones.items():
            child.mkdir()
            kernel.attach_mounts(clone, str(child))
    os.chdir(needed[-1])
    os.setgroups([TEAM])
    os.setgid(uid)
    os.setuid(uid)


if __name__ == "__main__":
    level, uid, *command = sys.argv[1:]
    if int(uid) != os.getuid():
        become(int(uid))
    forbid(FORBIDDEN[level])
    os.execvp(command[0], command)
