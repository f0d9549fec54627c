"""A mesh with a use for each axis, and how a call reaches it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding

from fhejax._jax import ambient_mesh, eagerly, is_staging, is_traced, x64
from fhejax.compiler.linking import pieces
from fhejax.errors import InputError, UnsupportedError
from fhejax.ring import dispatch, registry
from fhejax.runtime.sharding import placement
from fhejax.runtime.sharding.limbs import Limbs
from fhejax.runtime.sharding.pacing import paced
from fhejax.runtime.sharding.plans import ShardedTask, make_plan
from fhejax.runtime.sharding.stacks import stacks_in_steps
from fhejax.runtime.sharding.steps import in_rounds
from fhejax.runtime.sharding.terms import Terms
from fhejax.runtime.sharding.ways import Way


def sharded(
    mesh: Mesh,
    *,
    batch: str | None = None,
    stacks: str | None = None,
    terms: str | None = None,
    limbs: str | None = None,
) -> AbstractContextManager[None]:
    """Within the block, programs and eager operations run on `mesh`.

    Its axes named "batch", "stacks", "terms" and "limbs" split the work in those ways. A keyword gives that use
    to an axis of another name, as in `batch="data"`. Along any other axis the work is repeated.
    """
    if not isinstance(mesh, Mesh):
        raise InputError(
            f"sharded takes a jax.sharding.Mesh, not {type(mesh).__name__}. "
            'Try jax.make_mesh((jax.device_count(),), ("batch",)).'
        )
    names, asked = mesh.axis_names, {"batch": batch, "stacks": stacks, "terms": terms, "limbs": limbs}
    named = [name for name in asked.values() if name is not None]
    if any(name not in names for name in named) or len(set(named)) < len(named):
        raise InputError(f"each way takes its own axis out of the mesh's {names}, and they got {named}.")
    axes = {way: name or way for way, name in asked.items() if name or (way in names and way not in named)}
    if not axes:
        raise InputError(
            f'none of the mesh\'s axes {names} is named "batch", "stacks", "terms" or "limbs". Say how to use '
            f"one, as in fhe.sharded(mesh, batch={(*names, 'data')[0]!r})."
        )
    if len(within := [way for way in axes if way != "batch"]) > 1:
        raise UnsupportedError(
            f"{' and '.join(within)} cannot be sharded together. Combine one of them with batch."
        )
    way = Terms if "terms" in axes else Limbs if "limbs" in axes else None
    batch_axes = (axes["batch"],) if "batch" in axes else ()
    return ambient_mesh(
        Sharded(mesh, batch_axes, way, axes.get("terms") or axes.get("limbs"), axes.get("stacks"))
    )


@dataclasses.dataclass(frozen=True)
class Sharded:
    """The leading batch axis is split along the mesh's axes `batch`, and each item along `axis` by `way`.

    Or else a program divides its stacks of ciphertexts along the axis `stacks`.
    """

    mesh: Any
    batch: tuple[str, ...]
    way: type[Way] | None = None
    axis: str | None = None
    stacks: str | None = None
    agreed: bool = False  # whether the processes have compared their operands already

    @functools.cached_property
    def automatic(self) -> Any:
        """The mesh with automatic axes, on which arrays can be padded, cut and indexed freely."""
        return self.mesh.update(axis_types=(AxisType.Auto,) * len(self.mesh.axis_names))

    @property
    def groups(self) -> int:
        """Into how many parts a batch is split."""
        return math.prod(self.mesh.shape[name] for name in self.batch)

    @x64
    def run(self, task: dispatch.Task, operands: Sequence[Any]) -> list[Any]:
        """The task's results. A batch that does not divide repeats its last item, and its results are gathered."""
        if self.stacks is not None and task.by_stacks is not None:
            task = task.by_stacks(self.stacks, self.mesh.shape[self.stacks])
        mapped = tuple(m and bool(self.batch) for m in task.mapped)
        size = operands[mapped.index(True)].shape[0] if any(mapped) else 0
        spec = jax.P(self.batch) if any(mapped) and not size % self.groups else jax.P()
        # Results stay on a mesh with explicit axes if the caller works on it.
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in operands)]
        explicit = self.mesh.explicit_axes and self.mesh.abstract_mesh in meshes
        with ambient_mesh(None), jax.disable_jit(False):
            if is_traced(operands) or is_staging():
                run = functools.partial(self._traced, task, mapped, size)
                if explicit:
                    run = jax.sharding.auto_axes(run, out_sharding=NamedSharding(self.mesh, spec))
                return run(*operands)
            with eagerly(), jax.set_mesh(None):
                results = paced(self._now(task, mapped, size, operands), self.mesh)
                return jax.device_put(results, NamedSharding(self.mesh, spec)) if explicit else results

    def _traced(self, task: dispatch.Task, mapped: tuple[bool, ...], size: int, *operands: Any) -> list[Any]:
        padded = self._padded(operands, mapped, size)
        return self._plan(task, mapped, size, padded, (False,) * len(mapped)).function(padded, [])

    def _now(
        self, task: dispatch.Task, mapped: tuple[bool, ...], size: int, operands: Sequence[Any]
    ) -> list[Any]:
        mesh = self.automatic
        lasting = tuple(kept and not m for kept, m in zip(task.lasting, task.mapped, strict=True))
        if not self.agreed:
            placement.require_agreement(operands, lasting, mesh)
        operands = self._padded(operands, mapped, size)
        if task.item is not None:
            results = self._in_steps(task, operands, lasting)
            return [y[:size] for y in results] if size % self.groups else results
        plan = self._plan(task, mapped, size, operands, lasting)
        passing = [
            placement.place(x, NamedSharding(mesh, jax.P(self.batch) if m else jax.P()))
            for x, m, kept in zip(operands, mapped, lasting, strict=True)
            if not kept
        ]
        parts = [
            placement.held([operands[i] for i in indices], deal, mesh, self.axis)
            for deal, indices in plan.parts
        ]
        return plan.function(passing, parts)

    def _in_steps(self, task: dispatch.Task, operands: Sequence[Any], lasting: tuple[bool, ...]) -> list[Any]:
        mesh = self.automatic
        by_batch, whole = NamedSharding(mesh, jax.P(self.batch or None)), NamedSharding(mesh, jax.P())

        def placed(x: Any, mapped: bool, kept: bool) -> Any:
            if kept:  # keys and tables of diagonals are left to their operations, which may need only parts
                return x if x.ndim >= 4 and self.stacks is None else placement.held([x], None, mesh, None)
            return placement.place(x, by_batch if mapped else whole)

        given = list(map(placed, operands, task.mapped, lasting))
        if self.stacks is not None:
            return stacks_in_steps(task, given, self.groups, by_batch)

        def item(*operands: Any) -> list[Any]:
            assert task.item is not None
            return list(map(jnp.asarray, task.item(pieces.bind, *operands)))

        with ambient_mesh(dataclasses.replace(self, agreed=True)), registry.backend(None):
            return in_rounds(item, given, task.mapped, self.groups, by_batch)

    def _padded(self, operands: Sequence[Any], mapped: tuple[bool, ...], size: int) -> list[Any]:
        def pad(x: Any) -> Any:
            if not is_traced(x) and isinstance(getattr(x, "sharding", None), NamedSharding):
                x = placement.place(x, NamedSharding(self.automatic, jax.P()))
            return jnp.pad(x, [(0, -size % self.groups)] + [(0, 0)] * (x.ndim - 1), mode="edge")

        return [pad(x) if m and size % self.groups else x for x, m in zip(operands, mapped, strict=True)]

    def _plan(
        self,
        task: dispatch.Task,
        mapped: tuple[bool, ...],
        size: int,
        operands: Sequence[Any],
        lasting: tuple[bool, ...],
    ) -> ShardedTask:
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        if (key := (self, size, types, lasting)) not in task.plans:
            platform = self.mesh.devices.flat[0].platform if isinstance(self.mesh, Mesh) else None
            function = task.function(registry.platform_name(platform))
            specs = [jax.P(self.batch) if m else jax.P() for m in mapped]
            task.plans[key] = make_plan(
                function, self.automatic, self.way, self.axis, types, specs, lasting, size
            )
        return task.plans[key]


def _following(shardings: Sequence[NamedSharding]) -> Sharded:
    """By batch, as the first operand whose leading axis is split lies."""
    first = next((sharding for sharding in shardings if any(sharding.spec[:1])), shardings[0])
    axes = (first.spec or [None])[0] or ()
    return _by_batch(first.mesh, axes if isinstance(axes, tuple) else (axes,))


_by_batch = functools.lru_cache(maxsize=64)(Sharded)
dispatch.follow_with(_following)
