"""The errors that a result carries into the next program and into `Release`.

`noise` depends on the secret key, and `fit_error` does not. Each is a bound, as one number or by entry. A client sees
them, so they are rounded up until they say little about the weights.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax.errors import InputError

Figure = Any  # a float, or nested tuples of them that broadcast to the array's shape
_STEP = 3  # bits. An entry has the worst entry's figure, or a whole number of these steps less.
_MOST = 1 << 10  # entries in a figure


class Errors(NamedTuple):
    """Of one result. An error of 1 in every entry of one of the `carriers` moves its entries by at most that `gain`.

    One number stands for an error in all of them at once.
    """

    noise: Figure
    fit_error: Figure
    gain: float | tuple[float, ...]


class Argument(NamedTuple):
    """One flat input of a call: the name that holds it, its spec, and the one that was compiled for."""

    name: str
    given: Any
    expected: Any


def carriers(owners: Sequence[str], inputs: Sequence[Any]) -> list[str]:
    """The names of the arguments that can bring errors. `owners` has the name for each flat input."""
    return list(dict.fromkeys(name for name, x in zip(owners, inputs, strict=True) if hasattr(x, "noise")))


def read_figure(name: str, figure: Any, shape: tuple[int, ...]) -> Figure:
    """A figure as a spec holds it."""
    if figure is None or (type(figure) is float and figure >= 0):
        return figure
    try:
        array = np.asarray(figure)
        valid = array.dtype.kind in "iuf" and np.broadcast_shapes(array.shape, shape) == shape
    except ValueError:
        valid = False
    if not valid or not np.all(array >= 0):
        raise InputError(f"{name} is a bound of 0 or more, or an array of them that broadcasts to {shape}.")
    return nested(array.astype(float).tolist())


def rounded(bounds: Any) -> Figure:
    """Powers of two that are at least these bounds, along those axes alone on which they differ much."""
    bounds = np.asarray(bounds, float)
    if not 0 < (worst := float(bounds.max(initial=0))) < 2.0**1000:
        return math.inf if worst else 0.0
    top = math.ceil(math.log2(worst))
    steps = (top - np.log2(np.maximum(bounds, worst * 2.0**-60))) // _STEP
    for axis in range(steps.ndim):
        least = steps.min(axis, keepdims=True)
        steps = least if steps.size > _MOST or np.all(steps == least) else steps
    figures = np.exp2(top - _STEP * steps)
    return figures.item() if figures.size == 1 else nested(figures.tolist())


def rounded_gain(gains: np.ndarray) -> float:
    """The power of two that covers them. One that is 1 but for float64's rounding stays 1."""
    return rounded(gains.max(initial=0) * (1 - 2.0**-40))


def with_errors(spec: Any, errors: Errors | None) -> Any:
    """A result's spec with its figures."""
    return (
        spec.replace(noise=errors.noise, fit_error=errors.fit_error)
        if errors and hasattr(spec, "noise")
        else spec
    )


def result_specs(
    specs: Sequence[Any], errors: Sequence[Errors | None], arguments: Sequence[Argument], is_traced: bool
) -> Sequence[Any]:
    """The specs of a call's results. Its encrypted `arguments` may bring more error than was compiled for.

    Sums of rounded figures tell no more than those, so they stay exact, and a running total's grow by a step a call.
    But JAX traces anew for each figure. So there they are rounded again, and a loop of calls reaches figures that stay
    the same: they settle, or pass the range and count as unbounded.
    """
    kinds = "noise", "fit_error"
    if not any(_exceeds(getattr(x.given, k), getattr(x.expected, k)) for x in arguments for k in kinds):
        return specs

    def figure(own: Errors, kind: str) -> Figure:
        brought: dict[str, float] = {}
        for name, given, _ in arguments:
            brought[name] = max(brought.get(name, 0.0), float(np.max(getattr(given, kind) or 0.0)))
        if isinstance(own.gain, tuple):
            pairs = list(zip(brought.values(), own.gain, strict=True))
        else:
            pairs = [(max(brought.values()), own.gain)]
        total = np.add(getattr(own, kind), sum(x * gain for x, gain in pairs if x and gain))
        return rounded(total) if is_traced else nested(total.tolist())

    def spec_with(spec: Any, own: Errors | None) -> Any:
        if not hasattr(spec, "noise") or spec.range is None:
            return spec
        if own is None:
            return unbounded(spec)
        figures = {kind: figure(own, kind) for kind in kinds}
        size = max(np.max(np.abs(end), initial=0) for end in spec.range)
        if np.max(figures["fit_error"]) > size > 0:
            figures["fit_error"] = math.inf
        return unbounded(spec) if np.max(figures["noise"]) > size > 0 else spec.replace(**figures)

    return list(map(spec_with, specs, errors))


def _exceeds(given: Figure | None, expected: Figure | None) -> bool:
    return given is not None and given != expected and bool(np.any(np.greater(given, expected or 0.0)))


def unbounded(spec: Any) -> Any:
    """The spec of a value whose errors cannot be followed."""
    return spec.replace(noise=math.inf, fit_error=math.inf)


def nested(x: Any) -> Any:
    """Nested lists as nested tuples."""
    return tuple(map(nested, x)) if isinstance(x, list) else x
