"""Standard output, for text that the user or a rank wrote."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.text import Text

from torchtitan_lite.core.text import printable

PIPE_WIDTH = 120


class Screen(Console):
    """Takes no markup from text, and falls silent when its reader leaves, so that a run goes on to write its files."""

    def __init__(self) -> None:
        attached = sys.stdout is not None and sys.stdout.isatty()
        super().__init__(
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            width=None if attached or os.environ.get("COLUMNS", "").isdigit() else PIPE_WIDTH,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self.can_redraw = attached and self.is_interactive and not os.environ.get("CI")

    def text(self, words: str, style: str = "") -> Text:
        # CI runners take `##[` anywhere in a line for a command.
        safe = printable(words).replace("##[", "## [")
        return Text(safe.encode(self.encoding, "backslashreplace").decode(self.encoding), style)

    def say(self, *parts: str | Text) -> None:
        """Print one line and leave its wrapping to the terminal, so that it can be copied whole."""
        text = Text.assemble(*(self.text(part) if isinstance(part, str) else part for part in parts))
        # They also take a line that starts with `::` for one.
        if text.plain.lstrip().startswith("::"):
            text = Text("| ") + text
        with self.tolerating_hangup():
            self.print(text, soft_wrap=True)

    def show(self, block: RenderableType) -> None:
        with self.tolerating_hangup():
            self.print(block)

    @contextmanager
    def tolerating_hangup(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())
