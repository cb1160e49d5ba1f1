"""Limits on a suite. Each lies well above real use; input beyond one is refused before any work is done."""

DEFAULT_NGPU = 4

MAX_TESTS = 100_000
MAX_RANKS = 4096
MAX_RUNS = 100
MAX_MATRIX_TESTS = 10_000
MAX_MATRIX_AXES = 32
MAX_PAIRWISE_PAIRS = 20_000
MAX_MATCHES_CHAIN = 100
MAX_NAME_BYTES = 200
MAX_TEXT_LENGTH = 100_000
MAX_SECONDS = 30 * 24 * 3600
MAX_SHARDS = 256  # GitHub Actions starts no more jobs from one matrix.
