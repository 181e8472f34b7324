"""What the command shows while it works: progress on standard error, and answers on standard output."""

import io
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from ..messages import printable

# All but tab and newline. A terminal would obey these rather than show them.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Screen(logging.Handler):
    """Shows the library's log as a spinner on standard error, until the answers begin on standard output."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True, soft_wrap=True)
        self.spinner = self.console.status("Starting")
        self._last_message = ""
        self._answering = False

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        self.spinner.update(Text(message))
        # A log file gets one line for each stage, without the counts.
        stage = message.partition(",")[0]
        if not (self.console.is_terminal or self._answering or stage == self._last_message):
            self.console.print(Text(stage))
        self._last_message = stage

    @contextmanager
    def progress_bar(self, total: int) -> Iterator[Callable[[], None]]:
        """Replace the spinner. Yields what to call when one more of `total` is done."""
        self.spinner.stop()
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=self.console) as bar:
            task = bar.add_task("Generating", total=total)
            yield lambda: bar.advance(task)

    def on_text(self, index: int, text: str) -> None:
        self.write(text)

    def write(self, text: str) -> None:
        self._answering = True
        self.spinner.stop()
        if sys.stdout.isatty():
            encoding = sys.stdout.encoding or "utf-8"
            text = CONTROL_CHARACTERS.sub("", text).encode(encoding, "replace").decode(encoding)
        elif isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may lack some of the characters.
            sys.stdout.reconfigure(encoding="utf-8")
        print(text, end="", flush=True)


@contextmanager
def show_progress() -> Iterator[Screen]:
    """Send the log of `gemel.models` to a `Screen` within the block."""
    screen, logger = Screen(), logging.getLogger("gemel.models")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(screen)
    try:
        with screen.spinner:
            yield screen
    finally:
        logger.removeHandler(screen)
        logger.setLevel(level)
