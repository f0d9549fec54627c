"""Looking on while a program runs, for profiles and error traces."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from fhejax.compiler.ir.evaluate import Visit

_watcher: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching(watcher: Callable[..., Any]) -> Iterator[None]:
    """Programs that this thread calls run piece by piece, with `watcher(visit, eqn, *operands)` for each equation.

    It returns `visit(eqn, *operands)`, and may call that several times for an operation.
    """
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def is_watched() -> bool:
    """Whether a `watching` block is open."""
    return _watcher.get() is not None


def watched(visit: Visit) -> Visit:
    """`visit`, through the watcher if there is one."""
    watcher = _watcher.get()
    return visit if watcher is None else functools.partial(watcher, visit)
