"""The record that holds all that the compiler knows of an array primitive. `compiler.ops` has the records."""

import dataclasses
import functools
import string
from collections.abc import Callable, Container, Mapping
from typing import Any

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.ir.evaluate import variables

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Text:
    """An operation in text and files, as `array.<name>`, with parameters that outlive JAX's own.

    `python` is a format string over the operands (`{0}`, `{all}`, `{rest}`) and our parameters. `example(m, i)`
    binds the primitive, given a 2x2 matrix and an int32[1]. `renamed` maps our parameters to JAX's where the two
    differ, and those in `optional` may be None. `fallback` computes it where this JAX has no such primitive.
    """

    name: str
    python: str
    example: Function
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    optional: str = ""
    fallback: Function | None = None

    @functools.cached_property
    def fields(self) -> dict[str, str]:
        """Each of our parameters, with JAX's name for it."""
        named = (
            name for _, name, _, _ in string.Formatter().parse(self.python) if name and name.isidentifier()
        )
        return {name: name for name in named if name not in ("all", "rest")} | dict(self.renamed)


@dataclasses.dataclass(frozen=True)
class Packing:
    """`rule(linear, eqn, *operands)` gives the result's form, from operands that are forms or clear arrays.

    The manual's table of operations shows how it is `written`, and its `cost`.
    """

    rule: Function
    written: str
    cost: str


@dataclasses.dataclass(frozen=True)
class Op:
    """One array primitive. Every field may be left out: JAX then gives its value, and nothing else is known."""

    primitive: str
    text: Text | None = None
    # `range(eqn, *balls)` gives a ball for each result; None stands for one that is unknown. See `ops.ranges`.
    range: Function | None = None
    # `error(eqn, balls, errors)` bounds how far errors in the operands move each result. See `ops.errors`.
    error: Function | None = None
    packing: Packing | None = None
    _: dataclasses.KW_ONLY

    # With no packing, it can be fitted or expanded on encrypted values, and else it is refused.
    smooth: Function | None = None  # the function of one real variable to fit, in NumPy
    is_fitted: bool = False  # by a method that `fitting` has for it
    expansion: Function | None = None  # `(eqn, *operands in float64)`, in other operations of jax.numpy
    # `method(fits, eqn, *operands)` builds it from steps, or gives None to leave it. See `ops.composites`.
    method: Function | None = None
    contests: Function | None = None  # of a maximum or minimum: for each result, the entries that compete
    # `jumps(eqn, *arrays)`, for one that is made of steps: the differences that decide each entry of its results,
    # along a new first axis. `simulate` looks for those that lie inside a gap.
    jumps: Function | None = None
    refusal: str | None = None  # why not, and what to write in its place

    # Its value in NumPy, which spares XLA a compilation for each shape: `value(*arrays, **params)`, and
    # `batched(eqn, *arrays)` on floats, any of which may have leading axes of samples.
    value: Function | None = None
    batched: Function | None = None
    # `retyped(eqn, *operands)` binds it on data of another type, where the equation holds a typed jaxpr.
    retyped: Function | None = None
    # `exact_range(eqn, *known balls)` gives one ball or None. It comes first where arithmetic is taken as exact.
    exact_range: Function | None = None

    data: slice = dataclasses.field(default_factory=lambda: slice(None))  # the operands that are no indices
    is_identity: bool = False  # it gives its operand
    is_move: bool = False  # it only moves entries about

    def __post_init__(self) -> None:
        if self.packing and not self.error:
            raise ValueError(f"`{self.primitive}` has a packing, so it needs error=, if only errors.unknown.")

    @property
    def is_approximated(self) -> bool:
        """Whether only the pass `approximate` can give it a meaning on encrypted values."""
        return bool(self.smooth or self.is_fitted or ((self.expansion or self.method) and not self.packing))


OPS: dict[str, Op] = {}  # by the name of the primitive
LISTED: dict[str, Op] = {}  # by the name in text
_UNKNOWN = Op("")


def register(*ops: Op) -> None:
    """Make these the records of their primitives."""
    for op in ops:
        if op.primitive in OPS or (op.text and op.text.name in LISTED):
            raise ValueError(f"`{op.primitive}`, or its name in text, has a record already.")
        OPS[op.primitive] = op
        if op.text:
            LISTED[op.text.name] = op


def op_of(eqn: JaxprEqn) -> Op:
    """The record of the equation's primitive; an empty one if it has none."""
    return OPS.get(eqn.primitive.name, _UNKNOWN)


def data_operands(eqn: JaxprEqn) -> range:
    """Which operands are numbers, and not indices or masks."""
    return range(len(eqn.invars))[op_of(eqn).data]


def is_no_polynomial(eqn: JaxprEqn, encrypted: Container[Var] | None = None) -> bool:
    """Whether it takes a fit, if these values are encrypted. With None, any operand may be."""
    if eqn.primitive.name in ("div", "pow") and (
        encrypted is None or any(var in encrypted for var in variables(eqn.invars[1:]))
    ):
        return True
    return op_of(eqn).is_approximated or eqn.params.get("y", 0) < 0
