"""Records the options that a script parses, so that the runner can find those for its batch size and checkpoints."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torchtitan_lite.core.records import Option, OptionsRecord
from torchtitan_lite.probe.context import Instrument, Original


class OptionRecorder(Instrument):
    """Free text is left out, since it may hold a secret."""

    subject, writes = "options", (OptionsRecord,)

    def on_parse_arguments(
        self, original: Original, parser: argparse.ArgumentParser, args: Any = None, *more: Any, **options: Any
    ) -> Any:
        result = original(parser, args, *more, **options)
        with self.guard():
            # A library may parse a list of its own, which no argument of the job would reach.
            if args is None or not set(sys.argv[1:]).isdisjoint(args) or not (args or sys.argv[1:]):
                self._write(_declared(parser, result[0]))
        return result

    def on_compose_config(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        with self.guard():
            self._write(_assignable(sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)))
        return config

    def _write(self, options: Iterator[Option]) -> None:
        if self.context.rank == 0 and not self.context.steps_done and (found := list(options)):
            self.context.write(OptionsRecord(found))


def _declared(parser: argparse.ArgumentParser, parsed: Any) -> Iterator[Option]:
    for action in parser._actions:
        if action.option_strings and hasattr(parsed, action.dest):
            flag = next((one for one in action.option_strings if one.startswith("--")), action.option_strings[0])
            value, choices = getattr(parsed, action.dest), [str(choice) for choice in action.choices or ()][:32]
            kind = getattr(action.type, "__name__", "") if value is None else type(value).__name__
            form = "switch" if action.nargs == 0 else "value"
            yield Option(flag, _shown(value, choices), form, kind, choices)  # type: ignore[arg-type]


def _assignable(config: Mapping[str, Any], prefix: str = "") -> Iterator[Option]:
    for key, value in config.items():
        if not isinstance(value, Mapping):
            kind = "" if value is None else type(value).__name__
            yield Option(f"{prefix}{key}", _shown(value, []), "assignment", kind)
        elif prefix or key != "hydra":
            yield from _assignable(value, f"{prefix}{key}.")


def _shown(value: Any, choices: list[str]) -> Any:
    return value if type(value) in (bool, int, float) or (isinstance(value, str) and value in choices) else None
