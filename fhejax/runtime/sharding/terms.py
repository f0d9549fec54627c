"""Sharding by terms: each device takes some of a linear transform's giant steps, with their keys."""

import dataclasses
from typing import Any

import numpy as np
from jax import lax

from fhejax.ckks import collectives, primitives
from fhejax.ring import Gadget
from fhejax.runtime.sharding.ways import Take, Way


@dataclasses.dataclass(frozen=True)
class _OneKey:
    """The deal that gives position d the d-th key, cut to the gadget's level so that all have one shape."""

    gadget: Gadget

    def __call__(self, position: Any, *keys: Any) -> Any:
        def cut(key: Any) -> Any:
            rows = np.r_[: len(self.gadget.q), key.shape[-2] - len(self.gadget.p) : key.shape[-2]]
            return key[..., : len(self.gadget.digits), :, :, :][..., rows, :]

        return cut(keys[position]) if isinstance(position, int) else lax.select_n(position, *map(cut, keys))


class Terms(Way):
    """Every device makes the baby steps, and a modular all-reduce sums what their giant steps give."""

    def ckks_linear_transform(
        self, x: Any, diagonals: Any, elements: Any, *keys: Any, gadget: Gadget, drop: int, **plan: Any
    ) -> Any:
        (giants, babies), first = diagonals.shape[-4:-2], int(plan["giant_zero"])
        moved = babies - plan["baby_zero"]
        if giants == first or len({key.shape[:-4] for key in keys[moved:]}) > 1:
            return NotImplemented
        # All devices run one program, so one that is short of steps gets zeros, and any key for them.
        turns = range(first, giants, self.devices)
        own = [[g + d if g + d < giants else -1 for g in turns] for d in range(self.devices)]
        rows = tuple((*[0 if d == 0 else -1] * first, *steps) for d, steps in enumerate(own))
        key_at = [[moved + max(g - first, 0) for g in steps] for steps in own]
        gaps = set(plan["absent"])
        absent = tuple(
            (i, b)
            for i, column in enumerate(zip(*rows, strict=True))
            for b in range(babies)
            if all(g < 0 or (g, b) in gaps for g in column)
        )
        partial = primitives.linear_transform(
            self.whole(x),
            self.share(Take(rows, -4), diagonals),
            self.share(Take(tuple((*range(moved), *at) for at in key_at), -1), elements),
            *map(self.whole, keys[:moved]),
            *(self.share(_OneKey(gadget), *(keys[i] for i in at)) for at in zip(*key_at, strict=True)),
            gadget=gadget,
            drop=0,
            **plan | {"absent": absent},
        )
        total = collectives.psum.reference(partial, basis=gadget.q, over=self.axis)
        return primitives.rescale(total, basis=gadget.q, drop=drop) if drop else total
