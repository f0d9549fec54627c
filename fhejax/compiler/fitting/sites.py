"""Where an array program's fits will begin and end, as far as its equations show that before any is made."""

from collections.abc import Collection
from typing import NamedTuple

from fhejax._jax import Var
from fhejax.compiler.ir.evaluate import variables
from fhejax.compiler.ir.op import is_no_polynomial, op_of
from fhejax.compiler.raising.operations import Raised

_ELEMENTWISE = ("add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow", "convert_element_type")


class Sites(NamedTuple):
    """The `arguments` of all fits. For those with one, `results` has each result with its argument."""

    arguments: set[Var]
    results: dict[Var, Var]


def find_sites(raised: Raised, encrypted: Collection[Var]) -> Sites:
    """A softmax is one fit, from its logits to its shares."""
    inside = {var for op in raised.softmaxes for var in (*op.exponentials, *op.totals, *op.shares)}
    starts: dict[Var, Var] = {}  # of each chain of elementwise functions
    found = Sites({var for op in raised.softmaxes for var in (op.logits, *(x.operand for x in op.mask))}, {})
    for eqn in raised.program.eqns:
        if not eqn.outvars or (var := eqn.outvars[0]) not in encrypted or var in inside:
            continue
        op, name, operands = op_of(eqn), eqn.primitive.name, variables(eqn.invars)
        own = {starts.get(x, x) for x in operands if x in encrypted}
        if is_fitted := is_no_polynomial(eqn, encrypted):
            found.arguments.update(own)
        is_elementwise = op.smooth or op.is_fitted or op.is_identity or name in _ELEMENTWISE
        if is_elementwise and len(own) == 1 and all(x in encrypted or x.aval.size == 1 for x in operands):
            starts[var] = own.pop()
            if [found.results.pop(x) for x in set(operands) if x in found.results] or is_fitted:
                found.results[var] = starts[var]
    found.results.update({var: op.start.outvars[0] for op in raised.softmaxes for var in op.shares})
    return found
