"""How a selection is run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

DEFAULT_TIMEOUT = 900.0
DEFAULT_STALL_TIMEOUT = 120.0
DEFAULT_COMPILE_CACHE_MB = 2000


@dataclass(frozen=True)
class Against:
    """The old side that each test is compared with."""

    revision: str | None = None
    python: str | None = None
    accept: tuple[str, ...] = ()
    """Globs of the tests that are meant to change."""
    overrides: tuple[str, ...] = ()
    """With `config_dir`, the selection flags that apply to the revision's own suite too."""
    config_dir: Path | None = None


@dataclass(frozen=True)
class Watching:
    """What the earlier runs of `--watch` tell the next one."""

    is_after_a_save: bool = False
    """Failures are reused too, and a source file counts only for the tests that read it."""
    failed: frozenset[str] = frozenset()
    """The tests that start first."""
    feeds: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    """By test, its `Manifest.first_feeds`."""


@dataclass(frozen=True)
class RunOptions:
    out: Path
    ngpu: int = 4
    device: Literal["auto", "cpu", "cuda", "simulated"] = "auto"
    launcher: str = "auto"
    """A key of `LAUNCHERS`."""
    jobs: int | None = None
    timeout: float | None = None
    """Wins over the suite's, as does `stall_timeout`."""
    stall_timeout: float | None = None
    retries: int = 0
    fail_fast: bool = False
    keep: Literal["failed", "all"] = "failed"
    verbose: bool = False
    compile_cache: bool = True
    compile_cache_dir: Path | None = None
    compile_cache_mb: int = DEFAULT_COMPILE_CACHE_MB
    slurm: Mapping[str, str | int] = field(default_factory=dict)
    passed_earlier: Mapping[str, str] = field(default_factory=dict)
    """The digests of the definitions, by name, of the tests that passed in this folder and that this run leaves out."""
    changed: bool = False
    """Reuse the passes whose inputs have not changed."""
    watch: Watching | None = None
    against: Against | None = None
    rerun: tuple[str, ...] = ()
    """The command that, followed by `--test NAME`, runs one test again."""

    @property
    def requires_gpus(self) -> bool:
        return self.device in ("cuda", "simulated")
