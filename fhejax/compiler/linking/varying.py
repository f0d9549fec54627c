"""Under `jax.shard_map`, along which mesh axes a program's results may differ between devices."""

from collections.abc import Sequence
from typing import Any

from fhejax._jax import array_type, varying_axes
from fhejax.compiler.ir import loops
from fhejax.compiler.ir.evaluate import variables
from fhejax.compiler.ir.primitives import argument_p, key_p
from fhejax.compiler.linking.link import Link, leaf_of
from fhejax.ring.primitive import Operation


def result_types(link: Link, operands: Sequence[Any], batch: tuple[int, ...]) -> list[Any]:
    """The results' types, for operands that end in the link's argument leaves. Collectives settle their axis."""
    first = len(operands) - len(link.leaves)
    fixed, arguments = varying_axes(operands[:first]), dict(zip(link.leaves, operands[first:], strict=True))
    found: dict[Any, frozenset[str]] = {}

    for eqn in link.eqns if varying_axes(operands) else ():
        axes = frozenset().union(*(found.get(var, fixed) for var in variables(eqn.invars)))
        if eqn.primitive is argument_p:
            axes = varying_axes([arguments[leaf_of(eqn)]])
        elif eqn.primitive is key_p:
            axes = fixed
        elif eqn.primitive in loops.CARRIES:  # later turns may bring anything
            axes = varying_axes(operands)
        elif isinstance(eqn.primitive, Operation):
            axes = eqn.primitive.varying(axes, **eqn.params)
        found.update(dict.fromkeys(eqn.outvars, axes))
    return [
        array_type(batch + x.aval.shape, x.aval.dtype, found.get(x, fixed) if variables([x]) else fixed)
        for x in link.compilation.jaxpr.outvars
    ]
