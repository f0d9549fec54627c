"""The values that a program has both before and after its functions are fitted, and how far they differ."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fhejax._jax import Jaxpr, JaxprEqn, Var, is_traced, open_jaxpr, x64
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.fitting.views import Value
from fhejax.compiler.ir import loops
from fhejax.compiler.ir.concrete import compute, in_double, widened
from fhejax.compiler.ir.evaluate import Visit, as_list, evaluate, read
from fhejax.compiler.ir.primitives import argument_p, material_p
from fhejax.compiler.raising.softmax import Softmax


class Correspondence:
    """Filled while the pass "approximate" traces. It only keeps what the pass has made anyway.

    A fitted softmax may subtract another shift than the `exact` program does, or one where that has none.
    """

    def __init__(self, exact: Compilation, softmaxes: Collection[Softmax]) -> None:
        self.exact = exact
        self._shifts = {op.start.outvars[0] for op in softmaxes if op.has_shift}
        self._unlike = {var for op in softmaxes for var in op.scaled}
        self._constants: dict[Var, Any] = {}
        self._traced: dict[Var, Any] = {}

    def note(self, var: Var, value: Value) -> None:
        """Record the new value of an old variable, if it has got one."""
        if (v := value.tracked) is None or var in self._unlike:
            return
        if var in self._shifts and v.known is not None:
            self._constants[var] = v.known
        elif is_traced(v.x) and (v.is_encrypted or var in self._shifts):
            self._traced[var] = v.x

    def results(self) -> list[Any]:
        """Further results for the trace to return."""
        return list(self._traced.values())

    def detach(self, jaxpr: Jaxpr, materials: Mapping[str, Any]) -> Jaxpr:
        """The traced program without those results."""
        count = len(self.exact.jaxpr.outvars)
        self.fitted, self._materials = jaxpr.replace(outvars=jaxpr.outvars[:count]), materials
        self._counterparts = dict(zip(self._traced, jaxpr.outvars[count:], strict=True))
        self._traced = {}
        return self.fitted

    @x64
    def errors(self, arguments: Sequence[np.ndarray]) -> tuple[dict[Var, list[float]], list[Any]]:
        """By variable of `fitted`, each turn's worst error as a share of the largest entry. Then the exact results."""
        fitted: dict[Var, list[Any]] = {var: [] for var in self._counterparts.values()}
        errors: dict[Var, list[float]] = collections.defaultdict(list)

        def keep(var: Var, value: Any) -> Any:
            fitted.get(var, []).append(value)
            return value

        def compare(var: Var, value: Any) -> Any:
            if var in self._constants:
                return self._constants[var]
            if not (turns := fitted.get(self._counterparts.get(var))):
                return value
            counterpart = turns[min(len(errors[var]), len(turns) - 1)]
            value = counterpart if var in self._shifts else value
            errors[var].append(share(np.abs(counterpart - np.asarray(value, counterpart.dtype)), value))
            return value

        with np.errstate(all="ignore"):
            run_in_double(self.fitted, self._materials, arguments, keep)
            results = run_in_double(self.exact.jaxpr, self.exact.materials, arguments, compare)
        return {self._counterparts[var]: found for var, found in errors.items()}, results


def share(errors: Any, values: Any) -> float:
    """The worst error over the largest value, or over 1 if all are zero. What is not finite counts as infinite."""
    found = np.max(errors, initial=0) / (np.max(np.abs(values), initial=0) or 1)
    return float(found) if np.isfinite(found) else np.inf


def watching(
    materials: Mapping[str, Any],
    arguments: Sequence[Any],
    value: Visit,
    watch: Callable[[Var, Any], Any],
    typed: Callable[[np.dtype], np.dtype] = np.dtype,
) -> Visit:
    """A visit that supplies an array program's sources, and replaces each `value` by what `watch` gives for it."""

    def visit(eqn: JaxprEqn, *operands: Any) -> Any:
        if eqn.primitive is material_p:
            result = materials[eqn.params["name"]]
        elif eqn.primitive is argument_p:
            result = np.asarray(arguments[eqn.params["index"]], typed(eqn.params["dtype"]))
        else:
            result = value(eqn, *operands)
        results = [watch(var, x) for var, x in zip(eqn.outvars, as_list(eqn, result), strict=True)]
        return results if eqn.primitive.multiple_results else results[0]

    return visit


def run_in_double(
    jaxpr: Jaxpr, materials: Mapping[str, Any], arguments: Sequence[Any], watch: Callable[[Var, Any], Any]
) -> list[Any]:
    """The results of an array program in double precision. Each value is replaced by what `watch` gives for it."""

    def wide(x: Any) -> Any:
        return np.asarray(x, widened(x.dtype)) if isinstance(x.dtype, np.dtype) else x

    def value(eqn: JaxprEqn, *operands: Any) -> Any:
        if eqn.primitive in loops.MARKERS:
            return operands[0]
        if eqn.primitive.name == "jit":
            inner, constants = open_jaxpr(eqn.params["jaxpr"])
            return evaluate(inner, value, [*constants, *operands])
        if any(hasattr(getattr(p, "jaxpr", p), "eqns") for p in eqn.params.values()):
            given = zip(operands, eqn.invars, strict=True)  # its body is typed as it was traced
            return compute(eqn, *(x.astype(atom.aval.dtype) for x, atom in given))
        return compute(in_double(eqn), *map(wide, operands))

    values: dict[Var, Any] = {}
    loops.run_repeating(
        jaxpr.eqns, watching(materials, arguments, value, watch, widened), values, jaxpr.outvars
    )
    return [read(values, atom) for atom in jaxpr.outvars]
