"""Under `jax.shard_map`, along which mesh axes a program's results may differ between devices."""

from typing import Any

from fhejax.compiler.ir.evaluate import variables
from fhejax.compiler.linking.link import Link
from fhejax.ring.primitive import Operation


def varying_results(link: Link, operands: frozenset[str]) -> list[frozenset[str]]:
    """For each result, the axes along which the `operands` vary, less those that collectives have settled."""
    found: dict[Any, frozenset[str]] = {}
    for eqn in link.eqns if operands else ():
        read = [found.get(var, operands) for var in variables(eqn.invars)]
        axes = frozenset().union(*read) if read else operands
        if isinstance(eqn.primitive, Operation):
            axes = eqn.primitive.varying(axes, **eqn.params)
        found.update(dict.fromkeys(eqn.outvars, axes))
    results = link.compilation.jaxpr.outvars
    return [found.get(atom, operands) if variables([atom]) else operands for atom in results]
