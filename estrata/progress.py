"""How far a long pass over rows has come, on standard error."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from estrata.formatting import printable

# Seconds before the first line, and between lines.
_ON_A_TERMINAL = (2.0, 0.25)
_IN_A_LOG = (10.0, 10.0)
_is_wanted = threading.Event()


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Outside this, as in a library call, `Progress` shows nothing."""
    was_wanted = _is_wanted.is_set()
    _is_wanted.set()
    try:
        yield
    finally:
        if not was_wanted:
            _is_wanted.clear()


def is_wanted() -> bool:
    return _is_wanted.is_set()


def describe(rows: int, share: float | None, seconds: float) -> str:
    """`share` is the part of the work that took these `seconds`, if that is known."""
    line = f"{rows:,} rows  {rows / seconds:,.0f} rows/s"
    if not share:
        return line
    share = min(share, 1.0)
    minutes, rest = divmod(round(seconds * (1 - share) / share), 60)
    return f"{share:4.0%}  {line}  {minutes}:{rest:02d} left"


@contextlib.contextmanager
def _live_line() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    # Standard output may be carrying predictions, so rich must leave it alone.
    with Live(
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        yield lambda line: live.update(Text(line, no_wrap=True), refresh=True)


def _plain_line(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Progress:
    """A context, in which any thread may call `advance`. A short one shows nothing.

    Args:
        title: What is being done, such as "Predicting".
        total: All the work, in any unit, such as bytes or rows. Without it there is no time left.
        look: Called before each line, to `advance` by what other processes have done.
    """

    def __init__(
        self,
        title: str,
        total: float | None = None,
        look: Callable[["Progress"], None] = lambda progress: None,
    ) -> None:
        self._title, self._total, self._look = printable(title), total, look
        self._rows, self._done = 0, 0.0
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def advance(self, rows: int, work: float | None = None) -> None:
        """`work` is in the unit of `total`. By default that is rows."""
        with self._lock:
            self._rows += rows
            self._done += rows if work is None else work

    def __enter__(self) -> "Progress":
        self._began = time.monotonic()
        if _is_wanted.is_set() and sys.stderr:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _line(self) -> str:
        self._look(self)
        share = self._done / self._total if self._total else None
        return f"{self._title}  {describe(self._rows, share, time.monotonic() - self._began)}"

    def _show(self) -> None:
        is_terminal = sys.stderr.isatty()
        first, between = _ON_A_TERMINAL if is_terminal else _IN_A_LOG
        if self._has_ended.wait(first):
            return
        writer = _live_line() if is_terminal else contextlib.nullcontext(_plain_line)
        # The work goes on without a reader, or a look at other processes.
        with contextlib.suppress(OSError), writer as write:
            write(self._line())
            while not self._has_ended.wait(between):
                write(self._line())
