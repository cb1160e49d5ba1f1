"""The same as `titan-test run`."""

import sys

from torchtitan_lite.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
