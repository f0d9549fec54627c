"""How each primitive acts on values whose chains are still growing."""

import functools
import hashlib
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from fhejax._jax import JaxprEqn
from fhejax.compiler.fitting import chains, grids
from fhejax.compiler.fitting.chains import Chain, X
from fhejax.compiler.fitting.composites import by_method
from fhejax.compiler.fitting.fitter import Fitter
from fhejax.compiler.fitting.outliers import without_infinities, without_losers
from fhejax.compiler.fitting.steps import FINEST_GAP
from fhejax.compiler.fitting.tracked import Tracked, constant
from fhejax.compiler.fitting.tracking import replay
from fhejax.compiler.fitting.user_hints import UserHints
from fhejax.compiler.fitting.views import ONE, Value, View, as_extremum, beside, emitted, shared
from fhejax.compiler.fitting.visibility import of_choice
from fhejax.compiler.ir import hints, refusals
from fhejax.compiler.ir.evaluate import rebind
from fhejax.compiler.ir.op import data_operands, op_of
from fhejax.compiler.ir.refusals import Refusal
from fhejax.compiler.ops.rounding import quotient
from fhejax.errors import UnsupportedError

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_UNARY: dict[str, Callable[[Chain], Chain]] = {
    "sign": functools.partial(chains.apply, "sign"),
    "sqrt": lambda x: chains.multiply((x, 0.5)),
    "rsqrt": lambda x: chains.multiply((x, -0.5)),
    "abs": lambda x: chains.apply("max", x, chains.negate(x)),
}
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_COUNTING = ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum", "reduce_window_sum")


def _is_whole(var: Any) -> bool:
    return var.aval.dtype.kind in "biu"


def _is_complex(eqn: JaxprEqn) -> bool:
    return any(getattr(var.aval.dtype, "kind", "") == "c" for var in (*eqn.invars, *eqn.outvars))


def _known(value: Any, shape: tuple[int, ...]) -> Value:
    return Value.of(constant(np.broadcast_to(value, shape)))


def _spacing(v: Value) -> float | None:
    """The least distance among known whole numbers, such as `one_hot` has. A comparison has to tell them apart."""
    if v.known is None or v.number is not None or not v.known.size:
        return None
    distinct = np.unique(v.known.astype(float))
    return (
        float(np.diff(distinct).min())
        if np.all(np.isfinite(distinct) & (distinct == distinct.round()))
        else None
    )


