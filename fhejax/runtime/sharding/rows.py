"""Values whose limbs are dealt round the devices, and the operations that treat each limb alone.

Limbs are dealt in turn, so a value stays balanced as it loses levels, and a key serves every level where it lies.
Kernels take their primes as constants, so each device runs its own branch of a `lax.switch`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax.ckks.weighted import weighted_sum_p
from fhejax.ring import Basis
from fhejax.ring.primitive import Operation
from fhejax.runtime.sharding.ways import Held, Take, Way

Owners = tuple[int, ...]  # for each limb, the position of its device

_TRANSFORMS = ("ntt", "inverse_ntt")
_LIMBWISE = (
    *_TRANSFORMS,
    *("ring_add", "ring_subtract", "ring_multiply", "ring_negate", "sum_products"),
    *("automorphism", "coefficient_automorphism"),
    *("ckks_add", "ckks_add_plain", "ckks_multiply", "ckks_multiply_plain"),
)


@dataclasses.dataclass(frozen=True)
class Split:
    """`local[..., rows, width]` starts with this device's limbs, in order. Later rows are padding."""

    local: Any
    owners: Owners


def most(owners: Owners) -> int:
    """How many rows each device has: as many as the fullest needs."""
    return int(np.bincount(owners).max())


def fit(x: Any, rows: int) -> Any:
    """x cut, or padded with zeros, to so many rows."""
    return lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * (x.ndim - 2) + [(0, rows - x.shape[-2], 0), (0, 0, 0)])


class Rows(Way):
    """The part of sharding by limbs that needs no communication."""

    def owners(self, basis: Basis) -> Owners:
        """Where the limbs of a basis lie."""
        return tuple(row % self.devices for row in basis.rows)

    def local(self, x: Any, owners: Owners) -> Any:
        """This device's rows of any value."""
        if isinstance(x, Split) and x.owners == owners:
            return x.local
        limbs = [[i for i, owner in enumerate(owners) if owner == d] for d in range(self.devices)]
        return self.share(Take(tuple((*own, *[-1] * (most(owners) - len(own))) for own in limbs), -2), x)

    def whole(self, x: Any) -> Any:
        if not isinstance(x, Split):
            return super().whole(x)
        owners, rows = np.array(x.owners, np.int32), x.local.shape[-2]
        places = np.array([x.owners[:i].count(d) for i, d in enumerate(x.owners)], np.int32)
        if self.devices * rows > 2 * len(owners):  # mostly padding: a sum with zeros moves less
            mine = (owners == lax.axis_index(self.axis))[:, None]
            return lax.psum(jnp.where(mine, x.local[..., places, :], np.uint64(0)), self.axis)
        gathered = lax.all_gather(x.local, self.axis, axis=x.local.ndim - 2, tiled=True)
        return gathered[..., owners * rows + places, :]

    def each(self, basis: Basis, function: Callable[[int, Basis], Any]) -> Split:
        """`function(position, that device's own primes)`, on every device that has any."""
        owners = self.owners(basis)

        def branch(position: int) -> Any:
            own = tuple(q for q, owner in zip(basis.primes, owners, strict=True) if owner == position)
            return fit(function(position, Basis(basis.n, own, basis.family)), most(owners))

        def idle() -> Any:
            return jnp.zeros_like(jax.eval_shape(functools.partial(branch, owners[0])))

        branches = [functools.partial(branch, d) if d in owners else idle for d in range(self.devices)]
        return Split(lax.switch(lax.axis_index(self.axis), branches), owners)

    def rule(self, operation: Operation) -> Callable[..., Any]:
        if operation.name in _LIMBWISE:
            return functools.partial(self.limbwise, operation)
        return super().rule(operation)

    def limbwise(self, operation: Operation, *operands: Any, basis: Basis, **params: Any) -> Any:
        """An operation in which no value crosses limbs. A cheap one on whole operands is not worth a gather."""
        if operation.name not in _TRANSFORMS and not any(isinstance(x, Split | Held) for x in operands):
            return NotImplemented
        # An operand's core has no limbs (rank 0), ends in them (rank 1), or ends in them and a width.
        ranks = [operation.core_rank(i) for i in range(len(operands))]
        given = [
            self.local(x if rank > 1 else self.whole(x)[..., None], self.owners(basis))
            if rank
            else self.whole(x)
            for x, rank in zip(operands, ranks, strict=True)
        ]

        def compute(_: int, own: Basis) -> Any:
            cut = (
                fit(x, len(own)) if rank > 1 else x[..., : len(own), 0] if rank else x
                for x, rank in zip(given, ranks, strict=True)
            )
            return operation(*cut, basis=own, **params)

        return self.each(basis, compute)

    def ckks_drop(self, x: Any, *, limbs: int) -> Any:
        if not isinstance(x, Split):
            return NotImplemented
        return Split(fit(x.local, most(x.owners[:limbs])), x.owners[:limbs])

    def ckks_weighted_sum(self, weights: Any, *terms: Any, basis: Basis) -> Any:
        cut = (self.ckks_drop(x, limbs=len(basis)) if isinstance(x, Split) else x for x in terms)
        return self.limbwise(weighted_sum_p, weights, *cut, basis=basis)
