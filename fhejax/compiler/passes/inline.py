"""Flattening calls, loops and branches into one list of equations."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Primitive

from fhejax._jax import JaxprEqn, array_function_name, is_random_key, open_jaxpr, scan_counts
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import hints, marks
from fhejax.compiler.ir.concrete import compute, fold_equation
from fhejax.compiler.ir.evaluate import CALLS, at, callee, equations, evaluate
from fhejax.compiler.ir.op import op_of
from fhejax.compiler.ir.primitives import PRIMITIVES, roll_p
from fhejax.compiler.ir.rewrite import Kept, Rewriter, rewrite
from fhejax.compiler.ir.source import is_library, where
from fhejax.compiler.ops import expansions
from fhejax.compiler.passes import rolling
from fhejax.compiler.passes.dead_code import sweep
from fhejax.compiler.raising.library import respelling
from fhejax.compiler.raising.matmul import raise_matmuls
from fhejax.errors import InputError, UnsupportedError
from fhejax.ring.primitive import Operation

_MAX_TURNS = 100_000
_MAX_CLEAR_TURNS = 256  # a longer scan of clear values stays one equation
_expansions: dict[str, Callable[..., Any]] = {}


def register_rule(primitive: Primitive | str, expansion: Callable[..., Any]) -> None:
    """Give a primitive a meaning: `expansion(*operands, **params)` computes it with jax.numpy.

    It serves the programs that are compiled from then on.
    """
    name = getattr(primitive, "name", primitive)
    if not isinstance(name, str) or not callable(expansion):
        raise InputError("register_rule takes a primitive or its name, and then a function that computes it.")
    _expansions[name] = expansion


def has_expansion(name: str) -> bool:
    """Whether this pass replaces the primitive of that name."""
    return name in _expansions or name in _RULES


def has_rule(eqn: JaxprEqn) -> bool:
    """Whether this or a later pass knows the equation's primitive on encrypted arrays."""
    op, name = op_of(eqn), eqn.primitive.name
    return bool(op.packing) or op.is_approximated or name in PRIMITIVES or has_expansion(name)


def inline(compilation: Compilation) -> Compilation:
    """Look through calls, unroll loops or mark their blocks, pick or merge branches, and name rolls and matmuls."""
    flat = rewrite(compilation, {}, default=_rule)
    raised = raise_matmuls(flat)
    return marks.numbered(flat if raised is flat else sweep(raised), marks.ARRAY)


