"""Reads a git repository. Nothing here writes to its tree, index, stash or list of worktrees."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchtitan_lite.core.errors import UsageError, did_you_mean

# Git sets these for a hook, and they would lead every command to the user's own index.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_SETTINGS = ("core.splitIndex=false", "core.sparseCheckout=false", "core.fsmonitor=false", "core.hooksPath=/dev/null")
_SUBMODULE_MODE = "160000"


class GitError(UsageError):
    pass


@dataclass(frozen=True)
class Repository:
    root: Path

    @staticmethod
    def around(folder: Path) -> "Repository":
        return Repository(Path(Repository(folder).git("rev-parse", "--show-toplevel")).resolve())

    def git(self, *args: str, **env: str) -> str:
        inherited = {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}
        command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), "-C", str(self.root), *args]
        try:
            answer = subprocess.run(
                command,
                env={**inherited, "GIT_OPTIONAL_LOCKS": "0", **env},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError as error:
            raise UsageError(f"git cannot be run: {error.strerror}; install it to compare revisions") from None
        if answer.returncode:
            raise GitError(f"git {args[0]} failed in {self.root}: {answer.stderr.decode(errors='replace').strip()}")
        return os.fsdecode(answer.stdout).removesuffix("\n")

    def _answer(self, *args: str) -> str | None:
        try:
            return self.git(*args)
        except GitError:
            return None

    def _names(self, *args: str) -> list[str]:
        return self.git(args[0], "-z", *args[1:]).split("\0")[:-1]

    def find(self, revision: str) -> str | None:
        return self._answer("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")

    def commit(self, revision: str, flag: str) -> str:
        """A checkout in CI often has a branch only as the remote's."""
        remotes = self.git("remote").split()
        for name in (revision, *(f"{remote}/{revision}" for remote in remotes)):
            if commit := self.find(name):
                return commit
        problem = f"{flag} {revision}: {self.root} has no such revision"
        if self._is_shallow:
            raise UsageError(f"{problem}, and is a shallow clone; run: {self._fetch_command}")
        names = self.git("for-each-ref", "--format=%(refname:short)").split()
        hint = did_you_mean(revision, names) or (f"; if a remote has it, run: {self._fetch_command}" if remotes else "")
        raise UsageError(problem + hint)

    def merge_base(self, revision: str, flag: str, head: str = "HEAD") -> str:
        if base := self._answer("merge-base", self.commit(revision, flag), head):
            return base
        problem = f"{flag} {revision}: it shares no commit with {head[:12]}"
        raise UsageError(
            f"{problem} in this shallow clone; run: {self._fetch_command}" if self._is_shallow else problem
        )

    @property
    def _is_shallow(self) -> bool:
        return self.git("rev-parse", "--is-shallow-repository") == "true"

    @property
    def _fetch_command(self) -> str:
        remotes = self.git("remote").split()
        remote = "origin" if "origin" in remotes or not remotes else remotes[0]
        deepen = ["--unshallow"] if self._is_shallow else []
        return shlex.join(["git", "fetch", *deepen, "--tags", remote, f"+refs/heads/*:refs/remotes/{remote}/*"])

    def describe(self, commit: str) -> str:
        return self.git("log", "-1", "--no-show-signature", "--format=%h %s", commit, "--")

    def tree(self, commit: str) -> str:
        return self.git("rev-parse", f"{commit}^{{tree}}")

    def working_files(self) -> tuple[list[str], list[str], list[str]]:
        """The tracked files; the outermost untracked paths; the Python files among those that git does not ignore."""
        tracked, untracked = [], [name.rstrip("/") for name in self._names("ls-files", "--others", "--directory")]
        code = self._names("ls-files", "--others", "--exclude-standard", "*.py")
        for entry in self._names("ls-files", "--stage"):
            name = entry.partition("\t")[2]
            if not entry.startswith(_SUBMODULE_MODE):
                tracked.append(name)
            elif (self.root / name / ".git").exists():
                inner = Repository(self.root / name).working_files()
                for ours, theirs in zip((tracked, untracked, code), inner, strict=True):
                    ours += [f"{name}/{path}" for path in theirs]
        return tracked, untracked, code

    def export(self, commit: str, target: Path) -> Iterator[str]:
        """Writes the commit's files, with those of its submodules, and yields their paths.

        The copy is a repository that borrows this one's objects, since scripts ask git for their version.
        """
        target.mkdir(parents=True, exist_ok=True)
        object_format = self.git("rev-parse", "--show-object-format")
        Repository(target).git("init", "--quiet", "--template=", f"--object-format={object_format}")
        own = target / ".git"
        (own / "objects/info/alternates").write_bytes(os.fsencode(self._git_path("objects")))
        (own / "packed-refs").write_bytes(
            os.fsencode(f"{tags}\n" if (tags := self._answer("show-ref", "--tags")) else "")
        )
        (own / "HEAD").write_text(f"{commit}\n")
        for command in [("read-tree", "--no-recurse-submodules", commit), ("checkout-index", "--all", "--force")]:
            # This repository's filters apply, as for Git LFS.
            self.git(*command, GIT_INDEX_FILE=str(own / "index"), GIT_WORK_TREE=str(target), GIT_DIR=self._git_dir)
        for entry in self._names("ls-tree", "-r", commit):
            fields, _, name = entry.partition("\t")
            mode, _, sha = fields.split()
            if mode != _SUBMODULE_MODE:
                yield name
            elif submodule := self._submodule(name, sha):
                yield from (f"{name}/{path}" for path in submodule.export(sha, target / name))

    @property
    def _git_dir(self) -> str:
        return self.git("rev-parse", "--absolute-git-dir")

    def _git_path(self, name: str) -> Path:
        return self.root / self.git("rev-parse", "--git-path", name)

    def _submodule(self, name: str, commit: str) -> "Repository | None":
        """None for one that was never fetched, which the working tree lacks too."""
        place = self.root / name if (self.root / name / ".git").exists() else self._git_path(f"modules/{name}")
        if not place.is_dir():
            return None
        if not (submodule := Repository(place)).find(commit):
            fetch = shlex.join(["git", "-C", str(place), "fetch", "origin", commit])
            raise UsageError(f"the submodule {name} lacks the commit {commit[:12]}; run: {fetch}")
        return submodule
