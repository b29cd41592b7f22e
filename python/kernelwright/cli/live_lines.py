"""A line for each running cell, which is redrawn below what the cells have said."""

import contextlib
import re
import textwrap
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from kernelwright.pipeline.status import Progress

_FROM_A_CELL = re.compile(r"\[(\S+)\] (.*)", re.DOTALL)
_BAR_WIDTH = 10
#: Of a live line, all but the cell's id: phase, bar, amount, time, and the gaps between them.
_PHASE_WIDTH, _AMOUNT_WIDTH, _TIME_WIDTH, _GAPS = 10, 18, 6, 5


class LiveLines:
    """The state of the screen. Any thread may call its methods."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._running: list[Progress] = []
        self._last_speaker = ""
        self._printing = threading.Lock()

    @contextlib.contextmanager
    def watch(self, progress: Progress) -> Iterator[None]:
        """Give this cell a live line while the block runs."""
        self._running.append(progress)
        try:
            yield
        finally:
            self._running.remove(progress)

    def show(self, line: str) -> None:
        """Print a line that stays. A cell's id becomes a heading, as it would fill much of each."""
        found = _FROM_A_CELL.fullmatch(line)
        speaker, text = found.groups() if found else ("", line)
        with self._printing:
            if speaker and speaker != self._last_speaker:
                self._console.print(Text(speaker, style="bold"), soft_wrap=True)
            self._last_speaker = speaker
            self._console.print(Text(self._indented(text) if speaker else text), soft_wrap=True)

    def table(self) -> Table:
        """Return the live lines as they are now."""
        running = list(self._running)
        room = self._console.width - _PHASE_WIDTH - _BAR_WIDTH - _AMOUNT_WIDTH - _TIME_WIDTH - _GAPS
        room -= max((len(each.estimate()) for each in running), default=0)
        table = Table.grid(padding=(0, 1))
        table.add_column(no_wrap=True, max_width=max(room, 1), style="bold")
        for width in (_PHASE_WIDTH, _BAR_WIDTH, _AMOUNT_WIDTH):
            table.add_column(no_wrap=True, width=width)
        table.add_column(no_wrap=True, width=_TIME_WIDTH, justify="right")
        table.add_column(no_wrap=True)
        for each in running:
            bar = ProgressBar(each.total, each.done, width=_BAR_WIDTH) if each.total else ""
            figures = (each.amount(), each.elapsed(), each.estimate())
            table.add_row(Text(each.cell_id), each.phase, bar, *figures)
        return table

    def _indented(self, text: str) -> str:
        """Indent the text. A single line is wrapped between words, so that paths stay whole."""
        if "\n" in text:
            return textwrap.indent(text, "  ")
        return textwrap.fill(
            text,
            self._console.width,
            initial_indent="  ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )


@contextlib.contextmanager
def live_lines() -> Iterator[LiveLines]:
    """Keep redrawing the live lines on standard output, and remove them after the block."""
    console = Console()
    lines = LiveLines(console)
    with Live(console=console, get_renderable=lines.table, refresh_per_second=2, transient=True):
        console.show_cursor()  # If we were killed or suspended, it would stay hidden.
        yield lines
