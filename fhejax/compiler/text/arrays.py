"""The listed operations of the array dialect, under names and parameters that outlive JAX's own.

A JAX version's other parameters, and the primitive itself, are read off a small example that it traces.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn, eagerly, open_jaxpr, x64
from fhejax.compiler.ir.evaluate import equations


@dataclasses.dataclass(frozen=True)
class Listed:
    """`fields` maps our parameters to JAX's. `python` is a format string over the operands and ours.

    `example(m, i)` binds the primitive, given a 2x2 matrix and an int32[1]. `fallback` computes it where
    this JAX has no such primitive.
    """

    name: str
    primitive: str
    python: str
    example: Callable[..., Any]
    fields: Mapping[str, str]
    fallback: Callable[..., Any] | None = None


LISTED: dict[str, Listed] = {}
OPTIONAL = "order strides fill_with"

# These never change a result's meaning, or follow from the types.
_HINTS = {
    *("sharding", "out_sharding", "precision", "weak_type", "unique_indices", "indices_are_sorted"),
    *("update_jaxpr", "update_consts", "input_dtype"),
}


def _list(names: str, python: str, example: Callable[..., Any], **fields: str) -> None:
    """`names` is "ours:JAX's", or one name for both."""
    name, _, primitive = names.partition(":")
    LISTED[name] = Listed(name, primitive or name, python, example, fields)


def _elementwise(names: str, count: int, prepare: Callable[..., Any] = lambda m: m, prefix: str = "") -> None:
    for pair in names.split():
        function = prefix + pair.rpartition(":")[2]
        bound = functools.partial(lambda f, m, i: getattr(lax, f)(*[prepare(m)] * count), function)
        _list(pair, f"lax.{function}({{all}})", bound)


def _as_integers(m: Any) -> Any:
    return m.astype(np.int32)


_elementwise(
    """negate:neg abs sign floor ceil square sqrt rsqrt cbrt exp exp2 expm1 log log1p sigmoid:logistic sin cos
    tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma is_finite
    stop_gradient""",
    1,
)
_elementwise(
    """add subtract:sub multiply:mul divide:div remainder:rem power:pow maximum:max minimum:min atan2 complex
    next_after:nextafter equal:eq not_equal:ne less:lt less_equal:le greater:gt greater_equal:ge""",
    2,
)
_elementwise("clamp", 3)
_elementwise("multiply_high:mulhi", 2, _as_integers)
_elementwise("real imag conjugate:conj", 1, lambda m: m.astype(np.complex64))
_elementwise("not", 1, _as_integers, "bitwise_")
_elementwise("and or xor", 2, _as_integers, "bitwise_")
_elementwise(
    "shift_left shift_right:shift_right_logical shift_right_signed:shift_right_arithmetic", 2, _as_integers
)

for _pair in (
    "sum:reduce_sum",
    "product:reduce_prod",
    "max:reduce_max",
    "min:reduce_min",
    "all:reduce_and",
    "any:reduce_or",
):
    _function = _pair.partition(":")[2]
    _example = functools.partial(lambda f, m, i: getattr(lax, f)(_as_integers(m), (0,)), _function)
    _list(_pair, f"lax.{_function}({{0}}, {{axes}})", _example, axes="axes")
for _function in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"):
    _example = functools.partial(lambda f, m, i: getattr(lax, f)(m), _function)
    _list(
        _function, f"lax.{_function}({{0}}, {{axis}}, {{reverse}})", _example, axis="axis", reverse="reverse"
    )
for _function in ("argmax", "argmin"):
    _example = functools.partial(lambda f, m, i: getattr(lax, f)(m, 0, np.int32), _function)
    _list(
        _function, f"lax.{_function}({{0}}, *{{axes}}, {{dtype}})", _example, axes="axes", dtype="index_dtype"
    )
for _function, _start, _combine in (("sum", 0.0, "add"), ("max", -np.inf, "max"), ("min", np.inf, "min")):
    _list(
        f"window_{_function}:reduce_window_{_function}",
        f"lax.reduce_window_{_function}_p.bind({{0}}, window_dimensions={{window}}, window_strides={{strides}}, "
        "padding={padding}, base_dilation={dilation}, window_dilation={window_dilation})",
        functools.partial(
            lambda start, f, m, i: lax.reduce_window(m, np.float32(start), getattr(lax, f), (1, 2)),
            _start,
            _combine,
        ),
        window="window_dimensions",
        strides="window_strides",
        padding="padding",
        dilation="base_dilation",
        window_dilation="window_dilation",
    )

_list("accumulate:add_any", "lax.add({all})", lambda m, i: jax.grad(lambda x: (x * x).sum())(m))
_list("copy", "{0}", lambda m, i: jnp.copy(m))
_list("label:name", "{0}", lambda m, i: jax.ad_checkpoint.checkpoint_name(m, ""), name="name")
_list("barrier:optimization_barrier", "[{all}]", lambda m, i: lax.optimization_barrier(m))
_list(
    "convert:convert_element_type",
    "lax.convert_element_type({0}, {dtype})",
    lambda m, i: _as_integers(m),
    dtype="new_dtype",
)
_list(
    "bitcast:bitcast_convert_type",
    "lax.bitcast_convert_type({0}, {dtype})",
    lambda m, i: m.view(np.int32),
    dtype="new_dtype",
)
_list(
    "reduce_precision",
    "lax.reduce_precision({0}, {exponent_bits}, {mantissa_bits})",
    lambda m, i: lax.reduce_precision(m, 5, 10),
    exponent_bits="exponent_bits",
    mantissa_bits="mantissa_bits",
)
_list(
    "round",
    "lax.round({0}, lax.RoundingMethod[{ties}.upper()])",
    lambda m, i: lax.round(m),
    ties="rounding_method",
)
_list("integer_power:integer_pow", "lax.integer_pow({0}, {exponent})", lambda m, i: m**3, exponent="y")
_list("select:select_n", "lax.select_n({all})", lambda m, i: lax.select_n(i[0], m, m))
_list(
    "iota",
    "lax.broadcasted_iota({dtype}, {shape}, {axis})",
    lambda m, i: lax.iota(np.int32, 2),
    shape="shape",
    dtype="dtype",
    axis="dimension",
)
_list(
    "empty",
    "jnp.zeros({shape}, {dtype})",
    lambda m, i: lax.empty((2,), np.float32),
    shape="shape",
    dtype="dtype",
)
_list(
    "reshape",
    "lax.reshape({0}, {shape}, {order})",
    lambda m, i: m.ravel(),
    shape="new_sizes",
    order="dimensions",
)
_list("squeeze", "lax.squeeze({0}, {axes})", lambda m, i: lax.squeeze(i, (0,)), axes="dimensions")
_list("transpose", "lax.transpose({0}, {axes})", lambda m, i: m.T, axes="permutation")
_list("flip:rev", "lax.rev({0}, {axes})", lambda m, i: lax.rev(m, (0,)), axes="dimensions")
_list(
    "broadcast:broadcast_in_dim",
    "lax.broadcast_in_dim({0}, {shape}, {axes})",
    lambda m, i: lax.broadcast(m, (2,)),
    shape="shape",
    axes="broadcast_dimensions",
)
_list(
    "slice",
    "lax.slice({0}, {start}, {stop}, {strides})",
    lambda m, i: lax.slice(m, (0, 0), (1, 1)),
    start="start_indices",
    stop="limit_indices",
    strides="strides",
)
_list(
    "concatenate",
    "lax.concatenate([{all}], {axis})",
    lambda m, i: lax.concatenate([m, m], 0),
    axis="dimension",
)
_list("stack", "jnp.stack([{all}], {axis})", lambda m, i: jnp.stack([m, m]), axis="axis")
_list("unstack", "jnp.unstack({0}, axis={axis})", lambda m, i: jnp.unstack(m), axis="axis")
_list(
    "split", "lax.split({0}, {sizes}, {axis})", lambda m, i: lax.split(m, (1, 1)), sizes="sizes", axis="axis"
)
_list("tile", "jnp.tile({0}, {repeats})", lambda m, i: jnp.tile(m, 2), repeats="reps")
_list("pad", "lax.pad({all}, {padding})", lambda m, i: jnp.pad(m, 1), padding="padding_config")
_list(
    "slice_at:dynamic_slice",
    "lax.dynamic_slice({0}, [{rest}], {shape}, allow_negative_indices=False)",
    lambda m, i: lax.dynamic_slice(m, (i[0], i[0]), (1, 1)),
    shape="slice_sizes",
)
_list(
    "update_at:dynamic_update_slice",
    "lax.dynamic_update_slice_p.bind({all})",
    lambda m, i: lax.dynamic_update_slice(m, m, (i[0], i[0])),
)
_list(
    "sort",
    "lax.sort([{all}], {axis}, {stable}, {sort_keys})",
    lambda m, i: lax.sort(m),
    axis="dimension",
    stable="is_stable",
    sort_keys="num_keys",
)
_list(
    "top:top_k", "lax.top_k({0}, {count}, axis={axis})", lambda m, i: lax.top_k(m, 1), count="k", axis="axis"
)
_list(
    "fourier:fft",
    "lax.fft({0}, lax.FftType[{transform}.upper()], {lengths})",
    lambda m, i: jnp.fft.rfft(m),
    transform="fft_type",
    lengths="fft_lengths",
)
_list(
    "dot:dot_general",
    "lax.dot_general({all}, {pairs}, preferred_element_type={dtype})",
    lambda m, i: m @ m,
    pairs="dimension_numbers",
    dtype="preferred_element_type",
)
_list(
    "convolve:conv_general_dilated",
    "lax.conv_general_dilated({all}, {strides}, {padding}, {dilation}, {window_dilation}, "
    "lax.ConvDimensionNumbers({input_axes}, {kernel_axes}, {output_axes}), {feature_groups}, {batch_groups}, "
    "preferred_element_type={dtype})",
    lambda m, i: lax.conv(m[None], m[None], (1,), "SAME"),
    strides="window_strides",
    padding="padding",
    dilation="lhs_dilation",
    window_dilation="rhs_dilation",
    input_axes="dimension_numbers.lhs_spec",
    kernel_axes="dimension_numbers.rhs_spec",
    output_axes="dimension_numbers.out_spec",
    feature_groups="feature_group_count",
    batch_groups="batch_group_count",
    dtype="preferred_element_type",
)
_AXES = "({window_axes}, {dropped_axes}, {indexed_axes}, {batch_axes}, {index_batch_axes})"
_MODE = "mode=lax.GatherScatterMode[{outside}.upper()]"
_list(
    "gather",
    f"lax.gather({{all}}, lax.GatherDimensionNumbers{_AXES}, {{sizes}}, {_MODE}, fill_value={{fill_with}})",
    lambda m, i: m[i],
    window_axes="dimension_numbers.offset_dims",
    dropped_axes="dimension_numbers.collapsed_slice_dims",
    indexed_axes="dimension_numbers.start_index_map",
    batch_axes="dimension_numbers.operand_batching_dims",
    index_batch_axes="dimension_numbers.start_indices_batching_dims",
    sizes="slice_sizes",
    outside="mode",
    fill_with="fill_value",
)
for _function in ("scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max"):
    _list(
        f"{_function}:{_function.replace('_', '-')}",
        f"lax.{_function}({{all}}, lax.ScatterDimensionNumbers{_AXES}, {_MODE})",
        functools.partial(
            lambda f, m, i: getattr(lax, f)(m, i, m[0], lax.ScatterDimensionNumbers((0,), (0,), (0,))),
            _function,
        ),
        window_axes="dimension_numbers.update_window_dims",
        dropped_axes="dimension_numbers.inserted_window_dims",
        indexed_axes="dimension_numbers.scatter_dims_to_operand_dims",
        batch_axes="dimension_numbers.operand_batching_dims",
        index_batch_axes="dimension_numbers.scatter_indices_batching_dims",
        outside="mode",
    )
_list(
    "platform:platform_index",
    "lax.platform_dependent(**{{name: lambda k=k: k for k, names in enumerate({platforms}) for name in names "
    "or ['default']}})",
    lambda m, i: lax.platform_dependent(m, cpu=lax.neg, default=lax.abs),
    platforms="platforms",
)


def _recent(name: str, python: str, example: Callable[..., Any], fallback: Callable[..., Any]) -> None:
    LISTED[name] = Listed(name, name, python, example, {}, fallback)


_recent(
    "polynomial",
    "functools.reduce(lambda total, c: total * {0} + c, [{rest}][::-1])",
    lambda m, i: jnp.polyval(m[0], m),
    lambda x, *coefficients: functools.reduce(lambda total, c: total * x + c, coefficients[::-1]),
)
_recent("log2", "jnp.log2({0})", lambda m, i: jnp.log2(m), jnp.log2)
_recent(
    "one_minus_square",
    "(1 + {0}) * (1 - {0})",
    lambda m, i: jax.grad(lambda x: jnp.tanh(x).sum() + jnp.arcsin(x).sum())(m),
    lambda x: (1 + x) * (1 - x),
)

_BY_PRIMITIVE = {listed.primitive: listed for listed in LISTED.values()}


@x64
def trace(function: Callable[..., Any], *types: Any) -> Any:
    """The jaxpr of `function`, whatever modes and traces surround the call."""
    promotion = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow")
    with eagerly(), promotion[0], promotion[1], jax.disable_jit(False):
        return open_jaxpr(jax.make_jaxpr(function)(*types))[0]


@functools.cache
def example(name: str, dtype: Any = np.float32) -> JaxprEqn | None:
    """An equation of the listed operation as this JAX spells it, if it has the primitive."""
    listed = LISTED[name]
    jaxpr = trace(listed.example, jax.ShapeDtypeStruct((2, 2), dtype), jax.ShapeDtypeStruct((1,), np.int32))
    return next((eqn for eqn in equations(jaxpr) if eqn.primitive.name == listed.primitive), None)


def describe(eqn: JaxprEqn) -> tuple[str, dict[str, Any]] | None:
    """The equation's listed name and our parameters, if those say all that it means."""
    if eqn.primitive.name in ("sharding_constraint", "device_put"):
        return "barrier" if eqn.primitive.multiple_results else "copy", {}
    listed = _BY_PRIMITIVE.get(eqn.primitive.name)
    model = listed and example(listed.name)
    if not listed or not model or model.primitive is not eqn.primitive:
        return None
    others = eqn.params.keys() - _HINTS - {path.partition(".")[0] for path in listed.fields.values()}
    if any(eqn.params[key] != model.params.get(key) for key in others):
        return None
    if listed.name == "scatter" and eqn.params["update_jaxpr"] is not None:  # x.at[i].apply(f)
        return None
    params = {}
    for ours, path in listed.fields.items():
        key, _, field = path.partition(".")
        params[ours] = plain(getattr(eqn.params[key], field) if field else eqn.params[key])
    return listed.name, params


def spell(name: str, params: Mapping[str, Any], operands: list[Any]) -> tuple[Any, dict[str, Any]]:
    """The primitive and JAX's parameters for a listed operation with ours."""
    model = example(name, operands[0].dtype) if name.startswith("scatter") else example(name)
    assert model is not None
    theirs = dict(model.params)
    if "input_dtype" in theirs:
        theirs["input_dtype"] = operands[0].dtype
    for ours, path in LISTED[name].fields.items():
        key, _, field = path.partition(".")
        value = params[ours]
        if field:
            value = theirs[key]._replace(**{field: value})
        theirs[key] = type(theirs[key])[value.upper()] if isinstance(theirs[key], enum.Enum) else value
    return model.primitive, theirs


def plain(x: Any) -> Any:
    """A parameter in Python's own types."""
    if isinstance(x, enum.Enum):
        return x.name.lower()
    if isinstance(x, tuple | list):
        return tuple(map(plain, x))
    if isinstance(x, np.generic | np.ndarray):
        return plain(x.tolist())
    builtins: tuple[Any, ...] = (bool, int, float, complex)
    return next((kind(x) for kind in builtins if isinstance(x, kind)), x)
