"""Operations that only move entries about. One range rule and one packing serve them all."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn, eagerly
from fhejax.compiler.ir.concrete import compute
from fhejax.compiler.ir.evaluate import as_list, rebind
from fhejax.compiler.ir.op import Op, Text, data_operands, register
from fhejax.compiler.ir.refusals import Refusal
from fhejax.compiler.layout.sparse import patterns
from fhejax.compiler.layout.sparse.forms import Form, sparse
from fhejax.compiler.layout.sparse.linear import Linear
from fhejax.compiler.ops import errors, lookups, ranges
from fhejax.compiler.ops.packing import packs, require_known, shape_of, size_of
from fhejax.compiler.ops.ranges import Ball, Balls
from fhejax.compiler.ops.spellings import AXES, MODE

_MAX_RUN_TIME_MAP = 1 << 22  # entries


def fills(eqn: JaxprEqn) -> bool:
    """Whether it is a gather in which an index out of bounds reads `fill_value`."""
    return eqn.primitive.name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP


def fill_value(eqn: JaxprEqn) -> Any:
    """What an index out of bounds reads, in a gather that fills."""
    given = eqn.params.get("fill_value")
    return np.nan if given is None else np.asarray(given).astype(eqn.outvars[0].aval.dtype).item()


def moved(eqn: JaxprEqn, arguments: list[Any], fill: Any) -> Any:
    """The result of a move on NumPy arrays, whose data may have any dtype, with `fill` out of bounds."""
    if eqn.primitive.name == "gather":
        eqn = eqn.replace(params={**eqn.params, "fill_value": fill})
    if eqn.primitive.name != "scatter":
        return compute(eqn, *arguments)
    x, indices, updates = arguments
    with eagerly():
        return np.asarray(
            lax.scatter(x, indices, updates, eqn.params["dimension_numbers"], mode=eqn.params["mode"])
        )


def _moved_range(eqn: JaxprEqn, *operands: Any) -> Balls:
    if not all(operands):
        return [None] * len(eqn.outvars)
    data, fill = data_operands(eqn), fill_value(eqn)
    # An integer's default filling is its extreme value. A float's is NaN, which no plaintext lets through.
    extreme = fills(eqn) and np.isnan(fill) and eqn.outvars[0].aval.dtype.kind in "iu"
    if extreme or eqn.params.get("update_jaxpr") is not None:
        return [None]
    if any(ball.radius.any() for i, ball in enumerate(operands) if i not in data):
        sources = [operands[i] for i in data] + [Ball.point(fill)] * bool(fills(eqn) and not np.isnan(fill))
        return [ranges.anywhere(sources, var.aval.shape) for var in eqn.outvars]
    wide = np.result_type(float, *(operands[i].centre for i in data))

    def part(which: int, dtype: Any, fill: Any) -> list[Any]:
        pairs = enumerate(zip(operands, eqn.invars, strict=True))
        arrays = [
            b[which].astype(dtype) if i in data else b.centre.astype(v.aval.dtype) for i, (b, v) in pairs
        ]
        return as_list(eqn, moved(eqn, arrays, fill))

    return [Ball(c, np.abs(r)) for c, r in zip(part(0, wide, fill), part(1, float, 0.0), strict=True)]


@packs(
    "`reshape`, `transpose`, indexing, `.at[].set`, `concatenate`, `stack`, `split`, `pad`, `flip`, `roll`, "
    "`tile`, `repeat`, `where`",
    "nothing where it only relabels or rotates, else linear; [more](ordering.md#look-ups) for an encrypted index",
)
def _move(linear: Linear, eqn: JaxprEqn, *operands: Any) -> Any:
    """Run the primitive on arrays of labels, and read the map off where they land."""
    if (
        eqn.primitive.name == "select_n"
        and not isinstance(operands[0], Form)
        and linear.rewriter.constant(operands[0]) is None
    ):
        return _select(linear, eqn, *operands)
    if eqn.params.get("update_jaxpr") is not None:
        raise Refusal("`.at[i].apply(f)` hides its function. Write `x.at[i].set(f(x[i]))`")
    forms = {i: linear.lift(operands[i]) for i in data_operands(eqn)}
    starts = dict(zip(forms, itertools.accumulate((f.size for f in forms.values()), initial=0), strict=False))
    labelled = {i: patterns.numbered(shape_of(eqn, i)) + float(starts[i]) for i in forms}
    others = [x for i, x in enumerate(operands) if i not in forms]
    if not any(isinstance(x, Form) for x in others) and any(
        linear.rewriter.constant(x) is None for x in others
    ):
        return _move_at_run_time(linear, eqn, forms, [labelled.get(i, x) for i, x in enumerate(operands)])
    arguments = [
        labelled[i] if i in forms else require_known(linear, x, "index") for i, x in enumerate(operands)
    ]
    landed = [x.ravel() for x in as_list(eqn, moved(eqn, arguments, fill=-1.0))]

    def gather(labels: np.ndarray) -> Form:
        parts = []
        for i, form in forms.items():
            rows = np.flatnonzero((labels >= starts[i]) & (labels < starts[i] + form.size))
            columns = labels[rows].astype(np.int64) - starts[i]
            if len(labels) == form.size and np.array_equal(columns, np.arange(form.size)):
                return form
            if len(rows):
                parts.append(linear.apply(sparse(rows, columns, 1.0, (len(labels), form.size)), form))
        filled = np.where(labels >= 0, 0.0, fill_value(eqn))
        return linear.add(*parts, Form(len(labels), {}, filled if filled.any() else None))

    results = [gather(labels) for labels in landed]
    return results if eqn.primitive.multiple_results else results[0]


def _move_at_run_time(linear: Linear, eqn: JaxprEqn, forms: dict[int, Form], arguments: list[Any]) -> Form:
    """A move by indices that are clear arguments: a product with a matrix of zeros and ones, made at each call."""
    size = size_of(eqn)
    if size * sum(form.size for form in forms.values()) > _MAX_RUN_TIME_MAP:
        raise Refusal(
            "at this size its index must be known when compiling. Close over it, or list it in static_argnums"
        )
    if fills(eqn) and np.isnan(fill_value(eqn)):
        raise Refusal('an index out of bounds would read NaN. Pass mode="clip" or a fill_value')
    changes = {"fill_value": -1.0} if fills(eqn) else {}
    labels = rebind(eqn, *map(linear.rewriter.operand, arguments), **changes).ravel()
    parts = [Form(size, {}, jnp.where(labels < 0, fill_value(eqn), 0.0))] if fills(eqn) else []
    for i, form in forms.items():
        rows, columns = np.indices((size, form.size)).reshape(2, -1)
        chosen = labels[:, None] == linear.rewriter.operand(arguments[i].reshape(1, -1))
        parts.append(
            linear.weigh(form, chosen.astype(np.float64).ravel(), (rows, columns, np.arange(len(rows))), size)
        )
    return linear.add(*parts)


def _select(linear: Linear, eqn: JaxprEqn, which: Any, *cases: Any) -> Form:
    """A choice by a clear argument: each case times its mask."""
    which = jnp.broadcast_to(which, shape_of(eqn)).astype(np.int32).ravel()
    parts = []
    for i, form in enumerate(map(linear.lift, cases)):
        if form.terms:
            parts.append(linear.scale(form, (which == i).astype(np.float64)))
        elif form.constant is not None:
            parts.append(Form(form.size, {}, jnp.where(which == i, form.constant, 0)))
    return linear.add(Form(size_of(eqn), {}), *parts)


def move(primitive: str, text: Text | None, **fields: Any) -> Op:
    """The record of an operation that only moves entries."""
    return Op(primitive, text, _moved_range, errors.linear, _move, is_move=True, **fields)


def _view(primitive: str, text: Text, value: Callable[..., Any]) -> Op:
    """A move of one operand, each entry of whose result is one of that operand's."""
    return move(primitive, text, value=value, batched=_batched_view)


