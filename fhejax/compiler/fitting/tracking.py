"""Emitting equations, and following ranges, errors and samples through them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fhejax._jax import JaxprEqn, eagerly, is_random_key, open_jaxpr
from fhejax.compiler.analysis.bounds import declared
from fhejax.compiler.analysis.channels import caution, sampled_sizes
from fhejax.compiler.analysis.clear_loops import through_scan
from fhejax.compiler.analysis.sampling import Extremes
from fhejax.compiler.analysis.simulate import is_clear
from fhejax.compiler.fitting import grids, visibility
from fhejax.compiler.fitting.tracked import (
    EXACT,
    FITTED,
    PERTURBED,
    Envelope,
    Tracked,
    capped,
    constant,
    distinct,
)
from fhejax.compiler.ir import hints
from fhejax.compiler.ir.concrete import fold_equation, in_double, widened
from fhejax.compiler.ir.evaluate import as_list, evaluate, rebind
from fhejax.compiler.ir.op import op_of
from fhejax.compiler.ir.primitives import argument_p, from_ciphertext_p
from fhejax.compiler.ir.rewrite import Rewriter
from fhejax.compiler.ir.roles import gives_encrypted
from fhejax.compiler.ops import errors
from fhejax.compiler.ops.ranges import Ball, as_computed, through_array

_LUCK = 8  # so many errors near the largest double a margin


def replay(function: Callable[..., Any], types: Sequence[Any], visit: Any, operands: Sequence[Any]) -> Any:
    """Trace `function` for these types, and visit its equations on the operands, at the current source line."""
    avals = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types)
    current = jax.extend.source_info_util.current()

    def enter(closed: Any, *values: Any) -> list[Any]:
        jaxpr, constants = open_jaxpr(closed)
        eqns = [eqn.replace(source_info=current) for eqn in jaxpr.eqns]
        return evaluate(jaxpr.replace(eqns=eqns), step, [*map(np.asarray, constants), *values])

    def step(eqn: JaxprEqn, *values: Any) -> Any:
        return enter(eqn.params["jaxpr"], *values) if eqn.primitive.name == "jit" else visit(eqn, *values)

    return enter(jax.make_jaxpr(lambda *values: function(*values))(*avals), *operands)[0]


class RangeTracker:
    """Emits sums, products and clear equations, and tracks their results."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter, self.options = rewriter, rewriter.compilation.options

    def call(self, function: Callable[..., Any], *operands: Tracked, widen: bool = True) -> Tracked:
        """`function`, a polynomial in jax.numpy, in double precision unless the operands keep their types."""

        def visit(eqn: JaxprEqn, *values: Any) -> Any:
            results = self.step(eqn, *(v if isinstance(v, Tracked) else constant(v) for v in values))
            return results if eqn.primitive.multiple_results else results[0]

        operands = tuple(v.wide() if widen else v for v in operands)
        result = replay(function, [v.x for v in operands], visit, operands)
        return result if isinstance(result, Tracked) else constant(result)

    def step(self, eqn: JaxprEqn, *operands: Tracked) -> list[Tracked]:
        """The equation's results."""
        pairs = zip(operands, eqn.invars, strict=True)
        xs = [v.x if is_random_key(v.x) else v.cast(var.aval.dtype).x for v, var in pairs]
        result = fold_equation(self.rewriter, eqn, *xs)
        if result is not NotImplemented:
            return [
                Tracked(x, None, known=self.rewriter.known_value(x)) if is_random_key(x) else constant(x)
                for x in as_list(eqn, result)
            ]
        result = self.rewriter.keep(eqn, *xs)
        if not eqn.outvars:
            return []
        if eqn.primitive in (argument_p, from_ciphertext_p):
            return [self._source(eqn, result)]
        if not eqn.primitive.multiple_results and (known := self.rewriter.constant(result)) is not None:
            return [Tracked(result, Ball.point(known), known=known)]
        encrypted = gives_encrypted(
            eqn, self.rewriter.compilation.inputs, any(v.is_encrypted for v in operands)
        )
        encrypted &= eqn.outvars[0].aval.dtype != np.uint64  # a cast to it is for `pack` to refuse
        if not is_clear(eqn) or not operands:
            return [
                Tracked(x, None, None if encrypted else 0.0, None, None, encrypted)
                for x in as_list(eqn, result)
            ]
        with np.errstate(all="ignore"):
            through = through_scan if eqn.primitive.name == "scan" else through_array
            balls = through(eqn, *(v.ball for v in operands))
            balls = balls if encrypted else as_computed(eqn, balls)
            columns = zip(
                as_list(eqn, result), balls, _errors(eqn, operands), _runs(eqn, operands), strict=True
            )
        gap = min((v.gap for v in operands if v.gap), default=None)
        results = [
            Tracked(x, ball, capped(error, ball), runs, None, encrypted, gap=gap, grid=grid)
            for (x, ball, error, runs), grid in zip(columns, grids.through(eqn, operands), strict=True)
        ]
        if encrypted:
            with np.errstate(all="ignore"):
                for v, unmasked in zip(results, visibility.through(eqn, operands, results), strict=True):
                    v.unmasked = unmasked
        return results

    def _source(self, eqn: JaxprEqn, x: Any) -> Tracked:
        self.rewriter.trace_roles(eqn, (), x)
        index, runs = eqn.params.get("index"), None
        spec = eqn.params["spec"] if index is None else self.rewriter.compilation.inputs[index]
        if self.options.samples and index is not None:
            values = np.array([sample[index] for sample in self.options.samples]).astype(widened(x.dtype))
            runs = np.broadcast_to(values, (3, *values.shape))
        return Tracked(
            x, declared(spec), 0.0, runs, None, self.rewriter.is_encrypted(x), grid=grids.declared(spec)
        )

    def by_sample(self, v: Tracked) -> Envelope | None:
        """In a loop, over each sample's turns. They resemble each other, so as samples they would prove too much."""
        owners = np.array(self.rewriter.compilation.workspace.get("moment_samples", ()))
        if v.runs is None or not owners.size or not np.isfinite(v.runs).all():
            return None
        samples, groups = np.unique(owners, return_inverse=True)
        ends = Extremes(len(samples), v.runs.shape[2:])
        for way in distinct(v.runs):
            for group, x in zip(groups, way, strict=True):
                ends.add(group, x)
        return Envelope(ends.lows, ends.highs, len(samples))

    def error(self, v: Tracked, promised: bool = False) -> Any:
        """How far each entry is from the exact value: by its channel's samples if there are any, and else at worst.

        For a figure that is `promised`, the margin grows if few errors come near the largest, since it may be luck.
        It also grows if only a few of the samples have been kept.
        """
        if v.runs is None or not v.is_encrypted:
            return v.error
        with np.errstate(all="ignore"):
            seen = np.maximum(*(np.abs(v.runs[way] - v.runs[EXACT]) for way in (FITTED, PERTURBED)))
        room = 1 + _LUCK / max(int(np.sum(4 * seen >= seen.max(initial=0))), 1) if promised else 1
        is_thinned = promised and "sample_count" in self.rewriter.compilation.workspace
        margin = self.options.margin * (caution(seen.shape[0]) if is_thinned else 1)
        sizes = sampled_sizes(seen, margin, room) if np.isfinite(seen).all() else np.inf
        return np.broadcast_to(sizes if v.error is None else np.minimum(v.error, sizes), v.shape)

    def assume(self, v: Tracked, low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
        """Limits for v, given those of the exact value. Earlier fits widen them a little, and never across zero."""
        error = self.error(v)
        slack = np.minimum(np.inf if error is None else error, (np.asarray(high) - low) * hints.SLACK)
        slack = slack if v.own_error is None else np.maximum(slack, v.own_error)  # that bound is tight
        below, above = (
            np.where(end > 0, np.minimum(slack, end / 4), slack) for end in (low, -np.asarray(high))
        )
        return low - below, high + above


def _runs(eqn: JaxprEqn, operands: Sequence[Tracked]) -> list[Any]:
    sampled = [v.runs for v in operands if v.known is None]
    if not sampled or any(runs is None for runs in sampled) or eqn.effects:
        return [None] * len(eqn.outvars)
    has_keys = any(is_random_key(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    if not has_keys and all(len(distinct(runs)) < len(runs) for runs in sampled):
        once = _runs(eqn, [v if v.runs is None else v.replace(runs=v.runs[:1]) for v in operands])
        return [None if x is None else np.broadcast_to(x, (3, *x.shape[1:])) for x in once]
    op, atoms = op_of(eqn), (*eqn.invars, *eqn.outvars)
    if op.batched and all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in atoms):
        return [
            op.batched(eqn, *(np.asarray(v.known if v.runs is None else v.runs, float) for v in operands))
        ]
    function = functools.partial(rebind, in_double(eqn))
    types = [widened(var.aval.dtype) for var in eqn.invars]
    if op.retyped:
        function = functools.partial(op.retyped, eqn)
    elif eqn.primitive.name in ("scan", "bitcast_convert_type"):  # on clear values, and in their own types
        types = [var.aval.dtype for var in eqn.invars]
        function = functools.partial(rebind, eqn)
    elif any(isinstance(p, jax.extend.core.Jaxpr | jax.extend.core.ClosedJaxpr) for p in eqn.params.values()):
        return [None] * len(eqn.outvars)  # its body is typed, so it cannot be widened
    count = math.prod(sampled[0].shape[:2])
    with eagerly():
        arrays: list[Any] = [v.known if v.runs is None else v.runs.reshape(count, *v.shape) for v in operands]
        arrays = [
            x if is_random_key(x) else np.asarray(x, dtype) for x, dtype in zip(arrays, types, strict=True)
        ]
        results = jax.vmap(function, tuple(None if v.runs is None else 0 for v in operands))(*arrays)
        shaped = (x if is_random_key(x) else np.asarray(x) for x in as_list(eqn, results))
        return [x.reshape(*sampled[0].shape[:2], *x.shape[1:]) for x in shaped]


def _errors(eqn: JaxprEqn, operands: Sequence[Tracked]) -> list[Any]:
    """Bounds on how far the operands' errors move the results."""
    if any(v.error is None for v in operands):
        return [None] * len(eqn.outvars)
    if not any(np.any(v.error) for v in operands):
        return [0.0] * len(eqn.outvars)
    rule = op_of(eqn).error or errors.linear  # what has none is refused when it is packed
    return rule(eqn, [v.ball for v in operands], [v.error for v in operands])
