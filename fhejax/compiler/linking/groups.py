"""Joining neighbouring pointwise operations and moves, which XLA fuses, in a program that runs stepwise."""

import dataclasses
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.ir import loops
from fhejax.compiler.ir.evaluate import rebind, run, variables
from fhejax.compiler.ir.op import op_of
from fhejax.compiler.ir.primitives import SOURCES
from fhejax.ring.primitive import Operation

_POINTWISE = (
    *("ckks_add", "ckks_add_plain", "ckks_multiply", "ckks_multiply_plain", "ckks_drop"),
    "ckks_weighted_sum",
    *("ring_add", "ring_subtract", "ring_multiply", "ring_negate"),
)
_LONGEST = 32


def is_pointwise(eqn: JaxprEqn) -> bool:
    """Whether it can join a group: it works on each residue alone, or only moves residues."""
    moves = op_of(eqn).is_move and eqn.outvars[0].aval.dtype == np.uint64
    return (moves or eqn.primitive.name in _POINTWISE) and len(variables(eqn.invars)) == len(eqn.invars)


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Equations that pass for one. Its results are those that are read after it."""

    eqns: tuple[JaxprEqn, ...]
    invars: list[Var]
    outvars: list[Var]

    primitive = types.SimpleNamespace(name="group", multiple_results=True)
    params = types.MappingProxyType[str, Any]({})

    @property
    def source_info(self) -> Any:
        """The first one's line."""
        return self.eqns[0].source_info

    def structure(self) -> Hashable:
        """Equal for groups that compute the same on operands of the same types."""
        made = (var for eqn in self.eqns for var in eqn.outvars)
        numbers = {var: i for i, var in enumerate([*self.invars, *made])}
        steps = (
            (eqn.primitive, tuple(sorted(eqn.params.items())), *map(numbers.get, eqn.invars))
            for eqn in self.eqns
        )
        return *steps, *map(numbers.get, self.outvars)

    def __call__(self, *operands: Any) -> list[Any]:
        values = dict(zip(self.invars, operands, strict=True))
        run(self.eqns, rebind, values, self.outvars)
        return [values[var] for var in self.outvars]


def grouped(
    eqns: Sequence[Any], results: Iterable[Any], backend: Callable[[JaxprEqn], str | None]
) -> list[Any]:
    """The equations, with each run of pointwise ones in a loop's block, or outside all blocks, as a group."""
    eqns = [
        loops.Loop(tuple(grouped(eqn.block, (), backend)), eqn.lasts) if isinstance(eqn, loops.Loop) else eqn
        for eqn in eqns
    ]
    inside = loops.membership(eqns)
    steps = [eqn for eqn in eqns if eqn.primitive not in SOURCES]
    last_read = {var: i for i, eqn in enumerate(steps) for var in variables(eqn.invars)}
    last_read |= dict.fromkeys(variables(results), len(steps))

    def kind(i: int) -> Any:
        return (inside.get(steps[i].outvars[0]),) if is_pointwise(steps[i]) else i

    found: list[Any] = [eqn for eqn in eqns if eqn.primitive in SOURCES]
    for _, alike in itertools.groupby(range(len(steps)), kind):
        while part := list(itertools.islice(alike, _LONGEST)):
            members = [steps[i] for i in part]
            kept = [var for eqn in members for var in eqn.outvars if last_read.get(var, 0) > part[-1]]
            found += [joined(members, kept, backend)] if len(part) > 1 and kept else members
    return found


def joined(steps: Sequence[Any], kept: list[Var], backend: Callable[[JaxprEqn], str | None]) -> Group:
    """Equations or groups as one group, with these results. Its operations have their back ends settled."""
    members = [eqn for step in steps for eqn in (step.eqns if isinstance(step, Group) else [step])]
    made = {var for eqn in members for var in eqn.outvars}
    read = dict.fromkeys(var for eqn in members for var in eqn.invars if var not in made)
    settled = (
        eqn.replace(params={**eqn.params, "backend": backend(eqn)})
        if isinstance(eqn.primitive, Operation)
        else eqn
        for eqn in members
    )
    return Group(tuple(settled), list(read), kept)
