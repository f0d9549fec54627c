"""How fine a fit has to be, and the polynomials or the iteration that achieve that on an interval."""

import dataclasses
import math
from typing import Any

import numpy as np

from fhejax.compiler.analysis.channels import SPREAD
from fhejax.compiler.fitting import chains, methods, tables
from fhejax.compiler.fitting.chains import RELU, Chain, X
from fhejax.compiler.fitting.intervals import Interval
from fhejax.compiler.fitting.methods import Method
from fhejax.compiler.fitting.minimax import MAX_DEGREE, Fit, Survey, fit_at, fit_within, survey

SMOOTH_SHARE, KINK_SHARE = 2.0**-20, 1.2 * 2.0**-10  # of a function's range; the second gives relu 7 levels
GAP_SHARE = 2.0**-8  # of the largest size of a step's argument
RECIPROCAL, INVERSE_ROOT = (chains.multiply((X, exponent)) for exponent in (-1, -0.5))
# Above these degrees, a composite or an iteration takes fewer products.
_CHEAP, _CHEAP_RECIPROCAL = 255, 63
POLE_RANGE = 64  # times its least value: the most that counts as the range of a function with a pole
COARSEST = 2.0**-4
_LEAST_RATIO = 2.0**-50  # of an interval's ends. Below it, an iteration makes no progress in float64.


@dataclasses.dataclass(frozen=True)
class Aim:
    """An error of `absolute`, or else of `share` of a function's range, or else the default for its kind.

    A range counts as at least `least_scale`.
    """

    share: float | None
    kink_share: float
    absolute: float | None = None
    least_scale: float = 0.0

    def _tolerance(self, node: Chain, found: Survey, share: float, alone: bool) -> float:
        """Unless its interval is `alone`, a kink that an entry hardly reaches is no reason to fit all more finely."""
        sizes, scale = np.abs(found.values), float(np.ptp(found.values))
        if node.has_pole and np.ptp(np.sign(found.values)) == 0:  # its small values matter too
            scale = min(scale, POLE_RANGE * sizes.min())
        elif found.is_kinked:
            straight = all(step.op in ("x", "sum", "max") for step in node.steps)
            if found.steepest[0] <= 16 * scale or (straight and not alone):
                scale = max(scale, found.steepest[0])
        scale = max(scale, self.least_scale * alone)
        return max(self.absolute or (self.share or share) * scale, 2.0**-42 * sizes.max())

    def fits(self, node: Chain, span: Interval, floor: float, error: Any, limit: int) -> list[Fit] | None:
        """For each row, up to the degree `limit`. `error` is the argument's.

        They keep to the levels of one fit for all entries, unless that costs a row much of its precision.
        """
        surveys, alone, lost = [survey(node, *row, floor) for row in span.rows.tolist()], span.is_shared, 0.0
        if floor == 0:  # a root need be no finer than the errors that take its argument below zero leave it
            moved = tables.inherited(surveys, span, error) / span.gain
            lost = float(np.max(moved) if alone else np.min(moved)) / 4
        degree, fits = None, []
        if not alone and survey(node, *span.hull, floor).is_finite:
            shared = self.fits(node, Interval(np.array([span.hull]), 0, span.origin), floor, error, limit)
            degree = shared and 2 ** max(_levels(shared), 1) - 1
        for found in surveys:
            fit = fit_within(found, tolerance := self._tolerance(node, found, SMOOTH_SHARE, alone), limit)
            if fit is None and found.is_kinked:
                tolerance = max(self._tolerance(node, found, self.kink_share, alone), lost)
                fit = fit_within(found, tolerance, limit)
            if degree and (fit is None or len(fit.coefficients) > degree + 1):
                shallow = fit_at(found, degree)
                fit = shallow if shallow.error <= SPREAD * tolerance else fit
            if fit is None:
                return None
            fits.append(fit)
        return fits

    def least_degree(self, node: Chain, surveys: list[Survey], alone: bool) -> int:
        """Below this, no polynomial will do for a chain with a kink."""
        return max(x.least_degree(self._tolerance(node, x, self.kink_share, alone)) for x in surveys)

    def relu_target(self, span: Interval) -> tuple[Any, float]:
        """How far each entry reaches from zero, and the share of that by which a relu may err."""
        tolerance = self._tolerance(RELU, survey(RELU, *span.hull), self.kink_share, span.is_shared)
        return np.maximum(-span.ends[0], span.ends[1]), tolerance / max(map(abs, span.hull))

    def iteration(self, node: Chain, span: Interval) -> Method | None:
        """For a relu, a reciprocal or an inverse root."""
        low, high = span.ends
        if node is RELU:
            return methods.relu(*self.relu_target(span))
        if node not in (RECIPROCAL, INVERSE_ROOT) or np.any(low * high <= 0):
            return None
        near, far = np.where(low > 0, low, high), np.where(low > 0, high, low)
        iterate = methods.reciprocal if node is RECIPROCAL else methods.inverse_root
        tolerance = min(self.share or SMOOTH_SHARE, 0.25)
        return iterate(near, far, tolerance) if np.min(near / far) >= _LEAST_RATIO else None

    def costs_no_more(self, node: Chain, wide: Interval, narrow: Interval, any_error: bool = False) -> bool:
        """Whether the wide interval takes the same method and levels.

        Under a `share` it must give a like error too, unless `any_error` will do.
        """

        def cost(span: Interval) -> tuple[bool, int, float] | None:
            if not (found := survey(node, *span.hull)).is_finite:
                return None
            if fits := self.fits(node, span, -math.inf, None, cheap_degree(node, found.is_kinked)):
                return False, max(_levels(fits), 1), fits[0].error  # a constant is emitted as a line
            method = self.iteration(node, span)
            return (True, method.levels, float(method.error)) if method else None

        new, old = cost(wide), cost(narrow)
        any_error |= self.share is None
        return bool(new and old and new[:2] == old[:2] and (any_error or new[2] <= 2 * old[2]))


def cheap_degree(node: Chain, kinked: bool) -> int:
    """The degree above which the chain is better taken apart, composed or iterated."""
    last = chains.unscaled(node)[1]
    if last.op == "product" and last.param == (-1.0,) and all(s.op in ("x", "sum") for s in last.steps[:-1]):
        return _CHEAP_RECIPROCAL
    return _CHEAP if node.has_pole or kinked else MAX_DEGREE


def _levels(fits: list[Fit]) -> int:
    return max(len(fit.coefficients) - 1 for fit in fits).bit_length()
