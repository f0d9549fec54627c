"""The ciphertexts that tell whether a value of a guarded program left its range, and their way to the client."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fhejax._jax import is_traced, x64
from fhejax.ckks.pytree import Pytree, leaf, off_mesh
from fhejax.ckks.values import Ciphertext
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.linking import launches
from fhejax.errors import InputError, RangeError, UnsupportedError

MOST = 1024  # guards on one value
_RESULT_SLACK = 1 + 2.0**-6
_LISTED = 8  # items of a batch, in a message

# The arrays that a client in this process has found within a limit. They have nothing more to tell.
_quiet: weakref.WeakValueDictionary[tuple[int, float], jax.Array] = weakref.WeakValueDictionary()


class Guard(Pytree):
    """No slot of `ciphertext` passes `limit`, unless a value was where `about` says.

    Its leading axes are the batch of the value that carries it. With no ciphertext, it watches that value itself.
    """

    ciphertext: Ciphertext | None = leaf()
    limit: float
    about: str

    def watched(self, holder: Ciphertext) -> Ciphertext:
        """Its own ciphertext, or else that of the value that carries it."""
        return holder if self.ciphertext is None else self.ciphertext

    def check(self, holder: Ciphertext, batch: tuple[int, ...]) -> "Guard":
        """This guard, if it can belong to a value with this ciphertext and batch shape."""
        x = holder if self.ciphertext is None else self.ciphertext.check()
        if (x.params, x.key_id, x.batch_shape[: len(batch)]) != (holder.params, holder.key_id, batch):
            raise InputError(
                f"this value is {holder}, and its guard is {x}. Index, stack and map the value as a whole, as "
                "jax.tree.map does, and not its ciphertext alone."
            )
        return self


def made(compilation: Compilation, arrays: Sequence[Any], key_id: str) -> list[Guard]:
    """A call's own guards, from the arrays that follow its results."""
    params, found = compilation.params, []
    for spec, data in zip(compilation.guards, arrays, strict=True):
        assert params is not None
        x = Ciphertext(data, params, spec.level, params.scales[spec.level], "ntt", key_id)
        found.append(Guard(x, spec.limit, spec.about))
    return found


def of_result(compilation: Compilation, spec: Any) -> tuple[Guard, ...]:
    """The guard of a result's own range, which takes no ciphertext."""
    if not compilation.options.guard or spec.range is None:
        return ()
    error = (compilation.workspace.get("error") or 0.0) + 16 * spec.params.n / min(spec.params.scales)
    limit = _RESULT_SLACK * max(float(np.max(np.abs(end), initial=0)) for end in spec.range) + error
    return (Guard(None, float(limit), "outside the range of a result"),) * math.isfinite(limit)


def handed_on(values: Iterable[Any], batch: tuple[int, ...]) -> list[Guard]:
    """The guards of these values, once each, for a result with this batch shape.

    Those that were decrypted and found quiet stay behind, so a state whose steps are read does not grow.
    """
    found: dict[tuple[int, float], Guard] = {}
    for value in values:
        for guard in getattr(value, "guards", ()):
            x = guard.watched(value.ciphertext)
            if (name := (id(x.data), guard.limit)) in _quiet:
                launches.spoil()  # the next arguments of this kind may not have been read
            elif name not in found:
                found[name] = guard.replace(ciphertext=_broadcast(x, value.batch_shape, batch))
    if len(found) > MOST:
        raise UnsupportedError(
            f"this result would carry {len(found)} guards, and the limit is {MOST}: each guarded call adds its own.\n"
            "  Put the steps into one function under fhe.jit, or decrypt a result of each step before the next."
        )
    return list(found.values())


@x64
def _broadcast(x: Ciphertext, own: tuple[int, ...], batch: tuple[int, ...]) -> Ciphertext:
    return x if own == batch else x.replace(data=jnp.broadcast_to(x.data, batch + x.data.shape[len(own) :]))


def refuse_dropping(value: Any, operation: str) -> None:
    """Refuse what would leave a guard behind."""
    if getattr(value, "guards", ()):
        raise UnsupportedError(
            f"{operation} would drop the guard of a value, and with it any report of a range that was left.\n"
            "  Do that before the guarded program or inside it, decrypt first, or compile without guard=True."
        )


def require_quiet(value: Any, decrypt: Callable[[Ciphertext], np.ndarray]) -> None:
    """Raise if a guard of the value has tripped. The message holds no slot, since their noise depends on the key."""
    tripped: dict[tuple[int, ...], str] = {}
    watched = [guard.watched(value.ciphertext) for guard in value.guards]
    for guard, x in zip(value.guards, map(off_mesh, watched), strict=True):
        for index in np.ndindex(x.batch_shape):
            item = index[: len(value.batch_shape)]
            one = x.replace(data=x.data[index]) if index else x
            if item not in tripped and not _is_quiet(one, guard.limit, decrypt):
                tripped[item] = guard.about
    if not tripped:
        for guard, x in zip(value.guards, watched, strict=True):
            if isinstance(x.data, jax.Array) and not is_traced(x.data):  # NumPy's arrays can change
                _quiet[id(x.data), guard.limit] = x.data
        return
    items = sorted(tripped)
    listed = ", ".join(str(item[0] if len(item) == 1 else item) for item in items[:_LISTED])
    more = f" and {len(items) - _LISTED} more" * (len(items) > _LISTED)
    which = f"\n  That is in item{'s' * (len(items) > 1)} {listed}{more} of the batch." * bool(items[0])
    raise RangeError(
        f"this result cannot be trusted: under encryption, a value was {tripped[items[0]]}.{which}\n"
        "  program.simulate on the same input names the line and the entry. Calibrate on samples like it, raise "
        "margin=, widen the assumed range, or narrow a comparison's gap."
    )


def _is_quiet(x: Ciphertext, limit: float, decrypt: Callable[[Ciphertext], np.ndarray]) -> bool:
    try:
        return bool(np.abs(decrypt(x)).max() <= limit)
    except RangeError:  # it has wrapped round the modulus
        return False
