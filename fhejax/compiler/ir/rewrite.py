"""Rewriting a compilation by a table of rules, with JAX retracing what they bind."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive

from fhejax._jax import Jaxpr, JaxprEqn, Var, ambient_mesh, eagerly, is_random_key, is_traced, open_jaxpr, x64
from fhejax.compiler.compilation import Compilation, Report, compilation_of, frozen
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.evaluate import as_list, evaluate, rebind, variables
from fhejax.compiler.ir.primitives import (
    material_p,
)
from fhejax.compiler.ir.roles import gives_encrypted
from fhejax.errors import InputError

Rule = Callable[..., Any]


@dataclasses.dataclass
class Kept:
    """For a rule that bound its equation unchanged: the report counts it as matched, not as transformed."""

    result: Any


class Made(NamedTuple):
    """How a value of the new program was made."""

    primitive: Primitive
    operands: tuple[Any, ...]
    params: dict[str, Any]


class Rewriter:
    """What a rule may ask and record while a compilation is retraced."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.workspace = dict(compilation.workspace)
        self.materials = dict(compilation.materials)
        self.decisions: list[str] = []
        self._serial: collections.Counter[str] = collections.Counter()
        # By id, each with the value itself, which keeps the id from being reused.
        self._constants: dict[int, tuple[Any, Any]] = {}
        self._keys: dict[int, tuple[Any, Any]] = {}
        self._encrypted: dict[int, Any] = {}
        self._clear: dict[int, Any] = {}
        self._named: dict[int, tuple[Any, str]] = {}
        self._made: dict[int, tuple[Any, Made]] = {}

    def constant(self, x: Any) -> np.ndarray | None:
        """The value of x if it is known now, as that of a literal or a material is."""
        if isinstance(x, np.ndarray | np.generic) or (isinstance(x, jax.Array) and not is_traced(x)):
            return np.asarray(x)
        known = self._constants.get(id(x))
        return None if known is None else np.asarray(known[1])

    def known_value(self, x: Any) -> Any:
        """As `constant`, and also for a random key that `key_value` gave."""
        return self._keys.get(id(x), (x, None))[1] if is_random_key(x) else self.constant(x)

    def key_value(self, known: Any) -> Any:
        """The value of a random key that is known now. A material holds its words."""
        with eagerly():
            words = np.asarray(jax.random.key_data(known))
        value = jax.random.wrap_key_data(self.material("key", words), impl=jax.random.key_impl(known))
        self._keys[id(value)] = value, known
        return value

    def is_encrypted(self, x: Any) -> bool:
        """Whether x is an encrypted array, or slots that stand for a ciphertext."""
        return id(x) in self._encrypted

    def mark_encrypted(self, x: Any) -> None:
        """Record that x is encrypted, whatever it was made from."""
        self._encrypted[id(x)] = x

    def mark_clear(self, x: Any) -> None:
        """Record that x is clear, though the call that gives it has encrypted operands."""
        self._clear[id(x)] = x

    def material(self, name: str, array: Any) -> Any:
        """Store `array` under `name`, numbered if that is taken, and return the value that reads it."""
        if is_traced(array):
            raise InputError(f"the material {name!r} is a traced value. Compute it with NumPy.")
        earlier = self.materials[self._named[id(array)][1]] if id(array) in self._named else None
        # A rule may fill one buffer again and again, so the same object need not hold the same numbers.
        if earlier is None or not (earlier is array or np.array_equal(earlier, array)):
            stem = unique = re.sub(r"\W", "_", name)
            while unique in self.materials or unique in self._read_names:
                self._serial[stem] += 1
                unique = f"{stem}_{self._serial[stem]}"
            self.materials[unique] = frozen(name, array)
            self._named[id(array)] = array, unique
        return self._read_material(self._named[id(array)][1])

    def note(self, decision: str) -> None:
        """Add a line to the pass's report."""
        self.decisions.append(decision)

    def users(self, var: Var) -> list[JaxprEqn | None]:
        """The equations that read `var` in the program being rewritten, once a read; None for a result."""
        return self._users[var]

    def keep(self, eqn: JaxprEqn, *operands: Any, **changes: Any) -> Any:
        """The equation as it is, on these operands, with some of its parameters changed."""
        if eqn.primitive is material_p:
            return self._read_material(eqn.params["name"], eqn)
        operands = tuple(map(self.operand, operands))
        result = rebind(eqn, *operands, **changes)
        self._made[id(result)] = result, Made(eqn.primitive, operands, {**eqn.params, **changes})
        return result

    def bind(self, primitive: Primitive, *operands: Any, **params: Any) -> Any:
        """A new equation, which `made` will know."""
        result = primitive.bind(*operands, **params)
        self._made[id(result)] = result, Made(primitive, operands, params)
        return result

    def made(self, x: Any, *primitives: Primitive) -> Made | None:
        """How `keep` or `bind` made x, if it was with one of these primitives."""
        found = self._made.get(id(x))
        return found[1] if found and found[1].primitive in primitives else None

    def operand(self, x: Any) -> Any:
        """x, made a material if it is a concrete array."""
        return self.material("constant", x) if np.ndim(x) and not is_traced(x) else x

    def trace_roles(self, eqn: JaxprEqn, operands: Any, result: Any) -> None:
        """Record whether an equation's results are encrypted."""
        if eqn.primitive in slots.DIALECT:
            encrypted = eqn.primitive is not slots.export_p
        else:
            encrypted = gives_encrypted(eqn, self.compilation.inputs, any(map(self.is_encrypted, operands)))
        if encrypted:
            traced = filter(is_traced, as_list(eqn, result))  # not a pass's own forms, which are large
            fresh = (x for x in traced if id(x) not in self._clear and self.known_value(x) is None)
            self._encrypted.update((id(x), x) for x in fresh)

    def _read_material(self, name: str, eqn: JaxprEqn | None = None) -> Any:
        array = self.materials.get(name)
        value = rebind(eqn) if eqn else material_p.bind(name=name, shape=array.shape, dtype=array.dtype)  # type: ignore[union-attr]
        if array is not None:
            self._constants[id(value)] = value, array
        return value

    @functools.cached_property
    def _read_names(self) -> set[str]:
        """A material that is not bound yet keeps its name too."""
        eqns = self.compilation.jaxpr.eqns if self.compilation.jaxpr is not None else ()
        return {eqn.params["name"] for eqn in eqns if eqn.primitive is material_p}

    @functools.cached_property
    def _users(self) -> dict[Var, list[JaxprEqn | None]]:
        users: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for eqn in [*self.compilation.jaxpr.eqns, None]:
            for var in variables(eqn.invars if eqn else self.compilation.jaxpr.outvars):
                users[var].append(eqn)
        return users


