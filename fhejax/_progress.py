"""Progress bars for long work: on a terminal or in a notebook, after two seconds, and gone when it ends."""

import contextlib
import dataclasses
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, TypeVar

T = TypeVar("T")

_DELAY = 2.0  # seconds of silence before a bar appears
_INTERVAL = 0.25  # seconds between repaints


@dataclasses.dataclass(eq=False)
class _Task:
    description: str
    total: int | None
    started: float
    done: int = 0


def track(iterable: Iterable[T], description: str, total: int | None = None) -> Generator[T, None, None]:
    """The items, with a bar if they take long and someone is watching. `FHEJAX_PROGRESS=0` turns bars off.

    Loop over it with a `for` statement: Python 3.11 keeps the iterator of a failed comprehension, and so its bar.
    """
    screen = _screen()
    if screen is None:
        yield from iterable
        return
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    with _painter.showing(_Task(description, total, time.monotonic()), screen) as task:
        for item in iterable:
            yield item
            task.done += 1


Screen = Callable[[], contextlib.AbstractContextManager[Callable[[Any], Any]]]


def _screen() -> Screen | None:
    if os.environ.get("FHEJAX_PROGRESS") == "0":
        return None
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _notebook
    with contextlib.suppress(AttributeError, ValueError):  # stderr may be None, or closed
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            return _terminal
    return None


@contextlib.contextmanager
def _terminal() -> Iterator[Callable[[Any], Any]]:
    from rich.console import Console
    from rich.live import Live

    # Redirecting would send the user's own prints to stderr, so only a stdout that shares the screen is.
    shared = bool(getattr(sys.stdout, "isatty", bool)())
    with Live(
        console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=shared
    ) as live:
        yield lambda bars: live.update(bars, refresh=True)


@contextlib.contextmanager
def _notebook() -> Iterator[Callable[[Any], Any]]:
    """One output that is updated in place. Rich's own live display would need ipywidgets."""
    from IPython.display import display
    from rich.console import Console

    console = Console(force_jupyter=False, force_terminal=True, file=io.StringIO(), width=90)
    handle = display({"text/plain": ""}, raw=True, display_id=True)

    def paint(bars: Any) -> None:
        with console.capture() as text:
            console.print(bars)
        handle.update({"text/plain": text.get()}, raw=True)

    try:
        yield paint
    finally:
        handle.update({"text/plain": ""}, raw=True)


class _Painter:
    """One thread draws every task, so nested and concurrent bars share a display, and one slow item shows too."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a generator may be finalised wherever the collector runs
        self._tasks: list[_Task] = []
        self._idle = threading.Event()
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def showing(self, task: _Task, screen: Screen) -> Iterator[_Task]:
        with self._lock:
            if not self._tasks:
                self._idle = threading.Event()
                self._thread = threading.Thread(target=self._run, args=(screen, self._idle), daemon=True)
                self._thread.start()
            self._tasks.append(task)
        try:
            yield task
        finally:
            with self._lock:
                self._tasks.remove(task)
                if not self._tasks and self._thread is not None:
                    self._idle.set()
                    if self._thread is not threading.current_thread():
                        self._thread.join(1)  # so that the bars are gone before the caller prints

    def _run(self, screen: Screen, idle: threading.Event) -> None:
        if idle.wait(_DELAY):
            return
        # A closed screen must not fail the work.
        with contextlib.suppress(OSError, ValueError), screen() as paint:
            while not idle.is_set():
                paint(_bars(list(self._tasks)))
                idle.wait(_INTERVAL)


def _bars(tasks: list[_Task]) -> Any:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table, now = Table.grid(padding=(0, 1)), time.monotonic()
    for task in tasks:
        if task is tasks[0] or now - task.started >= _DELAY:
            count = f"{task.done}/{task.total}" if task.total is not None else str(task.done)
            bar = ProgressBar(task.total, task.done, width=30, style="grey62")  # visible on light and dark
            table.add_row(Text(task.description), bar, count, f"{now - task.started:.0f} s")
    return table


_painter = _Painter()
