"""The slots dialect: a ciphertext stands as one period of its slots, float64[r] or complex128[r].

r is a power of two, and a shorter operand repeats. So a slots program does not depend on the ring, its clear
operands are already compressed, and it evaluates in the clear at little cost: that is `simulate`.

A large array is a *stack* of ciphertexts, float64[count, r], and most primitives act on each of them alike. A stack of
one has no such axis. In the clear, any value may have further leading axes, for a batch.

Every equation has the parameters `level` and `scale` of its result, which are None until a pass assigns them.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import scipy
from jax.core import ShapedArray
from jax.extend.core import Primitive

from fhejax.circuits import series
from fhejax.circuits.bsgs import Plan
from fhejax.compiler.ir.primitives import define
from fhejax.compiler.ir.stencils import Stencil
from fhejax.compiler.tiling import Tiling

DIALECT: set[Primitive] = set()
_LONG = 1 << 12  # slots from which a call of NumPy for each ciphertext costs little
_BATCHED = 8  # items from which building a sparse matrix pays


def bind(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """Bind a slots primitive, with its level and scale unknown unless they are given."""
    return primitive.bind(*operands, **{"level": None, "scale": None, **params})


def tile(x: Any, period: int) -> np.ndarray:
    """The last axis repeated up to `period`."""
    x = np.asarray(x)
    return x if x.shape[-1] >= period else np.tile(x, period // x.shape[-1])


def shortest(x: np.ndarray) -> np.ndarray:
    """The same slots at their shortest period, and as one ciphertext if all of a stack are alike."""
    x = x[0] if x.ndim > 1 and (x == x[0]).all() else x
    while (half := x.shape[-1] // 2) and np.array_equal(x[..., :half], x[..., half:]):
        x = x[..., :half]
    return x


def aligned(*operands: Any) -> list[np.ndarray]:
    """The operands repeated to their longest period, but for those of period 1, which broadcast."""
    arrays = list(map(np.asarray, operands))
    period = max([x.shape[-1] for x in arrays])
    return [x if x.shape[-1] in (1, period) else tile(x, period) for x in arrays]


def largest(x: np.ndarray) -> float:
    """The largest absolute value, or NaN if there is one. Real slots are only read."""
    x = np.abs(x) if x.dtype.kind != "f" else x
    return float(max(x.max(initial=0), -x.min(initial=0)))


def stack_size(aval: Any) -> int:
    """How many ciphertexts a value of this type stands for."""
    return math.prod(aval.shape[:-1])


def as_stack(x: Any, count: int, period: int) -> np.ndarray:
    """A value of `count` ciphertexts as `[*batch, count, period]`."""
    x = tile(x, period)[..., :period]
    return x[..., None, :] if count == 1 else np.broadcast_to(x, (*x.shape[:-2], count, period))


def as_value(stack: Any) -> Any:
    """`[*batch, count, period]` without its stack axis, if it is a stack of one."""
    return stack.reshape(*stack.shape[:-2], -1) if stack.shape[-2] == 1 else stack


def _type(count: int, period: int, dtype: Any) -> ShapedArray:
    return ShapedArray((period,) if count == 1 else (count, period), np.dtype(dtype))


def _require_stack(x: ShapedArray, count: int) -> None:
    if _joined(x).shape[:-1] != _type(count, 1, float).shape[:-1]:
        raise TypeError(f"it takes a stack of {count}, not {x.str_short()}")


def _alike(*operands: ShapedArray, **_: Any) -> ShapedArray:
    for x in operands:
        _require_stack(x, stack_size(operands[0]))
    return _joined(*operands)


def _with_plain(x: ShapedArray, plain: ShapedArray, **_: Any) -> ShapedArray:
    return _joined(x, plain) if plain.ndim == 1 else _alike(x, plain)


def _joined(*operands: ShapedArray, **_: Any) -> ShapedArray:
    for x in operands:
        if x.dtype not in (np.float64, np.complex128) or not x.shape or x.shape[-1] & (x.shape[-1] - 1):
            raise TypeError(
                f"slots are float64 or complex128 with a power-of-two period, not {x.str_short()}"
            )
    period, dtype = max(x.shape[-1] for x in operands), np.result_type(*(x.dtype for x in operands))
    return ShapedArray((*operands[0].shape[:-1], period), dtype)


def _define(name: str, evaluate: Callable[..., Any] | None, rule: Callable[..., Any] = _alike) -> Primitive:
    def clear(*operands: Any, level: int | None, scale: float | None, **params: Any) -> Any:
        assert evaluate is not None
        return evaluate(*map(np.asarray, operands), **params)

    primitive = define(f"slots_{name}", rule, evaluate and clear)
    DIALECT.add(primitive)
    return primitive


def _source(*_: Any, period: int, dtype: np.dtype, tiling: Tiling | None = None, **__: Any) -> ShapedArray:
    return _type(tiling.count if tiling else 1, period, dtype)


# input[index, block, period, dtype, tiling]: one ciphertext of the flat input `index` or, with a tiling, its stack.
input_p = _define("input", None, _source)
# import[spec, block, period, dtype](residues): one ciphertext that hand-written code made.
import_p = _define("import", None, _source)
# export[site, wanted, shape](*blocks): residues at the level `wanted`, for hand-written code.
export_p = _define("export", None, lambda *_, shape, **__: ShapedArray(shape, np.dtype(np.uint64)))


def _weighted_sum(*xs: np.ndarray, weights: tuple[float, ...]) -> np.ndarray:
    return functools.reduce(np.add, map(np.multiply, aligned(*xs), weights))


def _one_for_each_weight(*xs: ShapedArray, weights: tuple[float, ...], **_: Any) -> ShapedArray:
    if not xs or len(xs) != len(weights):
        raise TypeError(f"a weighted sum needs a weight for each of its {len(xs)} terms, not {len(weights)}")
    return _alike(*xs)


def _output(
    *blocks: np.ndarray, shape: tuple[int, ...], period: int, dtype: np.dtype, tiling: Tiling | None = None
) -> np.ndarray:
    if tiling is None:
        flat = np.concatenate([tile(block, period) for block in blocks], axis=-1)[..., : math.prod(shape)]
        array = flat.reshape((*flat.shape[:-1], *shape))
    elif len(blocks) == 1:
        array = tiling.unpack(as_stack(blocks[0], tiling.count, period))
    else:
        array = tiling.unpack(np.concatenate([as_stack(block, 1, period) for block in blocks], axis=-2))
    return array.astype(complex) if np.dtype(dtype).kind == "c" else array.real


# output[shape, period, dtype, tiling](*blocks): a result of the program, as the array that its ciphertexts hold.
output_p = _define("output", _output, lambda *_, shape, dtype, **__: ShapedArray(shape, np.dtype(dtype)))

add_p = _define("add", lambda x, y: np.add(*aligned(x, y)))
subtract_p = _define("subtract", lambda x, y: np.subtract(*aligned(x, y)))
multiply_p = _define("multiply", lambda x, y: np.multiply(*aligned(x, y)))
# The second operand of these two is clear.
add_plain_p = _define("add_plain", lambda x, y: np.add(*aligned(x, y)), _with_plain)
multiply_plain_p = _define("multiply_plain", lambda x, y: np.multiply(*aligned(x, y)), _with_plain)
# times[factor]: a product with an integer, which takes no level.
times_p = _define("times", lambda x, *, factor: x * float(factor))
# weighted_sum[weights](*xs): the sum of weights[k] * xs[k], in one level. Its operands may be at different levels.
weighted_sum_p = _define("weighted_sum", _weighted_sum, _one_for_each_weight)
rotate_p = _define("rotate", lambda x, *, step: np.roll(x, step, axis=-1))
conjugate_p = _define("conjugate", np.conj)
relinearize_p = _define("relinearize", lambda x: x)
rescale_p = _define("rescale", lambda x: x)
# adjust[down, pending]: `down` levels lower, at that level's own scale or, if `pending`, at its square.
adjust_p = _define("adjust", lambda x, *, down, pending: x)
# bootstrap[bound]: back at the top level, for values of at most `bound`.
bootstrap_p = _define("bootstrap", lambda x, *, bound: x)


def bootstrap_options(eqn: Any) -> dict[str, Any]:
    """What `circuits.bootstrap` may take for granted about the operand of this equation."""
    aval = eqn.outvars[0].aval
    return {"bound": eqn.params["bound"], "period": aval.shape[-1], "real": aval.dtype == np.float64}


def fold_steps(width: int, period: int) -> list[int]:
    """The rotations that a fold adds in turn."""
    return [period << bit for bit in range((width // period).bit_length() - 1)]


def _fold(x: np.ndarray, *, width: int, period: int) -> np.ndarray:
    """An encrypted zero is zero times some input, whose period may be longer than `width`."""
    return tile(x, width)[..., :width].reshape(*x.shape[:-1], width // period, period).sum(axis=-2)


# fold[width, period]: the sum of the pieces of length `period` in `width` slots, by log2 of that many rotations.
fold_p = _define("fold", _fold, lambda x, *, period, **_: _type(stack_size(x), period, _joined(x).dtype))


def apply_diagonals(x: np.ndarray, diagonals: np.ndarray, *, offsets: tuple[int, ...]) -> np.ndarray:
    """The sum over k of diagonals[..., k, :] * roll(x, offsets[k]), at the longer of the two periods."""
    period = max(x.shape[-1], diagonals.shape[-1])
    if (
        x.size >= _BATCHED * x.shape[-1]
        and diagonals.size == len(offsets) * period
        and diagonals.dtype == np.float64
    ):
        return _as_matrix(tile(x, period), diagonals.reshape(-1, period), offsets)
    diagonals, twice = tile(diagonals, period), tile(x, 2 * period)
    total = np.zeros(
        np.broadcast_shapes((*x.shape[:-1], period), diagonals[..., 0, :].shape), np.result_type(x, diagonals)
    )
    for i, k in enumerate(offsets):
        total += diagonals[..., i, :] * twice[..., -k % period :][..., :period]
    return total


def _as_matrix(x: np.ndarray, diagonals: np.ndarray, offsets: tuple[int, ...]) -> np.ndarray:
    """The same for a batch, as a sparse product: that reads each diagonal once, and has no temporaries."""
    count, period = diagonals.shape
    columns = (np.arange(period, dtype=np.int32)[:, None] - np.array(offsets, np.int32)) & (period - 1)
    parts = diagonals.T.ravel(), columns.ravel(), np.arange(period + 1, dtype=np.int32) * count
    items = np.ascontiguousarray(x.reshape(-1, period).T, np.result_type(x, float))
    product = scipy.sparse.csr_array(parts, (period, period)) @ items.view(float)
    return np.ascontiguousarray(product.view(items.dtype).T).reshape(x.shape)


def _linear(
    x: np.ndarray, diagonals: np.ndarray, *, offsets: tuple[int, ...], plan: Plan | None
) -> np.ndarray:
    if plan is not None:
        _require_reach(plan, offsets, x.shape[-1])
    return apply_diagonals(x, diagonals, offsets=offsets)


@functools.lru_cache(maxsize=256)
def _require_reach(plan: Plan, offsets: tuple[int, ...], period: int) -> None:
    plan.table(offsets, period)


# linear[offsets, plan](x, diagonals[K, r]): the sum over k of diagonals[k] * rotate(x, offsets[k]).
linear_p = _define("linear", _linear, _joined)


def _transform(x: np.ndarray, weights: np.ndarray, *, stencil: Stencil, **_: Any) -> np.ndarray:
    return as_value(stencil.apply(as_stack(x, stencil.source.count, stencil.source.period), weights))


def _transformed(x: ShapedArray, weights: ShapedArray, *, stencil: Stencil, **_: Any) -> ShapedArray:
    _require_stack(x, stencil.source.count)
    if weights.shape != stencil.weights or weights.dtype.kind != "f" or x.dtype != np.float64:
        raise TypeError(f"it takes real slots, and real weights of the shape {stencil.weights}")
    return _type(stencil.target.count, stencil.target.period, float)


# transform[stencil, paired, plan, chained](x, weights): a linear map between tilings. If `paired`, an item's outputs
# are computed two at a time, as a + ib. If `chained`, each rotation of the plan is made from the one before.
transform_p = _define("transform", _transform, _transformed)


def _picked(stack: np.ndarray, picks: tuple[int, ...]) -> np.ndarray:
    in_order = picks == tuple(range(picks[0], picks[0] + len(picks)))
    return stack[..., picks[0] : picks[-1] + 1, :] if in_order else np.take(stack, picks, axis=-2)


def _take(*stacks: np.ndarray, counts: tuple[int, ...], picks: tuple[int, ...]) -> np.ndarray:
    period = max(x.shape[-1] for x in stacks)
    parts = [as_stack(x, count, period) for x, count in zip(stacks, counts, strict=True)]
    return as_value(_picked(np.concatenate(parts, axis=-2) if parts[1:] else parts[0], picks))


def _taken(*stacks: ShapedArray, counts: tuple[int, ...], picks: tuple[int, ...], **_: Any) -> ShapedArray:
    for x, count in zip(stacks, counts, strict=True):
        _require_stack(x, count)
    if not picks or max(picks) >= sum(counts):
        raise TypeError(f"it picks one or more of its {sum(counts)} ciphertexts")
    return _type(len(picks), _joined(*stacks).shape[-1], _joined(*stacks).dtype)


# take[counts, picks](*stacks): a stack of the ciphertexts at `picks`, among those of all the operands in a row.
take_p = _define("take", _take, _taken)


def _total(x: np.ndarray, *, picks: tuple[int, ...], terms: int) -> np.ndarray:
    x = _picked(as_stack(x, len(picks), x.shape[-1]), picks)
    return as_value(x.reshape(*x.shape[:-2], -1, terms, x.shape[-1]).sum(axis=-2))


def _totalled(x: ShapedArray, *, picks: tuple[int, ...], terms: int, **_: Any) -> ShapedArray:
    _require_stack(x, len(picks))
    if sorted(picks) != list(range(len(picks))) or not terms or len(picks) % terms:
        raise TypeError(f"it picks each ciphertext once, in groups of {terms}")
    return _type(len(picks) // terms, x.shape[-1], x.dtype)


# total[picks, terms](x): the stack in the order of `picks`, with each `terms` neighbours added up.
total_p = _define("total", _total, _totalled)


def sum_of_matmuls(*pairs: tuple[np.ndarray, np.ndarray], sizes: tuple[int, ...]) -> np.ndarray:
    """The sum of `matmul` over these pairs of operands."""
    (items, rows, columns, terms), period = sizes, max(z.shape[-1] for pair in pairs for z in pair)
    dtype = np.result_type(*(z for pair in pairs for z in pair))

    def split(z: np.ndarray, count: int) -> np.ndarray:
        reads = rows * columns // count  # of each ciphertext, and NumPy would convert it each time
        z = as_stack(z.astype(dtype, copy=False) if reads > 2 else z, items * count * terms, period)
        return z.reshape(*z.shape[:-2], items, count, terms, period)

    stacks = [(split(x, rows)[..., None, :, :], split(y, columns)[..., None, :, :, :]) for x, y in pairs]
    if period < _LONG:
        product = functools.reduce(np.add, (np.einsum("...kp,...kp->...p", x, y) for x, y in stacks))
    else:
        product = _by_ciphertext(np.broadcast_arrays(*(z for pair in stacks for z in pair)), dtype)
    return as_value(product.reshape(*product.shape[:-4], -1, period))


def _by_ciphertext(stacks: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Those sums, each made while it is in the processor's cache."""
    *outer, _, period = stacks[0].shape
    product, term = np.empty((*outer, period), dtype), np.empty(period, dtype)
    for index in np.ndindex(*outer):
        first, *others = (
            pair
            for x, y in zip(stacks[::2], stacks[1::2], strict=True)
            for pair in zip(x[index], y[index], strict=True)
        )
        total = np.multiply(first[0], first[1], out=product[index])
        for a, b in others:
            total += np.multiply(a, b, out=term)
    return product


