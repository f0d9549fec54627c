"""Scheduling each linear map's rotations as baby steps and giant steps."""

import dataclasses
import functools
import itertools
import math
import numbers
from typing import Any

import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn, Var
from fhejax.circuits import bsgs
from fhejax.circuits.bootstrapping import bootstrap_needs
from fhejax.circuits.linear import check_width
from fhejax.ckks.needs import KeyName, KeyNeeds, rotation
from fhejax.ckks.parameters import Parameters
from fhejax.compiler.analysis.bounds import handed_on
from fhejax.compiler.analysis.footprint import keys_of
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.edit import edit, with_params
from fhejax.compiler.ir.rewrite import Rewriter, rewrite
from fhejax.compiler.ir.source import where
from fhejax.compiler.ir.state import has_bootstraps
from fhejax.compiler.ir.stencils import Stencil
from fhejax.compiler.layout.sparse import clear
from fhejax.compiler.layout.tiled.prices import HOISTED, KEY, PRODUCT
from fhejax.compiler.passes.inline import tidy
from fhejax.compiler.passes.levels import require_parameters
from fhejax.errors import InputError, ParameterError
from fhejax.ring import Gadget

_USUAL_KEYS = 8 << 30  # bytes
_THRIFTS = 0.25, 4, 64  # the prices of a new key to try, in uses of one


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bsgs:
    """Plan every linear map, with `baby_steps` baby steps or with as many as a cost model finds best.

    If the keys would take more than `max_key_bytes`, each rotation is made from the one before it. That needs
    few keys, and gives up hoisting.
    """

    baby_steps: int | None = None
    max_key_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.baby_steps is not None:
            check_width(self.baby_steps)
        if self.max_key_bytes is not None and not (
            isinstance(self.max_key_bytes, numbers.Real) and self.max_key_bytes >= 0
        ):
            raise InputError(f"max_key_bytes is a number of bytes, not {self.max_key_bytes!r}.")

    def __call__(self, compilation: Compilation) -> Compilation:
        params = require_parameters(compilation, "bsgs")
        for schedule in (self._hoisted, self._chained):
            result, needs = schedule(compilation, params)
            if self.max_key_bytes is None or needs.nbytes <= self.max_key_bytes:
                return result
        raise ParameterError(
            f"max_key_bytes={self.max_key_bytes} is too little: the least that this program's keys can take is "
            f"{needs.nbytes} bytes. Allow that much."
        )

    def _hoisted(self, compilation: Compilation, params: Parameters) -> tuple[Compilation, KeyNeeds]:
        """Where the keys would pass _USUAL_KEYS, maps share more of theirs, if that brings them within it."""

        def is_usual(planned: Compilation, needs: KeyNeeds) -> bool:
            return (
                needs | bootstrap_needs(params) if has_bootstraps(planned) else needs
            ).nbytes <= _USUAL_KEYS

        tried = (_with_needs(self._planned(compilation, params, False, x), params) for x in _THRIFTS)
        first = next(tried)
        result, needs = next((x for x in itertools.chain([first], tried) if is_usual(*x)), first)
        return handed_on(compilation, result), needs

    def _chained(self, compilation: Compilation, params: Parameters) -> tuple[Compilation, KeyNeeds]:
        return _with_needs(self._planned(compilation, params, True, 8), params)

    def _planned(
        self, compilation: Compilation, params: Parameters, chained: bool, thrift: float
    ) -> Compilation:
        keys, allowed = {name for name, _ in _key_uses(compilation, params)}, compilation.options.rotations
        notes: list[str] = []
        unchained: set[Var] = set()

        @functools.cache
        def candidates(offsets: tuple[int, ...], period: int, centred: bool) -> dict[bsgs.Plan, set[KeyName]]:
            """Equal layers share their plans, each with the keys that it reads."""
            if self.baby_steps is None:
                plans = bsgs.candidates(offsets, period) + (bsgs.centred(offsets, period) if centred else [])
            else:
                plans = [bsgs.with_width(offsets, self.baby_steps)]
            return {p: {rotation(k, params) for k in (p.links if chained else p.steps) if k} for p in plans}

        def rule(eqn: JaxprEqn) -> list[JaxprEqn]:
            if eqn.params["plan"] is not None:
                return [eqn]
            stencil, gadget = eqn.params.get("stencil"), params.gadget(eqn.params["level"])
            offsets = stencil.offsets if stencil else eqn.params["offsets"]
            plans = candidates(
                offsets, stencil.periods[0] if stencil else eqn.invars[0].aval.size, bool(stencil)
            )

            def price(plan: bsgs.Plan) -> tuple[int, float]:
                missing = 0 if allowed is None else sum(step not in allowed for _, step in plans[plan])
                key = len(gadget.digits) * len(gadget.qp)
                work = (
                    _stack_cost(plan, stencil, eqn.params["paired"], gadget) if stencil else plan.cost(gadget)
                )
                return missing, work + len(plans[plan] - keys) * key * thrift

            plan = min(plans, key=price)
            keys.update(plans[plan])
            notes.append(
                f"{len(offsets)} diagonals at {where(eqn.source_info)}: baby steps {_brief(plan.babies)}, "
                f"giant steps {_brief(plan.giants)}" + ", each made from the last" * chained
            )
            unchained.update(eqn.outvars if chained and not stencil else ())
            return [with_params(eqn, plan=plan, **{"chained": chained} if stencil else {})]

        def chain(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
            return _chain(rewriter, eqn, *operands) if eqn.outvars[0] in unchained else NotImplemented

        result = edit(compilation, (slots.linear_p, slots.transform_p), rule).noting(*notes)
        if not unchained:
            return result
        return tidy(rewrite(result, {slots.linear_p: chain})).replace(reports=result.reports)


def _brief(steps: tuple[int, ...]) -> str:
    moving = [str(step) for step in steps if step]
    return ", ".join(moving if len(moving) < 6 else [*moving[:2], "...", moving[-1]]) or "none"


def _stack_cost(plan: bsgs.Plan, stencil: Stencil, paired: bool, gadget: Gadget) -> float:
    """As `Plan.cost`: each baby step is taken for every input, and each giant step for every output."""
    items, (inputs, outputs) = math.prod(stencil.items), stencil.blocks
    if inputs == outputs == 1:
        return items * plan.cost(gadget)
    sums, switch = -(-outputs // 2) if paired else outputs, (len(gadget.digits) + 3) * len(gadget.qp)
    rotations = HOISTED * inputs * np.count_nonzero(plan.babies) + sums * np.count_nonzero(plan.giants)
    products = inputs * sums * len(plan.babies) * len(plan.giants)
    return switch * (items * (rotations + PRODUCT * products) + KEY * len(plan.steps))


def _chain(rewriter: Rewriter, eqn: JaxprEqn, x: Any, diagonals: Any) -> Any:
    """The map as single rotations: each baby from the last, and the giants by Horner's rule."""
    bind = functools.partial(slots.bind, level=eqn.params["level"])
    plan = eqn.params["plan"]
    plan = bsgs.Plan(tuple(sorted(plan.babies)), tuple(sorted(plan.giants)))
    table = plan.table(eqn.params["offsets"], x.shape[0])
    rows = arranged(rewriter, diagonals, table, plan.giants)

    def rotate(y: Any, step: int) -> Any:
        return bind(slots.rotate_p, y, step=step) if step and y is not None else y

    def row(g: int, b: int) -> Any:
        if isinstance(rows, np.ndarray):
            return rewriter.material("plain", rows[g, b])
        return lax.index_in_dim(lax.index_in_dim(rows, g, keepdims=False), b, keepdims=False)

    babies, total = list(itertools.accumulate(bsgs.gaps(plan.babies), rotate, initial=x))[1:], None
    for g, gap in reversed(list(enumerate(bsgs.gaps(plan.giants)))):
        for b in np.flatnonzero(table[g] >= 0).tolist():
            term = bind(slots.multiply_plain_p, babies[b], row(g, b))
            total = term if total is None else bind(slots.add_p, total, term)
        total = rotate(total, gap)
    return total


def arranged(rewriter: Rewriter, diagonals: Any, table: np.ndarray, giants: tuple[int, ...]) -> Any:
    """`bsgs.arrange`, for diagonals that are known (which gives a NumPy array) or traced."""
    if (known := rewriter.constant(diagonals)) is not None:
        return bsgs.arrange(known, table, giants)
    labels = bsgs.arrange(np.arange(1, diagonals.size + 1).reshape(diagonals.shape), table, giants)
    rows = np.flatnonzero(labels)
    return clear.scatter(rewriter, diagonals, rows, labels.ravel()[rows] - 1, 1.0, labels.shape)


def _with_needs(planned: Compilation, params: Parameters) -> tuple[Compilation, KeyNeeds]:
    return planned, KeyNeeds.collect(params, _key_uses(planned, params))


def _key_uses(compilation: Compilation, params: Parameters) -> list[tuple[KeyName, int]]:
    """The keys that a slots program's planned operations will need."""
    pairs = ((name, eqn) for eqn in compilation.jaxpr.eqns for name in keys_of(eqn, params))
    return [(name, params.check_level(eqn.params["level"])) for name, eqn in pairs]
