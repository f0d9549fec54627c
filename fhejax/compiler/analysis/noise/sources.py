"""The noise that each slots equation adds. The bounds and the noisy simulation all take it from here."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.circuits.bootstrapping import LEAST_BOUND, bootstrap_bias, bootstrap_curvature, bootstrap_noise
from fhejax.ckks.parameters import Parameters
from fhejax.compiler.analysis.noise.rounding import distinct_slots, equal_diagonals, equal_taps, plaintexts
from fhejax.compiler.analysis.noise.series import profile
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.state import has_bootstraps, states
from fhejax.ring.sampling import SIGMA

# A rounding error times the secret is, in a slot, a product of two Gaussians. It passes 10 times its root mean square
# with probability 1e-8.
TAIL = 10
FLOAT = 2.0**-51  # the relative error of encoding and decoding in float64
CERTAIN = 1 / 4  # the deviation that stands for a certain error of 1, since a bound is many deviations
_WHOLE = 0.3  # the root mean square of rounding to a whole number
_SLIGHT = 2  # times a rescale's noise: a smaller error of rounding is not followed slot by slot

# Each slot of their result depends on the same slot of their operands alone.
SLOTWISE = (
    *(slots.add_p, slots.subtract_p, slots.multiply_p, slots.add_plain_p, slots.multiply_plain_p),
    *(slots.times_p, slots.weighted_sum_p, slots.series_p, slots.within_p, *slots.SAME_VALUE),
)
WEIGHTED = (slots.multiply_plain_p, slots.linear_p, slots.transform_p)  # the products with clear values
# These treat each repeat of a period as they treat the first.
_ANY_PERIOD = {*SLOTWISE, slots.rotate_p, slots.conjugate_p, slots.linear_p} - {slots.bootstrap_p}

Shape = tuple[int, ...]
# A factor, and the shape of the unit noise that it multiplies. That is independent, unless a number follows to name it.
Term = tuple[Any, Shape] | tuple[Any, Shape, int]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The root mean square of each kind of noise in a slot, before it is divided by the scale.

    `fresh` is that of an encryption, under either key.
    """

    scale: float
    fresh: float
    rescale: float
    switch: float
    relinearize: float

    @classmethod
    def of(cls, params: Parameters, parties: int = 1) -> "Sizes":
        """For a secret, and errors in the keys, that are sums over so many parties.

        Several parties make the relinearization key in two rounds, which multiplies errors by the secret.
        """
        n, gadget = params.n, params.gadget(params.depth)
        secret, gaussian = 2 * n * parties / 3, n * parties * SIGMA**2
        rounding = n * (1 + secret) / 12
        digits = sum(
            n * len(gadget.q[span]) / 12 * (gadget.q[span].modulus / gadget.p.modulus) ** 2
            for span in gadget.spans
        )
        division, two_rounds = len(gadget.p) * rounding, 2 * secret * (parties > 1)
        return cls(
            min(params.scales),
            math.sqrt(max(division, gaussian)),
            math.sqrt(rounding * max(map(len, params.levels[1:]), default=1)),
            math.sqrt(division + digits * gaussian),
            math.sqrt(division + digits * gaussian * (1 + two_rounds)),
        )


