"""A clear matrix, given by its diagonals, times the slots of a ciphertext."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fhejax import ckks
from fhejax.circuits import bsgs
from fhejax.ckks import primitives
from fhejax.ckks.checks import ciphertext, product_scale
from fhejax.ckks.inputs import as_numbers, is_whole
from fhejax.ckks.keys import KeySource
from fhejax.ckks.needs import rotation
from fhejax.ckks.switching import galois_operands
from fhejax.ckks.values import Ciphertext, Encoded
from fhejax.errors import InputError


def linear_transform(
    x: Ciphertext,
    diagonals: Mapping[int, Any],
    keys: KeySource | None = None,
    *,
    baby_steps: int | None = None,
) -> Ciphertext:
    """The sum over k of diagonals[k] * rotate(x, k), with no rescale.

    The diagonals have one length, a power of two, and repeat over the slots. With `baby_steps=b` it needs the
    keys for each k % b and each k - k % b; by default a cost model chooses. Under `fhe.jit` the keys are
    derived. Both loops are hoisted, so the bits differ from those of the plain sum.
    """
    slots = ciphertext("linear_transform", x).params.slots
    if not isinstance(diagonals, Mapping) or not diagonals:
        raise InputError(
            "linear_transform takes a dict from rotation steps to diagonals, with one entry or more."
        )
    offsets = [rotation(k, x.params)[1] for k in diagonals]
    values = as_numbers(list(diagonals.values()))
    if len(set(offsets)) < len(offsets) or values.ndim != 2:
        raise InputError(
            f"linear_transform needs one vector for each step, and steps that differ modulo {slots}."
        )
    if baby_steps is None:
        plan = bsgs.cheapest(offsets, slots, x.params.gadget(x.level))
    else:
        plan = bsgs.with_width([int(k) for k in diagonals], check_width(baby_steps))
        plan = bsgs.without_laps(plan, offsets, slots)
    table = plan.table(offsets, slots)
    encoded = ckks.encode_periodic(
        bsgs.arrange(values, table, plan.giants), x.params, level=x.level, basis="QP"
    )
    return apply_plan(x, encoded, plan, table, keys)


def apply_plan(
    x: Ciphertext, arranged: Encoded, plan: bsgs.Plan, table: np.ndarray, keys: KeySource | None
) -> Ciphertext:
    """Run `plan` on the diagonals that `bsgs.arrange` gave, encoded modulo QP at the level of x."""
    scale = product_scale("linear_transform", x, arranged.scale)
    names = [rotation(step, x.params) for step in plan.steps]
    data = primitives.linear_transform(
        x.data,
        arranged.data,
        *galois_operands("linear_transform", x, names, keys),
        gadget=x.params.gadget(x.level),
        baby_zero=plan.babies[0] == 0,
        giant_zero=plan.giants[0] == 0,
        absent=tuple(map(tuple, np.argwhere(table < 0).tolist())),
        drop=0,
    )
    return x.replace(data=data, scale=scale)


def check_width(baby_steps: Any) -> int:
    """`baby_steps` as a positive int."""
    if not is_whole(baby_steps, 1):
        raise InputError(
            f"baby_steps is a whole number of 1 or more, or None to have it chosen, not {baby_steps!r}."
        )
    return int(baby_steps)
