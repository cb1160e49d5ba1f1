"""Records the options that a script parses, so that the runner can find those for its batch size and checkpoints."""

import argparse
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torchtitan_lite.core.records import Option, OptionsRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext

_MOST_LEVELS = 8


class OptionRecorder(Instrument):
    """Free text is left out, since it may hold a secret."""

    subject, writes = "options", (OptionsRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._has_looked_at_globals = False

    def on_parse_arguments(
        self, original: Original, parser: argparse.ArgumentParser, args: Any = None, *more: Any, **options: Any
    ) -> Any:
        result = original(parser, args, *more, **options)
        with self.guard():
            if _is_command_line(args):
                self._write(_declared(parser, result[0]))
        return result

    def on_compose_config(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        with self.guard():
            values = _leaves(sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False))
            self._write(_option(key, value, "assignment") for key, value in values if not key.startswith("hydra."))
        return config

    def on_jsonargparse(self, original: Original, parser: Any, args: Any = None, *more: Any, **options: Any) -> Any:
        config = original(parser, args, *more, **options)
        with self.guard():
            values = config.as_dict()
            if _is_command_line(args) and getattr(parser, "parent_parser", None) is None:
                while isinstance(command := values.get("subcommand"), str):
                    values = values.get(command, {})
                self._write(_option(f"--{key}", value, "value") for key, value in _leaves(values))
        return config

    def on_tyro(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        with self.guard():
            if _is_command_line(kwargs.get("args")):
                self._write(
                    _option(f"--{key.replace('_', '-')}", value, "switch" if isinstance(value, bool) else "value")
                    for key, value in _leaves(config[0] if kwargs.get("return_unknown_args") else config)
                )
        return config

    def on_click(self, original: Original, command: Any, context: Any) -> Any:
        with self.guard():
            self._write(
                _option(
                    max(one.opts, key=len),
                    context.params.get(one.name),
                    "switch" if one.is_flag else "value",
                    choices=getattr(one.type, "choices", ()),
                )
                for one in command.params
                if one.param_type_name == "option"
            )
        return original(command, context)

    def on_init_process_group(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """The script may go on to divide its batch size by the number of ranks."""
        with self.guard():
            self._look_at_globals()
        return original(*args, **kwargs)

    def optimizer_created(self, optimizer: Any) -> None:
        self._look_at_globals()

    def _look_at_globals(self) -> None:
        """A script may have no parser, and set its global variables from `--name=value`, as nanoGPT does."""
        if self._has_looked_at_globals:
            return
        self._has_looked_at_globals = True
        variables, frame = vars(sys.modules["__main__"]), sys._getframe()
        while frame.f_back and not (frame.f_globals is variables and frame.f_code.co_name == "<module>"):
            frame = frame.f_back
        given = [arg[2:].partition("=")[0] for arg in sys.argv[1:] if arg.startswith("--")]
        is_named = all(name in variables for name in given) and (
            given or {"exec", "globals"} & set(frame.f_code.co_names)
        )
        if is_named and all("=" in arg for arg in sys.argv[1:] if arg.startswith("--")):
            self._write(
                _option(f"--{name}", value, "assignment")
                for name, value in list(variables.items())
                if type(value) in (bool, int, float, str) and not name.startswith("_")
            )

    def _write(self, options: Iterator[Option]) -> None:
        if self.context.rank == 0 and not self.context.steps_done and (found := list(options)):
            self._has_looked_at_globals = True
            self.context.write(OptionsRecord(found))


def _is_command_line(args: Any) -> bool:
    """A library may parse a list of its own, which no argument of the job would reach."""
    return args is None or not set(sys.argv[1:]).isdisjoint(map(str, args)) or not (args or sys.argv[1:])


def _declared(parser: argparse.ArgumentParser, parsed: Any) -> Iterator[Option]:
    for action in parser._actions:
        if action.option_strings and hasattr(parsed, action.dest):
            flag = next((one for one in action.option_strings if one.startswith("--")), action.option_strings[0])
            form, kind = "switch" if action.nargs == 0 else "value", getattr(action.type, "__name__", "")
            yield _option(flag, getattr(parsed, action.dest), form, kind, action.choices or ())


def _leaves(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested mappings and dataclasses, by their dotted names."""
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        config = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)}
    if isinstance(config, Mapping) and prefix.count(".") < _MOST_LEVELS:
        for key, value in config.items():
            yield from _leaves(value, f"{prefix}{key}.")
    elif prefix:
        yield prefix.removesuffix("."), config


def _option(flag: str, value: Any, form: Any, declared_type: str = "", choices: Iterable[Any] = ()) -> Option:
    texts = [str(choice) for choice in islice(choices, 32)]
    shown = value if type(value) in (bool, int, float) or (isinstance(value, str) and value in texts) else None
    kind = declared_type if value is None else type(value).__name__
    return Option(flag, shown, form, kind, texts, value is None or (isinstance(value, str) and not value))
