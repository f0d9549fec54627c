"""The fits of steps: comparisons with zero, and `sign`.

Each entry is scaled by its own range, and one composite polynomial then serves them all. An entry whose argument lies
on a grid has its threshold midway between two of its points, and is exact. The others have a gap.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.channels import SPREAD
from fhejax.compiler.fitting import chains, grids, visibility
from fhejax.compiler.fitting.aims import GAP_SHARE
from fhejax.compiler.fitting.chains import Chain, X
from fhejax.compiler.fitting.intervals import Interval
from fhejax.compiler.fitting.methods import MIN_TOLERANCE, Method, compact, composed, described, within
from fhejax.compiler.fitting.minimax import HEADROOM, sign_stages
from fhejax.compiler.fitting.refusals import DECLARE, name_of, refusal
from fhejax.compiler.fitting.tracked import EXACT, FITTED, Tracked, capped, constant
from fhejax.compiler.fitting.tracking import RangeTracker
from fhejax.compiler.ir import hints
from fhejax.compiler.ir.evaluate import at
from fhejax.compiler.ir.source import refused_at

# As shares of an entry's reach, which is the largest size of its argument.
FINEST_GAP, FINEST_GRID = 2.0**-20, 2.0**-22
# No entry is scaled up as if it were smaller, outright or as a share of the widest: its noise would grow with it.
_LEAST_REACH, _LEAST_SHARE = 2.0**-10, 2.0**-26
_FEW_POINTS = 4


@dataclasses.dataclass(eq=False)
class Site:
    """One step of the user's, and the equations that it serves: each by its result, and whether it is the step itself.

    Once it is fitted, it promises nothing where 0 < |argument| < `gap`, nor at 0 unless it keeps `ties`.
    """

    source: Any
    rounding: float  # of a threshold in the comparison's float type, relative
    serves: dict[Var, bool] = dataclasses.field(default_factory=dict)
    gap: np.ndarray | None = None
    ties: bool = True


class _Rise(NamedTuple):
    """For each entry: no argument lies strictly within `gap / 2` of `middle` if it is `exact`, and else none should."""

    middle: np.ndarray
    gap: np.ndarray
    exact: np.ndarray


class Steps:
    """Those of one run of the pass. `emit` is the fitter's.

    Afterwards `blurs` tells whether earlier fits have widened a gap, and `unsure` has the samples that fall in one.
    With `has_composites`, a record's method has run, and may have left work on constants to be folded.
    """

    def __init__(self, tracker: RangeTracker, tolerance: float, emit: Callable[..., Tracked]) -> None:
        self.tracker, self.tolerance, self.emit = tracker, min(tolerance, 0.125), emit
        self.narrow = bool(tracker.rewriter.compilation.workspace.get("narrow_gaps"))
        self.guarded = bool(tracker.options.guard)
        self.equation: JaxprEqn | None = None  # of the program before the pass, while it is rewritten
        self.blurs = self.has_composites = False
        self.sites: list[Site] = []
        self.unsure: set[int] = set()
        self.warnings: dict[str, None] = {}
        self._expected: weakref.WeakKeyDictionary[Tracked, dict[Chain, Site]] = weakref.WeakKeyDictionary()
        self._site: Site | None = None

    def expect(self, base: Tracked, node: Chain, eqn: JaxprEqn) -> None:
        """Note that the equation asks for the step node(base). It is only fitted when something needs its value."""
        if node not in (found := self._expected.setdefault(base, {})):
            dtype = eqn.invars[0].aval.dtype
            rounding = float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.floating) else 0.0
            found[node] = Site(source_info_util.current(), max(rounding, 2.0**-51))
            self.sites.append(found[node])
        if self.equation is not None:
            found[node].serves[self.equation.outvars[0]] = eqn.outvars[0] is self.equation.outvars[0]

    @contextlib.contextmanager
    def realising(self, base: Tracked, node: Chain) -> Iterator[None]:
        """Inside, a fit of a step belongs to node(base), if that was expected."""
        outer, site = self._site, self._expected.get(base, {}).get(node)
        self._site = site or outer
        with at(site.source) if site else contextlib.nullcontext():
            yield
        self._site = outer

    def record(self, name: str, gap: np.ndarray, ties: bool, watched: bool) -> None:
        """Note the gap of an operation that is built from steps, as a sort is."""
        assert self.equation is not None
        if self.guarded and not watched:
            self.warnings[
                f"guard=True does not check the gap of the {name} at {refused_at(source_info_util.current())}.\n"
                "  Only simulate reports it. An argument with dtype=int or resolution= has none."
            ] = None
        self.sites.append(Site(source_info_util.current(), 0.0, {self.equation.outvars[0]: False}, gap, ties))

    def warn_inexact(self, name: str, count: float, gap: float) -> None:
        """For a step whose argument lies on a grid of too many points."""
        self.warnings[
            f"the {name} at {refused_at(source_info_util.current())} is not exact: its sides can be {count:.3g} steps "
            f"of their resolution apart, and the limit is 2^22.\n  It promises nothing for a difference below "
            f"{gap:.2g}. Narrow the range, or use larger units."
        ] = None

    def fit(self, base: Tracked, node: Chain, span: Interval) -> Tracked:
        """node(base), for one of the chains' STEPS on its own."""
        low, high = base.ends
        if np.all(low > 0) or np.all(high < 0) or (node.op == "positive" and np.all(high <= 0)):
            return constant(node(np.where(low > 0, 1.0, -1.0)))
        base = self._without_far_entries(base)
        if (interpolated := self._interpolated(base, node)) is not None:
            return interpolated
        low, high = (np.clip(end, *base.ends) for end in span.ends)
        reach, error = _reach(np.maximum(-low, high)), self.tracker.error(base)
        moved = 2 * reach if error is None else np.broadcast_to(error, base.shape)
        rise, missed = self._rise(base, node, reach, moved)
        if not rise.exact.all():
            visibility.check(base, node, span, self.warnings)
        method = _method(node.op, reach, rise, self.tolerance, self.guarded and not rise.exact.all())
        # A tie is right only while the argument's own error is within a quarter of the gap.
        ties = bool(np.all(rise.exact | (moved <= rise.gap / 4 * (node.op != "sign"))))
        ties &= not self.guarded or node.op == "zero" or bool(rise.exact.all())
        gap = np.where(rise.exact, 0.0, rise.gap + (0.0 if ties else moved))
        if np.ptp(reach) or np.ptp(rise.middle):
            rows = np.column_stack([low.ravel(), high.ravel()])
            span = Interval(rows, np.arange(len(rows)).reshape(base.shape), span.origin)
        limits = (-1.0 if node.op == "sign" else 0.0) - method.error, 1 + method.error
        result = self.emit(base, node, span, method, limits, [], promise=_promise(node.op, gap, ties))
        result.grid = grids.WHOLE
        if self._site is not None and gap.any():
            self._site.gap, self._site.ties = gap, ties
        if missed:
            result.error = capped(None, result.ball)
        elif result.runs is not None:
            sizes = np.abs(base.runs[EXACT])
            inside = sizes < np.where(rise.exact, 0.0, rise.gap + moved)
            result.runs[1:] += np.where(inside, result.runs[FITTED] - node(base.runs[EXACT]), 0)
            self.unsure.update(np.nonzero(inside & ((sizes > 0) | (not ties)))[0].tolist())
        return result

    def _without_far_entries(self, base: Tracked) -> Tracked:
        """A nearer number of the same sign stands for a decided entry that is too far to share a scale."""
        low, high = base.ends
        decided, sizes = (low > 0) | (high < 0), base.sizes
        usual = float(sizes[~decided].max()) if not decided.all() else np.inf
        if not (far := decided & (sizes > SPREAD * usual)).any():
            return base
        return self.tracker.call(lambda x: jnp.where(far, np.copysign(usual or 1.0, low), x), base)

    def _interpolated(self, base: Tracked, node: Chain) -> Tracked | None:
        """The polynomial through the values that each entry can take, if they are few. For a boolean, a line."""
        low, high = base.ends
        if (
            base.error is None
            or np.any(base.error)
            or not (base.grid or node.param)
            or np.isinf(high - low).any()
        ):
            return None
        middle, spacing, exact = self._on_grid(
            base, chains.apply("positive", X, param=node.param), 1 + high - low
        )
        first = middle + spacing * (np.ceil((low - middle) / spacing + 0.5 - 2.0**-20) - 0.5)
        if (
            not exact.all()
            or (count := int(np.max((high - first) / spacing + 2.0**-20, initial=1)) + 1) > _FEW_POINTS
        ):
            return None
        points = first + spacing * np.arange(count).reshape(-1, *[1] * low.ndim)
        values = node(np.where(np.abs(points) < 2.0**-48 * spacing, 0.0, points)).reshape(count, -1)
        powers = np.linalg.solve(np.vander(np.arange(count)), values).round(12).reshape(count, *base.shape)

        def polynomial(x: Any) -> Any:
            u = (x - _shared(first)) * (1 / _shared(spacing))
            return functools.reduce(lambda y, term: y * u + term, map(_shared, powers))

        result = self.tracker.call(polynomial, base).confined(values.min(), values.max())
        return result.replace(grid=grids.WHOLE, own_error=np.zeros(base.shape), gap=None)

    def _on_grid(self, base: Tracked, node: Chain, reach: np.ndarray) -> _Rise:
        grid = grids.WHOLE if node.param else grids.grid_of(base)
        return _between_points(node.op, grid, self._site.rounding if self._site else 0.0, reach)

    def _rise(self, base: Tracked, node: Chain, reach: np.ndarray, moved: np.ndarray) -> tuple[_Rise, bool]:
        """And whether earlier fits blur values that are said to lie a certain distance apart."""
        proven = self._on_grid(base, node, reach)
        too_fine = (proven.gap > 0) & (proven.gap < FINEST_GRID * (reach - proven.gap))
        exact = (
            proven.exact & ~too_fine & ((moved == 0) | (node.op != "sign"))
        )  # any error moves a sign's tie
        gap = self._gap(base, node, reach, moved)
        if too_fine.any():
            self.warn_inexact(
                name_of(node), np.max(reach[too_fine] / proven.gap[too_fine]), gap[too_fine].max()
            )
        blurred = 4 * moved > np.where(exact, proven.gap, gap)
        self.blurs |= bool(blurred.any())
        missed = bool(np.any(blurred & (exact | (gap == base.gap))))
        if node.op == "zero":
            gap = np.maximum(gap, 4 * moved)
        # Off zero, a tie is right, and so looks right what lies just above it. A guard could not see that.
        middle = gap / 2 if node.op == "positive" and not self.guarded else 0.0
        return _Rise(np.where(exact, proven.middle, middle), np.where(exact, proven.gap, gap), exact), missed

    def _gap(self, base: Tracked, node: Chain, reach: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """For entries on no grid: a share of their reach, or less if the user or the samples ask for that."""
        if base.gap and base.gap < FINEST_GAP * reach.max():
            cause = f"cannot tell apart values that differ by {base.gap:.2g}, and by up to {reach.max():.4g}"
            raise refusal(node, cause, f"{DECLARE}. A gap is at least 2^-20 of the largest difference")
        share = GAP_SHARE
        if self.narrow and base.runs is not None:
            shares = np.abs(base.runs[EXACT]) / reach
            least = shares[(shares > FINEST_GAP) & (np.abs(base.runs[EXACT]) > 4 * moved)].min(initial=1.0)
            share = float(np.clip(least / self.tracker.options.margin, FINEST_GAP, GAP_SHARE))
        gap = np.maximum(share * reach, np.minimum(4 * moved, GAP_SHARE * reach.max()))
        return np.minimum(gap, base.gap or np.inf)


def _reach(sizes: np.ndarray) -> np.ndarray:
    """The size that each entry is scaled by. Similar ones share theirs, which needs no array of factors."""
    widest = sizes.max()
    sizes = np.maximum(sizes, max(min(widest, _LEAST_REACH), _LEAST_SHARE * widest))
    return np.full(sizes.shape, widest) if 2 * sizes.min() >= widest else sizes


def _between_points(op: str, grid: grids.Grid, rounding: float, reach: np.ndarray) -> _Rise:
    """Where the step belongs, for the entries that have a grid. A point within `rounding` of zero is a tie."""
    step, offset = (np.broadcast_to(part, reach.shape) for part in grid)
    with np.errstate(all="ignore"):
        step = np.where(step == 0, 4 * reach, step)  # a known entry lies on any grid through its value
        nearest = offset - step * np.round(offset / step)
        is_tie = (nearest == 0) | (np.abs(nearest) < rounding * np.abs(offset))
    middle = np.where(is_tie, step / 2 * (op == "positive"), nearest - np.copysign(step / 2, nearest))
    # An equality or a sign must also tell its own middle from the points around it.
    return _Rise(middle, np.where(is_tie | (op == "positive"), step, step / 2), np.isfinite(middle))


def _promise(op: str, gap: np.ndarray, ties: bool) -> str:
    if not gap.any():
        return "; exact on its grid"
    least, most = gap[gap > 0].min(), gap.max()
    size = f"{most:.2g}" if most < 1.1 * least else f"{least:.2g} to {most:.2g}, by entry"
    return f"; no promise for {'0 < ' * ties}{'x' if ties and op == 'positive' else '|x|'} < {size}"


def _method(op: str, reach: np.ndarray, rise: _Rise, tolerance: float, watched: bool) -> Method:
    reach, middle, gap = (_shared(x) for x in (reach, rise.middle, rise.gap))
    if op == "sign" and watched:
        bit = step(reach, middle, gap / 4, (0.0, 1.0), tolerance / 2, watched)
        return Method(lambda x: 2 * bit.run(x) - 1, 2 * bit.error, bit.text)
    if op == "sign":
        return step(reach, middle, gap / 4, (-1.0, 1.0), tolerance)
    if op == "positive":
        return step(reach, middle, gap / 4, (0.0, 1.0), tolerance, watched)
    return window(reach, middle, gap, tolerance, watched)


def _shared(x: np.ndarray) -> Any:
    return float(x.flat[0]) if np.ptp(x) == 0 else compact(x)


def step(
    reach: Any, threshold: Any, width: Any, ends: tuple[float, float], tolerance: float, watched: bool = False
) -> Method:
    """From one of `ends` to the other as x passes `threshold`, for |x| <= reach and `width` away from it.

    If it is `watched`, its ends are 0 and 1, and a guard checks that it has reached one of them.
    """
    radius = (reach + np.abs(threshold)) * HEADROOM
    gap = min(float(np.min(width / radius)), 0.5)
    middle, half = (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2
    (*stages, last), error = sign_stages(gap, max(tolerance / abs(half), MIN_TOLERANCE))
    stages.append(np.concatenate([[middle], last[1:] * half]))
    error *= abs(half)
    steep = (
        0.5 if ends[0] < 0 and not np.all(threshold) else (1 + gap) / 2
    )  # a sign's tie lies on the rise itself

    def run(x: Any) -> Any:
        t = within((x - threshold) * (1 / radius), -1, 1, hints.START, steep)
        y = within(composed(t, stages), min(ends) - error, max(ends) + error, hints.RESULT, steep)
        return within(y, -error, 1 + error, hints.DECIDED) if watched else y

    return Method(run, error, described(stages))


def window(reach: Any, middle: Any, gap: Any, tolerance: float, watched: bool = False) -> Method:
    """1 at `middle` and 0 from `gap` away, as the difference of two steps."""
    rise, fall = (
        step(reach, middle + way * gap / 2, gap / 4, (0.0, 1.0), tolerance / 2, watched) for way in (-1, 1)
    )
    error = rise.error + fall.error

    def run(x: Any) -> Any:
        return within(rise.run(x) - fall.run(x), -error, 1 + error, hints.RESULT)

    return Method(run, error, f"twice {rise.text}")
