"""The types of a program's arguments and results: all that the compiler knows of them."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fhejax._jax import PyTreeDef, is_random_key
from fhejax.ckks.inputs import as_numbers, first_where
from fhejax.ckks.parameters import Parameters, check_parameters
from fhejax.compiler.carried import Figure, nested, read_figure
from fhejax.compiler.labels import Labels, by_name, checked_labels, labels_of, show_labels
from fhejax.compiler.resolutions import read_resolution, require_whole, rounded
from fhejax.compiler.tiling import Tiling
from fhejax.errors import InputError, RangeError

Shape = tuple[int, ...]
Range = tuple[Any, Any]  # (low, high): floats, or nested tuples of them that broadcast to the shape


def ceil_power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where an array's entries lie: entry i, in row-major order, is slot i % period of ciphertext i // period.

    A `tiling`, which the compiler may choose for a large array, takes the place of that order. Each ciphertext repeats
    its `period` slots. The slots that hold no entry hold zeros if `clean`, and are otherwise never trusted.
    """

    period: int
    clean: bool = True
    tiling: Tiling | None = None

    @classmethod
    def default(cls, size: int, slots: int) -> "Layout":
        """The layout of an array that is encrypted with no spec, and of every small one."""
        return cls(min(ceil_power_of_two(size), slots))

    @classmethod
    def of(cls, tiling: Tiling, clean: bool = True) -> "Layout":
        """The layout that a tiling describes. It has no tiling if it is row-major."""
        return cls(
            tiling.period, clean, None if tiling == Tiling.row_major(tiling.shape, tiling.period) else tiling
        )

    def as_tiling(self, shape: Shape) -> Tiling | None:
        """The same by axes, if it can be put so."""
        return self.tiling or Tiling.row_major(shape, self.period)

    def serves(self, wanted: "Layout") -> bool:
        """Whether a program that asks for `wanted` can take an array that lies like this."""
        return (self.period, self.tiling) == (wanted.period, wanted.tiling) and self.clean >= wanted.clean

    def blocks(self, size: int) -> int:
        """How many ciphertexts `size` entries take."""
        return self.tiling.count if self.tiling else max(-(-size // self.period), 1)

    def pack(self, flat: np.ndarray) -> np.ndarray:
        """`[*batch, size]` to `[*batch, blocks, period]`."""
        *batch, size = flat.shape
        if self.tiling:
            return self.tiling.pack(flat.reshape((*batch, *self.tiling.shape)))
        padded = np.pad(flat, [(0, 0)] * len(batch) + [(0, self.blocks(size) * self.period - size)])
        return padded.reshape(*batch, self.blocks(size), self.period)

    def unpack(self, blocks: np.ndarray, size: int) -> np.ndarray:
        """`[*batch, blocks, period]` to `[*batch, size]`."""
        entries = self.tiling.unpack(blocks) if self.tiling else blocks
        return entries.reshape(*blocks.shape[:-2], -1)[..., :size]


@dataclasses.dataclass(frozen=True)
class Structure:
    """The pytree whose leaves one flat array holds, one after another."""

    treedef: PyTreeDef
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, tree: Any) -> "Structure":
        """The structure of a pytree of arrays."""
        leaves, treedef = jax.tree.flatten(tree)
        return cls(treedef, tuple(tuple(np.shape(x)) for x in leaves))

    def split(self, flat: Any) -> Any:
        """`[*batch, size]` as the pytree, with those batch axes on each leaf."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        parts = zip([0, *ends], ends, self.shapes, strict=False)
        return self.treedef.unflatten(
            [flat[..., a:b].reshape(flat.shape[:-1] + shape) for a, b, shape in parts]
        )


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class _ArraySpec:
    shape: Shape
    dtype: np.dtype | None
    range: Range | None
    labels: Labels | None = dataclasses.field(kw_only=True)

    def __init__(self, shape: Any, dtype: Any = None, range: Any = None, *, labels: Any = None) -> None:
        sizes = (shape,) if isinstance(shape, numbers.Integral) else shape
        if not isinstance(sizes, tuple | list) or not all(
            isinstance(s, numbers.Integral) and int(s) >= 0 for s in sizes
        ):
            raise InputError(
                f"a shape is a tuple of sizes, such as (8,), not {shape!r}. "
                "Leave a batch axis of any size out, and encrypt with batch_dims=1."
            )
        try:
            dtype = None if dtype is None else np.dtype(dtype)
        except TypeError:
            raise InputError(f"{dtype!r} is not a dtype. To give bounds, write range=(low, high).") from None
        if dtype is not None and dtype.kind != "b" and not jnp.issubdtype(dtype, jnp.number):
            raise InputError(f"{dtype} is not a numeric dtype.")
        shape = tuple(map(int, sizes))
        labels = _range_labels(range, shape) if labels is None else checked_labels(labels, shape)
        bounds = None if range is None else _read_range(range, shape, labels)
        vars(self).update(shape=shape, dtype=dtype, range=bounds, labels=labels)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    @property
    def is_complex(self) -> bool:
        """Whether entries are complex. A range then bounds the real and the imaginary parts alike."""
        return self.dtype is not None and self.dtype.kind == "c"

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest value of each entry; infinite where there is no range."""
        low, high = self.range or (-np.inf, np.inf)
        return np.broadcast_to(low, self.shape), np.broadcast_to(high, self.shape)

    def covers(self, other: "_ArraySpec") -> bool:
        """Whether this range holds all of the other's, for a spec of the same shape."""
        if self.range is None or self.range == other.range:
            return True
        (low, high), (other_low, other_high) = self.bounds(), other.bounds()
        return bool(np.all((low <= other_low) & (other_high <= high)))

    def check_range(self, values: np.ndarray, cure: str) -> np.ndarray:
        """`values[*batch, *shape]`, refused if an entry is outside the range.

        A polynomial explodes at a small share of its interval's width beyond it, so the allowance for rounding is
        a share of the width. Further out, only a bound's own float32 rounding passes, and it becomes that bound.
        """
        if self.range is None:
            return values
        low, high = self.bounds()
        width = high - low

        def admitted(part: np.ndarray) -> np.ndarray:
            nearest = np.clip(part, low, high)
            excess = np.abs(part - nearest)
            outside = excess > np.minimum(np.abs(nearest) * 2.0**-23, width * 2.0**-22)
            if not outside.any():
                return part
            with np.errstate(over="ignore"):
                is_bound = (part == nearest.astype(np.float32)) & (excess <= width * 2.0**-10)
            if found := first_where(values, refused := np.asarray(outside & ~is_bound)):
                entry = tuple(np.argwhere(refused)[0][refused.ndim - len(self.shape) :])
                own = show_interval(float(low[entry]), float(high[entry]))
                name = f" of {show_labels([self.labels[entry[-1]]])}" if self.labels else ""
                raise RangeError(f"{found}, outside the declared range {own}{name}. {cure}")
            return np.where(outside, nearest, part)

        return admitted(values.real) + 1j * admitted(values.imag) if self.is_complex else admitted(values)

    def _describe(self, **details: Any) -> str:
        given: dict[str, Any] = {"dtype": self.dtype, "range": self.range and show_range(self.range)}
        given |= {"labels": self.labels and f"({show_labels(self.labels, 3)})", **details}
        parts = [str(self.shape), *(f"{k}={v}" for k, v in given.items() if v is not None)]
        return f"{type(self).__name__}({', '.join(parts)})"


class Public(_ArraySpec):
    """A clear argument, which the server knows. It is planned from its shape and range alone."""

    def __repr__(self) -> str:
        return self._describe()


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Encrypted(_ArraySpec):
    """An encrypted array. `dtype=None` is the caller's float type, and `int` or `bool` admits only whole numbers.

    `range=(low, high)` is public. Encryption refuses a value outside it, and the compiler then proves that
    nothing overflows. A bound may be an array that broadcasts to `shape`. `labels` name the entries along
    the last axis, and default to those of pandas bounds. Named values are then matched to them. The compiler fills
    in `params`, `level` and `layout` where they are None.

    With a `resolution`, which is public, the client rounds each value to a multiple of it, and comparisons are then
    exact. It may be an array, with 0 for an entry that has none. Whole numbers have a resolution of 1.

    A result with a range has bounds on its error: `noise` depends on the secret key, and `fit_error` does not. Each
    broadcasts to `shape`, and is None for a fresh value. Specs that differ only in these are equal.
    """

    params: Parameters | None
    level: int | None
    layout: Layout | None
    structure: Structure | None
    resolution: Any = dataclasses.field(kw_only=True)  # None, a float, or nested tuples of floats
    noise: Figure | None = dataclasses.field(kw_only=True, compare=False)
    fit_error: Figure | None = dataclasses.field(kw_only=True, compare=False)

    def __init__(
        self,
        shape: Any,
        dtype: Any = None,
        range: Any = None,
        *,
        params: Parameters | None = None,
        level: int | None = None,
        layout: Layout | None = None,
        structure: Structure | None = None,
        labels: Any = None,
        resolution: Any = None,
        noise: Any = None,
        fit_error: Any = None,
    ) -> None:
        super().__init__(shape, dtype, range, labels=labels)
        if self.is_whole:
            resolution = 1 if resolution is None else resolution
            vars(self)["dtype"] = np.dtype(bool if self.dtype == bool else np.int64)
        if self.dtype == bool:
            vars(self)["range"] = _read_range(
                [np.clip(end, 0, 1) for end in self.range or (0, 1)], self.shape, None
            )
        if resolution is not None:
            if self.is_complex:
                raise InputError("a resolution is for real numbers. Leave out resolution= or dtype=complex.")
            steps = read_resolution(by_name(resolution, self.labels), *self.bounds(), self.is_whole)
            resolution = nested(steps.tolist()) if steps.any() else None
        vars(self)["resolution"] = resolution
        for name, figure in (("noise", noise), ("fit_error", fit_error)):
            vars(self)[name] = self.range and read_figure(name, figure, self.shape)
        if params is not None:
            level = None if level is None else check_parameters(params).check_level(level)
            layout = layout or Layout.default(self.size, check_parameters(params).slots)
        elif level is not None:
            raise InputError("a level belongs to a parameter set. Pass params= beside level=.")
        if (tiling := getattr(layout, "tiling", None)) and (tiling.shape != self.shape or self.is_complex):
            raise InputError(
                f"this layout is for real arrays of the shape {tiling.shape} alone. Leave it out."
            )
        vars(self).update(params=params, level=level, layout=layout, structure=structure)

    @classmethod
    def tree(cls, example: Any, *, range: Any = None) -> "Encrypted":
        """The spec of a whole pytree of real arrays, shaped like `example` and packed densely."""
        example = jax.tree.map(_tree_leaf, example, is_leaf=_is_listed_array)
        structure = Structure.of(example)
        if not structure.shapes:
            raise InputError("this pytree has no arrays to encrypt.")
        return cls(sum(map(math.prod, structure.shapes)), range=range, structure=structure)

    @property
    def is_whole(self) -> bool:
        """Whether its dtype is int or bool."""
        return self.dtype is not None and self.dtype.kind in "biu"

    def of_any_width(self) -> "Encrypted":
        """Without a float width, which means nothing once a value is encrypted."""
        return self if self.is_whole else self.replace(dtype=complex if self.is_complex else None)

    def of_any_value(self) -> "Encrypted":
        """Without the range and the resolution, which hold for an argument and not for what is computed from it."""
        return self.replace(dtype=None if self.is_whole else self.dtype, range=None, resolution=None)

    def check_range(self, values: np.ndarray, cure: str) -> np.ndarray:
        """As for a clear argument, and rounded to the resolution. Whole numbers are never rounded."""
        if self.dtype is not None and self.is_whole:
            require_whole(values, self.dtype)
        values = super().check_range(values, cure)
        return values if self.resolution is None else rounded(values, self.resolution, *self.bounds())

    @property
    def blocks(self) -> int:
        """How many ciphertexts the array takes."""
        assert self.layout is not None
        return self.layout.blocks(self.size)

    @property
    def data_shape(self) -> Shape:
        """The shape of the residues. An array of several ciphertexts has a leading axis for them."""
        assert self.params is not None and self.level is not None
        return (*(self.blocks,) * (self.blocks > 1), 2, len(self.params.basis(self.level)), self.params.n)

    def __repr__(self) -> str:
        unusual = self.layout != Layout.default(self.size, self.params.slots) if self.params else None
        steps = np.unique(self.resolution or 0)
        resolution = f"{steps[0]:g}" + f" to {steps[-1]:g}" * (len(steps) > 1)
        return self._describe(
            resolution=None if self.resolution in (None, 1 if self.is_whole else None) else resolution,
            leaves=self.structure and len(self.structure.shapes),
            params=self.params and self.params.name,
            level=self.level,
            layout=self.layout if unusual else None,
        )


def _is_listed_array(x: Any) -> bool:
    leaves = jax.tree.leaves(x, lambda part: not isinstance(part, list))
    return (
        isinstance(x, list) and bool(leaves) and all(isinstance(v, numbers.Number | np.bool_) for v in leaves)
    )


def _tree_leaf(x: Any) -> Any:
    """A leaf of a tree's example: an array, anything else with a shape and a numeric dtype, or numbers."""
    if is_random_key(x):
        raise InputError(
            "a random key cannot be encrypted. Pack the weights alone: nnx.split(model, nnx.Param, ...)."
        )
    if getattr(getattr(x, "dtype", None), "kind", "O") not in "biufcV":
        x = as_numbers(x)
    if getattr(x.dtype, "kind", "") == "c":
        raise InputError("a packed tree holds real arrays. Encrypt a complex leaf as an array of its own.")
    return x


def _range_labels(bounds: Any, shape: Shape) -> Labels | None:
    """The names that pandas bounds give the last axis. A bound of one entry serves them all, and names none."""
    ends = bounds if isinstance(bounds, tuple | list) else ()
    return next((x for x in map(labels_of, ends) if x and shape[-1:] == (len(x),)), None)


def _read_range(bounds: Any, shape: Shape, labels: Labels | None) -> Range:
    if labels and isinstance(bounds, tuple | list):
        bounds = [x if getattr(x, "size", 0) == 1 else by_name(x, labels) for x in bounds]
    try:
        low, high = (as_numbers(bound) for bound in bounds)
        valid = np.broadcast_shapes(low.shape, high.shape, shape) == shape and np.isrealobj(low + high)
    except (TypeError, ValueError, InputError):
        valid = False
    if not valid or np.any(low > high):
        raise InputError(
            f"a range is (low, high): finite real numbers, or arrays that broadcast to {shape}, with low <= high. "
            f"{bounds!r} is not."
        )
    return nested(low.tolist()), nested(high.tolist())


def show_range(bounds: Range) -> str:
    """Such as "(-1, 1)", also for bounds by entry."""
    low, high = bounds
    text = show_interval(float(np.min(low, initial=np.inf)), float(np.max(high, initial=-np.inf)))
    return text if np.ndim(low) == np.ndim(high) == 0 else f"{text} at the widest"


def show_interval(low: float, high: float, digits: int = 6) -> str:
    """With so many digits, or with more if the interval is narrow for its distance from zero."""
    if 0 < high - low < math.inf:
        digits = min(max(digits, 4 + math.ceil(math.log10(max(abs(low), abs(high)) / (high - low)))), 16)
    return f"({low:.{digits}g}, {high:.{digits}g})"


def by_spec(specs: Sequence[Any], arrays: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each spec with its share of a flat list: one entry for an array, and one a leaf for a `ckks` value."""
    rest = iter(arrays)
    for spec in specs:
        yield spec, [next(rest) for _ in range(leaf_count(spec))]


def leaf_count(spec: Any) -> int:
    """How many arrays stand for an argument or result of this spec."""
    return 1 if isinstance(spec, _ArraySpec) else len(jax.tree.leaves(spec))
