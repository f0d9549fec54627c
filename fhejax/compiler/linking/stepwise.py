"""Running a linked program one operation at a time, and one item of a batch at a time."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from fhejax._jax import JaxprEqn, Var
from fhejax.ckks.needs import KeyName
from fhejax.compiler.ir import loops
from fhejax.compiler.ir.evaluate import Visit, as_list, variables
from fhejax.compiler.ir.keys import key_name
from fhejax.compiler.ir.primitives import key_p
from fhejax.compiler.linking import pieces
from fhejax.compiler.linking.groups import grouped
from fhejax.compiler.linking.link import Link
from fhejax.compiler.linking.merging import merged
from fhejax.compiler.linking.watching import is_watched

ITEMWISE = ("cpu",)  # where a launch costs nothing beside an operation
_MOST_IN_ONE = 96  # operations that are not pointwise: enough for one bootstrap


def is_long(link: Link) -> bool:
    """Whether it has too many operations to compile whole, or weights that XLA might all encode at the start."""
    return link.operations > _MOST_IN_ONE or bool(link.deferred)


def is_stepwise(link: Link, platform: str) -> bool:
    """Whether to run piece by piece. A long program repeats few pieces, which compile sooner than the whole."""
    return platform in ITEMWISE or is_long(link) or is_watched() or link.budget is not None


class Steps:
    """A link's equations, each compiled for keys of these types. With `join`, neighbours share a piece."""

    def __init__(
        self,
        link: Link,
        key_types: Mapping[KeyName, ShapedArray],
        backend: Callable[[JaxprEqn], str | None],
        device: Any,
        join: bool,
    ) -> None:
        given = {id(e.outvars[0]): key_types.get(key_name(e)) for e in link.eqns if e.primitive is key_p}

        def job(eqn: Any) -> pieces.Job | None:
            types = [given.get(id(x), x.aval) for x in eqn.invars]
            is_composed = any(x is None for x in types)  # such a rotation's key has no type
            return None if is_composed or not pieces.is_piece(eqn) else (eqn, types, backend(eqn))

        def name(eqn: Any) -> Hashable:
            return (own := job(eqn)) and pieces.name_on(own, device)

        eqns, self._results = link.eqns, link.compilation.jaxpr.outvars
        if join:
            eqns = merged(grouped(eqns, self._results, backend), self._results, name, backend)
        self._pieces = pieces.compile_ahead(filter(None, map(job, eqns)), device)
        self.eqns, self._device = eqns, device
        # A CPU takes the memory of a result when its step is queued, and would queue many encodings.
        self._waits = bool(link.deferred) and device.platform in ITEMWISE

    def __call__(self, eqn: JaxprEqn, *operands: Any, backend: str | None) -> Any:
        if (piece := self._pieces.get(id(eqn))) is not None:
            return jax.block_until_ready(piece(*operands)) if self._waits else piece(*operands)
        return pieces.step(eqn, *operands, backend=backend, device=self._device)

    def run(self, visit: Visit, values: dict[Var, Any]) -> None:
        """As `loops.run_repeating`, but pieces outside loops skip `visit`, which takes as long as their launch."""
        for part, piece, dead in self._tape:
            if piece is None:
                loops.run_repeating([part], visit, values, part.invars)
            else:
                result = piece(*[values[var] for var in part.invars])
                values.update(zip(part.outvars, as_list(part, result), strict=True))
                del result
            for var in dead:
                del values[var]

    @functools.cached_property
    def _tape(self) -> list[tuple[Any, Any, list[Var]]]:
        """Each step, its piece if that can be called directly, and the values that nothing reads after it."""
        tape, needed = [], set(variables(self._results))
        for part in reversed(loops.nest(self.eqns)):
            read = variables(part.invars)
            direct = len(read) == len(part.invars) and not self._waits
            tape.append((part, self._pieces.get(id(part)) if direct else None, list(set(read) - needed)))
            needed.update(read)
        return tape[::-1]


def item_by_item(
    link: Link, item: Callable[..., list[Any]], operands: Sequence[Any], mapped: Sequence[bool], device: Any
) -> list[Any]:
    """`item` over the leading axis of the mapped operands."""
    if not any(mapped):
        return item(*operands)
    size, on_host = len(operands[list(mapped).index(True)]), device.platform in ITEMWISE
    # On the host NumPy slices and fills with nothing to compile.
    batched = [np.asarray(x) if m and on_host else x for x, m in zip(operands, mapped, strict=True)]
    empty = np.empty if on_host else functools.partial(jnp.empty, device=device)
    results: list[Any] = [empty((size, *x.aval.shape), x.aval.dtype) for x in link.compilation.jaxpr.outvars]
    for i in range(size):
        values = item(
            *(jax.device_put(x[i], device) if m else x for x, m in zip(batched, mapped, strict=True))
        )
        for k, value in enumerate(values):
            if on_host:
                results[k][i] = value
            else:
                results[k] = _with_row(results[k], value, i)
    return jax.device_put(results, device)


@functools.partial(jax.jit, donate_argnums=0)
def _with_row(rows: Any, row: Any, index: Any) -> Any:
    return rows.at[index].set(row)
