"""Turning a `scan` into one block of turns that is repeated, for the pass that otherwise unrolls it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import Jaxpr, JaxprEqn, eagerly, is_random_key, open_jaxpr, scan_counts
from fhejax.compiler.ir import loops
from fhejax.compiler.ir.concrete import on_host
from fhejax.compiler.ir.evaluate import evaluate, rebind, variables
from fhejax.compiler.ir.rewrite import Rewriter
from fhejax.compiler.ir.source import where

KNOWN, PUBLIC, ENCRYPTED = range(3)  # a value has the highest role among those that it depends on
LEAST_TURNS = 4
_MAX_TABLE = 1 << 26  # entries, of a clear carry over all turns

Enter = Callable[..., list[Any]]


@dataclasses.dataclass(frozen=True)
class Rolled:
    """What the workspace's "rolled" tells of each loop: its number among `scans`, and its length.

    The arrays that it carries from the place `stacked` on are `ys`: each turn adds one row to zeros.
    """

    site: int
    length: int
    stacked: int


def scans(jaxpr: Any) -> list[JaxprEqn]:
    """Every scan, however deep in calls. The workspace's "blocks" has the turns in a block for some, by number."""
    found: dict[int, JaxprEqn] = {}
    for eqn in jaxpr.eqns:
        inner = (e for body in jax.extend.core.jaxprs_in_params(eqn.params) for e in scans(body))
        found |= {id(e): e for e in (*[eqn] * (eqn.primitive.name == "scan"), *inner)}
    return list(found.values())


def roll(rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Any], enter: Enter) -> list[Any] | None:
    """The scan's results, with `enter(jaxpr, *operands)` binding a turn; None if it is to be unrolled."""
    blocks = rewriter.workspace.get("blocks")
    site = (
        next((i for i, e in enumerate(scans(rewriter.compilation.jaxpr)) if e is eqn), None)
        if blocks
        else None
    )
    if site is None or not blocks or site not in blocks:
        return None
    scan = _Scan(rewriter, eqn, operands, enter)
    if not scan.can_roll():
        return None
    rolled = rewriter.workspace["rolled"] = (
        *rewriter.workspace.get("rolled", ()),
        Rolled(site, scan.length, scan.roles[: scan.carried].count(ENCRYPTED)),
    )
    rewriter.workspace["blocks"] = {}  # loops inside this one are unrolled
    results = scan.rolled(len(rolled) - 1, blocks[site])
    rewriter.workspace["blocks"] = blocks
    return results


def _roles(jaxpr: Jaxpr, given: Sequence[int]) -> list[int]:
    """Those of the results."""
    known = dict.fromkeys(jaxpr.constvars, KNOWN) | dict(zip(jaxpr.invars, given, strict=True))

    def of(atoms: Sequence[Any]) -> list[int]:
        return [known[atom] if variables([atom]) else KNOWN for atom in atoms]

    for eqn in jaxpr.eqns:
        results = [max(of(eqn.invars), default=KNOWN)] * len(eqn.outvars)
        if eqn.primitive.name == "scan":
            results = _scan_roles(eqn, of(eqn.invars))
        elif eqn.primitive.name == "jit":
            results = _roles(open_jaxpr(eqn.params["jaxpr"])[0], of(eqn.invars))
        known.update(zip(eqn.outvars, results, strict=True))
    return of(jaxpr.outvars)


def _scan_roles(eqn: JaxprEqn, given: Sequence[int]) -> list[int]:
    """A carry that starts as clear zeros is encrypted if any turn makes it so."""
    (fixed, carried), given = scan_counts(eqn), list(given)
    while True:
        results = _roles(open_jaxpr(eqn.params["jaxpr"])[0], given)
        carries = list(map(max, given[fixed : fixed + carried], results))
        if carries == given[fixed : fixed + carried]:
            return carries + results[carried:]
        given[fixed : fixed + carried] = carries


