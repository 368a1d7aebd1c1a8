"""The live progress bar. Only a terminal loads this module, and rich with it."""

import contextlib
import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evalfleet_cli.render.text import paint
from evalfleet_core.base.figures import duration
from evalfleet_core.model.experiments import Progress


class Bar:
    """A bar over rows of figures. It draws `shown` a few times a second, and leaves nothing behind."""

    def __init__(self, progress: Progress, rows: list[list[str]]) -> None:
        self.shown = progress, rows
        self._since = time.monotonic()
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._live = Live(console=self._console, get_renderable=self._draw, transient=True)
        self._live.start(refresh=True)

    def print(self, line: str) -> None:
        with contextlib.suppress(OSError):  # The terminal may be gone by morning.
            self._console.print(Text.from_ansi(line), soft_wrap=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _draw(self) -> Group:
        progress, rows = self.shown
        bar = ProgressBar(progress["total"], progress["done"], width=40, complete_style="cyan")
        top = Table.grid(padding=(0, 2))
        top.add_row(bar, Text.from_ansi(paint(duration(max(time.monotonic() - self._since, 1)), "quiet")))
        return Group(top, *(Text.from_ansi(" · ".join(row)) for row in rows if row))