class Sources:
    """The noise of one slots program under one parameter set."""

    def __init__(self, compilation: Compilation, params: Parameters, parties: int | None = None) -> None:
        self.parties = parties or compilation.options.parties or 1
        self.params, self.sizes = params, Sizes.of(params, self.parties)
        self.eqns = [eqn for eqn in compilation.jaxpr.eqns if eqn.primitive in slots.DIALECT]
        values = (eqn.outvars[0] for eqn in self.eqns if eqn.primitive is not slots.output_p)
        self.largest = max((var.aval.size for var in values), default=1)  # in slots
        self._inputs, self._states = compilation.inputs, states(compilation)
        self._plaintexts, self._equal = plaintexts(compilation, self.eqns), dict[Var, Any]()
        self._has_bootstraps = has_bootstraps(compilation)
        self._periods = {eqn.outvars[0]: eqn.outvars[0].aval.shape[-1:] for eqn in self.eqns}
        for eqn in (eqn for eqn in reversed(self.eqns) if eqn.primitive in _ANY_PERIOD):
            for var in slots.ciphertexts(eqn.primitive, eqn.invars):
                self._periods[var] = max(self._periods[var], self._periods[eqn.outvars[0]])

    @functools.cached_property
    def sole_readers(self) -> dict[Var, JaxprEqn]:
        """The reader of each value that is read once. There are none with a loop, which reads in every turn."""
        if any(eqn.primitive in loops.MARKERS for eqn in self.eqns):
            return {}
        reads = [(var, eqn) for eqn in self.eqns for var in slots.ciphertexts(eqn.primitive, eqn.invars)]
        counts = collections.Counter(var for var, _ in reads)
        return {var: eqn for var, eqn in reads if counts[var] == 1}

    def shape(self, var: Var) -> Shape:
        """That of a value's noise. The repeats of a period each have their own, which a longer operand tells apart."""
        return *var.aval.shape[:-1], *self._periods[var]

    def operands(self, eqn: JaxprEqn, arrays: Any) -> list[Any]:
        """Noisy operands, cut to their own period unless the equation can take them as they are."""
        if eqn.primitive in _ANY_PERIOD:
            return list(arrays)
        return [x[..., : var.aval.shape[-1]] for x, var in zip(arrays, eqn.invars, strict=False)]

    def before(self, eqn: JaxprEqn) -> float:
        """What the baby steps of a linear map add to its operand."""
        if (
            eqn.primitive is slots.linear_p
        ):  # they stay modulo QP, so they add only the key's part of a switch
            return self.sizes.switch / 2 / self.sizes.scale
        moves = eqn.primitive is slots.transform_p and eqn.params["stencil"].offsets != (0,)
        return self.sizes.switch / self.sizes.scale * moves

    def after(self, eqn: JaxprEqn) -> list[Term]:
        """The noise that an equation adds to its result. That of a `series` follows its operand."""
        primitive, var, sizes = eqn.primitive, eqn.outvars[0], self.sizes
        if primitive is slots.bootstrap_p:
            return [(self._bootstrap(eqn), var.aval.shape)]
        if primitive is slots.fold_p:
            sums = eqn.params["width"] // eqn.params["period"] - 1
            return [(math.sqrt(sums) * sizes.switch / self._scale(var), var.aval.shape)]
        if primitive is slots.input_p:  # a call brings an argument down to the level that it takes
            lowered = self._inputs[eqn.params["index"]].level != self.params.depth
            size = math.hypot(sizes.fresh, sizes.rescale * lowered)
        elif primitive is slots.rescale_p or (primitive is slots.adjust_p and not eqn.params["pending"]):
            size = sizes.rescale
        elif primitive in (slots.rotate_p, slots.conjugate_p, slots.relinearize_p):
            size = sizes.relinearize if primitive is slots.relinearize_p else sizes.switch
        else:
            return []
        return [(size / self._scale(var), self.shape(var))]

    def rounding(
        self,
        eqn: JaxprEqn,
        value: Callable[[Var], Any],
        size: Callable[[Var], float],
        known: Callable[[Var], np.ndarray | None] = lambda _: None,
    ) -> list[Term]:
        """What encoding clear numbers adds, given the `value` of each slot and the `size` of the largest.

        It does not depend on the key. A constant is rounded once, so all slots have its error alike.
        Weights that are `known` show which of their diagonals are equal.
        """
        primitive, var, scale = eqn.primitive, eqn.outvars[0], self.sizes.scale
        shape, count, sets, alike = (1,) * var.aval.ndim, 1, [], 1
        if primitive is slots.input_p:
            return [(FLOAT * size(var), var.aval.shape)]
        if primitive in (slots.adjust_p, slots.multiply_plain_p):
            return [self._of_factor(eqn, value, size)]
        if primitive is slots.weighted_sum_p:
            errors = [_WHOLE / scale + FLOAT * abs(w) for w in eqn.params["weights"]]
        elif (
            primitive is slots.transform_p
        ):  # every diagonal is rounded in every slot, even if it holds no weight
            stencil, shape = eqn.params["stencil"], var.aval.shape
            count = stencil.blocks[0] * len(stencil.offsets) * stencil.periods[1] // stencil.target.period
            if var not in self._equal:
                self._equal[var] = min(equal_taps(stencil, known(eqn.invars[1])), count)
            errors, alike = (
                [math.sqrt(stencil.period / 3) / scale + FLOAT * size(eqn.invars[1])],
                self._equal[var],
            )
        elif primitive in (slots.add_plain_p, slots.linear_p):
            shape, count = (*shape[1:], eqn.invars[1].aval.shape[-1]), len(eqn.params.get("offsets", [0]))
            scale = self._scale(var) if primitive is slots.add_plain_p else scale
            errors = [math.sqrt(shape[-1] / 6) / scale + FLOAT * size(eqn.invars[1])]
            if primitive is slots.add_plain_p:
                return [(errors[0], shape)]
            if var not in self._equal:
                self._equal[var] = equal_diagonals(eqn.params["offsets"], known(eqn.invars[1]))
            sets = self._equal[var]
        else:
            return []
        terms = list(zip(eqn.invars, errors, strict=False))
        count += sum(len(offsets) * (len(offsets) - 1) for offsets in sets)
        most = math.sqrt(count * alike) * math.hypot(*(size(x) * error for x, error in terms))
        if self._is_slight(most, var):
            return [(most, shape)]
        squares = functools.reduce(plus, (np.square(np.abs(value(x)) * error) for x, error in terms))
        total = _gathered(eqn, squares)
        if alike > 1:
            total = np.minimum(alike * total, _gathered(eqn, np.sqrt(squares)) ** 2)
        for offsets in sets:
            x = value(eqn.invars[0]) * terms[0][1]
            total = (
                total
                + _rolled(x.real, offsets) ** 2
                + _rolled(x.imag, offsets) ** 2
                - _rolled(squares, offsets)
            )
        sizes = np.sqrt(np.abs(total))
        return [(sizes, shape)] if self._uses(var) <= 1 else self._shared(eqn, sizes, shape, value)

    def _uses(self, var: Var) -> float:
        """How often a later sum may meet the same error of a plaintext. A bootstrap's noise covers that."""
        return 1 if self._has_bootstraps or var not in self._plaintexts else self._plaintexts[var].uses

    def _is_slight(self, error: float, var: Var) -> bool:
        """Over its uses such an error adds up as it is, and noise only as squares."""
        return error * math.sqrt(self._uses(var)) <= _SLIGHT * self.sizes.rescale / self.sizes.scale

    def _shared(self, eqn: JaxprEqn, sizes: Any, shape: Shape, value: Callable[[Var], Any]) -> list[Term]:
        """The errors of a linear map whose plaintexts serve several slots each. They are as alike as those are.

        Half of the mean square is drawn for each, and half for all, with the sign of the slots that it comes from.
        """
        var, sizes = eqn.outvars[0], sizes * math.sqrt(0.5)
        signed = np.copysign(sizes, _gathered(eqn, np.real(value(eqn.invars[0]))))
        stencil = eqn.params.get("stencil")
        count, period = distinct_slots(stencil) if stencil else (1, shape[-1])
        if count > 1:  # each turns the draw in its own way
            turns = np.exp(2j * np.pi * np.random.default_rng(0).random((count, period)))
            signed = signed * np.tile(turns, (shape[0] // count, shape[-1] // period))
        return [(sizes, shape), (signed, (*(1,) * (len(shape) - 1), period), self._plaintexts[var].name)]

    def _of_factor(self, eqn: JaxprEqn, value: Callable[[Var], Any], size: Callable[[Var], float]) -> Term:
        """A rounded factor errs alike wherever it is used, and the error has the sign of each value that it meets.

        A single number's is known once it has a scale. Many, such as 1 / 64, have none.
        """
        var, scale = eqn.outvars[0], self.sizes.scale
        name, number, _ = self._plaintexts[var]
        period = eqn.invars[1].aval.shape[-1] if number is None else 1
        error = (math.sqrt(period / 6) if number is None else _WHOLE) / scale
        if number is not None and eqn.primitive is slots.multiply_plain_p and eqn.params["scale"]:
            own = eqn.params["scale"] / self.params.scales[eqn.params["level"]]
            error = min(abs(math.remainder(number * own, 1)) / own, error)
        error += FLOAT * (size(eqn.invars[1]) if number is None else abs(number))
        shape, most = (*(1,) * (var.aval.ndim - 1), period), size(eqn.invars[0]) * error
        if self._is_slight(most, var):
            return most, shape
        x = value(eqn.invars[0])
        if (
            number is None and eqn.invars[1].aval.ndim > 1
        ):  # its rows may be equal or not, so no sum may cancel
            x = np.abs(x)
        return x * error, shape, name

    def series(self, eqn: JaxprEqn, t: Any) -> tuple[np.ndarray, np.ndarray]:
        """The slope of a series at t, and the noise that its steps add there."""
        slopes, gains = profile(eqn.params["coefficients"])
        angles = np.arccos(np.clip(np.real(t), -1, 1))
        nearest = np.rint(angles * ((len(slopes) - 1) / np.pi)).astype(np.intp)
        gains = gains * (self.sizes.rescale / self.sizes.scale)
        return slopes.take(nearest, mode="clip"), gains.take(nearest, mode="clip")

    def sine(self, eqn: JaxprEqn, x: Any, at_most: bool = False) -> tuple[Any, Any]:
        """What a bootstrap's sine does to x, whatever the key: an error that slots share, and the size of the rest.

        A sine of the coefficients bends most where all slots are equal. One of the slots errs alike in equal ones.
        With `at_most`, x stands for any value that is no larger.
        """
        bound, x = max(eqn.params["bound"], LEAST_BOUND), np.asarray(x)
        if bias := bootstrap_bias(self.params) * bound:
            degree, share = 3 if self.params.schedule == "fast" else 5, np.clip(x.real / bound, -1, 1)
            if at_most:
                return bias * np.minimum(degree * np.abs(share), 1), 0.0
            square = share * share  # for sin(degree * arcsin(share))
            return bias * share * (3 - 4 * square if degree == 3 else 5 - square * (20 - 16 * square)), 0.0
        bend = bootstrap_curvature(self.params) / bound**2
        return bend * x.mean(-1, keepdims=True) ** 3, bend * x.std(-1, keepdims=True) ** 3 * 2 / x.shape[-1]

    def _scale(self, var: Var) -> float:
        return self.sizes.scale ** (1 + self._states[var].pending)

    def _bootstrap(self, eqn: JaxprEqn) -> float:
        options, parting = slots.bootstrap_options(eqn), 0.0
        if options["real"] and eqn.outvars[0].aval.ndim > 1:
            options["real"] = False
            parting = math.hypot(self.sizes.switch, 2 * self.sizes.rescale) / self.sizes.scale
        return math.hypot(parting, bootstrap_noise(self.params, **options) * math.sqrt(self.parties))


def _gathered(eqn: JaxprEqn, squares: np.ndarray) -> np.ndarray:
    """For each slot of the result, the sum over the operand's slots that its diagonals reach."""
    if eqn.primitive is slots.linear_p:
        return _rolled(squares, eqn.params["offsets"])
    if eqn.primitive is not slots.transform_p:
        return squares
    stencil = eqn.params["stencil"]
    stack = slots.as_stack(squares, stencil.source.count, stencil.source.period)
    items = stack.reshape(*stack.shape[:-2], -1, stencil.blocks[0], stack.shape[-1]).sum(axis=-2)
    sums = _rolled(slots.tile(items, stencil.periods[1]), stencil.offsets)
    folded = sums.reshape(*sums.shape[:-1], -1, stencil.target.period).sum(axis=-2)
    return slots.as_value(np.repeat(folded, stencil.blocks[1], axis=-2))


def _rolled(x: np.ndarray, offsets: Sequence[int]) -> np.ndarray:
    period = x.shape[-1]
    counts = np.bincount(np.remainder(offsets, period), minlength=period)
    return np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(counts), period) if period > 1 else x * counts


def plus(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The sum of slots of any two periods."""
    return np.add(*slots.aligned(x, y))


def pairs(eqn: JaxprEqn) -> int:
    """The length of the runs of a stack in which neighbours travel as a + ib. It is 0 if none do."""
    aval = eqn.outvars[0].aval
    if eqn.primitive is slots.transform_p:
        return eqn.params["stencil"].blocks[1] * eqn.params["paired"]
    is_paired = eqn.primitive is slots.bootstrap_p and aval.ndim > 1 and aval.dtype == np.float64
    return aval.shape[0] * is_paired


def paired(x: np.ndarray, run: int) -> np.ndarray:
    """A stack of real values after that journey. The imaginary part of each is now error in its neighbour."""
    if run < 2:
        return x
    runs = x.reshape(*x.shape[:-2], -1, run, x.shape[-1]).astype(complex)
    a, b = runs[..., : run - 1 : 2, :], runs[..., 1::2, :]
    a[...], b[...] = a.real + b.imag, b.real + a.imag
    return runs.reshape(x.shape)
