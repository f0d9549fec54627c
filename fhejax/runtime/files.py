"""`save` and `load`, and their forms for bytes."""

import io
import numbers
import os
import sys
import types
import typing
from collections.abc import Collection
from typing import Any, BinaryIO, Literal

import jax
import numpy as np

from fhejax._display import show_bytes
from fhejax._jax import eagerly, x64
from fhejax.compiler.compilation import Compilation
from fhejax.errors import Error, FormatError, InputError
from fhejax.frontend.client import Client
from fhejax.frontend.interface import Interface
from fhejax.frontend.program import Program
from fhejax.runtime import container, disk
from fhejax.runtime.decoder import Decoder
from fhejax.runtime.encoder import Encoder

MAX_BYTES = 8 << 30

Materials = Literal["all", "none"] | Collection[str]


def save(obj: Any, file: disk.Place, *, allow_secret: bool = False, materials: Materials = "all") -> None:
    """Write any public object, or dicts, lists and tuples of those and of arrays, to a path or a binary file.

    A path gets the whole file or stays as it was. A `Client` needs `allow_secret=True`, and then only the owner
    may read the file. `materials` is "all", "none" or the names of those that a compilation takes along.
    """
    if not disk.is_path(file) and not hasattr(file, "write") and disk.is_path(obj):
        raise InputError("the object comes first: fhe.save(obj, path).")
    disk.write(file, *encode(obj, allow_secret, materials))


def dumps(obj: Any, *, allow_secret: bool = False, materials: Materials = "all") -> bytes:
    """The bytes that `save` would write."""
    return b"".join(encode(obj, allow_secret, materials)[0])


def load(
    file: disk.Place, *, expect: Any = None, max_bytes: int = MAX_BYTES, allow_insecure: bool = False
) -> Any:
    """What `save` wrote. It runs no code from the file, and any fault in the file is a `FormatError`.

    `expect` is the class, or a tuple of classes, that the object must have. `max_bytes` limits the file and the
    loaded arrays. Parameters that protect nothing need `allow_insecure=True`.
    """
    name = repr(os.fspath(file)) if isinstance(file, str | os.PathLike) else "this file"
    with disk.reading(file) as (opened, size):
        return decode(name, opened, size, expect, max_bytes, allow_insecure)


def loads(
    data: bytes, *, expect: Any = None, max_bytes: int = MAX_BYTES, allow_insecure: bool = False
) -> Any:
    """`load`, from the bytes that `dumps` gave."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"loads takes bytes, not {type(data).__name__}. For a path, use fhe.load.")
    return decode("these bytes", io.BytesIO(data), memoryview(data).nbytes, expect, max_bytes, allow_insecure)


def describe(path: str | os.PathLike[str]) -> str:
    """What a file holds, for people. It is checked as `load` checks it, and no secret is shown."""
    obj = load(path, max_bytes=room_for(_size(path)), allow_insecure=True)
    lines = [
        f"{os.fspath(path)}: {kind_of(obj)}, {show_bytes(_size(path))}, format version {container.VERSION}"
    ]
    secret = any(isinstance(leaf, Client) for leaf in _leaves(obj))
    return "\n  ".join([*lines, *["It holds a SECRET KEY."] * secret, *_details(obj)])


@x64
def encode(obj: Any, allow_secret: bool, materials: Materials) -> tuple[list[Any], bool]:
    """The file's bytes in pieces, and whether they hold a secret key."""
    selected: tuple[str, ...] | None
    if isinstance(materials, str) and materials in ("all", "none"):
        selected = None if materials == "all" else ()
    elif isinstance(materials, Collection) and not isinstance(materials, str):
        selected = tuple(map(str, materials))
    else:
        raise InputError(f'materials= is "all", "none" or a list of names, not {materials!r}.')
    encoder = Encoder(allow_secret is True, selected)
    with eagerly():
        content = encoder(obj)
    if encoder.unmatched:
        raise InputError(f"there is no material {min(encoder.unmatched)!r}. See compilation.materials.")
    return container.pack(kind_of(obj), content, encoder.tensors), encoder.has_secret


