"""The slots dialect: a ciphertext stands as one period of its slots, float64[r] or complex128[r].

r is a power of two, and a shorter operand repeats. So a slots program does not depend on the ring, its clear
operands are already compressed, and it evaluates in the clear at little cost: that is `simulate`.

Every equation has the parameters `level` and `scale` of its result, which are None until a pass assigns them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from jax.core import ShapedArray
from jax.extend.core import Primitive

from fhejax.circuits.bsgs import Plan
from fhejax.compiler.ir.primitives import define

DIALECT: set[Primitive] = set()
_BATCHED = 8  # items from which building a sparse matrix pays


def bind(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """Bind a slots primitive, with its level and scale unknown unless they are given."""
    return primitive.bind(*operands, **{"level": None, "scale": None, **params})


def tile(x: Any, period: int) -> np.ndarray:
    """The last axis repeated up to `period`."""
    x = np.asarray(x)
    return x if x.shape[-1] >= period else np.tile(x, period // x.shape[-1])


def aligned(*operands: Any) -> list[np.ndarray]:
    """The operands repeated to their longest period, but for those of period 1, which broadcast."""
    arrays = list(map(np.asarray, operands))
    period = max([x.shape[-1] for x in arrays])
    return [x if x.shape[-1] in (1, period) else tile(x, period) for x in arrays]


def _joined(*operands: ShapedArray, **_: Any) -> ShapedArray:
    for x in operands:
        if x.dtype not in (np.float64, np.complex128) or not x.shape or x.shape[-1] & (x.shape[-1] - 1):
            raise TypeError(
                f"slots are float64 or complex128 with a power-of-two period, not {x.str_short()}"
            )
    return ShapedArray((max(x.shape[-1] for x in operands),), np.result_type(*(x.dtype for x in operands)))


def _define(name: str, evaluate: Callable[..., Any] | None, rule: Callable[..., Any] = _joined) -> Primitive:
    def clear(*operands: Any, level: int | None, scale: float | None, **params: Any) -> Any:
        assert evaluate is not None
        return evaluate(*map(np.asarray, operands), **params)

    primitive = define(f"slots_{name}", rule, evaluate and clear)
    DIALECT.add(primitive)
    return primitive


def _source(*_: Any, period: int, dtype: np.dtype, **__: Any) -> ShapedArray:
    return ShapedArray((period,), np.dtype(dtype))


# input[index, block, period, dtype]: one ciphertext of the flat input `index`.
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
    return _joined(*xs)


def _output(*blocks: np.ndarray, shape: tuple[int, ...], period: int, dtype: np.dtype) -> np.ndarray:
    flat = np.concatenate([tile(block, period) for block in blocks], axis=-1)[..., : math.prod(shape)]
    flat = flat.astype(complex) if np.dtype(dtype).kind == "c" else flat.real
    return flat.reshape((*flat.shape[:-1], *shape))


# output[shape, period, dtype](*blocks): a result of the program, as the array that it holds.
output_p = _define("output", _output, lambda *_, shape, dtype, **__: ShapedArray(shape, np.dtype(dtype)))

add_p = _define("add", lambda x, y: np.add(*aligned(x, y)))
subtract_p = _define("subtract", lambda x, y: np.subtract(*aligned(x, y)))
multiply_p = _define("multiply", lambda x, y: np.multiply(*aligned(x, y)))
# The second operand of these two is clear.
add_plain_p = _define("add_plain", lambda x, y: np.add(*aligned(x, y)))
multiply_plain_p = _define("multiply_plain", lambda x, y: np.multiply(*aligned(x, y)))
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
    return {"bound": eqn.params["bound"], "period": aval.size, "real": aval.dtype == np.float64}


def fold_steps(width: int, period: int) -> list[int]:
    """The rotations that a fold adds in turn."""
    return [period << bit for bit in range((width // period).bit_length() - 1)]


def _fold(x: np.ndarray, *, width: int, period: int) -> np.ndarray:
    """An encrypted zero is zero times some input, whose period may be longer than `width`."""
    return tile(x, width)[..., :width].reshape(*x.shape[:-1], width // period, period).sum(axis=-2)


# fold[width, period]: the sum of the pieces of length `period` in `width` slots, by log2 of that many rotations.
fold_p = _define("fold", _fold, lambda x, *, period, **_: ShapedArray((period,), _joined(x).dtype))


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
linear_p = _define("linear", _linear)
# unknown[name, reason, period](*blocks): one ciphertext of the result of an unsupported operation.
unknown_p = _define("unknown", None, lambda *_, period, **__: ShapedArray((period,), np.dtype(np.float64)))

# within[kind, steep](x, limits[2, r]): x itself, each slot of which lies between its two limits. It costs nothing.
# `ir.hints` explains the parameters.
within_p = _define("within", lambda x, limits, **_: tile(x, limits.shape[-1]))


def _carried(x: np.ndarray, *_: np.ndarray, period: int, dtype: np.dtype, **__: Any) -> np.ndarray:
    """A clear first value is added to zero times some input, whose period may be longer than the carry's."""
    return tile(x, period)[..., :period].astype(np.result_type(x, dtype))


# The markers of `ir.loops`, for one ciphertext each. They also have the parameters `period` and `dtype`.
carry_p, next_p, last_p = (_define(f"loop_{name}", _carried, _source) for name in ("carry", "next", "last"))

PRODUCTS = (multiply_p, multiply_plain_p, weighted_sum_p, linear_p)  # each takes a level
WITH_CLEAR_OPERAND = (add_plain_p, multiply_plain_p, linear_p, within_p)


def ciphertexts(primitive: Primitive, operands: Any) -> list[Any]:
    """Those of an equation's operands that stand for ciphertexts."""
    if primitive is import_p:
        return []
    return list(operands[:1] if primitive in WITH_CLEAR_OPERAND else operands)
