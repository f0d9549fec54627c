"""Loops that are compiled once and repeated.

A program stays one flat list of equations, in which a loop's block appears once. Markers say where values enter and
leave it, and the block is whatever depends on them. So a pass that visits each equation needs to know nothing of
loops, and only code that computes a program's values has to repeat the block, with `run_repeating`.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.evaluate import Visit, read, run, variables
from fhejax.compiler.ir.primitives import define
from fhejax.compiler.ir.source import where

LEVEL = 1  # of every carried ciphertext: the lowest from which values of any size can be bootstrapped
_UNSTABLE = 16  # a gain of this many times the count is more than errors that add up

# turn[loop, count](): how many times the block has run. It is clear.
turn_p = define("loop_turn", lambda **_: ShapedArray((), np.dtype(np.int32)))
# carry[loop, place, range](first): `first` in the first turn, and then what `next` was given in the turn before.
carry_p = define("loop_carry", lambda x, **_: ShapedArray(x.shape, x.dtype))
# next[loop, place](x): x, for the carry at this place.
next_p = define("loop_next", lambda x, **_: x)
# last[loop, place, count, gains](own, *nexts): `own`, one of the loop's `nexts`, after `count` turns. An error that
# each turn adds to the k-th carried array reaches it gains[k] times as large.
last_p = define("loop_last", lambda x, *_, **__: x)

CARRIES, NEXTS, LASTS = (carry_p, slots.carry_p), (next_p, slots.next_p), (last_p, slots.last_p)
MARKERS = (turn_p, *CARRIES, *NEXTS, *LASTS)

State = dict[tuple[int, int], Any]  # by place: which carried array, and which of its ciphertexts


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A block with its markers. It passes for one equation, whose results are those of its `lasts`."""

    block: tuple[JaxprEqn, ...]
    lasts: tuple[JaxprEqn, ...]

    primitive = types.SimpleNamespace(name="loop", multiple_results=True)

    @property
    def number(self) -> int:
        """The `loop` parameter that its markers share."""
        return self.lasts[0].params["loop"]

    @property
    def count(self) -> int:
        """How many times the block runs."""
        return self.lasts[0].params["count"]

    @property
    def source_info(self) -> Any:
        """The user's line."""
        return self.lasts[0].source_info

    @functools.cached_property
    def invars(self) -> list[Var]:
        """What the block reads from before the loop."""
        own = {var for eqn in self.block for var in eqn.outvars}
        return list(dict.fromkeys(v for eqn in self.block for v in variables(eqn.invars) if v not in own))

    @property
    def outvars(self) -> list[Var]:
        """The values after the last turn."""
        return [eqn.outvars[0] for eqn in self.lasts]

    def start(self, operands: Sequence[Any]) -> State:
        """The carries before the first turn, from the values of `invars`."""
        values = dict(zip(self.invars, operands, strict=True))
        return {e.params["place"]: read(values, e.invars[0]) for e in self.block if e.primitive in CARRIES}

    def turn(self, visit: Visit, operands: Sequence[Any], index: Any, state: State) -> State:
        """The carries after one more turn."""

        def step(eqn: JaxprEqn, *values: Any) -> Any:
            if eqn.primitive is turn_p:
                return visit(eqn, index)
            return visit(eqn, state[eqn.params["place"]]) if eqn.primitive in CARRIES else visit(eqn, *values)

        values = dict(zip(self.invars, operands, strict=True))
        run(self.block, step, values, self.nexts.values())
        return {place: values[var] for place, var in self.nexts.items()}

    def repeat(self, turn: Callable[[Any, Any], Any], state: Any) -> Any:
        """`turn(index, state)` as a JAX loop. The index has the marker's type, which `fori_loop` does not keep."""
        return lax.fori_loop(0, self.count, lambda i, x: turn(jnp.asarray(i, np.int32), x), state)

    @functools.cached_property
    def nexts(self) -> dict[tuple[int, int], Var]:
        """What the block gives for each place."""
        return {eqn.params["place"]: eqn.outvars[0] for eqn in self.block if eqn.primitive in NEXTS}

    def typed(self, state: State) -> State:
        """`state` with every place, as JAX's loops need it. No turn reads the places that are added."""
        return {
            place: jnp.asarray(state[place]) if place in state else jnp.zeros(var.aval.shape, var.aval.dtype)
            for place, var in self.nexts.items()
        }


def carries_array(eqn: JaxprEqn) -> bool:
    """Whether this is a marker in the array dialect. What it gives is encrypted, even if its operand is clear."""
    return eqn.primitive in (carry_p, next_p, last_p) and eqn.outvars[0].aval.dtype != np.uint64


def has_loops(eqns: Iterable[JaxprEqn]) -> bool:
    """Whether any block is repeated."""
    return any(eqn.primitive in LASTS for eqn in eqns)