class Rules:
    """One run of the pass. Encrypted booleans and integers are carried as floats."""

    def __init__(self, fitter: Fitter) -> None:
        self.fitter, self.tracker = fitter, fitter.tracker
        self._differences: weakref.WeakKeyDictionary[Tracked, dict[Tracked, Tracked]] = (
            weakref.WeakKeyDictionary()
        )
        self._factors: dict[Any, Tracked] = {}
        self._hints = UserHints(fitter)

    def emit(self, v: Value) -> Tracked:
        """The value in the new program."""
        return emitted(self.fitter, v)

    def call(self, function: Callable[..., Any], *operands: Value) -> Value:
        """`function`, in jax.numpy and double precision."""

        def visit(eqn: JaxprEqn, *values: Any) -> Any:
            results = self.apply(eqn, *map(Value.lift, values))
            return results if eqn.primitive.multiple_results else results[0]

        wide = [v if v.is_encrypted else Value.of(self.emit(v).wide()) for v in operands]
        types = [
            np.broadcast_to(0j if v.tracked and v.tracked.x.dtype.kind == "c" else 0.0, v.shape) for v in wide
        ]
        return Value.lift(replay(function, types, visit, wide))

    def limited(self, v: Value, low: float, high: float) -> Value:
        """v, whose exact value is known to lie within these limits."""
        x = self.emit(v)
        return Value.of(x.confined(*self.tracker.assume(x, low, high)))

    def apply(self, eqn: JaxprEqn, *operands: Value) -> list[Value]:
        """The equation's results."""
        if not any(v.is_encrypted for v in operands):
            if eqn.primitive in (hints.within_p, hints.fitted_p):
                return [operands[0]]
            return [Value.of(v) for v in self.tracker.step(eqn, *map(self.emit, operands))]
        try:
            result = self._rewritten(eqn, *operands)
            results = [result] if result else self._by_method(eqn, operands) or self._kept(eqn, operands)
            if not (op_of(eqn).is_move or op_of(eqn).is_identity) and len(results) == 1:
                self._require_unwrapped(eqn.outvars[0].aval.dtype, results[0])
            return results
        except Refusal as refusal:
            raise UnsupportedError(
                refusals.message(eqn.primitive.name, str(refusal), eqn.source_info)
            ) from None

    def _require_unwrapped(self, dtype: Any, v: Value) -> None:
        """A short or unsigned integer wraps round, and the float that stands for it would not."""
        if v.is_encrypted and dtype in (np.int8, np.int16, np.uint8, np.uint16, np.uint32, np.uint64):
            x, limits = self.emit(v), np.iinfo(dtype)
            slack = 0.5 + (0 if x.error is None else x.error)
            if np.any((x.ends[0] < limits.min - slack) | (x.ends[1] > limits.max + slack)):
                raise Refusal(f"its result may wrap round in {dtype}. Convert with astype(float) first")

    def _rewritten(self, eqn: JaxprEqn, *operands: Value) -> Value | None:
        name, op, x = eqn.primitive.name, op_of(eqn), operands[0]
        if op.is_identity:
            return x
        if op.expansion:
            return self._expanded(eqn, op.expansion, *operands)
        if _is_complex(eqn):
            if name == "abs":
                return self.call(lambda z: jnp.sqrt(z.real**2 + z.imag**2), x)
            if (
                op.is_approximated
                or name == "within"
                or (name in ("div", "pow") and operands[1].is_encrypted)
            ):
                raise Refusal("fits are made for real values. Write it with the real and the imaginary part")
            if name != "select_n" or not x.is_encrypted:
                return None
        if name == "rsqrt" and (hint := refusals.training_hint(eqn.source_info)):
            raise Refusal(f"it would normalize by this input's own statistics{hint}")
        if op.smooth or name in _UNARY:
            (view,) = self._pure(x)
            step = _UNARY.get(name, functools.partial(chains.apply, name))
            node = step(view.node or X)
            if name == "sign":
                self.fitter.steps.expect(view.base, node, eqn)
            return self._waiting(eqn, view, node)
        if name in COMPARISONS:
            return self._compare(eqn, *operands)
        if name in _RESHAPES:
            return self._reshape(eqn, x)
        method = getattr(self, f"_on_{name}", None)
        return method(eqn, *operands) if method else None

    def _expanded(self, eqn: JaxprEqn, expansion: Callable[..., Any], x: Value, *others: Value) -> Value:
        name = eqn.primitive.name
        function, sign = functools.partial(expansion, eqn), 1.0 if name.endswith("max") else -1.0
        if contests := op_of(eqn).contests:
            function = functools.partial(function, groups=without_losers(self.emit(x), contests(eqn), sign))
        elif name in ("argmax", "argmin"):
            x = Value.of(without_infinities(self.tracker, self.emit(x), eqn.params["axes"], sign))
        return (self._by_method(eqn, (x, *others)) or [self.call(function, x, *others)])[0]

    def _by_method(self, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
        """For a record that has one, unless the equation only moves or adds entries at clear indices."""
        indices = [v for i, v in enumerate(operands) if i not in data_operands(eqn)]
        if (
            not op_of(eqn).method
            or _is_complex(eqn)
            or (indices and not any(v.is_encrypted for v in indices))
        ):
            return None
        results = by_method(self.fitter, eqn, list(map(self.emit, operands)))
        return list(map(Value.of, results)) if results else None

    def _whole_hull(self, v: Value) -> tuple[float, float]:
        """The least and the largest whole number in the range of an integer, which the errors of fits have widened."""
        low, high = self.emit(v).ends
        return np.ceil(low.min(initial=np.inf) - 2.0**-10), np.floor(high.max(initial=-np.inf) + 2.0**-10)

    def _kept(self, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        """The equation itself, on floats if it was on integers or booleans."""
        name, data = eqn.primitive.name, data_operands(eqn)
        tracked = [self.emit(v) for v in operands]
        if any(v.is_encrypted for i, v in enumerate(operands) if i not in data):
            raise Refusal(
                "its index is encrypted, and must be clear. Use .at[].add, or jnp.where with a comparison"
            )
        if not any(_is_whole(var) and v.is_encrypted for var, v in zip(eqn.invars, operands, strict=True)):
            return [Value.of(v) for v in self.tracker.step(eqn, *tracked)]
        if not op_of(eqn).packing or name == "div" or len(eqn.outvars) != 1:
            raise Refusal(
                "an encrypted integer or boolean is held as a float. Convert it with astype(float) first"
            )
        tracked = [v.wide() if i in data else v for i, v in enumerate(tracked)]
        changes = {"preferred_element_type": None} if "preferred_element_type" in eqn.params else {}
        function = functools.partial(rebind, eqn, **changes)
        result = self.tracker.call(function, *tracked, widen=False)
        if name in _COUNTING and eqn.outvars[0].aval.dtype == bool:  # a sum of booleans is their "or"
            any_true = chains.apply("positive", X, param=1.0)
            return [self._waiting(eqn, View(result, result.shape, {None: X}), any_true)]
        return [Value.of(result)]

    def _pure(self, *values: Value) -> list[View]:
        """As functions of one base. All but one must be numbers, if they are not that already."""
        if (views := shared(values, pure=True)) is None:
            values = tuple(Value.of(self.emit(v)) for v in values)
            views = shared(values, pure=True)
        if views is None:  # the fit has turned out a constant
            base = self.emit(next(v for v in values if v.number is None or v is values[0]))
            return [
                View(base, base.shape, {None: X if v.tracked is base else chains.constant(v.number or 0)})
                for v in values
            ]
        return views

    def _waiting(self, eqn: JaxprEqn, view: View, node: Chain, *added: Tracked) -> Value:
        """A step that is no polynomial, plus some arrays."""
        terms: dict[Tracked | None, Chain] = {None: node}
        terms.update(dict.fromkeys(added, ONE))
        return Value(
            eqn.outvars[0].aval.shape, None, View(view.base, view.shape, terms, source_info_util.current())
        )

    def _grown(self, eqn: JaxprEqn, operands: Sequence[Value], view: View | None) -> Value | None:
        """A sum or a product. It is emitted at once, unless it continues a chain that waits."""
        if view is None:
            return None
        if view.source is not None:
            return Value(eqn.outvars[0].aval.shape, None, view)
        (result,) = self._kept(eqn, operands)
        result.view = view
        return result

    def _difference(self, a: Value, b: Value) -> View:
        """a - b, as a function of one base."""
        if views := shared((a, b), pure=True):
            return views[0].plus(views[1], -1.0)
        if a.number is not None or b.number is not None:
            x, y = self._pure(a, b)
            return x.plus(y, -1.0)
        first, second = self.emit(a), self.emit(b)
        if second not in (found := self._differences.setdefault(first, {})):
            found[second] = self.tracker.call(operator.sub, first, second).replace(
                between=(weakref.ref(first), second)
            )
        return View(found[second], found[second].shape, {None: X})

    def _factor(self, v: Value) -> Tracked:
        """Equal constants are one factor, so that their terms join."""
        if (known := v.known) is None:
            return self.emit(v)
        key = known.shape, known.dtype, hashlib.sha256(known.tobytes()).digest()
        return self._factors.setdefault(key, self.emit(v))

    def _reshape(self, eqn: JaxprEqn, x: Value) -> Value | None:
        shape, view = eqn.outvars[0].aval.shape, x.view
        moves = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
        if (
            view is None
            or view.node is None
            or moves
            or not math.prod(shape) == math.prod(view.shape) == math.prod(x.shape)
        ):
            return None
        return self._grown(eqn, [x], View(view.base, shape, view.terms, view.source))

    def _on_convert_element_type(self, eqn: JaxprEqn, x: Value) -> Value | None:
        dtype = eqn.params["new_dtype"]
        if jnp.issubdtype(dtype, jnp.floating) or eqn.invars[0].aval.dtype == bool:
            return x
        whole = _is_whole(eqn.invars[0]) or grids.is_whole(self.emit(x))
        if jnp.issubdtype(dtype, bool):
            low, high = self.emit(x).ends
            return x if whole and np.all((low > -0.5) & (high < 1.5)) else self.call(lambda x: x != 0, x)
        return x if whole else None

    def _on_is_finite(self, eqn: JaxprEqn, x: Value) -> Value:
        return _known(True, x.shape)

    def _on_neg(self, eqn: JaxprEqn, x: Value) -> Value | None:
        views = x.views()[:1]
        return self._grown(eqn, [x], views[0].holding({}).plus(views[0], -1.0) if views else None)

    def _on_add(self, eqn: JaxprEqn, a: Value, b: Value) -> Value | None:
        if eqn.outvars[0].aval.dtype == bool:
            return self.call(lambda a, b: 1 - (1 - a) * (1 - b), a, b)
        views: Any = shared((a, b))
        if views is None and a.view and a.is_waiting and (other := beside(a.view, b)):
            views = a.view, other
        elif views is None and b.view and b.is_waiting and (other := beside(b.view, a)):
            views = other, b.view
        if views is not None:
            return self._grown(
                eqn, (a, b), views[0].plus(views[1], -1.0 if eqn.primitive.name == "sub" else 1.0)
            )
        if eqn.primitive.name == "sub" and a.number is None and b.number is None:
            return Value.of(self._difference(a, b).base)
        return None

    _on_add_any = _on_sub = _on_add

    def _on_mul(self, eqn: JaxprEqn, a: Value, b: Value) -> Value | None:
        if (views := shared((a, b))) is not None:
            return self._grown(eqn, (a, b), views[0].times(views[1]))
        for chain, other in ((b, a), (a, b)):
            view = chain.view or next(iter(chain.views()), None)
            if view and view.node and other.number is None and (chain.is_waiting or not other.is_encrypted):
                return self._grown(eqn, (a, b), view.holding({self._factor(other): view.node}))
        return None

    def _on_div(self, eqn: JaxprEqn, a: Value, b: Value) -> Value | None:
        if _is_whole(eqn.outvars[0]):
            return self.call(quotient, a, b)
        if b.is_encrypted:
            return self.call(lambda a, b: a * lax.integer_pow(b, -1), a, b)
        if b.number and (views := shared((a, _known(1 / b.number, ())))):
            return self._grown(eqn, (a, b), views[0].times(views[1]))
        return None

    def _on_integer_pow(self, eqn: JaxprEqn, x: Value) -> Value | None:
        exponent = eqn.params.get("y", 2)
        if exponent < 0:
            (view,) = self._pure(x)
            return self._waiting(eqn, view, chains.multiply((view.node or X, exponent)))
        if (views := shared([x], pure=True)) is None:
            return None
        return self._grown(
            eqn, [x], views[0].holding({None: chains.multiply((views[0].node or X, exponent))})
        )

    _on_square = _on_integer_pow

    def _on_pow(self, eqn: JaxprEqn, x: Value, y: Value) -> Value | None:
        shape = eqn.outvars[0].aval.shape
        if y.number is not None and y.number % 1 == 0:
            return self.call(lambda x: jnp.broadcast_to(lax.integer_pow(x, int(y.number or 0)), shape), x)
        if y.number is not None:
            (view,) = self._pure(x)
            return self._waiting(eqn, view, chains.multiply((view.node or X, y.number)))
        if not y.is_encrypted and (y.known is None or np.all((y.known % 1 == 0) & (y.known >= 0))):
            return None
        if x.known is not None and np.any(x.known <= 0):
            raise Refusal("its exponent is encrypted, so its base must be above zero")
        return self.call(lambda x, y: jnp.exp(y * jnp.log(x)), x, y)

    def _on_max(self, eqn: JaxprEqn, a: Value, b: Value) -> Value:
        sign, shape = 1.0 if eqn.primitive.name == "max" else -1.0, eqn.outvars[0].aval.shape
        for v, other in ((a, b), (b, a)):
            if v.number is None or other.shape != shape:
                continue
            ends = self._whole_hull(other) if _is_whole(eqn.outvars[0]) else (-np.inf, np.inf)
            if all(sign * end >= sign * v.number for end in ends):
                return other

        def extremum(x: Chain, y: Chain) -> Chain:
            return chains.combine(
                (sign, chains.apply("max", chains.combine((sign, x)), chains.combine((sign, y))))
            )

        if a.number is not None or b.number is not None or shared((a, b), pure=True):
            x, y = self._pure(a, b)
            return self._waiting(eqn, x, extremum(x.node or X, y.node or X))
        view = self._difference(a, b)
        result = self._waiting(eqn, view, extremum(X, chains.constant(0)), self.emit(b))
        result.narrow = functools.partial(
            as_extremum, np.maximum if sign > 0 else np.minimum, *map(self.emit, (a, b))
        )
        return result

    _on_min = _on_max

    def _compare(self, eqn: JaxprEqn, a: Value, b: Value) -> Value:
        name, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
        numbers = [v.number or 0.0 for v in (a, b)]
        if a is b or not np.isfinite(numbers).all():  # an encrypted value is finite
            return _known(getattr(operator, name)(*numbers), shape)
        if _is_whole(eqn.invars[0]) and name not in ("eq", "ne") and b.number is not None:
            truths = {getattr(operator, name)(end, b.number) for end in self._whole_hull(a)}
            if len(truths) == 1:  # as where JAX wraps a negative index round
                return _known(truths.pop(), shape)
        view = self._difference(*((b, a) if name in ("lt", "ge") else (a, b)))
        spacing = _spacing(a) or _spacing(b)
        # Thresholds need not be told apart from one another, so they get this only where it is within reach.
        if spacing and (name in ("eq", "ne") or spacing >= 4 * FINEST_GAP * view.base.sizes.max()):
            base = view.base.replace(gap=min(spacing, view.base.gap or math.inf))
            view = View(base, view.shape, view.terms)
        least = 1.0 if _is_whole(eqn.invars[0]) else None
        node = chains.apply("zero" if name in ("eq", "ne") else "positive", view.node or X, param=least)
        self.fitter.steps.expect(view.base, node, eqn)
        return self._waiting(eqn, view, chains.subtract(ONE, node) if name in ("le", "ge", "ne") else node)

    def _on_select_n(self, eqn: JaxprEqn, which: Value, *cases: Value) -> Value | None:
        if which.number is not None:
            return cases[int(np.clip(which.number, 0, len(cases) - 1))]
        if not which.is_encrypted:
            return None
        if len(cases) != 2:
            raise Refusal("its index is encrypted, and picks among more than two. Use nested jnp.where")
        if views := shared((which, *cases), pure=True):
            return self._waiting(eqn, views[0], chains.apply("select", *(view.node or X for view in views)))
        if any(v.known is not None and not np.isfinite(v.known).all() for v in cases):
            raise Refusal(
                "an encrypted condition picks by multiplying, so both choices must be finite numbers"
            )
        result = self.call(lambda which, a, b: a * (1 - which) + b * which, which, *cases)
        if all(v.is_encrypted for v in cases):
            return result
        unmasked = of_choice(list(map(self.emit, cases)), result.shape)
        return Value.of(self.emit(result).replace(unmasked=unmasked)) if unmasked else result

    def _on_within(self, eqn: JaxprEqn, x: Value, low: Value, high: Value) -> Value:
        return self._hints.assumed(eqn, x, low, high)

    def _on_fitted(self, eqn: JaxprEqn, x: Value) -> Value:
        return self._hints.approximated(eqn, x)
