"""Tells the user's own source files from libraries. Ranks import this module, so it uses the standard library only."""

import re

LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3|^<|torchinductor")
PROBE = re.compile(r"torchtitan_lite/(launch|probe|compat)/|runpy(\.py|>)$|/wrapt/")


def is_users(file: str) -> bool:
    return not (LIBRARY.search(file) or PROBE.search(file) or "torchtitan_lite/simulated_gpu/" in file)