def _multiplied(x: ShapedArray, y: ShapedArray, *, sizes: tuple[int, ...], **_: Any) -> ShapedArray:
    items, rows, columns, terms = sizes
    _require_stack(x, items * rows * terms)
    _require_stack(y, items * columns * terms)
    return _type(items * rows * columns, _joined(x, y).shape[-1], _joined(x, y).dtype)


# matmul[sizes](x, y): for stacks [items, rows, terms] and [items, columns, terms], the sums of products over the terms.
matmul_p = _define("matmul", lambda x, y, *, sizes: sum_of_matmuls((x, y), sizes=sizes), _multiplied)


# series[coefficients](t): a Chebyshev series of t in [-1, 1], relinearized and rescaled.
series_p = _define("series", series.evaluate)
# unknown[name, reason, period](*blocks): one ciphertext of the result of an unsupported operation.
unknown_p = _define("unknown", None, lambda *_, period, **__: ShapedArray((period,), np.dtype(np.float64)))

# within[kind, steep](x, limits[2, ..., r]): x itself, each slot of which lies between its two limits. It costs nothing.
# `ir.hints` explains the parameters.
within_p = _define("within", lambda x, limits, **_: tile(x, limits.shape[-1]), _joined)


def _carried(x: np.ndarray, *_: np.ndarray, period: int, dtype: np.dtype, **__: Any) -> np.ndarray:
    """A clear first value is added to zero times some input, whose period may be longer than the carry's."""
    return tile(x, period)[..., :period].astype(np.result_type(x, dtype))


