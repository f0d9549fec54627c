"""Ciphertexts and plaintexts: residues, with static metadata that says what they mean."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fhejax._display import Displayed, Rows, show_bytes, show_level
from fhejax._jax import is_traced, x64
from fhejax.ckks.parameters import Parameters, caption
from fhejax.ckks.pytree import Pytree, leaf
from fhejax.errors import InputError, MismatchError
from fhejax.ring import Basis
from fhejax.ring.pointwise import expand

DOMAINS = ("ntt", "coefficients")
BASES = ("Q", "QP")
LAYOUTS = ("cyclic", "contiguous", "strided_sparse")

_RESIDUE = np.dtype(np.uint64)


def show_scale(scale: float) -> str:
    """A scale as a power of two, with enough digits to tell two levels apart."""
    return f"2^{math.log2(scale):.14g}"


def same_scale(a: float, b: float) -> bool:
    """Scales are equal when they agree to 45 bits."""
    return math.isclose(a, b, rel_tol=2.0**-45)


def check_residues(name: str, data: Any, core: tuple[int | None, ...]) -> None:
    """Refuse `data` unless it is uint64 and its shape ends in `core`, where None is any size."""
    dtype, shape = getattr(data, "dtype", type(data).__name__), tuple(getattr(data, "shape", ()))
    if dtype is _RESIDUE and shape[-len(core) :] == core:
        return
    if dtype == np.uint32:
        raise InputError(
            f"the residues of this {name} were cut to 32 bits, as JAX does to NumPy arrays outside 64-bit "
            "mode (device_get and back, or NumPy arguments to jax.jit). Keep it on the device, move it with "
            "fhe.dumps or pickle, or work under `with jax.enable_x64(True):`."
        )
    ending = shape[-len(core) :]
    if (
        dtype != np.uint64
        or len(ending) < len(core)
        or any(c not in (None, s) for c, s in zip(core, ending, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in core)
        raise InputError(
            f"this {name} holds {dtype}{list(shape)}, and its metadata calls for uint64[..., {wanted}]. "
            "Most likely jax.tree.map changed its array, or jax.vmap mapped over a non-batch axis."
        )


class Polynomials(Displayed, Pytree):
    """What ciphertexts and plaintexts share. `level` counts the rescales left."""

    data: Array = leaf()
    params: Parameters
    level: int
    scale: float
    domain: str

    core_rank: ClassVar[int] = 2

    @property
    def limbs(self) -> Basis:
        """The primes of the limb axis."""
        return self.params.basis(self.level)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which hold separate values."""
        return tuple(self.data.shape[: -self.core_rank])

    def check(self) -> Self:
        """This value, if its arrays fit its metadata."""
        check_residues(type(self).__name__, self.data, (len(self.limbs), self.params.n))
        return self

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"this {type(self).__name__} has no batch axis")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        raise InputError(
            f"a {type(self).__name__} has no truth value. Decrypt it, or test it with `is None`."
        )

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    @x64
    def __getitem__(self, index: Any) -> Self:
        """Index the batch axes, as in NumPy."""
        batch = self.check().batch_shape
        index = index if isinstance(index, tuple) else (index,)
        index = tuple(np.array(i) if isinstance(i, list) else i for i in index)
        try:  # JAX would clamp an index that is out of bounds
            np.empty(batch, bool)[tuple(np.zeros(i.shape, int) if is_traced(i) else i for i in index)]
        except IndexError as error:
            raise InputError(f"this index does not fit the batch shape {batch}: {error}.") from None
        return jax.tree.map(lambda x: x[index + (slice(None),) * (x.ndim - len(batch))], self)

    def _facts(self) -> Rows:
        batch = self.check().batch_shape
        return {
            "parameters": caption(self.params),
            "batch": str(batch) if batch else None,
            "level": show_level(self.level, self.params.depth),
            "scale": f"2^{math.log2(self.scale):.5g}",
            "data": f"uint64{list(self.data.shape)} in {self.domain} form, {show_bytes(self.nbytes)}",
        }

    def _describe(self, *details: str) -> str:
        shape = getattr(self.data, "shape", ())[: -self.core_rank]
        parts = [self.params.name, f"level={self.level}", f"scale=2^{math.log2(self.scale):.5g}", self.domain]
        return f"{type(self).__name__}({', '.join([*parts, *details, *[f'batch={shape}'] * bool(shape)])})"


