"""The level `overlay`: a process that builds one job's mount namespace, and holds it while the job's ranks join it.

Everything is read-only, but for the shared paths and for overlays, whose upper layers are in the test's store. Each job
starts this module in a new interpreter, so it imports little.

Limits, of which the first three do not apply to root:
- A working directory with a mount below it gets no overlay, and other users' files seem to belong to `nobody`.
- Renaming a folder that was there before needs a copy, which Python and `mv` make and a native library does not.
- The kernel cannot copy up what has another owner or group. That is worked around for the folders among the first
  `_MOST_ENTRIES` entries, and for files that Python or `torch.save` writes. Other such writes are refused.
- New files outside the working directory are possible in the home folder, below a writable folder in the top two
  levels of the root file system, and near the paths that the test names. Other file systems are read-only.
- A running job may not notice a file that the user adds below its working directory.
"""

import fcntl
import json
import os
import re
import signal
import stat
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from torchtitan_lite.launch.isolation import kernel
from torchtitan_lite.launch.isolation.policy import Policy, is_inside, nearest_folder

LAYERS = "layers"
"""In the store. Each of its folders has the overlay's `upper`, and a link `root` to the folder that it covers."""

_SYSTEM_FOLDERS = ("/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/lost+found", "/run", "/sbin", "/snap", "/usr")
_HUB_PREFIX = ".titan-test-"
_MOST_ENTRIES = 10_000
_MOST_ENTRIES_PER_FOLDER = 500


