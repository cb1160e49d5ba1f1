"""What a script's source says about it, read without running it."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

_IN_EVERY_SERVER = ("torch", "numpy", "torchtitan_lite")
_CHANGES_IMPORTS = re.compile(r"\benviron\b|\bputenv\b|\bload_dotenv\b|\bsys\.path\b")
_IS_LAZY = re.compile(rb"_LazyModule|^def __getattr__", re.MULTILINE)
_SPAWNS = re.compile(r"\b(mp|multiprocessing)\.(spawn|start_processes)$|^(spawn|start_processes)$")


def calls_spawn(script: Path) -> bool:
    """Whether the script may start its own workers."""
    calls = (node for node in ast.walk(parse_script(script)) if isinstance(node, ast.Call))
    return any(_SPAWNS.search(ast.unparse(call.func)) for call in calls)


def module_file(module: str, cwd: Path) -> Path | None:
    """The file that `python -m` would run. Nothing is imported to find it."""
    folders, spec = [str(cwd), *sys.path], None
    for part in [*module.split("."), "__main__"]:
        if (spec := PathFinder.find_spec(part, folders)) is None or spec.submodule_search_locations is None:
            break
        folders = [os.path.join(folder, part) for folder in folders]
    return Path(spec.origin) if spec and spec.origin else None


def libraries_to_preload(script: Path | None, module: str | None, cwd: Path) -> list[str]:
    """The installed libraries that the program, or a module beside it, always imports.

    The list ends where the code first touches the environment or `sys.path`, since later imports may depend on that.
    """
    file = script or (module_file(module, cwd) if module else None)
    libraries: dict[str, None] = {}
    for statement in _statements(file, script.resolve().parent if script else cwd, set()) if file else ():
        if isinstance(statement, ast.Import | ast.ImportFrom):
            libraries.update(dict.fromkeys(_installed(statement)))
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _CHANGES_IMPORTS.search(
            ast.unparse(statement)
        ):
            break
    return list(libraries)


def parse_script(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])  # The job will report it.


def _statements(file: Path, folder: Path, seen: set[str]) -> Iterator[ast.stmt]:
    """The statements that always run, in order, with those of a local module in place of its import."""
    for statement in _always_run(parse_script(file).body, is_main=not seen):
        if isinstance(statement, ast.Import):
            imports: list[tuple[str, ast.stmt]] = [(name.name, ast.Import([name])) for name in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            imports = [] if statement.level else [(statement.module or "", statement)]
        else:
            imports = []
            yield statement
        for module, one_import in imports:
            path = folder.joinpath(*module.split("."))
            local = next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)
            if local is None:
                yield one_import
            elif module not in seen:
                seen.add(module)
                yield from _statements(local, folder, seen)


def _always_run(
    body: list[ast.stmt], is_main: bool = True, functions: dict[str, ast.FunctionDef] | None = None
) -> Iterator[ast.stmt]:
    """The statements in order, with those below the main guard and those of the functions that they call."""
    functions = {} if functions is None else functions
    for statement in body:
        if isinstance(statement, ast.FunctionDef):
            functions[statement.name] = statement
        if is_main and isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from _always_run(statement.body, is_main, functions)
            continue
        yield statement
        nodes = ast.walk(statement) if isinstance(statement, ast.Expr | ast.Assign | ast.Return) else ()
        for name in (node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            if name in functions:
                yield from _always_run(functions.pop(name).body, is_main, functions)


def _installed(statement: ast.Import | ast.ImportFrom) -> list[str]:
    module = statement.names[0].name if isinstance(statement, ast.Import) else statement.module or ""
    package = module.partition(".")[0]
    spec = PathFinder.find_spec(package, [folder for folder in sys.path if folder.endswith("-packages")])
    if spec is None or spec.origin is None or package in _IN_EVERY_SERVER or package in sys.stdlib_module_names:
        return []
    # A package such as transformers imports almost nothing until one of its names is used.
    if isinstance(statement, ast.ImportFrom) and module == package and _IS_LAZY.search(Path(spec.origin).read_bytes()):
        return [package, *(f"{package}.{name.name}" for name in statement.names if name.name != "*")]
    return [module]