def _batched_view(eqn: JaxprEqn, x: np.ndarray) -> np.ndarray:
    shape = shape_of(eqn, 0)
    flat = x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape))
    return np.take(flat, compute(eqn, patterns.numbered(shape)), axis=-1)


def _reshape(x: np.ndarray, *, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _broadcast(x: np.ndarray, *, shape: tuple[int, ...], broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


register(
    _view(
        "reshape",
        Text(
            "reshape",
            "lax.reshape({0}, {shape}, {order})",
            lambda m, i: m.ravel(),
            {"shape": "new_sizes", "order": "dimensions"},
            optional="order",
        ),
        _reshape,
    ),
    _view(
        "squeeze",
        Text(
            "squeeze", "lax.squeeze({0}, {axes})", lambda m, i: lax.squeeze(i, (0,)), {"axes": "dimensions"}
        ),
        lambda x, *, dimensions: x.squeeze(dimensions),
    ),
    _view(
        "transpose",
        Text("transpose", "lax.transpose({0}, {axes})", lambda m, i: m.T, {"axes": "permutation"}),
        lambda x, *, permutation: x.transpose(permutation),
    ),
    _view(
        "broadcast_in_dim",
        Text(
            "broadcast",
            "lax.broadcast_in_dim({0}, {shape}, {axes})",
            lambda m, i: lax.broadcast(m, (2,)),
            {"axes": "broadcast_dimensions"},
        ),
        _broadcast,
    ),
    _view(
        "slice",
        Text(
            "slice",
            "lax.slice({0}, {start}, {stop}, {strides})",
            lambda m, i: lax.slice(m, (0, 0), (1, 1)),
            {"start": "start_indices", "stop": "limit_indices"},
            optional="strides",
        ),
        _slice,
    ),
    _view(
        "rev",
        Text("flip", "lax.rev({0}, {axes})", lambda m, i: lax.rev(m, (0,)), {"axes": "dimensions"}),
        lambda x, *, dimensions: np.flip(x, dimensions),
    ),
    move("roll", None, value=lambda x, *, shifts: np.roll(x, shifts, tuple(range(x.ndim)))),
    move(
        "concatenate",
        Text(
            "concatenate",
            "lax.concatenate([{all}], {axis})",
            lambda m, i: lax.concatenate([m, m], 0),
            {"axis": "dimension"},
        ),
        value=lambda *parts, dimension: np.concatenate(parts, dimension),
    ),
    move("stack", Text("stack", "jnp.stack([{all}], {axis})", lambda m, i: jnp.stack([m, m]))),
    move("split", Text("split", "lax.split({0}, {sizes}, {axis})", lambda m, i: lax.split(m, (1, 1)))),
    move("unstack", Text("unstack", "jnp.unstack({0}, axis={axis})", lambda m, i: jnp.unstack(m))),
    move("tile", Text("tile", "jnp.tile({0}, {repeats})", lambda m, i: jnp.tile(m, 2), {"repeats": "reps"})),
    move(
        "pad",
        Text("pad", "lax.pad({all}, {padding})", lambda m, i: jnp.pad(m, 1), {"padding": "padding_config"}),
    ),
    move("optimization_barrier", Text("barrier", "[{all}]", lambda m, i: lax.optimization_barrier(m))),
    move(
        "select_n",
        Text("select", "lax.select_n({all})", lambda m, i: lax.select_n(i[0], m, m)),
        data=slice(1, None),
    ),
    move(
        "dynamic_slice",
        Text(
            "slice_at",
            "lax.dynamic_slice({0}, [{rest}], {shape}, allow_negative_indices=False)",
            lambda m, i: lax.dynamic_slice(m, (i[0], i[0]), (1, 1)),
            {"shape": "slice_sizes"},
        ),
        method=lookups.dynamic_slice,
        data=slice(1),
    ),
    move(
        "dynamic_update_slice",
        Text(
            "update_at",
            "lax.dynamic_update_slice_p.bind({all})",
            lambda m, i: lax.dynamic_update_slice(m, m, (i[0], i[0])),
        ),
        data=slice(2),
    ),
    move(
        "gather",
        Text(
            "gather",
            f"lax.gather({{all}}, lax.GatherDimensionNumbers{AXES}, {{sizes}}, {MODE}, fill_value={{fill_with}})",
            lambda m, i: m[i],
            {
                "window_axes": "dimension_numbers.offset_dims",
                "dropped_axes": "dimension_numbers.collapsed_slice_dims",
                "indexed_axes": "dimension_numbers.start_index_map",
                "batch_axes": "dimension_numbers.operand_batching_dims",
                "index_batch_axes": "dimension_numbers.start_indices_batching_dims",
                "sizes": "slice_sizes",
                "outside": "mode",
                "fill_with": "fill_value",
            },
            optional="fill_with",
        ),
        method=lookups.gather,
        data=slice(1),
    ),
)
