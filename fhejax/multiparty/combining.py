"""Putting a quorum's shares together. It takes no secret, so whoever has the shares may do it."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fhejax._jax import x64
from fhejax.ckks.encryption import masks
from fhejax.ckks.values import require_same
from fhejax.compiler.analysis.flooding import entry_error
from fhejax.compiler.analysis.noise import TAIL
from fhejax.compiler.analysis.noise.sources import Sizes
from fhejax.compiler.specs import Encrypted
from fhejax.errors import FormatError, InputError
from fhejax.frontend.client import Client, PublicKey
from fhejax.multiparty import messages
from fhejax.multiparty.approval import flooded
from fhejax.multiparty.hashing import common_seed
from fhejax.multiparty.messages import Message
from fhejax.multiparty.polynomials import add, raised, to_integers, total
from fhejax.multiparty.results import Result, ciphertext_name, request_name

_DROPPED_OUT = (
    "Every member of the quorum must answer. If one has dropped out, ask another quorum for "
    "multiparty.rerandomize(result, public_key)."
)


def combine(result: Any, shares: Iterable[Message]) -> Any:
    """What a quorum's shares of `result` give, in the shape of its pytree.

    Decryption shares give NumPy arrays, re-encryption shares the result under the receiver's key, and refresh
    shares the result at the top level. Any fault in the shares is an error that names its party.
    """
    value = Result(result)
    found = _checked(value, shares)
    if found[0].step == messages.REFRESH:
        rows = [_refreshed_rows(value, place, found) for place in range(len(value.rows))]
        specs = [spec.replace(level=value.params.depth) for spec in _flooded_specs(value, found)]
        return value.rebuilt(rows, value.key_id, specs)
    rows = []
    for place, data in enumerate(value.rows):
        basis, switched = value.values[place].ciphertext.limbs, np.zeros_like(data)
        if found[0].step == messages.REENCRYPTION:
            switched = total(found, place, data.shape[:2], basis)
        else:
            switched[:, 0] = total(found, place, data.shape[:1], basis)
        switched[:, 0] = add(switched[:, 0], data[:, 0], basis)
        rows.append(switched)
    if found[0].step == messages.REENCRYPTION:
        specs = [_for_receiver(spec, len(found)) for spec in _flooded_specs(value, found)]
        return value.rebuilt(rows, found[0].receiver.partition(":")[0], specs)
    reader = Client(value.params)  # the second components are zero now, so any key reads the first
    return reader.decrypt(value.rebuilt(rows, reader.key_id))


def rerandomize(result: Any, public_key: PublicKey) -> Any:
    """The same values in new ciphertexts, which the parties take for a new request and count as one.

    Always pass the result as the program returned it: the flooding allows for the noise of one such step.
    """
    if not isinstance(public_key, PublicKey):
        raise InputError(f"rerandomize takes the joint PublicKey, not {type(public_key).__name__}.")
    value, rows = Result(result), []
    require_same("rerandomize", value.values[0].ciphertext, public_key, "params", "key_id")
    for x, data in zip(value.values, value.rows, strict=True):
        zeros = np.stack([public_key.encrypt_slots(0.0, level=x.level).data for _ in data])
        rows.append(add(data, zeros, x.ciphertext.limbs))
    return value.rebuilt(rows, value.key_id)


def _checked(value: Result, shares: Any) -> list[Message]:
    if not (found := messages.intact(shares, *messages.RELEASES)):
        raise InputError("there are no shares to combine. Pass one from each party of the quorum.")
    other = (
        "answers another result: it may be late, from an earlier request. Pass the party's share of this one."
    )
    messages.require_about(found, value.key_id, value.topic(), other)
    for field in ("step", "quorum", "receiver"):
        messages.require_agreement(found, field, field, f"All must answer the same request. {_DROPPED_OUT}")
    messages.require_senders(found, found[0].step, found[0].quorum, _DROPPED_OUT)
    return found


def _flooded_specs(value: Result, shares: list[Message]) -> list[Encrypted]:
    """A share's last array has the deviation of its flooding in each value."""
    if any(x.spec.range is None or x.spec.fit_error is None for x in value.values):
        raise InputError(
            "this result has lost its range and its errors, as it does in eager arithmetic. Pass the result that "
            "the parties answered for."
        )
    for x in shares:
        last = x.arrays[-1]
        if (last.dtype, last.shape) != (np.float64, (len(value.values),)) or not np.all(last > 0):
            raise FormatError(
                f"{messages.describe(x)} is damaged: it states no flooding. Have it sent again."
            )
    params, together = value.params, np.linalg.norm([x.arrays[-1] for x in shares], axis=0)
    return [
        flooded(x.spec, entry_error(deviation / params.scales[x.level], params))
        for x, deviation in zip(value.values, together, strict=True)
    ]


def _for_receiver(spec: Encrypted, members: int) -> Encrypted:
    """Only the noise of the members' encryptions depends on the receiver's key."""
    assert spec.params is not None
    sizes = Sizes.of(spec.params)
    return spec.replace(noise=TAIL * math.sqrt(members) * sizes.fresh / sizes.scale)


@x64
def _refreshed_rows(value: Result, place: int, shares: list[Message]) -> np.ndarray:
    """The result less the pads lies in the open. At the top level, it joins the pads' encryption."""
    params, ciphertexts, first = value.params, value.ciphertexts(place), shares[0]
    low, high, count = ciphertexts[0].limbs, params.basis(params.depth), (len(ciphertexts),)
    opened, pads = total(shares, 2 * place, count, low), total(shares, 2 * place + 1, count, high)
    request, rows = request_name(first.step, first.topic, first.quorum, first.receiver), []
    real = not value.values[place].spec.is_complex
    for row, x in enumerate(ciphertexts):
        padded = raised(to_integers(add(x.data[0], opened[row], low), low), x, real)
        mask = masks(common_seed(ciphertext_name(request, place, row)), 1, high)[0]
        rows.append(np.stack([add(padded, pads[row], high), mask]))
    return np.stack(rows)
