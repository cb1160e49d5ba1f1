"""`python boot.py MODULE:FUNCTION ARGS...` calls a function of this package, under any interpreter that has torch."""

import sys

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # This folder's files would shadow the standard library's.

    import os
    import pkgutil
    from importlib.machinery import ModuleSpec, PathFinder

    class FolderFinder:
        """Finds the probe, and those of its libraries that this interpreter lacks, where the runner has them."""

        def __init__(self, folders: dict[str, str]) -> None:
            self.folders = folders

        def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
            return PathFinder.find_spec(name, [self.folders[name]]) if name in self.folders else None

    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    libraries = dict(item.split("=", 1) for item in os.environ["TITAN_TEST_LIBRARIES"].split(os.pathsep) if item)
    sys.meta_path = [FolderFinder({"torchtitan_lite": package_parent}), *sys.meta_path, FolderFinder(libraries)]
    boot = sys.modules["__main__"]  # A rank replaces this entry, and the module must stay alive.
    sys.exit(pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:]))
