"""What the `method` of a record works with.

A method builds its operation from steps, sums and products, and states the range and the error of the whole. Interval
arithmetic on the parts would lose both: it cannot know that the weights of a selection add up to one.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from fhejax.compiler.ir.refusals import Refusal

MOST_ENTRIES = 1 << 23  # of an array that a method makes


def require_room(comparisons: int, what: str, cure: str) -> None:
    """Refuse an array of so many comparisons, if it is too large."""
    if comparisons > MOST_ENTRIES:
        raise Refusal(
            f"{what} takes {comparisons} comparisons at once, and the limit is {MOST_ENTRIES}. {cure}"
        )


def less_each(x: Any, thresholds: np.ndarray) -> Any:
    """x less each threshold, along a new first axis. That takes copies of x, where a last one would move each entry."""
    return x[None] - thresholds.reshape(-1, *[1] * x.ndim)


class Operand(NamedTuple):
    """`x` is in float64, and a NumPy array if it is known. The next three have its shape.

    It lies between `low` and `high`, by calibration if `is_calibrated`, and within `error` of its exact value.
    That is `offset` plus a multiple of `step`, unless the step is 0.
    """

    x: Any
    low: np.ndarray
    high: np.ndarray
    error: np.ndarray
    is_encrypted: bool
    is_calibrated: bool = False
    step: float = 0.0
    offset: float = 0.0
    gap: float | None = None  # what the user has asked of its comparisons

    @property
    def is_whole(self) -> bool:
        """Whether its exact values are whole numbers."""
        return self.step > 0 and self.step % 1 == 0 == self.offset % 1

    @property
    def size(self) -> float:
        """The largest absolute value."""
        return float(max(np.max(-self.low), np.max(self.high)))


class Result(NamedTuple):
    """`x` is within `own` of a value between `low` and `high`, and that within `inherited` of the exact one.

    Unless it is `confined`, it may leave those limits where a step falls inside its gap.
    """

    x: Any
    low: Any
    high: Any
    own: Any
    inherited: Any = 0.0
    is_whole: bool = False
    confined: bool = True


class Fits(Protocol):
    """The fits that a method may use. `share` is the error to aim at: of a range, or of 1 for a whole number."""

    share: float
    # Whether a guard checks the gap. Its steps then belong on the very jumps, and ties trip it.
    watched: bool
    is_inner: bool  # whether the equation is part of another method, as a softmax's rough maximum is

    def costly_share(self, width: float) -> float:
        """`share`, for a result of this range whose cost or noise doubles as its error halves. It is refined last."""

    def bounded(self, x: Operand) -> Operand:
        """x, refused if it has no range, and checked against a calibrated one."""

    def read(self, result: int) -> np.ndarray:
        """Which entries of this result the program reads."""

    def gap(self, x: Operand, unit: float, usual: float, moved: float, watch: bool = False) -> float:
        """The least difference that the steps on x must see, which is recorded for `simulate`.

        It is a share of `unit`, the largest difference. So are the `usual` gap, and how far fits have `moved` one.
        With `watch`, the method can have it `watched`.
        """

    def step(self, x: Any, reach: float, width: float, tolerance: float, watched: bool = False) -> Any:
        """0 below -width and 1 above width, for |x| <= reach. In between, it trips a guard if `watched`."""

    def size(self, x: Any, reach: float, tolerance: float) -> Any:
        """|x|, for any |x| <= reach."""

    def size_apart(self, x: Any, reach: float, width: float, tolerance: float) -> Any:
        """|x|, for x = 0 and width <= |x| <= reach. In between it is less, but not below zero."""

    def mean(self, total: Any, weight: Any, low: float, high: float, tolerance: float) -> Any:
        """total / weight, which lies within [-1, 1], for a weight between these limits."""

    def within(self, x: Any, low: Any, high: Any, checked: bool = False) -> Any:
        """x, marked with its limits. They are `checked` if only calibration suggests them."""

    def samples(self, operand: int) -> tuple[np.ndarray, float] | None:
        """That operand's exact value on each sample, and the margin."""

    def describe(self, text: str) -> None:
        """Name the method in the summary."""