class _Scan:
    """Encrypted carries are carried. Clear ones are computed now for every turn, and are then read like `xs`."""

    def __init__(self, rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Any], enter: Enter) -> None:
        self.rewriter, self.eqn, self.operands, self.enter = rewriter, eqn, operands, enter
        self.length, (self.fixed, self.carried) = eqn.params["length"], scan_counts(eqn)
        self.order = np.arange(self.length, dtype=np.int32)[:: -1 if eqn.params["reverse"] else 1]
        self.roles = _scan_roles(eqn, list(map(self._role, operands)))

    def _role(self, x: Any) -> int:
        known = self.rewriter.constant(x) is not None if not is_random_key(x) else False
        return ENCRYPTED if self.rewriter.is_encrypted(x) else KNOWN if known else PUBLIC

    def can_roll(self) -> bool:
        pairs = list(zip(self.roles, (var.aval for var in self.eqn.outvars), strict=True))
        return (
            ENCRYPTED in self.roles[: self.carried]
            and PUBLIC not in self.roles
            and not any(is_random_key(aval) or not aval.size for _, aval in pairs)
            and all(
                aval.size * self.length <= _MAX_TABLE for role, aval in pairs[: self.carried] if role == KNOWN
            )
            and all(aval.dtype.kind in "fc" for role, aval in pairs if role == ENCRYPTED)
        )

    def rolled(self, number: int, turns: int) -> list[Any]:
        """The first few turns, and then a block of `turns` as often as it fits."""
        count, first = divmod(self.length, turns)
        tables, results = self._clear_run()
        places = [k for k, role in enumerate(self.roles) if role == ENCRYPTED]
        # An encrypted `ys` is carried too, and each turn adds its row.
        state = {
            k: self.operands[self.fixed + k] if k < self.carried else np.zeros(aval.shape, aval.dtype)
            for k, aval in ((k, self.eqn.outvars[k].aval) for k in places)
        }
        for index in self.order[:first]:
            state = self._turn(state, tables, np.array([index]), None)
        turn = loops.turn_p.bind(loop=number, count=count)
        mark = functools.partial(self._mark, number)
        state = {k: mark(loops.carry_p, i, state[k], range=None) for i, k in enumerate(places)}
        for step in range(turns):
            state = self._turn(state, tables, self.order[first + step :: turns], turn)
        nexts = [mark(loops.next_p, i, state[k]) for i, k in enumerate(places)]
        for i, k in enumerate(places):
            results[k] = mark(loops.last_p, i, nexts[i], *nexts, count=count, gains=None)
        self.rewriter.note(
            f"the loop at {where(self.eqn.source_info)} repeats a block of {turns} of its {self.length} turns "
            f"{count} times"
        )
        return results

    def _mark(self, number: int, primitive: Any, place: int, *operands: Any, **params: Any) -> Any:
        operands = tuple(map(self.rewriter.operand, operands))
        result = primitive.bind(*operands, loop=number, place=(place, 0), **params)
        self.rewriter.mark_encrypted(result)
        return result

    def _turn(
        self, state: dict[int, Any], tables: dict[int, Any], indices: np.ndarray, turn: Any
    ) -> dict[int, Any]:
        """One turn, whose index in the scan is `indices[turn]`."""
        index, end = self._row(indices, turn), self.fixed + self.carried
        carries = [
            state[k] if k in state else self._row(tables[k][indices], turn) for k in range(self.carried)
        ]
        items = [
            self._apply(_item, x, index) if known is None else self._row(known[indices], turn)
            for x, known in ((x, self.rewriter.constant(x)) for x in self.operands[end:])
        ]
        results = self.enter(self.eqn.params["jaxpr"], *self.operands[: self.fixed], *carries, *items)
        return {
            k: results[k] if k < self.carried else self._apply(_with_row, rows, results[k], index)
            for k, rows in state.items()
        }

    def _row(self, table: np.ndarray, turn: Any) -> Any:
        return np.asarray(table[0]) if np.all(table == table[0]) else self._apply(_item, table, turn)

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        return self.enter(jax.make_jaxpr(function)(*types), *operands, keep_line=True)[0]

    def _clear_run(self) -> tuple[dict[int, Any], list[Any]]:
        """Each clear carry at the start of every turn, and the scan's clear results."""
        clear = [k for k, role in enumerate(self.roles) if role == KNOWN]
        body, constants = open_jaxpr(self.eqn.params["jaxpr"])
        known = [None if is_random_key(x) else self.rewriter.constant(x) for x in self.operands]

        def run(*given: Any) -> Any:  # XLA drops what the clear results do not depend on
            values = [
                jnp.zeros(var.aval.shape, var.aval.dtype) if x is None else x
                for x, var in zip(given, self.eqn.invars, strict=True)
            ]

            def step(carry: list[Any], items: list[Any]) -> Any:
                results = evaluate(body, rebind, [*constants, *values[: self.fixed], *carry, *items])
                return results[: self.carried], [*carry, *results[self.carried :]]

            end = self.fixed + self.carried
            last, stacked = lax.scan(
                step, values[self.fixed : end], values[end:], self.length, self.eqn.params["reverse"]
            )
            return {k: stacked[k] for k in clear}, {k: last[k] for k in clear if k < self.carried}

        with eagerly(), on_host():
            tables, last = jax.tree.map(np.asarray, jax.jit(run)(*known)) if clear else ({}, {})
        return tables, [(tables | last).get(k) for k in range(len(self.roles))]


def _item(rows: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)


def _with_row(rows: Any, row: Any, index: Any) -> Any:
    mask = (lax.iota(index.dtype, len(rows)) == index).astype(rows.dtype)
    return rows + mask.reshape(-1, *[1] * row.ndim) * row
