"""The live progress bar. Only a terminal loads this module, and rich with it."""

import contextlib
import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evalfleet_cli.render.progress import Moment, counts, running_scores
from evalfleet_cli.render.text import duration, paint


class Bar:
    """Draws `moment` a few times a second, however often it is set, and leaves nothing behind."""

    def __init__(self, moment: Moment) -> None:
        self.moment = moment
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
        moment = self.moment
        progress = moment.experiment["progress"]
        bar = ProgressBar(progress["total"], progress["done"], width=40, complete_style="cyan")
        top = Table.grid(padding=(0, 2))
        top.add_row(bar, Text.from_ansi(paint(duration(max(time.monotonic() - self._since, 1)), "quiet")))
        rows = counts(moment), running_scores(moment.experiment["tally"])
        return Group(top, *(Text.from_ansi(" · ".join(row)) for row in rows if row))
