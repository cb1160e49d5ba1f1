"""The built-in trainer with a one-layer debug model, whose checkpoint is small enough to keep in the repository."""

import sys
from dataclasses import replace

from torchtitan_lite.trainer.__main__ import main
from torchtitan_lite.trainer.flavors import FLAVORS

FLAVORS["debugmodel"] = replace(FLAVORS["debugmodel"], dim=4, n_layers=1, n_heads=2, n_kv_heads=1, hidden_dim=4)
sys.exit(main(sys.argv[1:]))
