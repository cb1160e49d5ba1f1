"""Standard output that is safe for text written by the user or a rank."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.text import Text

from torchtitan_lite.core.text import printable

PIPE_WIDTH = 120


class Screen(Console):
    """A console that treats markup as plain text. It survives a closed pipe, so the run can still write its reports."""

    def __init__(self) -> None:
        is_tty = sys.stdout is not None and sys.stdout.isatty()
        super().__init__(
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            width=None if is_tty or os.environ.get("COLUMNS", "").isdigit() else PIPE_WIDTH,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self.can_redraw = is_tty and self.is_interactive and not os.environ.get("CI")

    def text(self, content: str, style: str = "") -> Text:
        # CI runners treat `##[` anywhere in a line as a command.
        safe = printable(content).replace("##[", "## [")
        return Text(safe.encode(self.encoding, "backslashreplace").decode(self.encoding), style)

    def say(self, *parts: str | Text) -> None:
        """Print one line and leave its wrapping to the terminal, so that it can be copied whole."""
        text = Text.assemble(*(self.text(part) if isinstance(part, str) else part for part in parts))
        # GitHub Actions treats a line that starts with `::` as a command.
        if text.plain.lstrip().startswith("::"):
            text = Text("| ") + text
        with self.ignore_write_errors():
            self.print(text, soft_wrap=True)

    def show(self, block: RenderableType) -> None:
        with self.ignore_write_errors():
            self.print(block)

    @contextmanager
    def ignore_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        with open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), self.file.fileno())