def tidy(compilation: Compilation) -> Compilation:
    """For a pass that has called jax.numpy: flatten those calls, and drop what it left unused."""
    compilation = sweep(compilation)
    if not any(eqn.primitive.name in _RULES for eqn in compilation.jaxpr.eqns):
        return compilation

    def scan(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
        return NotImplemented if _is_clear(rewriter, eqn, operands) else _scan(rewriter, eqn, *operands)

    return sweep(rewrite(compilation, {"scan": scan}, default=_rule).replace(reports=compilation.reports))


def _is_clear(rewriter: Rewriter, eqn: JaxprEqn, operands: Any) -> bool:
    """Whether a call works on plain arrays alone, with only what JAX itself can compute."""
    inside = (step.primitive for step in equations(open_jaxpr(eqn.params["jaxpr"])[0]))
    ours = any(isinstance(x, Operation) or x.name in (*_expansions, "opaque", "key") for x in inside)
    residues = any(var.aval.dtype == np.uint64 for var in eqn.invars)
    return not (ours or residues or eqn.effects or any(map(rewriter.is_encrypted, operands)))


def _rule(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    name = eqn.params["name"] if eqn.primitive.name == "opaque" else eqn.primitive.name
    if name in _expansions:
        return _expand(rewriter, eqn, _expansions[name], operands)
    if eqn.primitive in (hints.within_p, hints.fitted_p) and not rewriter.is_encrypted(operands[0]):
        return operands[0]
    if eqn.primitive.name in _RULES:
        return _RULES[name](rewriter, eqn, *operands)
    if name == "broadcast_in_dim" and (np.diff(eqn.params["broadcast_dimensions"]) < 0).any():
        return _expand(rewriter, eqn, expansions.ordered_broadcast, operands)
    if _rounds_its_operands(eqn) and any(map(rewriter.is_encrypted, operands)):
        return _expand(rewriter, eqn, functools.partial(expansions.in_result_type, eqn), operands)
    # Trip counts, indices and predicates have to be known here. The rest is for the folding pass.
    if all(not v.aval.shape or getattr(v.aval.dtype, "kind", "") in ("b", "i") for v in eqn.outvars):
        return fold_equation(rewriter, eqn, *operands)
    return NotImplemented


def _rounds_its_operands(eqn: JaxprEqn) -> bool:
    """Whether it is a product of floats that is asked for in integers or booleans."""
    asked = eqn.params.get("preferred_element_type") or eqn.params.get("out_dtype")
    if asked is None or jax.dtypes.issubdtype(asked, np.inexact):
        return False
    return any(jax.dtypes.issubdtype(atom.aval.dtype, np.floating) for atom in eqn.invars)


def _enter(rewriter: Rewriter, closed: Any, *operands: Any, keep_line: bool = False) -> list[Any]:
    """A jaxpr's equations, bound here. With `keep_line` they take the caller's source line."""
    jaxpr, constants = open_jaxpr(closed)
    caller = source_info_util.current()
    keep_line = keep_line or marks.call(caller) is not None  # the loops of a library function are its own too

    def visit(eqn: JaxprEqn, *values: Any) -> Any:
        with at(caller if keep_line else marks.inside(caller, eqn.source_info)):
            result = _rule(rewriter, eqn, *values)
            result = Kept(rewriter.keep(eqn, *values)) if result is NotImplemented else result
        result = result.result if isinstance(result, Kept) else result
        rewriter.trace_roles(eqn, values, result)
        return result

    constants = [x if is_random_key(x) or isinstance(x, jax.core.Tracer) else np.array(x) for x in constants]
    results = evaluate(jaxpr, visit, [*constants, *operands])
    for x in itertools.filterfalse(rewriter.is_encrypted, results):
        rewriter.mark_clear(x)
    return results


def _expand(rewriter: Rewriter, eqn: JaxprEqn, function: Callable[..., Any], operands: Any) -> Any:
    params = {} if eqn.primitive.name in ("opaque", "jit") else eqn.params
    closed = jax.make_jaxpr(functools.partial(function, **params))(*(var.aval for var in eqn.invars))
    results = _enter(rewriter, closed, *operands, keep_line=True)
    if [x.shape for x in results] != [var.aval.shape for var in eqn.outvars]:
        raise InputError(
            f"the rule for {eqn.primitive.name} gives shapes {[x.shape for x in results]}, and the primitive "
            f"{[var.aval.shape for var in eqn.outvars]}. Make them agree."
        )
    results = [lax.convert_element_type(x, v.aval.dtype) for x, v in zip(results, eqn.outvars, strict=True)]
    return results if eqn.primitive.multiple_results else results[0]


def _call(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    """Only JAX's own functions are known by name. A user's `solve` may do anything."""
    closed, own = callee(eqn), str(eqn.params.get("name", ""))
    file_name = getattr(open_jaxpr(closed)[0].debug_info, "func_filename", None) or ""
    rolls = own in ("_roll_static", "_roll_dynamic") and array_function_name(file_name, "roll")
    if rolls and (shifts := _shifts(rewriter, closed, operands)):
        return [roll_p.bind(rewriter.operand(operands[0]), shifts=shifts)]
    name = array_function_name(file_name, own.lstrip("_"))
    if name == "polyval" and _is_open_polyval(rewriter, eqn, operands):
        return _expand(rewriter, eqn, expansions.polyval, operands)
    if name == "corrcoef" and (result := _correlation(rewriter, closed, operands)):
        return result
    # JAX traces a library function once, so its equations remember whichever line called it first.
    source = source_info_util.current()
    with at(marks.in_call(source, name) if name else source):
        if name and (spelling := respelling(rewriter, eqn, operands)):
            return _expand(rewriter, eqn, spelling, operands)
        return _enter(rewriter, closed, *operands, keep_line=not file_name or is_library(file_name))


def _correlation(rewriter: Rewriter, closed: Any, operands: Any) -> list[Any] | None:
    """`jnp.corrcoef` ends in a clip that only undoes rounding, and has the diagonal on its kink: it is a range."""
    jaxpr, constants = open_jaxpr(closed)
    last = jaxpr.eqns[-1] if jaxpr.eqns else None
    if last is None or last.params.get("name") != "clip" or last.outvars != jaxpr.outvars or constants:
        return None
    if len(last.outvars) != 1 or not any(map(rewriter.is_encrypted, operands)):
        return None
    unclipped = jaxpr.replace(eqns=jaxpr.eqns[:-1], outvars=last.invars[:1])
    (result,) = _enter(rewriter, unclipped, *operands, keep_line=True)
    return [hints.within_p.bind(result, np.float64(-1), np.float64(1), kind=hints.ASSUMED, steep=0.0)]


def _is_open_polyval(rewriter: Rewriter, eqn: JaxprEqn, operands: Any) -> bool:
    """Whether the call is `jnp.polyval` on an encrypted point, with coefficients that only come at run time.

    Its derivatives and batched forms carry the same name, so it is tried on random numbers.
    """
    if eqn.primitive.name != "jit" or len(operands) != 2 or len(eqn.outvars) != 1:
        return False
    p, x = operands
    shaped = p.ndim == 1 and p.size > 3 and x.size and x.shape == eqn.outvars[0].aval.shape
    if not shaped or rewriter.constant(p) is not None or not rewriter.is_encrypted(x):
        return False
    random = np.random.default_rng(0)
    p, x = (random.uniform(0.5, 1, var.aval.shape).astype(var.aval.dtype) for var in eqn.invars)
    return bool(p.all()) and np.allclose(compute(eqn, p, x)[0], np.polyval(p, x), rtol=1e-5)


def _shifts(rewriter: Rewriter, closed: Any, operands: Any) -> tuple[int, ...] | None:
    """The shift along each axis, if the call does nothing but roll its first operand."""
    jaxpr, constants = open_jaxpr(closed)
    amounts = [rewriter.constant(x) for x in operands[1:]]
    labels = np.arange(operands[0].size).reshape(operands[0].shape)
    if not labels.ndim or not labels.size or any(x is None for x in amounts):
        return None

    def visit(eqn: JaxprEqn, *values: Any) -> Any:
        if eqn.primitive.name == "jit":
            return evaluate(open_jaxpr(eqn.params["jaxpr"])[0], visit, values)
        return compute(eqn, *values)

    landed, *others = evaluate(jaxpr, visit, [*constants, labels, *amounts])
    if others or landed.shape != labels.shape:
        return None
    shifts = tuple(map(int, np.unravel_index(landed.argmin(), labels.shape)))
    return shifts if np.array_equal(landed, np.roll(labels, shifts, tuple(range(labels.ndim)))) else None


def _scan(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    if (rolled := rolling.roll(rewriter, eqn, operands, functools.partial(_enter, rewriter))) is not None:
        return rolled
    fixed, carried = scan_counts(eqn)
    carry, stacked = operands[fixed : fixed + carried], operands[fixed + carried :]
    turns = range(eqn.params["length"])
    if len(turns) > _MAX_CLEAR_TURNS and _is_clear(rewriter, eqn, operands):
        return fold_equation(rewriter, eqn, *operands)
    if len(turns) > _MAX_TURNS:
        return NotImplemented

    def item(x: Any, i: int) -> Any:
        if (known := rewriter.constant(x)) is not None:
            return np.asarray(known[i])
        result = lax.index_in_dim(x, i, keepdims=False)
        if rewriter.is_encrypted(x):
            rewriter.mark_encrypted(result)
        return result

    outputs = {}
    for i in reversed(turns) if eqn.params["reverse"] else turns:
        items = (item(x, i) for x in stacked)
        results = _enter(rewriter, eqn.params["jaxpr"], *operands[:fixed], *carry, *items)
        carry, outputs[i] = tuple(results[:carried]), results[carried:]

    def gather(column: int, aval: Any) -> Any:
        parts = [lax.expand_dims(rewriter.operand(outputs[i][column]), (0,)) for i in turns]
        rows = lax.concatenate(parts, 0) if parts else np.zeros(aval.shape, aval.dtype)
        if not any(rewriter.is_encrypted(outputs[i][column]) for i in turns):
            rewriter.mark_clear(rows)
        return rows

    return [*carry, *(gather(k, var.aval) for k, var in enumerate(eqn.outvars[carried:]))]


def _while(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    tests = eqn.params["cond_nconsts"]
    fixed = tests + eqn.params["body_nconsts"]
    carry = list(operands[fixed:])
    for _ in range(_MAX_TURNS):
        again = rewriter.constant(_enter(rewriter, eqn.params["cond_jaxpr"], *operands[:tests], *carry)[0])
        if again is None or again.ndim:
            return Kept(rewriter.keep(eqn, *operands[:fixed], *carry))
        if not again:
            return carry
        carry = _enter(rewriter, eqn.params["body_jaxpr"], *operands[tests:fixed], *carry)
    raise UnsupportedError(
        f"the loop at {where(eqn.source_info)} has not ended after {_MAX_TURNS} turns. A `while` is unrolled: "
        "use lax.scan, or lax.fori_loop with a fixed count."
    )


def _cond(rewriter: Rewriter, eqn: JaxprEqn, index: Any, *operands: Any) -> list[Any]:
    branches = eqn.params["branches"]
    if (known := rewriter.constant(index)) is not None:
        return _enter(rewriter, branches[int(np.clip(known, 0, len(branches) - 1))], *operands)
    cases = zip(*(_enter(rewriter, branch, *operands) for branch in branches), strict=True)
    return [lax.select_n(index, *map(rewriter.operand, values)) for values in cases]


def _linear_solve(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    own = operands[start : start + lengths.solve]
    return _enter(rewriter, eqn.params["jaxprs"].solve, *own, *operands[sum(lengths) :], keep_line=True)


def _triangular_solve(rewriter: Rewriter, eqn: JaxprEqn, a: Any, b: Any) -> Any:
    if rewriter.is_encrypted(a) or not rewriter.is_encrypted(b):
        return NotImplemented
    return _expand(rewriter, eqn, expansions.triangular_solve, (a, b))


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(CALLS, _call),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "triangular_solve": _triangular_solve,
    "one_minus_square": lambda rewriter, eqn, x: _expand(rewriter, eqn, lambda x, **_: 1 - x * x, (x,)),
    "device_put": lambda rewriter, eqn, *operands: list(operands),
}
LOOKED_THROUGH = tuple(_RULES)  # for the manual's page of operations
