"""Names modules as the records name their parameters."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from torchtitan_lite.compat.twins import wrapped_module


def module_names(root: nn.Module) -> dict[nn.Module, str]:
    """Paths from the root. A wrapper and the module inside it have one name."""
    names: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str) -> None:
        if module not in names:
            names[module] = name
            if (inner := wrapped_module(module)) is not None:
                visit(inner, name)
            else:
                for child_name, child in module.named_children():
                    visit(child, f"{name}.{child_name}".lstrip("."))

    visit(root, "")
    return names


def renaming(names: Mapping[nn.Module, str], name_of: Callable[[Tensor], str | None]) -> Callable[[str], str]:
    """Turns a path from the called module into the records' path, which may start above or below that module."""
    ours: list[str] = []
    theirs: list[str] = []
    for module, path in names.items():
        own = nn.Module.named_parameters(module, recurse=False)
        if found := [(attribute, name) for attribute, parameter in own if (name := name_of(parameter))]:
            ours, theirs = f"{path}.{found[0][0]}".lstrip(".").split("."), found[0][1].split(".")
            break
    while ours and theirs and ours[-1] == theirs[-1]:
        del ours[-1], theirs[-1]
    if ours and theirs:  # The parameter is tied, and has its other name.
        return str

    def rename(path: str) -> str:
        parts = path.split(".") if path else []
        return ".".join(theirs + parts[len(ours) :]) if parts[: len(ours)] == ours else path

    return rename
