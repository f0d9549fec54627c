"""Bars appear only for long work that someone watches, and leave nothing behind."""

import io
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fhejax import _progress
from fhejax._progress import track


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, *texts):
        deadline = time.monotonic() + 30
        while not all(text in self.getvalue() for text in texts):
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.005)


@pytest.fixture
def attach(monkeypatch):
    """Puts a stream on stderr. Called within the test, since pytest swaps stderr after the fixtures."""

    def attach(stream, delay=0.01):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("FHEJAX_PROGRESS", raising=False)
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(_progress, "_DELAY", delay)
        monkeypatch.setattr(_progress, "_INTERVAL", 0.01)
        return stream

    return attach


def test_short_work_is_silent(attach):
    terminal = attach(Terminal(), delay=600)
    assert list(track(range(3), "work")) == [0, 1, 2]
    assert terminal.getvalue() == ""


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_long_work_is_silent_in_a_pipe_or_when_turned_off(attach, monkeypatch, kind):
    stream = attach(kind())
    if kind is Terminal:
        monkeypatch.setenv("FHEJAX_PROGRESS", "0")
    for _ in track(range(2), "work"):
        time.sleep(0.05)
    assert stream.getvalue() == ""


def test_nested_and_concurrent_bars_share_one_display(attach):
    terminal, before = attach(Terminal()), threading.active_count()

    def work(name):
        for _ in track(iter("a"), name):
            terminal.wait_for("outer [/b]", "0/1", "first", "second")

    for _ in track([0], "outer [/b]"):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, ["first", "second"]))
    assert threading.active_count() <= before
    assert terminal.getvalue().count("\x1b[?25h") == 1  # the cursor is back, once


def test_an_error_takes_the_bar_down(attach):
    terminal = attach(Terminal())
    with pytest.raises(KeyError):
        for _ in track(range(2), "work"):
            terminal.wait_for("work")
            raise KeyError
    assert "\x1b[?25h" in terminal.getvalue() and sys.stderr is terminal
