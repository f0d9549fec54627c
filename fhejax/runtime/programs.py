"""What a program must satisfy to go into a file, and to be bound again on its way out."""

from collections.abc import Collection

import numpy as np
from jax.extend import core

from fhejax._jax import open_jaxpr
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir.evaluate import equations, variables
from fhejax.compiler.ir.primitives import argument_p, key_p, opaque_p
from fhejax.compiler.ir.source import where
from fhejax.compiler.text.statements import describe
from fhejax.errors import InputError, UnsupportedError
from fhejax.frontend.program import Program


def require_portable(program: Program, whole: bool) -> None:
    """Refuse now a program that runs here and would not run once it is loaded."""
    for eqn in equations(program.compilation.jaxpr):
        if eqn.primitive is not opaque_p and describe(eqn).name == "opaque":
            raise UnsupportedError(
                f"a file cannot hold the clear operation `{eqn.primitive.name}`, at {where(eqn.source_info)}.\n"
                "  Compute it outside the program and pass the result as an argument."
            )
    if bound := program.bindings.keys() - {"keys"}:
        binding_bytes(program.compilation, bound)
        if not whole:
            raise InputError(
                "bound arguments need all the materials. Leave out materials=, or save it unbound."
            )


def require_no_inner_arrays(compilation: Compilation) -> None:
    """Refuse to leave materials out of a file whose text would show weights all the same."""
    for eqn in equations(compilation.jaxpr):
        blocks = describe(eqn).blocks if any(core.jaxprs_in_params(eqn.params)) else ()
        if any(np.ndim(x) for block in blocks for x in open_jaxpr(block)[1]):
            raise InputError(
                f"the call at {where(eqn.source_info)} holds arrays that are not materials yet, so materials= "
                'cannot leave them out. Save it after the pass "inline".'
            )


def binding_bytes(compilation: Compilation, bound: Collection[str]) -> int:
    """The size of all that is computed when these arguments are bound, which loading does."""
    owners, known, total = compilation.signature.owners, set(), 0
    for eqn in compilation.jaxpr.eqns:
        waits = eqn.primitive is argument_p and owners[eqn.params["index"]] not in bound
        if waits or eqn.primitive is key_p or any(var not in known for var in variables(eqn.invars)):
            continue
        known.update(eqn.outvars)
        inner = [step for jaxpr in core.jaxprs_in_params(eqn.params) for step in equations(jaxpr)]
        for step in (eqn, *inner):
            if step.primitive.name in ("while", "scan"):
                raise UnsupportedError(
                    "binding this program runs a loop, and loading never does. Save it unbound, and bind it after "
                    "loading."
                )
            total += sum(var.aval.size * var.aval.dtype.itemsize for var in step.outvars)
    return total
