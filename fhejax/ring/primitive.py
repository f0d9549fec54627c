"""Turns a shape rule and a reference function into a JAX primitive that batches and lowers everywhere."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from fhejax._jax import array_type, lower_as, varying_axes, x64
from fhejax.errors import InputError
from fhejax.ring import dispatch, registry
from fhejax.ring.basis import Basis

Shape = tuple[int, ...]
ShapeRule = Callable[..., Any]

OPERATIONS: dict[str, "Operation"] = {}


class Operation(Primitive):
    """A primitive whose operands are `[*batch, *core]`, with batch axes that broadcast as in NumPy.

    `ranks` gives each operand's core rank, the last entry serving any further operands. `rule` takes the
    operands' core types and the parameters, checks them, and returns the result's core type.
    Call the operation to bind it in 64-bit mode with the selected back end.
    """

    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        rule: ShapeRule,
        reference: Callable[..., Any],
        multiple_results: bool = False,
    ) -> None:
        super().__init__(name)
        self.ranks, self.rule, self.reference = tuple(ranks), rule, reference
        self.multiple_results = multiple_results
        self.__doc__ = reference.__doc__
        self._jitted = functools.lru_cache(maxsize=None)(self._jit)
        self._tasks = functools.lru_cache(maxsize=None)(self._task)
        self.def_impl(self._run)
        self.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[self] = self._batch
        for platform in (None, "cpu", "cuda"):
            mlir.register_lowering(self, functools.partial(self._lower, platform), platform=platform)
        OPERATIONS[name] = self

    @x64
    def __call__(self, *operands: Any, **params: Any) -> Any:
        return self._call(operands, {**params, "backend": registry.selected_backend()})

    def core_rank(self, index: int) -> int:
        """How many trailing axes of this operand are its core."""
        return self.ranks[min(index, len(self.ranks) - 1)]

    def batch_ranks(self, operands: Sequence[Any]) -> list[int]:
        """How many leading axes of each operand are batch axes."""
        return [x.ndim - self.core_rank(i) for i, x in enumerate(operands)]

    def scratch(
        self, platform: str | None, types: Sequence[ShapedArray], *, backend: str | None, **params: Any
    ) -> int | None:
        """The bytes of working memory for operands of these types, if the implementation tells."""
        first = next(iter(registry.implementations(self.name, backend, platform)), None)
        return getattr(first, "scratch", lambda *types, **params: None)(*types, **params)

    def varying(self, operands: frozenset[str], **params: Any) -> frozenset[str]:
        """The axes of a `jax.shard_map` along which the result may differ, given those of the operands."""
        return operands

    def _call(self, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        if (mesh := dispatch.mesh_for(operands)) is not None:
            self._abstract_eval(*map(jax.typeof, operands), **params)  # so that errors show whole shapes
            ranks = self.batch_ranks(operands)
            mapped = (rank == max(ranks) > 0 and len(x) > 1 for x, rank in zip(operands, ranks, strict=True))
            results = mesh.run(self._tasks(tuple(mapped), **params), operands)
            return results if self.multiple_results else results[0]
        if any(isinstance(x, Tracer) for x in operands):
            return self.bind(*operands, **params)
        return self._jitted(**params)(*operands)  # as bind would, in half the time

    def _task(self, mapped: tuple[bool, ...], **params: Any) -> dispatch.Task:
        def function(*operands: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(self.bind(*operands, **params))

        # Keys and tables of diagonals are the operands with four core axes.
        lasting = tuple(self.core_rank(i) == 4 for i in range(len(mapped)))
        return dispatch.Task(lambda platform: function, mapped, lasting)

    def _jit(self, **params: Any) -> Callable[..., Any]:
        def run(*operands: jax.Array) -> Any:
            return self.bind(*operands, **params)

        run.__name__ = self.name
        return jax.jit(run, inline=True)

    @x64
    def _run(self, *operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):  # binding again without jit would recurse
            return self._call(operands, params)

    @x64
    def _abstract_eval(self, *operands: ShapedArray, backend: str | None, **params: Any) -> Any:
        splits = list(zip(operands, self.batch_ranks(operands), strict=True))
        try:
            if any(rank < 0 for _, rank in splits):
                raise InputError(f"its operands need at least {self.ranks} axes")
            try:
                batch = np.broadcast_shapes(*(x.shape[:rank] for x, rank in splits))
            except ValueError:
                raise InputError("their batch axes do not broadcast") from None
            cores = self.rule(*(ShapedArray(x.shape[rank:], x.dtype) for x, rank in splits), **params)
        except InputError as error:
            given = ", ".join(x.str_short() for x in operands)
            raise InputError(f"{self.name} cannot take ({given}): {error}.") from None
        varying = self.varying(varying_axes(operands), **params)
        if self.multiple_results:
            return [array_type(batch + core.shape, core.dtype, varying) for core in cores]
        return array_type(batch + cores.shape, cores.dtype, varying)

    @x64
    def _batch(self, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
        # An unmapped operand stays as it is, so that a whole batch reads one copy of a key.
        ranks = [r - (axis is not None) for r, axis in zip(self.batch_ranks(operands), axes, strict=True)]
        aligned = [
            x if axis is None else jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, 1 + max(ranks) - rank))
            for x, axis, rank in zip(operands, axes, ranks, strict=True)
        ]
        result = self._call(aligned, params)
        return result, [0] * len(result) if self.multiple_results else 0

    def _lower(self, platform: str | None, ctx: Any, *values: Any, backend: str | None, **params: Any) -> Any:
        def implementation(*operands: jax.Array) -> Any:
            # The user's strictness settings are for their code; ours broadcasts batch axes on purpose.
            with registry.backend(backend), jax.numpy_rank_promotion("allow"):
                for candidate in registry.implementations(self.name, backend, platform):
                    if (result := candidate(*operands, **params)) is not NotImplemented:
                        return result
                return self.reference(*operands, **params)

        return lower_as(implementation, self.multiple_results, ctx, *values)


def operation(
    name: str, ranks: Sequence[int], rule: ShapeRule, *, multiple_results: bool = False
) -> Callable[[Callable[..., Any]], Operation]:
    """Decorator: the function becomes the reference implementation of a new `Operation`."""
    return lambda reference: Operation(name, ranks, rule, reference, multiple_results)


def residues(*shape: int) -> ShapedArray:
    """The type of an array of residues."""
    return ShapedArray(shape, np.dtype(np.uint64))


def expect(x: ShapedArray, shape: Shape, dtype: type = np.uint64) -> None:
    """For shape rules: refuse an operand of any other core type."""
    if x.dtype == np.uint32 and dtype is np.uint64:
        raise InputError(
            "residues were cut to 32 bits, as JAX does to NumPy arrays outside 64-bit mode. "
            "Move them under `with jax.enable_x64(True):`"
        )
    if x.shape != shape or x.dtype != dtype:
        raise InputError(f"it needs {np.dtype(dtype)}[..., {', '.join(map(str, shape))}]")


def expect_polynomial(x: ShapedArray, basis: Basis) -> ShapedArray:
    """For shape rules: `x` is [limbs, U], for U a power of two up to the ring degree."""
    width = x.shape[-1]
    expect(x, (*x.shape[:-2], len(basis), width if width and basis.n % width == 0 else basis.n))
    return x
