"""`python boot.py MODULE:FUNCTION ARGS...` calls a function of this package, under any interpreter that has torch."""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # This folder's files would shadow the standard library's.

import os
import pkgutil
from importlib.machinery import ModuleSpec, PathFinder


def make_importable(libraries: str) -> None:
    """Find the probe, and those of its libraries that this interpreter lacks, where the runner has them.

    Simulated GPUs are added here too, since that must come before the import of torch.
    """

    class FolderFinder:
        def __init__(self, folders: dict[str, str]) -> None:
            self.folders = folders
            self.find = PathFinder.find_spec

        def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
            return self.find(name, [self.folders[name]]) if name in self.folders else None

    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    folders = dict(item.split("=", 1) for item in libraries.split(os.pathsep) if item)
    sys.meta_path = [FolderFinder({"torchtitan_lite": package_parent}), *sys.meta_path, FolderFinder(folders)]

    from torchtitan_lite import simulated_gpu

    if simulated_gpu.is_on():
        simulated_gpu.install()


if __name__ == "__main__":
    make_importable(os.environ["TITAN_TEST_LIBRARIES"])
    boot = sys.modules["__main__"]  # A rank replaces this entry, and the module must stay alive.
    sys.exit(pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:]))
elif __name__ == "spawned_worker":  # See `launch.spawn`.
    make_importable(globals()["libraries"])
