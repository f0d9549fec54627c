"""Moving arrays between a device and its pinned host memory."""

from typing import Any

import jax

from fhejax._jax import eagerly, on_one_device, x64

_SMALL = 1 << 12  # bytes: a scalar or a Galois element is not worth a transfer


def is_worth_hosting(x: Any) -> bool:
    """Whether a material of this type goes to the host under a budget."""
    return x.size * x.dtype.itemsize >= _SMALL


def is_hosted(x: Any) -> bool:
    """Whether x lies in pinned host memory."""
    return getattr(getattr(x, "sharding", None), "memory_kind", None) == "pinned_host"


@x64
def to_host(x: Any, device: Any) -> jax.Array:
    """A material in the device's pinned host memory or, if it is small, on the device."""
    with eagerly():
        place = on_one_device(device)
        moved = jax.device_put(x, place.with_memory_kind("pinned_host") if is_worth_hosting(x) else place)
        return moved.block_until_ready()  # so that what it was copied from can be freed


@x64
def to_device(x: Any, device: Any) -> Any:
    """A copy on the device of what is hosted. Anything else stays as it is."""
    return jax.device_put(x, on_one_device(device).with_memory_kind("device")) if is_hosted(x) else x