def hold(detached: str = "") -> None:
    """Reads a policy, answers with the staging folder's path in the namespace, and ends at the next line."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of a job.
    if detached and os.fork():
        return
    policy = Policy(*json.loads(sys.stdin.readline()))
    # The probe's files are reached through this folder, which a program that clears its own folders does not touch.
    hub = f"/dev/shm/{_HUB_PREFIX}{os.urandom(6).hex()}"
    try:
        _remove_abandoned_hubs()
        os.mkdir(hub, 0o700)
        fcntl.flock(os.open(hub, os.O_RDONLY), fcntl.LOCK_SH)
        if (child := os.fork()) != 0:  # Inside the namespace the folder is a mount point, and cannot be removed.
            os.waitpid(child, 0)
            os.rmdir(hub)
            return
        _Builder(policy, hub).build()
        print(json.dumps({"holder": os.getpid(), "staging": f"{hub}/staging"}), flush=True)
        sys.stdin.readline()
    except OSError as error:
        print(json.dumps({"problem": f"{error.strerror}: {error.filename}".removesuffix(": None")}), flush=True)


def _remove_abandoned_hubs() -> None:
    """A holder that was killed leaves its empty folder. A living one locks its folder right after it has made it."""
    for path in (f"/dev/shm/{name}" for name in os.listdir("/dev/shm") if name.startswith(_HUB_PREFIX)):
        with suppress(OSError):
            if time.time() - os.lstat(path).st_mtime > 60:
                fcntl.flock(os.open(path, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.rmdir(path)


class _Builder:
    def __init__(self, policy: Policy, hub: str) -> None:
        self._policy = policy
        self._hub = hub
        with open("/proc/self/mountinfo", "rb") as table:
            points = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), row.split()[4]) for row in table)
            self._mount_points = sorted(set(map(os.fsdecode, points)))

    def build(self) -> None:
        policy = self._policy
        entries = list(_first_entries(policy))
        links = [os.path.realpath(entry.path) for entry in entries if entry.is_symlink()]
        wanted = [nearest_folder(path) for path in {policy.own, policy.cwd, *policy.named, *policy.writes, *links}]
        roots = self._roots(wanted)
        # A user namespace maps one user and one group. The kernel cannot copy up a folder of any other, so the mask
        # has a folder of ours in its place.
        foreign = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False) and is_foreign(entry.path)]
        self._masked = [*wanted, *(path for path in foreign if os.access(path, os.W_OK))]
        os.setxattr(policy.store, "user.titan-test", b"")  # Without attributes, an overlay fails only when it is used.
        self._is_privileged = _enter_namespaces()
        kernel.mount(None, "/", kernel.MS_REC | kernel.MS_SLAVE)
        shared = [path for path in (*policy.shared, *policy.writes, policy.cwd) if policy.rule(path) == "shared"]
        # An overlay would hide a mounted file, and cut a socket or a pipe off from its other end.
        files = [path for path in self._mount_points if is_inside(path, roots) and not os.path.isdir(path)]
        files += [entry.path for entry in entries if not (entry.is_symlink() or entry.is_file() or entry.is_dir())]
        clones = {path: kernel.clone_mounts(path) for path in shared if os.path.exists(path)}
        inner = {name: kernel.clone_mounts(getattr(policy, name)) for name in ("staging", "store")}
        kernel.make_read_only("/")
        clones |= {path: kernel.clone_mounts(path) for path in files if policy.rule(path) != "shared"}
        lowers = {root: os.open(root, os.O_PATH) for root in roots}
        for path in sorted(path for path in clones if is_inside(self._hub, [path])):
            kernel.attach_mounts(clones.pop(path), path)
        kernel.mount("tmpfs", self._hub)
        for name, clone in inner.items():
            os.mkdir(f"{self._hub}/{name}")
            kernel.attach_mounts(clone, f"{self._hub}/{name}")
        masks = {root: self._mask(root, f"{self._hub}/mask{number}") for number, root in enumerate(roots)}
        for path in sorted({*clones, *roots}):  # A folder comes before what is in it.
            try:
                if path in clones and path == policy.own:
                    os.makedirs(path, exist_ok=True)
                if path in clones and os.path.exists(path):  # An earlier job may have deleted its folder.
                    kernel.attach_mounts(clones[path], path)
                elif path in roots and os.path.isdir(path):
                    self._overlay(path, lowers[path], masks[path])
            except OSError:
                if policy.rule(path) != "protected" or is_inside(policy.cwd, [path]) or is_inside(policy.out, [path]):
                    raise
        os.stat(f"{self._hub}/staging")

    def _roots(self, wanted: list[str]) -> list[str]:
        """The folders to cover: the private ones, and protected ones in which the test may want to create files."""
        policy = self._policy
        own = (policy.cwd, policy.out, *policy.scratch, *policy.private)
        roots = {path for path in own if policy.rule(path) == "private"}
        for path in (*wanted, *self._writable_folders("/", depth=2)):
            widest = None
            while path != "/" and path not in _SYSTEM_FOLDERS and not self._mounts_below(path):
                if policy.rule(path) == "protected" and not os.path.islink(path) and os.path.isdir(path):
                    widest = path if os.access(path, os.W_OK) else widest
                elif policy.rule(path) == "shared":
                    break
                path = os.path.dirname(path)
            roots.update([widest] if widest else [])
        if "/" in roots:
            raise OSError(0, "an overlay cannot cover /")
        # One overlay serves the folders inside it, unless a shared folder comes between.
        outermost = [
            root
            for root in roots
            if not is_inside(root, roots - {root}) or policy.rule(os.path.dirname(root)) == "shared"
        ]
        below = [path for root in outermost for path in self._mounts_below(root) if policy.rule(path) != "shared"]
        return sorted({*outermost, *filter(os.path.isdir, below)})

    def _writable_folders(self, parent: str, depth: int) -> Iterator[str]:
        """It leaves other file systems alone, since one may hang."""
        with suppress(OSError), os.scandir(parent) as entries:
            for entry in islice(entries, _MOST_ENTRIES_PER_FOLDER):
                if entry.path in (*self._mount_points, *_SYSTEM_FOLDERS) or not entry.is_dir(follow_symlinks=False):
                    continue
                if os.access(entry.path, os.W_OK):
                    yield entry.path
                elif depth > 1:
                    yield from self._writable_folders(entry.path, depth - 1)

    def _mounts_below(self, folder: str) -> list[str]:
        return [point for point in self._mount_points if point.startswith(f"{folder}/")]

    def _mask(self, root: str, mask: str) -> str:
        """A layer above the user's files, which hides the runner's files."""
        policy = self._policy

        def add_folder(path: str) -> None:
            if not os.path.isdir(copy := mask + path.removeprefix(root)):
                if path != root:
                    add_folder(os.path.dirname(path))
                _copy_folder(path, copy)

        for folder in (root, *self._masked):
            if is_inside(folder, [root]):
                add_folder(folder)
        for path in policy.hidden_paths:
            if is_inside(path, [root]) and path != root:
                add_folder(os.path.dirname(path))
                os.mknod(mask + path.removeprefix(root), stat.S_IFCHR)  # A whiteout.
        return mask

    def _overlay(self, root: str, lower: int, mask: str) -> None:
        layers = f"{self._hub}/store/{LAYERS}"
        os.makedirs(layers, exist_ok=True)
        known = {os.readlink(f"{layers}/{name}/root"): name for name in os.listdir(layers)}
        layer = f"{layers}/{known.get(root, len(known))}"
        if root not in known:
            os.mkdir(layer)
            os.symlink(root, f"{layer}/root")
            _copy_folder(mask, f"{layer}/upper")
        # `volatile` spares a sync of the whole disk at the end of each job. It needs a new work folder each time.
        os.mkdir(work := f"{layer}/work-{os.urandom(4).hex()}")
        options = f"lowerdir={mask}:/proc/self/fd/{lower},upperdir={layer}/upper,workdir={work},volatile,index=off"
        options += ",redirect_dir=on,metacopy=off" if self._is_privileged else ",userxattr"
        kernel.mount("overlay", root, options=options)


def is_foreign(path: str) -> bool:
    """Whether it has an owner or a group that an unprivileged user's namespace does not map."""
    with suppress(OSError):
        status = os.lstat(path)
        return os.geteuid() != 0 and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
    return False


