"""A long program whose stacks are divided, one equation at a time. Each is a `jax.shard_map` of its own."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from fhejax.ckks.collectives import on_borrowed_axes
from fhejax.compiler.linking import pieces
from fhejax.ring import dispatch, registry
from fhejax.runtime.sharding.pacing import paced


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Own:
    """A value of which each device has its own, `rows[device]`. Any other is the same on all."""

    rows: Any


def stacks_in_steps(
    task: dispatch.Task, operands: Sequence[Any], groups: int, by_batch: NamedSharding
) -> list[Any]:
    """The task's results, for a batch that lies in `groups` equal parts. Each part takes its items in turn."""
    assert task.item is not None
    mesh, known = by_batch.mesh, task.plans.setdefault(by_batch.mesh, {})

    def step(eqn: Any, *values: Any, backend: str | None) -> Any:
        if (piece := known.get(id(eqn))) is None:
            make = functools.partial(_piece, eqn, backend, mesh)
            name = pieces.name_of(eqn, backend), mesh, *(atom.aval for atom in eqn.invars)
            piece = known[id(eqn)] = _pieces.get(name, make)
        return paced(piece(*values), mesh)

    if not any(task.mapped):
        return [_together([y], NamedSharding(mesh, jax.P()), False) for y in task.item(step, *operands)]
    results = [
        task.item(
            step, *(_nth(x, i, by_batch) if m else x for x, m in zip(operands, task.mapped, strict=True))
        )
        for i in range(len(operands[task.mapped.index(True)]) // groups)
    ]
    return [_together(parts, by_batch, True) for parts in zip(*results, strict=True)]


_pieces: pieces.Once[Callable[..., Any]] = pieces.Once()


def _piece(eqn: Any, backend: str | None, mesh: Any) -> Callable[..., Any]:
    function = pieces.function_of(eqn, backend, registry.platform_name(mesh.devices.flat[0].platform))

    def on_each_device(*operands: Any) -> Any:
        with on_borrowed_axes(True), jax.numpy_rank_promotion("allow"):
            return jax.tree.map(lambda y: _Own(y[None]), function(*operands))

    def run(*operands: Any) -> Any:
        return _mapped(on_each_device, mesh, jax.P(mesh.axis_names), *operands)

    run.__name__ = function.__name__
    return jax.jit(run)


def _mapped(function: Callable[..., Any], mesh: Any, result_spec: jax.P, *operands: Any) -> Any:
    """`function` of each device's own values."""

    def is_own(x: Any) -> bool:
        return isinstance(x, _Own)

    def body(*given: Any) -> Any:
        return function(*jax.tree.map(lambda x: x.rows[0] if is_own(x) else x, given, is_leaf=is_own))

    specs = jax.tree.map(lambda x: jax.P(mesh.axis_names) if is_own(x) else jax.P(), operands, is_leaf=is_own)
    return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=result_spec, check_vma=False)(*operands)


@jax.jit(static_argnums=2)
def _nth(x: Any, index: int, by_batch: NamedSharding) -> _Own:
    mesh, take = by_batch.mesh, functools.partial(lax.dynamic_slice_in_dim, slice_size=1)
    specs: Any = {"in_specs": (by_batch.spec, jax.P()), "out_specs": jax.P(mesh.axis_names)}
    return _Own(jax.shard_map(take, mesh=mesh, check_vma=False, **specs)(x, index))


@jax.jit(static_argnums=(1, 2))
def _together(items: Sequence[Any], sharding: NamedSharding, batched: bool) -> Any:
    return _mapped(lambda *ys: jnp.stack(ys) if batched else ys[0], sharding.mesh, sharding.spec, *items)
