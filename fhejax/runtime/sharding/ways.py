"""What the ways to split one item's work share: on each device, they run a jaxpr by a table of rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn, open_jaxpr, scan_counts
from fhejax.compiler.ir.evaluate import evaluate, rebind
from fhejax.ring import registry
from fhejax.ring.primitive import Operation

# deal(position, *arrays) is the share of the device at that position. It must be hashable, give one shape at
# every position, and work both on NumPy arrays and on tracers, when the position is traced too.
Deal = Callable[..., Any]
Part = tuple[Deal | None, tuple[int, ...]]  # a deal, or None for a whole copy, and the operands that it takes


@dataclasses.dataclass(frozen=True)
class Held:
    """Stands for a key or a weight. A device gets only the parts of it that are asked for, ahead of the call."""

    index: int
    shape: tuple[int, ...]
    dtype: Any
    fetch: Callable[[Part], Any]


@dataclasses.dataclass(frozen=True)
class Take:
    """The deal that gives position d the entries `table[d]` along `axis`, with zeros for -1."""

    table: tuple[tuple[int, ...], ...]
    axis: int

    def __call__(self, position: Any, x: Any) -> Any:
        xp: Any = np if isinstance(x, np.ndarray) and isinstance(position, int) else jnp
        rows = xp.asarray(self.table, np.int32)[position]
        taken = xp.take(x, rows, self.axis, mode="clip")
        return xp.where((rows >= 0).reshape(-1, *[1] * (-self.axis - 1)), taken, x.dtype.type(0))


class Way:
    """Splits the operations that it has a method for, by their names, along the mesh axis `axis`.

    A method takes the operands and the parameters, and may return NotImplemented. Every device computes all else.
    """

    def __init__(self, axis: Any) -> None:
        self.axis = axis

    @property
    def devices(self) -> int:
        """How many devices share the work."""
        return lax.axis_size(self.axis)

    def call(self, function: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
        """`function` on this device, with whole results."""
        if self.axis is None:
            return function(*map(self.whole, operands))
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        return self._whole_results(jax.make_jaxpr(function)(*types), *operands)

    def whole(self, x: Any) -> Any:
        """All of a value, as an array."""
        return x.fetch((None, (x.index,))) if isinstance(x, Held) else x

    def share(self, deal: Deal, *values: Any) -> Any:
        """This device's share of some values."""
        if all(isinstance(x, Held) for x in values):
            return values[0].fetch((deal, tuple(x.index for x in values)))
        return deal(lax.axis_index(self.axis), *map(self.whole, values))

    def _enter(self, closed: Any, *operands: Any) -> list[Any]:
        jaxpr, constants = open_jaxpr(closed)
        return evaluate(jaxpr, self._visit, [*constants, *operands])

    def _whole_results(self, closed: Any, *operands: Any) -> list[Any]:
        return list(map(self.whole, self._enter(closed, *operands)))

    def _visit(self, eqn: JaxprEqn, *operands: Any) -> Any:
        name, params = eqn.primitive.name, dict(eqn.params)
        result: Any = NotImplemented
        if isinstance(eqn.primitive, Operation):
            with registry.backend(params.pop("backend")):
                result = self.rule(eqn.primitive)(*operands, **params)
        elif name == "jit":
            result = self._enter(params["jaxpr"], *operands)
        elif name == "scan":
            result = self._scan(eqn, operands)
        return rebind(eqn, *map(self.whole, operands)) if result is NotImplemented else result

    def rule(self, operation: Operation) -> Callable[..., Any]:
        """The method that splits an operation."""
        return getattr(self, operation.name, lambda *operands, **params: NotImplemented)

    def _scan(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        """A loop whose keys and weights stay in parts. What it carries is whole at each turn."""
        fixed, carries = scan_counts(eqn)
        body = functools.partial(self._whole_results, eqn.params["jaxpr"], *operands[:fixed])

        def turn(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            results = body(*carry, *items)
            return results[:carries], results[carries:]

        rest = list(map(self.whole, operands[fixed:]))
        options = {name: eqn.params[name] for name in ("length", "reverse")}
        return jax.tree.leaves(lax.scan(turn, rest[:carries], rest[carries:], **options))
