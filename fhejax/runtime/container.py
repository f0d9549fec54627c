"""The envelope: a safetensors file with a version, a checksum and a description of what its arrays mean."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from fhejax.errors import FormatError, InputError

VERSION = 1
MAX_HEADER_BYTES = 16 << 20

_DIGEST = re.compile(rb'"sha256":"([0-9a-f]{64})"')
_BLANK = b"0" * 64
_CHUNK = 16 << 20
_AGAIN = "Copy or save it again, in binary mode."


@dataclasses.dataclass(frozen=True)
class Header:
    """The start of a file, before its checksum has been checked."""

    raw: bytes
    kind: str
    content: str
    size: int  # of the whole file


def pack(kind: str, content: str, tensors: Mapping[str, np.ndarray]) -> list[Any]:
    """The file's bytes: those before the checksum, the checksum, and the rest. It has zeros in its own place."""
    if len(json.dumps(content)) + 128 * len(tensors) > MAX_HEADER_BYTES:
        raise InputError(
            f"this object takes more than {MAX_HEADER_BYTES >> 20} MiB to describe. Put long lists of numbers "
            "into arrays, and stack many ciphertexts into a batch."
        )
    metadata = {"format": "fhejax", "version": str(VERSION), "type": kind, "content": content}
    data = safetensors.numpy.save(dict(tensors), metadata | {"sha256": _BLANK.decode()})
    start, stop = _digest_span(data)
    return [memoryview(data)[:start], hashlib.sha256(data).hexdigest().encode(), memoryview(data)[stop:]]


def read_header(file: BinaryIO, max_bytes: int, available: int | None) -> Header:
    """Sizes are checked against the limit, and against the `available` bytes if those are known."""
    start = b"".join(_chunks(file, 9))
    if not start:
        raise FormatError("it is empty. Save it again, or rewind the file object.")
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or not 2 <= length <= MAX_HEADER_BYTES:
        text = b"fhejax" in start or start.startswith(b"#")
        cure = "Text loads with fhe.compiler.from_text." if text else "Pass a file that fhe.save wrote."
        raise FormatError(f"it is no fhejax file, or its first bytes are damaged. {cure}")
    _check_size(8 + length, max_bytes, None)
    raw = start + _exactly(file, length - 1)
    try:
        entries = json.loads(raw[8:])
        metadata = entries.pop("__metadata__", {})
        if metadata.get("format") != "fhejax":
            raise FormatError("it is a safetensors file, but not of fhejax. Pass one that fhe.save wrote.")
        if metadata["version"] != str(VERSION):
            raise FormatError(
                f"it has format version {metadata['version'][:20]!r}, and this fhejax reads version {VERSION}. "
                "Upgrade fhejax."
            )
        size = len(raw) + max([0, *(int(entry["data_offsets"][1]) for entry in entries.values())])
        header = Header(raw, str(metadata["type"]), str(metadata["content"]), size)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        raise FormatError(f"its header is damaged. {_AGAIN}") from None
    _check_size(size, max_bytes, available)
    return header


def read_tensors(file: BinaryIO, header: Header) -> dict[str, Any]:
    """The bytes of each array, once the checksum holds. It reads no further than this object's end."""
    data = _exactly(file, header.size - len(header.raw), header.raw)
    start, stop = _digest_span(header.raw)
    digest = hashlib.sha256(data[:start] + _BLANK)
    digest.update(memoryview(data)[stop:])
    if digest.hexdigest().encode() != data[start:stop]:
        raise FormatError(f"it was altered: its checksum does not match. {_AGAIN}")
    try:
        return {name: tensor["data"] for name, tensor in safetensors.deserialize(data)}
    except safetensors.SafetensorError as error:
        raise FormatError(f"its arrays do not fit its header ({str(error)[:200]}). {_AGAIN}") from None


def checksum(start: bytes) -> str:
    """The checksum that a file claims, from its first bytes."""
    return start[slice(*_digest_span(start))].decode()


def _digest_span(data: bytes) -> tuple[int, int]:
    if (found := _DIGEST.search(data)) is None:
        raise FormatError(f"it has no checksum. {_AGAIN}")
    return found.span(1)


def _check_size(size: int, max_bytes: int, available: int | None) -> None:
    if available is not None and size != available:
        state = "truncated" if size > available else "altered"
        raise FormatError(f"it is {state}: it has {available} bytes, and its header says {size}. {_AGAIN}")
    if size > max_bytes:
        raise FormatError(
            f"it takes {size} bytes or more, and max_bytes={max_bytes}. Raise that if you trust it."
        )


def _chunks(file: BinaryIO, count: int) -> list[bytes]:
    """Up to `count` bytes. Memory grows only as they arrive, whatever a header claims."""
    chunks = []
    while count and (chunk := file.read(min(count, _CHUNK))):
        chunks.append(chunk)
        count -= len(chunk)
    return chunks


def _exactly(file: BinaryIO, count: int, prefix: bytes = b"") -> bytes:
    chunks = _chunks(file, count)
    if missing := count - sum(map(len, chunks)):
        raise FormatError(f"it is truncated: at least {missing} bytes are missing. {_AGAIN}")
    return b"".join([prefix, *chunks])
