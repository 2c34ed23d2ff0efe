"""The progress display: a bar on a terminal, and elsewhere a plain line now and then."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from estrata.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

# A line of text, and the fraction of the work that is done, if that is known.
Status = tuple[str, float | None]
# Seconds before the first update, and between updates.
_ON_A_TERMINAL = (2.0, 0.25)
_IN_A_LOG = (10.0, 10.0)
_is_enabled = threading.Event()


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Turns `Progress` on. Outside this context, as in a library call, it shows nothing."""
    was_enabled = _is_enabled.is_set()
    _is_enabled.set()
    try:
        yield
    finally:
        if not was_enabled:
            _is_enabled.clear()


def is_wanted() -> bool:
    return _is_enabled.is_set()


def time_left(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d} left"


def describe(rows: int, fraction: float | None, seconds: float) -> str:
    """Formats the speed so far, and the time left if the `fraction` that is done is known."""
    line = f"{rows:,} rows  {rows / seconds:,.0f} rows/s"
    if not fraction:
        return line
    fraction = min(fraction, 1.0)
    return f"{fraction:4.0%}  {line}  {time_left(seconds * (1 - fraction) / fraction)}"


def _draw(statuses: Iterator[Status], console: "Console") -> None:
    from rich import progress

    if not console.is_terminal:
        for line, _ in statuses:
            print(line, file=console.file, flush=True)
        return
    bar = progress.Progress(
        progress.BarColumn(20),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,  # Standard output may be carrying predictions.
        redirect_stderr=False,
    )
    task = bar.add_task("", total=1)
    with contextlib.ExitStack() as stack:
        for line, fraction in statuses:
            if not bar.live.is_started:  # Until there is a status, another bar may be showing.
                stack.enter_context(bar)
            bar.update(task, description=line, completed=fraction or 0, refresh=True)


@contextlib.contextmanager
def display(
    get_status: Callable[[], Status | None],
    console: "Console",
    min_interval: float = 0.0,
    keep_last: bool = False,
) -> Iterator[None]:
    """Polls `get_status` on a thread, and shows each new answer.

    Brief work shows nothing, unless `keep_last` asks for the final status to stay on the screen.
    """
    has_ended = threading.Event()
    previous = None

    def new_statuses() -> Iterator[Status]:
        nonlocal previous
        wait, interval = _ON_A_TERMINAL if console.is_terminal else _IN_A_LOG
        while not has_ended.wait(wait):
            if (status := get_status()) and status != previous:
                yield status
            previous, wait = status, max(interval, min_interval)

    def draw() -> None:
        # The work goes on if the pipe is closed, or the status cannot be read.
        with contextlib.suppress(OSError):
            _draw(new_statuses(), console)

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
    # A terminal's bar has been erased, but a log may have this line already.
    if keep_last and (status := get_status()) and (console.is_terminal or status != previous):
        print(status[0], file=console.file, flush=True)


class Progress:
    """A context that shows a pass over rows on standard error. Any thread may call `advance`.

    Args:
        title: What is being done, such as "Predicting".
        total: All the work, in any unit, such as bytes or rows. Without it there is no time left.
        poll: Called before each update, to `advance` by what other processes have done.
    """

    def __init__(
        self,
        title: str,
        total: float | None = None,
        poll: Callable[["Progress"], None] = lambda progress: None,
    ) -> None:
        self._title, self._total, self._poll = printable(title), total, poll
        self._rows, self._done = 0, 0.0
        self._lock, self._stack = threading.Lock(), contextlib.ExitStack()

    def advance(self, rows: int, work: float | None = None) -> None:
        """Adds finished work. `work` is in the unit of `total`, and is `rows` by default."""
        with self._lock:
            self._rows += rows
            self._done += rows if work is None else work

    def __enter__(self) -> "Progress":
        self._began = time.monotonic()
        if is_wanted():
            from rich.console import Console

            self._stack.enter_context(
                display(lambda: (self._line(), self._fraction), Console(stderr=True))
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def _fraction(self) -> float | None:
        return self._done / self._total if self._total else None

    def _line(self) -> str:
        self._poll(self)
        seconds = time.monotonic() - self._began
        return f"{self._title}  {describe(self._rows, self._fraction, seconds)}"