def rewrite(
    compilation: Compilation,
    rules: Mapping[Any, Rule],
    *,
    default: Rule | None = None,
    finish: Callable[[Rewriter, list[Any]], list[Any]] | None = None,
) -> Compilation:
    """`compiler.rewrite` for the built-in passes, whose rules are keyed by a primitive or by its own name."""
    compilation = compilation_of(compilation, "rewrite")
    table = {getattr(key, "name", key): rule for key, rule in rules.items()}
    rewriter = Rewriter(compilation)
    counts: collections.Counter[str] = collections.Counter()

    def visit(eqn: JaxprEqn, *operands: Any) -> Any:
        rule = table.get(eqn.primitive.name, default)
        result = NotImplemented if rule is None else rule(rewriter, eqn, *operands)
        if result is None or (type(result) in (list, tuple) and not eqn.primitive.multiple_results):
            raise InputError(
                f"the rule for `{eqn.primitive.name}` returned {type(result).__name__}. Return the equation's "
                "result, or NotImplemented to keep it."
            )
        if result is NotImplemented:
            result = Kept(rewriter.keep(eqn, *operands))
        counts["transformed"] += not isinstance(result, Kept)
        counts["matched"] += not isinstance(result, Kept) or eqn.primitive.name in table
        result = result.result if isinstance(result, Kept) else result
        rewriter.trace_roles(eqn, operands, result)
        return result

    def program() -> list[Any]:
        results = evaluate(compilation.jaxpr, visit)
        return [rewriter.operand(x) for x in (finish(rewriter, results) if finish else results)]

    jaxpr = retrace(rewriter, program)
    report = Report("", counts["matched"], counts["transformed"], decisions=tuple(rewriter.decisions))
    used = {eqn.params["name"] for eqn in jaxpr.eqns if eqn.primitive is material_p}
    return rewriter.compilation.replace(
        jaxpr=jaxpr,
        materials={name: array for name, array in rewriter.materials.items() if name in used},
        workspace=rewriter.workspace,
        reports=(*compilation.reports, report),
    )


@x64
def retrace(rewriter: Rewriter, program: Callable[[], list[Any]]) -> Jaxpr:
    """The jaxpr of `program`, with the arrays that it closes over turned into the rewriter's materials."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), ambient_mesh(None):
        jaxpr, constants = open_jaxpr(jax.make_jaxpr(program)())
    if not constants:
        return jaxpr
    if is_traced(constants):
        raise InputError(
            "this function closes over a value that an outer jit, vmap or grad is tracing. Pass it as an argument."
        )

    def stored(x: Any) -> Any:
        """A copy, so that a later change to the user's weights cannot reach the program."""
        if not is_random_key(x):
            (copy := np.array(x)).flags.writeable = False  # or it would be copied again
            return rewriter.material("constant", copy)
        return jax.random.wrap_key_data(stored(key_data[id(x)]), impl=jax.random.key_impl(x))

    key_data = {id(x): jax.random.key_data(x) for x in constants if is_random_key(x)}
    return retrace(rewriter, lambda: evaluate(jaxpr, rebind, list(map(stored, constants))))
