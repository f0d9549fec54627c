"""The array primitives that change no number, and scatters that add: what packing and interval arithmetic share."""

from typing import Any

import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn, eagerly
from fhejax.compiler.ir.concrete import compute

# Those that give their operand. Encrypted values have one precision, so `reduce_precision` is among them.
IDENTITIES = ("copy", "stop_gradient", "name", "sharding_constraint", "reduce_precision")
SCATTER_SUMS = ("scatter-add", "scatter-sub")
# Primitives that only move entries about, with the slice of their operands that is data and not indices.
MOVES = {
    **dict.fromkeys(
        ("reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "rev", "roll"), slice(None)
    ),
    **dict.fromkeys(
        ("concatenate", "stack", "split", "unstack", "tile", "pad", "optimization_barrier"), slice(None)
    ),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}


def data_operands(eqn: JaxprEqn) -> range:
    """Which operands are numbers, and not indices or masks."""
    name = eqn.primitive.name
    return range(len(eqn.invars))[MOVES.get("scatter" if name.startswith("scatter") else name, slice(None))]


def fills(eqn: JaxprEqn) -> bool:
    """Whether it is a gather in which an index out of bounds reads `fill_value`."""
    return eqn.primitive.name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP


def fill_value(eqn: JaxprEqn) -> Any:
    """What an index out of bounds reads, in a gather that fills."""
    given = eqn.params.get("fill_value")
    return np.nan if given is None else np.asarray(given).astype(eqn.outvars[0].aval.dtype).item()


def moved(eqn: JaxprEqn, arguments: list[Any], fill: Any) -> Any:
    """The result of one of MOVES on NumPy arrays, whose data may have any dtype, with `fill` out of bounds."""
    if eqn.primitive.name == "gather":
        eqn = eqn.replace(params={**eqn.params, "fill_value": fill})
    if eqn.primitive.name == "scatter":
        operand, indices, updates = arguments
        with eagerly():
            return np.asarray(
                lax.scatter(
                    operand, indices, updates, eqn.params["dimension_numbers"], mode=eqn.params["mode"]
                )
            )
    return compute(eqn, *arguments)


def scatter_sum(eqn: JaxprEqn, x: Any, indices: Any, updates: Any) -> Any:
    """The result of one of SCATTER_SUMS, for data of any dtype."""
    updates = -updates if eqn.primitive.name == "scatter-sub" else updates
    return lax.scatter_add(x, indices, updates, eqn.params["dimension_numbers"], mode=eqn.params["mode"])