def _marked(x: ShapedArray, *_: Any, period: int, dtype: np.dtype, **__: Any) -> ShapedArray:
    return _type(stack_size(x), period, dtype)


# The markers of `ir.loops`, for one ciphertext or one stack each. They also have `period`, `dtype` and `tiling`.
carry_p, next_p, last_p = (_define(f"loop_{name}", _carried, _marked) for name in ("carry", "next", "last"))

OF_CIPHERTEXTS = (multiply_p, matmul_p)  # the products that give three components
PRODUCTS = (*OF_CIPHERTEXTS, multiply_plain_p, weighted_sum_p, linear_p, transform_p)  # each takes a level
WITH_CLEAR_OPERAND = (add_plain_p, multiply_plain_p, linear_p, transform_p, within_p)
SAME_VALUE = (relinearize_p, rescale_p, adjust_p, bootstrap_p)
SAME_ENTRIES = (*SAME_VALUE, within_p, rotate_p)  # at most in another order, or repeated
# Those that only add or scale by integers, and so take three components and a pending rescale as they are.
ADDITIVE = (add_p, subtract_p, add_plain_p, times_p, total_p, within_p)


def levels_taken(primitive: Primitive, params: Any) -> int:
    """How many levels lower an equation leaves its result, once that is rescaled."""
    if primitive is series_p:
        return (len(params["coefficients"]) - 1).bit_length()
    return params["down"] if primitive is adjust_p else int(primitive in PRODUCTS)


def has_stacks(eqns: Iterable[Any]) -> bool:
    """Whether any equation works on more than single ciphertexts, or stands for several steps."""
    return any(
        eqn.primitive in (take_p, total_p, matmul_p, transform_p, series_p)
        or (eqn.primitive is input_p and eqn.params.get("tiling"))
        for eqn in eqns
        if eqn.primitive in DIALECT
    )


def ciphertexts(primitive: Primitive, operands: Any) -> list[Any]:
    """Those of an equation's operands that stand for ciphertexts."""
    if primitive is import_p:
        return []
    return list(operands[:1] if primitive in WITH_CLEAR_OPERAND else operands)
