"""Which results of a scan are known when compiling, clear at run time, or encrypted."""

from collections.abc import Sequence
from typing import Any

from fhejax._jax import Jaxpr, JaxprEqn, open_jaxpr, scan_counts
from fhejax.compiler.ir.evaluate import CALLS, callee, variables

KNOWN, PUBLIC, ENCRYPTED = range(3)  # a value has the highest role among those that it depends on


def _roles(jaxpr: Jaxpr, given: Sequence[int]) -> list[int]:
    """Those of the results."""
    known = dict.fromkeys(jaxpr.constvars, KNOWN) | dict(zip(jaxpr.invars, given, strict=True))

    def of(atoms: Sequence[Any]) -> list[int]:
        return [known[atom] if variables([atom]) else KNOWN for atom in atoms]

    for eqn in jaxpr.eqns:
        results = [max(of(eqn.invars), default=KNOWN)] * len(eqn.outvars)
        if eqn.primitive.name == "scan":
            results = scan_roles(eqn, of(eqn.invars))
        elif eqn.primitive.name == "cond":
            index, *others = of(eqn.invars)
            cases = (_roles(open_jaxpr(branch)[0], others) for branch in eqn.params["branches"])
            results = [max(index, *roles) for roles in zip(*cases, strict=True)]
        elif eqn.primitive.name in CALLS:
            results = _roles(open_jaxpr(callee(eqn))[0], of(eqn.invars))
        known.update(zip(eqn.outvars, results, strict=True))
    return of(jaxpr.outvars)


def scan_roles(eqn: JaxprEqn, given: Sequence[int]) -> list[int]:
    """Those of a scan's results. A carry that starts as clear zeros is encrypted if any turn makes it so."""
    (fixed, carried), given = scan_counts(eqn), list(given)
    while True:
        results = _roles(open_jaxpr(eqn.params["jaxpr"])[0], given)
        carries = list(map(max, given[fixed : fixed + carried], results))
        if carries == given[fixed : fixed + carried]:
            return carries + results[carried:]
        given[fixed : fixed + carried] = carries
