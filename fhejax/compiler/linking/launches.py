"""Recording what a call ran, so that the next call of its kind can run that directly."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Run = Callable[[Sequence[Any]], Sequence[Any]]


class Launch(NamedTuple):
    """`run(operands)` gave `results`. It serves any operands of the same types and places."""

    run: Run
    operands: Sequence[Any]
    results: Sequence[Any]


Record = list[Launch | None]
current: contextvars.ContextVar[Record | None] = contextvars.ContextVar("launches", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    """The launches that this thread makes inside the block."""
    launches: Record = []
    token = current.set(launches)
    try:
        yield launches
    finally:
        current.reset(token)


def launch(run: Run, operands: Sequence[Any]) -> Any:
    """`run(operands)`, on the record if one is kept. Launches inside it are part of it."""
    if (launches := current.get()) is None:
        return run(operands)
    with recording():
        results = run(operands)
    launches.append(Launch(run, operands, results))
    return results


def spoil() -> None:
    """Put on the record that this call depends on more than the kind of its arguments."""
    if (launches := current.get()) is not None:
        launches.append(None)