@x64
def decode(
    name: str,
    file: BinaryIO,
    size: int | None,
    expect: Any,
    max_bytes: int,
    insecure: bool,
    checksum: str | None = None,
) -> Any:
    """The object in an open file, which errors call `name`. With `checksum`, it must be that very file."""
    kinds = _expected(expect)
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real) or not max_bytes >= 0:
        raise InputError(f"max_bytes is a number of bytes, not {max_bytes!r}.")
    max_bytes = int(min(max_bytes, sys.maxsize))
    try:
        header = container.read_header(file, max_bytes, size)
        if checksum not in (None, container.checksum(header.raw)):
            raise FormatError("its file has been replaced by another. Restore it from a copy.")
        # The header names our own classes, so a file of another is turned away before its arrays are read.
        if kinds and all(kind.__module__.startswith("fhejax.") for kind in kinds):
            _require_kind(header.kind, kinds, header.kind in set(map(_class_name, _subclasses(kinds))))
        with eagerly():
            obj = Decoder(container.read_tensors(file, header), max_bytes, insecure is True).read(
                header.content
            )
        _require_kind(kind_of(obj), kinds, not kinds or isinstance(obj, kinds))
    except FormatError as error:
        raise FormatError(f"cannot load {name}: {error}") from None
    return obj


def _expected(expect: Any) -> tuple[type, ...]:
    if expect is None:
        return ()
    kinds = typing.get_args(expect) if isinstance(expect, types.UnionType) else expect
    kinds = tuple(kinds) if isinstance(kinds, tuple | list) else (kinds,)
    if not kinds or not all(isinstance(kind, type) for kind in kinds):
        raise InputError(f"expect= takes a class, such as fhe.Program, or a tuple of them, not {expect!r}.")
    return kinds


def _subclasses(kinds: Any) -> list[type]:
    return [found for kind in kinds for found in (kind, *_subclasses(kind.__subclasses__()))]


def _class_name(kind: type) -> str:
    return kind.__name__


def _require_kind(found: str, kinds: tuple[type, ...], fits: bool) -> None:
    if not fits:
        wanted = " or ".join(map(_class_name, kinds))
        raise FormatError(
            f"it holds {found[:60]!r}, and expect= asks for {wanted}. Check which file this is."
        )


def kind_of(obj: Any) -> str:
    """The `type` in the header of an object's file."""
    return "array" if isinstance(obj, np.ndarray | jax.Array) else type(obj).__name__


def room_for(size: int) -> int:
    """A `max_bytes` that a sound file of this size stays within, with its keys expanded."""
    return max(MAX_BYTES, 4 * size)


def _size(path: Any) -> int:
    return os.path.getsize(path) if disk.is_path(path) and os.path.exists(path) else 0


def _leaves(obj: Any) -> list[Any]:
    """As JAX finds them, but with no need for sortable dict keys, and with no program linked."""
    if isinstance(obj, Program):
        return [obj]
    children = obj.values() if isinstance(obj, dict) else jax.tree.leaves(obj, lambda x: x is not obj)
    return [leaf for child in children for leaf in ([child] if child is obj else _leaves(child))]


def _details(obj: Any) -> list[str]:
    if isinstance(obj, dict | list | tuple):
        items = list(obj.items() if isinstance(obj, dict) else enumerate(obj))
        lines = []
        for key, value in items[:20]:
            first, *rest = _details(value) or ["empty"]
            lines += [f"{key!r}: {first}", *(f"  {line}" for line in rest)]
        return lines + [f"and {len(items) - 20} more"] * (len(items) > 20)
    if isinstance(obj, np.ndarray | jax.Array):
        return [f"{obj.dtype}{list(obj.shape)}, in the clear"]
    lines = [repr(obj)]
    if isinstance(obj, Interface):
        inputs = [f"{name}: {spec}" for name, spec in zip(obj.names, obj.inputs, strict=True)]
        lines = [*inputs, f"result: {obj.outputs}", repr(obj.keys)]
    if isinstance(obj, Program | Compilation):
        lines = _program_details(obj)
    params = getattr(getattr(obj, "compilation", getattr(obj, "spec", obj)), "params", None)
    lines += [repr(params)] * (params is not None)
    return ["".join(c if c.isprintable() else "?" for c in line) for line in lines]


def _program_details(obj: Program | Compilation) -> list[str]:
    materials = (obj.compilation if isinstance(obj, Program) else obj).materials.values()
    try:
        lines = obj.summary().splitlines() if isinstance(obj, Program) else [repr(obj)]
    except Error:  # it has not been through every pass
        lines = [repr(obj)]
    bound = [f"bound: {', '.join(sorted(obj.bindings))}"] if getattr(obj, "bindings", None) else []  # type: ignore[union-attr]
    return [
        *lines,
        *bound,
        f"{len(materials)} materials in the clear, {show_bytes(sum(x.nbytes for x in materials))}",
    ]