class Ciphertext(Polynomials):
    """Encrypted slots. `data` is `uint64[*batch, components, limbs, N]`, with 2 or 3 components."""

    key_id: str

    core_rank: ClassVar[int] = 3

    @property
    def components(self) -> int:
        """2, or 3 for a product that has not been relinearized."""
        return self.data.shape[-3]

    def check(self) -> Self:
        components = 3 if getattr(self.data, "shape", ())[-3:-2] == (3,) else 2
        check_residues("Ciphertext", self.data, (components, len(self.limbs), self.params.n))
        return self

    def __add__(self, *others: Any) -> NoReturn:
        raise InputError(
            "a Ciphertext has no operators, since each step of hand-written code is spelled out. Use ckks.add, "
            "ckks.subtract and ckks.multiply, or client.encrypt for an array whose operators manage the levels."
        )

    def __radd__(self, other: Any) -> Any:
        # `a_list += batch` extends the list.
        return NotImplemented if isinstance(other, list) else self + other

    __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __add__
    __truediv__ = __pow__ = __neg__ = __add__

    def _facts(self) -> Rows:
        components = "3: relinearize before a product or a rotation" if self.components == 3 else None
        return {**super()._facts(), "components": components, "key": self.key_id}

    def __repr__(self) -> str:
        three = getattr(self.data, "shape", ())[-3:-2] == (3,)
        return self._describe(*["components=3"] * three, f"key={self.key_id}")


class Encoded(Polynomials):
    """What dense and compressed plaintexts share. `basis` is "Q", or "QP" with the special primes last."""

    basis: str

    @property
    def limbs(self) -> Basis:
        gadget = self.params.gadget(self.level)
        return gadget.qp if self.basis == "QP" else gadget.q


class Plaintext(Encoded):
    """Encoded slots. `data` is `uint64[*batch, limbs, N]`."""

    def __repr__(self) -> str:
        return self._describe(self.basis)