def _copy_folder(source: str, target: str) -> None:
    """Without its content."""
    status = os.stat(source)
    os.mkdir(target)
    os.chmod(target, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    if os.geteuid() == 0:
        with suppress(OSError):
            os.chown(target, status.st_uid, status.st_gid)


def _first_entries(policy: Policy) -> Iterator["os.DirEntry[str]"]:
    """The top of the working directory's tree. A large data folder must not slow a job's start."""
    folders, left = deque([policy.cwd]), _MOST_ENTRIES
    while folders and left > 0:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in islice(entries, _MOST_ENTRIES_PER_FOLDER):
                left -= 1
                yield entry
                is_tools = entry.name in (".git", "site-packages") or entry.path == policy.out
                if entry.is_dir(follow_symlinks=False) and not is_tools:
                    folders.append(entry.path)


def _enter_namespaces() -> bool:
    """Returns whether this is the machine's real root, who needs no user namespace. The ids stay as they are."""
    uid, gid = os.geteuid(), os.getegid()
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    if uid != 0:
        kernel.unshare(kernel.CLONE_NEWUSER | kernel.CLONE_NEWNS)
        _write_maps(os.getpid(), maps)
        return False
    # Root in a container keeps its access to other users' files only if the new namespace maps them all.
    maps = {}
    for name in ("uid_map", "gid_map"):
        with open(f"/proc/self/{name}") as ranges:
            maps[name] = "\n".join(f"{first} {first} {count}" for first, _, count in map(str.split, ranges))
    with suppress(PermissionError):
        kernel.unshare(kernel.CLONE_NEWNS)
        return maps["uid_map"] == f"0 0 {2**32 - 1}"
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:  # Only a process outside the namespace may write such maps.
        try:
            os.close(writer)
            os.read(reader, 1)
            _write_maps(os.getppid(), maps)
        finally:
            os._exit(0)
    try:
        kernel.unshare(kernel.CLONE_NEWUSER | kernel.CLONE_NEWNS)
    finally:
        os.close(writer)
        os.waitpid(child, 0)
    return False


def _write_maps(pid: int, maps: dict[str, str]) -> None:
    for name, text in maps.items():
        with open(f"/proc/{pid}/{name}", "w") as file:
            file.write(text)