def instability(eqns: Iterable[JaxprEqn]) -> str:
    """A line for a message about precision, on the first loop that makes errors grow. Empty if none does."""
    for eqn in (eqn for eqn in eqns if eqn.primitive in LASTS):
        if (gain := max(eqn.params["gains"] or [0])) > _UNSTABLE * eqn.params["count"]:
            return f"  The loop at {where(eqn.source_info)} is unstable: it magnifies errors up to {gain:.2g} times.\n"
    return ""


def membership(eqns: Iterable[JaxprEqn]) -> dict[Var, int]:
    """The loop of each value that is computed anew in every turn."""
    loops: dict[Var, int] = {}
    for eqn in (eqn for eqn in eqns if eqn.primitive not in LASTS):
        inherited = (loops[var] for var in variables(eqn.invars) if var in loops)
        if (loop := eqn.params["loop"] if eqn.primitive in MARKERS else next(inherited, None)) is not None:
            loops.update(dict.fromkeys(eqn.outvars, loop))
    return loops


def repetitions(eqns: Sequence[JaxprEqn]) -> list[int]:
    """How many times each equation runs."""
    counts = {eqn.params["loop"]: eqn.params["count"] for eqn in eqns if eqn.primitive in LASTS}
    loops = membership(eqns) if counts else {}
    return [counts.get(loops.get(eqn.outvars[0]), 1) if eqn.outvars else 1 for eqn in eqns]


def nest(eqns: Sequence[JaxprEqn]) -> Sequence[Any]:
    """The equations, with each loop's gathered into a `Loop`."""
    if not has_loops(eqns):
        return eqns
    loops, nested = membership(eqns), list[Any]()
    blocks: dict[int, list[JaxprEqn]] = {}
    for eqn in eqns:
        if eqn.primitive in LASTS:
            if (block := blocks.pop(number := eqn.params["loop"], None)) is not None:
                lasts = (e for e in eqns if e.primitive in LASTS and e.params["loop"] == number)
                nested.append(Loop(tuple(block), tuple(lasts)))
        elif eqn.outvars and eqn.outvars[0] in loops:
            blocks.setdefault(loops[eqn.outvars[0]], []).append(eqn)
        else:
            nested.append(eqn)
    return nested


def run_repeating(
    eqns: Sequence[Any], visit: Visit, values: dict[Var, Any], keep: Iterable[Any], staged: bool = False
) -> None:
    """As `evaluate.run`, with each block visited once a turn or, if `staged`, traced as a JAX loop.

    A marker is visited with its value as the only operand, and `visit` returns that.
    """

    def outer(loop: Any, *operands: Any) -> Any:
        if not isinstance(loop, Loop):
            return visit(loop, *operands)
        state, turn = loop.start(operands), functools.partial(loop.turn, visit, operands)
        if staged:
            state = loop.repeat(turn, loop.typed(state))
        for index in range(0 if staged else loop.count):
            state = turn(np.int32(index), state)
        return [visit(eqn, state[eqn.params["place"]]) for eqn in loop.lasts]

    run(nest(eqns), outer, values, keep)


def malformed(eqns: Sequence[JaxprEqn], results: Iterable[Any]) -> list[str]:
    """What is wrong with a program's markers."""
    if not any(eqn.primitive in MARKERS for eqn in eqns):
        return []
    loops, found = membership(eqns), []
    counts: dict[int, int] = {}
    places = {
        kind: [(e.params["loop"], e.params["place"]) for e in eqns if e.primitive in kind]
        for kind in (CARRIES, NEXTS, LASTS)
    }
    for eqn in eqns:
        inside = {loops[var] for var in (*variables(eqn.invars), *eqn.outvars) if var in loops}
        if eqn.primitive in LASTS:
            count = eqn.params["count"]
            if count < 1 or counts.setdefault(eqn.params["loop"], count) != count:
                found.append(f"loop {eqn.params['loop']} needs one count of 1 or more")
        elif len(inside) > 1 or not inside.isdisjoint(counts):
            found.append(f"a value of loop {min(inside)} is read outside it")
        if eqn.primitive in CARRIES and not loops.keys().isdisjoint(variables(eqn.invars)):
            found.append(f"a carry of loop {eqn.params['loop']} starts from a value inside a loop")
    if not loops.keys().isdisjoint(variables(results)):
        found.append("a result is read inside a loop, and needs its `loop_last`")
    unmatched = {*places[CARRIES], *places[LASTS]} - {*places[NEXTS]}
    unmatched |= {at for at in places[NEXTS] if places[NEXTS].count(at) > 1}
    return found + [
        f"loop {loop} needs one `loop_next` at the place {place}" for loop, place in sorted(unmatched)
    ]