class CompressedPlaintext(Encoded):
    """A plaintext whose rows repeat. `data` is `uint64[*batch, limbs, U]`; with R = N / U, entry i is

    - "cyclic": data[i % U];
    - "contiguous": data[i // R];
    - "strided_sparse": data[i / R] where R divides i, and elsewhere `fill`, which is `[*batch, limbs]`.
    """

    layout: str
    fill: Array | None = leaf(default=None)

    @classmethod
    @x64
    def from_plaintext(cls, plaintext: Plaintext, layout: str, unique: int) -> "CompressedPlaintext":
        """Keep `unique` residues a limb, after checking bit for bit that `layout` gives back the rest."""
        if not isinstance(plaintext, Plaintext) or is_traced(plaintext):
            raise InputError("from_plaintext reads the data: pass it a Plaintext, outside jit and vmap.")
        data, n = jnp.asarray(plaintext.check().data), plaintext.params.n
        _check_compression(layout, unique, n)
        compact = data[..., :unique] if layout == "cyclic" else data[..., :: n // unique]
        fill = data[..., 1] if layout == "strided_sparse" else None
        if len(wrong := np.argwhere(np.asarray(expand(compact, layout, n, fill) != data))):
            raise InputError(
                f"this plaintext is not {layout} with {unique} unique values: it differs at index "
                f"{tuple(wrong[0].tolist())}. Slots of period r are contiguous in NTT form and "
                "strided_sparse in coefficient form, with 2r values; ckks.encode_periodic makes those."
            )
        return cls(compact, *_metadata(plaintext), layout, fill)

    @x64
    def to_plaintext(self) -> Plaintext:
        """The dense plaintext that this stands for."""
        return Plaintext(expand(self.check().data, self.layout, self.params.n, self.fill), *_metadata(self))

    def check(self) -> Self:
        check_residues("CompressedPlaintext", self.data, (len(self.limbs), None))
        _check_compression(self.layout, self.data.shape[-1], self.params.n)
        if self.layout == "strided_sparse":
            check_residues("CompressedPlaintext's fill", self.fill, self.data.shape[:-1])
            if np.shape(self.fill) != self.data.shape[:-1]:  # type: ignore[arg-type]
                raise InputError("this plaintext's fill has batch axes that its data lacks. Slice both.")
        elif self.fill is not None:
            raise InputError(f"a {self.layout} plaintext has no fill. Pass fill=None.")
        return self

    def __repr__(self) -> str:
        return self._describe(self.basis, self.layout, f"unique={getattr(self.data, 'shape', '?')[-1]}")


def _metadata(plaintext: Encoded) -> tuple[Parameters, int, float, str, str]:
    return plaintext.params, plaintext.level, plaintext.scale, plaintext.domain, plaintext.basis


def _check_compression(layout: str, unique: int, n: int) -> None:
    if layout not in LAYOUTS:
        raise InputError(f"there is no layout {layout!r}. Choose from {LAYOUTS}.")
    if np.asarray(unique).dtype.kind not in "iu" or np.ndim(unique) or not 0 < unique < n or n % unique:
        raise InputError(f"the number of unique values must be a power of two below {n}, not {unique!r}.")


def require_same(operation: str, a: Any, b: Any, *fields: str) -> None:
    """Refuse two values that differ in any of these metadata fields, showing both."""
    for field in fields:
        x, y = getattr(a, field), getattr(b, field)
        if x is y or (same_scale(x, y) if field == "scale" else x == y):
            continue
        label, cure = _CLASHES[field]
        if field == "scale":
            x, y = show_scale(x), show_scale(y)
        elif repr(x) == repr(y):
            x, y = f"{x}", "a set of that shape with other primes"
        raise MismatchError(
            f"{operation}: the {type(a).__name__} has {label} {x}, and the {type(b).__name__} has {y}.\n"
            f"  {cure}"
        )


_CLASHES = {
    "params": ("parameters", "Encrypt, encode and make keys with the same parameters."),
    "key_id": (
        "key identity",
        "They come from different clients. Use one client's values and keys together.",
    ),
    "level": (
        "level",
        "Lower the higher one with ckks.adjust or ckks.drop_to_level, or encode at that level.",
    ),
    "scale": ("scale", "Rescale a product first, use ckks.adjust, or encode with scale= set to the other's."),
    "domain": ("form", "Convert one with ckks.to_ntt or ckks.to_coefficients."),
    "basis": ("basis", "Encode both with the same basis."),
    "layout": ("layout", "Expand them with .to_plaintext()."),
}

V = TypeVar("V", bound=Polynomials)


@x64
def stack(values: Sequence[V]) -> V:
    """Values with equal metadata and shapes, as one value with a new leading batch axis."""
    single = not isinstance(values, Iterable) or (isinstance(values, Polynomials) and not values.batch_shape)
    values = [] if single else list(values)
    if not values or any(not isinstance(v, Polynomials) or type(v) is not type(values[0]) for v in values):
        raise InputError("stack needs a list of one or more ciphertexts, or plaintexts of one kind.")
    first = values[0]
    for value in values:
        require_same("stack", first, value.check(), *(f for f in _CLASHES if hasattr(first, f)))
        if value.data.shape != first.data.shape:
            raise MismatchError(f"stack: the data have shapes {first.data.shape} and {value.data.shape}.")
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(v.replace(scale=first.scale) for v in values))
