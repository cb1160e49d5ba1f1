"""What `torch.compile` did."""

from torchtitan_lite.results.base import Model


class Recompile(Model):
    frame: str
    guard: str
    step: int | None = None
    """The step under way, counted from 1 within its run. Only the runner's own traces have it."""


class GraphBreak(Model):
    reason: str
    source: str | None = None
    """`file:line`."""


class CompiledFrame(Model):
    compile_id: str
    name: str = ""
    source: str | None = None
    seconds: float = 0.0
    phases: dict[str, float] = {}
    """Seconds by phase, each microsecond counted once."""
    cache_hits: int = 0
    cache_misses: int = 0
    graph: str | None = None
    """A digest of the captured graph, equal on ranks that compiled the same."""
    error: str | None = None
    """Why the compile failed, if it did."""


class RankCompile(Model):
    rank: int | None = None
    run: int = 1
    seconds: float = 0.0
    unattributed: dict[str, float] = {}
    """Seconds that no compile metric counts, by span name."""
    runtime: dict[str, float] = {}
    """Seconds of CUDA graph recording and autotuning, by name."""
    frames: list[CompiledFrame] = []
    recompiles: list[Recompile] = []
    graph_breaks: list[GraphBreak] = []
    checkpointed_regions: int = 0
    """Activation checkpointing regions in the graphs that were captured."""


class CompileSummary(Model):
    """The four figures are each the largest over the ranks."""

    seconds: float = 0.0
    unattributed_seconds: float = 0.0
    recompiles: int = 0
    graph_breaks: int = 0
    ranks: list[RankCompile] = []
    warnings: list[str] = []


class CacheWait(Model):
    """One rank's remote gets or puts on one kind of cache."""

    rank: int
    cache: str
    operation: str
    count: int = 0
    seconds: float = 0.0
    longest_seconds: float = 0.0
    hits: int = 0
    misses: int = 0
    errors: int = 0
