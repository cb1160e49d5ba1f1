import sys

from torchtitan_lite.cli.main import main

sys.exit(main())
