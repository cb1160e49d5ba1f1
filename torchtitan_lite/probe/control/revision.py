"""Gives a rank another revision's code, where an editable install or `PYTHONPATH` would give it the working tree's."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from types import ModuleType

from torchtitan_lite.core.moves import Moves, moved_path, moved_text
from torchtitan_lite.probe.context import Instrument, ProbeContext


class OtherRevision(Instrument):
    """The runner does not trust it, and checks the files that the ranks read."""

    subject = "revision"
    setting = "controls.moves"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        import_from_revision(context.settings.controls.moves)


def import_from_revision(moves: Moves) -> None:
    """A warm server calls it too, before it preloads modules, since a library may import the project."""
    before, sys.path[:] = list(sys.path), [moved_path(folder, moves) for folder in sys.path]
    for name, value in os.environ.items():
        if "CACHE" not in name and (moved := moved_text(value, moves)) != value:
            os.environ[name] = moved
    _show_to_subprocesses([folder for folder in sys.path if folder not in before])
    sys.meta_path[:] = [_Finder(moves), *(finder for finder in sys.meta_path if not isinstance(finder, _Finder))]


class _Finder:
    def __init__(self, moves: Moves) -> None:
        self._moves = moves

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Asks the other finders, and moves their answer. A submodule follows its package."""
        if path is not None:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        if (spec := next(filter(None, (finder.find_spec(name, None, target) for finder in others)), None)) is None:
            return None
        places = list(spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else []))
        if (moved := [moved_path(place, self._moves) for place in places]) == places:
            return spec
        if spec.origin is None:  # A namespace package.
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = moved
            return spec
        return self._in_revision(name, places[0], moved[0])

    def _in_revision(self, name: str, place: str, moved: str) -> ModuleSpec:
        parent, copy = os.path.dirname(moved), self._moves[0][1]
        # An editable install may give a folder another name, and the package may have moved since.
        spec = PathFinder.find_spec(os.path.basename(moved).partition(".")[0], [parent, copy, f"{copy}/src"])
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
        if spec.name != name:
            spec = spec_from_file_location(name, spec.origin) or spec
        elif parent not in sys.path:
            _show_to_new_interpreters(name, spec)
        if spec.submodule_search_locations is not None and any(place == move[0] for move in self._moves):
            spec.submodule_search_locations.append(place)  # What was built or generated at install is only there.
        return spec


def _show_to_new_interpreters(name: str, spec: ModuleSpec) -> None:
    """A data loader's spawned workers have no probe, but they inherit `sys.path`."""
    folder = os.path.dirname((spec.submodule_search_locations or [str(spec.origin)])[0])
    installed = (index for index, entry in enumerate(sys.path) if os.path.isdir(os.path.join(entry, name)))
    sys.path.insert(next(installed, len(sys.path)), folder)
    _show_to_subprocesses([folder])


def _show_to_subprocesses(folders: list[str]) -> None:
    known = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if new := [folder for folder in folders if folder not in known]:
        os.environ["PYTHONPATH"] = os.pathsep.join([*known, *new])
