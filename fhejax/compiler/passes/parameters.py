"""Choosing the ring, the chain and the scale."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from fhejax.ckks import chain
from fhejax.ckks.parameters import MAX_DEGREE, Parameters
from fhejax.ckks.presets import SHAPES, preset
from fhejax.ckks.security import limits
from fhejax.compiler.analysis import flooding
from fhejax.compiler.analysis.bounds import largest_result
from fhejax.compiler.analysis.costs import cost
from fhejax.compiler.analysis.depth import Demands, too_large
from fhejax.compiler.analysis.footprint import Footprints
from fhejax.compiler.analysis.room import ample_levels, retraining_levels
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.source import where
from fhejax.compiler.specs import Encrypted
from fhejax.errors import DepthError, InputError, ParameterError

DEFAULT_SCALE_BITS, MIN_SCALE_BITS = 40, 30
_RINGS = [1 << bits for bits in range(11, MAX_DEGREE.bit_length() - 1)]  # in slots
_DEFAULT_PRECISION = 2.0**-12  # without atol, the scale rises until the error is this share of the results
_PRESET_BONUS = 1.5  # a preset wins unless it costs this much more: other programs can then share its keys
# Room for retrained weights is cheap if it costs at most this much more, or if the program stays in so small a ring.
_CHEAP, _SMALL_RING = 1.1, 16384


@dataclasses.dataclass(frozen=True)
class _Candidate:
    params: Parameters
    cost: float
    is_preset: bool = False
    fits: bool = True  # within the budget


def parameters(compilation: Compilation) -> Compilation:
    """Unless they are given, take the secure parameters of least estimated cost that meet `atol`."""
    if compilation.params is not None:
        return compilation.noting(f"{compilation.params.name} was given")
    search = _Search(compilation)
    best = search.best_with_room()
    kind = "a preset" if best.is_preset else "a custom set"
    workspace = compilation.workspace | {
        "cost": best.cost,
        "fits_budget": best.fits,
        "period": search.period,
        "room": search.room,
        "least_slots": search.least_slots(best.params),
    }
    return compilation.replace(params=best.params, workspace=workspace).noting(
        f"chose {best.params.name}, {kind}: the cheapest with {search.period} or more slots, "
        f"{search.demands.depth} levels to use, {search.spare(best.params.scale_bits)} to spare and "
        f"{compilation.options.security}-bit security",
        f"the scale is 2^{best.params.scale_bits}"
        + (f", to meet atol={compilation.options.atol:g}" if compilation.options.atol else ""),
        *[f"{search.room} of those levels are room for retrained weights"] * bool(search.room),
    )


def fit_share(compilation: Compilation) -> float:
    """How much of `atol` the fitted functions have taken."""
    return (compilation.workspace.get("fit_error") or 0.0) if compilation.options.atol else 0.0


def tolerance(compilation: Compilation) -> float:
    """The rounding error to stay within: what the fits have left of `atol`, or else a share of the largest result."""
    unknown = 1.0 if compilation.options.parties else math.inf  # flooding would swamp even a result of zeros
    allowed = compilation.options.atol or _DEFAULT_PRECISION * (largest_result(compilation) or unknown)
    return allowed - fit_share(compilation)


@functools.lru_cache(maxsize=256)
def _build(slots: int, scale_bits: int, depth: int, security: int) -> Parameters | None:
    if (depth + 1) * scale_bits > limits(security).get(2 * slots, 0):  # without looking for primes
        return None
    try:
        return Parameters(slots=slots, scale_bits=scale_bits, depth=depth, security=security)
    except ParameterError:
        return None


class _Search:
    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self.options, self.demands = compilation, compilation.options, Demands(compilation)
        eqns = [eqn for eqn in compilation.jaxpr.eqns if eqn.primitive in slots.DIALECT]
        inner = [eqn.outvars[0].aval.shape[-1] for eqn in eqns if eqn.primitive is not slots.output_p]
        inner += [eqn.params["width"] for eqn in eqns if eqn.primitive is slots.fold_p]
        inner += [eqn.params["stencil"].periods[1] for eqn in eqns if eqn.primitive is slots.transform_p]
        specs = [
            s for s in (*compilation.inputs, *compilation.outputs) if isinstance(s, Encrypted) and s.layout
        ]
        self.period = max([1, *inner, *(spec.layout.period for spec in specs if spec.layout)])
        # An array of several ciphertexts fills them, so that its layout is the one that clients use by default.
        exact = any(spec.blocks > 1 for spec in specs) and not slots.has_stacks(eqns)
        self.rings = [ring for ring in _RINGS if ring == self.period or (ring > self.period and not exact)]
        self.fits, self.footprints = fit_share(compilation), Footprints(compilation)
        self.atol, self.room = tolerance(compilation), 0
        # Only flooding has a use for more bits than one prime has, since float64 ends before that.
        self.finest = chain.MAX_SCALE_BITS if self.options.parties else chain.ONE_PRIME_BITS
        self.reference = Parameters(slots=4096, scale_bits=DEFAULT_SCALE_BITS, depth=2)
        self.error = flooding.estimate(compilation, self.reference)
        if self.error and self.error > self.atol / _DEFAULT_PRECISION and not self.options.parties:
            # An error that large may be a fit that has burst, and then it is out of proportion to the scale.
            fine = Parameters(slots=4096, scale_bits=self.finest, depth=2, insecure=True)
            gain = 2.0 ** (self.finest - DEFAULT_SCALE_BITS)
            self.error = min(self.error, gain * (flooding.estimate(compilation, fine) or math.inf))
        if self.error is None and self.options.atol is not None:
            raise InputError(
                "atol= needs a bound on every value, since errors grow with the values that they multiply.\n"
                "  Give each argument a range=, or pass samples as calibrate=."
            )

    def spare(self, scale_bits: int) -> int:
        """Levels to leave over: those asked for, or those that the values need. Unbounded values get ample room."""
        room = self.demands.headroom(scale_bits)
        if not self.demands.bounded:  # or as much of it as the largest ring has
            used, security = self.demands.depth + self.options.spare_levels, self.options.security
            wanted = range(ample_levels(scale_bits), 1, -1)
            fitting = (
                k for k in wanted if any(_build(r, scale_bits, used + k, security) for r in self.rings)
            )
            room = max(room, next(fitting, self.demands.depth > 0))
        return room + self.options.spare_levels + self.room

    def least_slots(self, params: Parameters) -> int:
        """The smallest ring that carries this chain, whatever the arrays' sizes."""
        depth = self.demands.depth + self.spare(params.scale_bits)
        fitting = (r for r in _RINGS if _build(r, params.scale_bits, depth, self.options.security))
        return next(fitting, params.slots)

    def best_with_room(self) -> _Candidate:
        """The best that leaves retrained weights as much room as is cheap. Its cost is that of the program alone."""
        if plain := next(iter(self._candidates()), None):
            for room in range(retraining_levels(self.compilation, self.demands, plain.params), 0, -1):
                self.room = room
                roomy = next(iter(self._candidates()), None)
                if roomy and roomy.fits and self._is_cheap(roomy, plain) and self._is_precise(roomy):
                    return dataclasses.replace(roomy, cost=plain.cost)
        self.room = 0
        if best := next(filter(self._is_precise, itertools.chain(self._candidates(), self._finer())), None):
            return best
        raise self._refusal()

    def _is_cheap(self, roomy: _Candidate, plain: _Candidate) -> bool:
        small = roomy.params.slots <= _SMALL_RING and not slots.has_stacks(self.compilation.jaxpr.eqns)
        return small or roomy.cost <= _CHEAP * plain.cost

    def _is_precise(self, candidate: _Candidate) -> bool:
        """A little below atol, since later passes draw the errors afresh."""
        return (
            not self.options.atol
            or (flooding.estimate(self.compilation, candidate.params) or 0) <= 0.7 * self.atol
        )

    def _candidates(self) -> list[_Candidate]:
        """Cheapest first."""
        found: list[_Candidate] = []
        rings: list[int] = []  # the two smallest that will do: a tight ring can cost more, by its many digits
        for ring in self.rings:
            if len(rings) < 2 and (custom := [c for c in self._custom(ring) if c]):
                found += custom
                rings.append(ring)
        for name, (ring, bits, _) in SHAPES.items():
            near = ring in self.rings and ring <= max(rings, default=0)
            if near and bits >= self._scale_bits(ring) and (candidate := self._priced(preset(name), True)):
                found.append(candidate)
        return sorted(
            found,
            key=lambda c: (not c.fits, c.cost / (_PRESET_BONUS if c.is_preset else 1), -c.params.scale_bits),
        )

    def _finer(self) -> Iterator[_Candidate]:
        """Ever larger scales, up to the largest. Only small errors fall in proportion to the scale."""
        if not self.options.atol:
            return
        chains = {}
        for bits in range(self._scale_bits(self.rings[0]) + 1, self.finest + 1):
            depth = self.demands.depth + self.spare(bits)
            if params := next(
                filter(None, (_build(r, bits, depth, self.options.security) for r in self.rings)), None
            ):
                chains[bits] = params
        yield from filter(None, (self._priced(chains[bits]) for bits in sorted(chains)[::-4][::-1]))

    def _scale_bits(self, ring: int) -> int:
        """The scale that about meets the target. Errors grow with the ring degree.

        A long series is made for the default scale. Below it, noise could burst it, which no estimate would show.
        """
        may_fall = self.options.atol and not self.compilation.workspace.get("series_levels")
        least = MIN_SCALE_BITS if may_fall else DEFAULT_SCALE_BITS
        if not self.error or math.isinf(self.atol):
            return least
        growth = 4 if self.room and self.options.atol else 1  # of the error, with retrained weights
        widening = (ring / self.reference.slots) ** (1.5 if self.options.parties else 1)
        excess = min(growth * self.error * widening / self.atol, 2.0**64)
        return min(max(least, DEFAULT_SCALE_BITS + math.ceil(math.log2(excess))), self.finest)

    def _custom(self, ring: int) -> Iterator[_Candidate | None]:
        least = self._scale_bits(ring)
        finer = range(least, min(least + 4, self.finest + 1)) if self.options.atol else [least]
        for bits in {max(least, DEFAULT_SCALE_BITS), *finer}:
            depth = self.demands.depth + self.spare(bits)
            params = _build(ring, bits, depth, self.options.security)
            if params and self.demands.lowest_top(params) is None:
                params = _build(ring, bits, depth + 1, self.options.security)
            yield self._priced(params) if params else None

    def _priced(self, params: Parameters, is_preset: bool = False) -> _Candidate | None:
        top = self.demands.lowest_top(params)
        if top is None or (params.security or 0) < self.options.security:
            return None
        top = max(
            top + self.options.spare_levels + self.room, self.demands.depth + self.spare(params.scale_bits)
        )
        if top > params.depth:
            return None
        footprint = self.footprints.on(params, top)
        price = footprint.price(cost(self.compilation, params, top))
        return _Candidate(params, price, is_preset, footprint.fits(self.options.memory_budget))

    def _refusal(self) -> Exception:
        ring, security, depth = self.rings[-1], self.options.security, self.demands.depth
        least, usual = MIN_SCALE_BITS if self.options.atol else DEFAULT_SCALE_BITS, DEFAULT_SCALE_BITS
        if self.options.parties:
            least = usual = self._scale_bits(ring)
        if not _build(ring, least, depth, security):
            deepest = next(d for d in range(depth, -1, -1) if _build(ring, usual, d, security) or not d)
            return DepthError(
                f"this program needs {depth} levels, and no ring has more than {deepest} at {security}-bit "
                f"security.\n  It runs out at {where(self.demands.first[deepest + 1].source_info)}.\n"
                "  Use fewer products in a row, or decrypt and encrypt again between two programs."
            )
        for bits in range(self.finest, MIN_SCALE_BITS - 1, -1) if self.options.atol else ():
            sets = (_build(r, bits, depth + self.spare(bits), security) for r in self.rings)
            if params := next(filter(None, sets), None):
                reached = (flooding.estimate(self.compilation, params) or 0) / 0.7
                if reached >= (largest_result(self.compilation) or math.inf):
                    return ParameterError(
                        f"atol={self.options.atol:g} is out of reach: rounding errors swamp the result, even with "
                        f"{params.name}.\n"
                        "  Narrow the ranges, keep them away from poles, or pass samples as calibrate=."
                    )
                reached *= 2 if self.fits else 1  # the fits take up to half
                return ParameterError(
                    f"atol={self.options.atol:g} is out of reach. The best is atol={reached * 1.06:.2g}, "
                    f"with {params.name}.\n"
                    "  Ask for that, narrow the ranges, or pass samples as calibrate=."
                )
        if self.demands.headroom(DEFAULT_SCALE_BITS):
            magnitude, eqn = max(self.demands.largest.values(), key=lambda pair: pair[0])
            return too_large(
                magnitude, "no secure chain holds that", eqn, "Narrow the ranges, or scale the values down."
            )
        return DepthError(
            f"no ring has {depth} levels and {self.spare(DEFAULT_SCALE_BITS)} to spare at {security}-bit security "
            "and this precision. Ask for fewer spare_levels, or for a larger atol."
        )
