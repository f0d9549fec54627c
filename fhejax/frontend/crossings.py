"""Crossing between encrypted arrays and the ciphertexts that `ckks` works on."""

from typing import Any

import jax
import numpy as np

from fhejax import ckks
from fhejax._jax import is_traced, x64
from fhejax.ckks.checks import ciphertext, require_ntt, require_relinearized
from fhejax.ckks.values import Ciphertext, same_scale, show_scale
from fhejax.compiler.ir.primitives import from_ciphertext_p, to_ciphertext_p
from fhejax.compiler.specs import Encrypted, Layout
from fhejax.errors import InputError, MismatchError
from fhejax.frontend.arrays import EncryptedValue, wrap
from fhejax.frontend.guards import refuse_dropping
from fhejax.frontend.tracing import current_trace


@x64
def to_slots(x: Any, *, level: int | None = None) -> Ciphertext:
    """The ciphertext that holds an encrypted array, at `level` or at the highest that it has.

    The entries come first, in row-major order. Zeros fill them up to a power of two, and that period repeats.
    An array larger than the slots gives a last batch axis of ciphertexts.
    """
    if isinstance(x, EncryptedValue):
        refuse_dropping(x, "fhe.to_slots")
        if x.layout.tiling:
            raise MismatchError(
                "to_slots gives row-major order, and the compiler has laid this array out by its axes.\n"
                "  Call to_slots in a function under fhe.jit, or compile the program that made it with spare_levels=1."
            )
        return x.check().ciphertext if level is None else ckks.adjust(x.check().ciphertext, level)
    state = current_trace()
    if state is None or not is_traced(x):
        raise InputError(
            f"to_slots takes an encrypted array, not {type(x).__name__}. Clear values need ckks.encode."
        )
    if state.params is None:
        raise InputError(
            "hand-written ckks code needs its parameters while it is traced. Pass params= to fhe.jit."
        )
    site, state.sites = state.sites, state.sites + 1
    level = state.params.check_level(state.levels.get(site, state.top) if level is None else level)
    shape = Encrypted(x.shape, params=state.params, level=level).data_shape
    data = to_ciphertext_p.bind(x, site=site, level=level, shape=shape)
    return Ciphertext(data, state.params, level, state.params.scales[level], "ntt", state.main_key)


def from_slots(x: Ciphertext, *, like: Any = None) -> Any:
    """The first slots of a ciphertext as an encrypted array with the shape and dtype of `like`.

    `like` is an array, or an `fhe.Encrypted`, whose range is then taken on trust for every slot. By default all
    slots count, as complex numbers. Nothing is assumed of the other slots, so a program masks them if it must.
    """
    require_relinearized("from_slots", ciphertext("from_slots", x))
    require_ntt("from_slots", x)
    if not same_scale(x.scale, own := x.params.scales[x.level]):
        raise MismatchError(
            f"from_slots needs the level's own scale, {show_scale(own)}, and this ciphertext has "
            f"{show_scale(x.scale)}.\n  Call ckks.rescale after a product, or ckks.adjust."
        )
    if like is None:
        like = Encrypted(x.params.slots, complex)
    elif isinstance(like, EncryptedValue):
        like = like.spec.of_any_value()
    elif not isinstance(like, Encrypted):
        if not hasattr(like, "shape") or not hasattr(like, "dtype"):
            raise InputError(
                f"like= is an array or an fhe.Encrypted, not {like!r}. Try fhe.Encrypted(shape)."
            )
        like = Encrypted(like.shape, like.dtype).of_any_value()
    elif like.resolution is not None:  # nothing checks that the slots hold such values
        like = like.of_any_value().replace(range=like.range)
    spec = like.replace(params=x.params, level=x.level, layout=Layout(x.params.slots, clean=False))
    state = current_trace()
    if (x.data.shape if state else x.data.shape[-len(spec.data_shape) :]) != spec.data_shape:
        raise InputError(
            f"from_slots: an array of shape {spec.shape} takes {spec.blocks} of these ciphertexts, and the batch "
            f"shape is {x.batch_shape}. Index the batch, or change like=."
        )
    if state is None:
        return wrap(x, spec.replace(dtype=np.complex128 if spec.is_complex else None))
    if (x.key_id, x.params) != (state.main_key, state.params):
        raise MismatchError(
            "from_slots: under fhe.jit, arrays have the key and parameters of the first argument."
        )
    spec = spec.replace(dtype=jax.dtypes.canonicalize_dtype(spec.dtype or float))
    with jax.enable_x64(True):
        array = from_ciphertext_p.bind(x.data, spec=spec.replace(structure=None))
    return spec.structure.split(array) if spec.structure else array
