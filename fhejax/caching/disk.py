"""XLA executables on disk, so that a second process does not compile them again.

An entry's name is a hash of the compiler, the device and what was compiled: its structure with fhejax's source or,
where a user's code has a part, the lowered module. So an entry can never be stale. Modules hold no keys, weights or
data: those are operands.
"""

import contextlib
import functools
import hashlib
import os
import pathlib
import pickle
import platform
import tempfile
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from fhejax.caching import sources

_MAX_BYTES = 4 << 30  # a transformer's pieces take over half a GiB
_EDITION = "3"  # of the entries' format
_TRIMMED_AFTER = 1 << 25  # bytes that a process stores between two looks at the whole folder
_untrimmed: dict[pathlib.Path, int] = {}


def directory() -> pathlib.Path | None:
    """$FHEJAX_CACHE_DIR, by default fhejax in the user's cache folder. An empty value turns the cache off."""
    chosen = os.environ.get("FHEJAX_CACHE_DIR")
    # An executable that JAX's own cache has loaded serializes without its code, and would fail when called.
    if chosen == "" or jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return None
    try:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        root = pathlib.Path(chosen or os.path.join(home, "fhejax")).expanduser()
        for folder in (root, root / "executables"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(folder.stat()):
                return None
    except (OSError, RuntimeError):
        return None
    return folder


def _is_private(status: os.stat_result) -> bool:
    """An entry is code, so a folder that others can write to is never used: they could swap what it holds."""
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def compile_cached(
    lower: Callable[[], jax.stages.Lowered], device: Any, structure: str | None = None, facts: str = ""
) -> jax.stages.Compiled:
    """`lower().compile()` for one device, through the cache. A damaged or unwritable entry only costs time.

    If a `structure` settles what `lower` gives, a hit does not call it. `facts` are whatever else tells entries apart.
    """
    folder = directory()
    if folder is None:
        return lower().compile()
    lower, source = functools.cache(lower), structure and sources.at_import()
    if structure and source:
        identity = [source, structure]
    else:
        identity = [lower().as_text(), repr((lower().in_tree, lower().out_tree, lower().in_avals))]
    path = (
        folder
        / hashlib.sha256("\0".join([_EDITION, facts, *identity, _compiler(device)]).encode()).hexdigest()
    )
    with contextlib.suppress(Exception):
        code, arguments, results = pickle.loads(zlib.decompress(path.read_bytes()))  # which checks a checksum
        compiled = serialize_executable.deserialize_and_load(
            code, arguments, results, backend=device.client, execution_devices=[device]
        )
        path.touch()
        return compiled
    compiled = lower().compile()
    if not source or sources.are_unchanged():  # kernels are imported late, and may be newer than the digest
        with contextlib.suppress(
            OSError, ValueError, NotImplementedError, RuntimeError, pickle.PicklingError
        ):
            _store(path, zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)), 1))
    return compiled


@functools.cache
def _compiler(device: Any) -> str:
    processor = platform.machine() + platform.processor()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        processor += next((line for line in lines if line.startswith(("flags", "Features"))), "")
    versions = (
        jax.__version__,
        jaxlib.__version__,
        device.client.platform_version,
        np.__version__,
        platform.python_version(),
    )
    settings = {name: x for name, x in sorted(jax.config.values.items()) if type(x) in (bool, int, str)}
    return repr((versions, device.device_kind, device.id, processor, os.environ.get("XLA_FLAGS"), settings))


def _store(path: pathlib.Path, content: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)
    _untrimmed[path.parent] = _untrimmed.get(path.parent, _TRIMMED_AFTER) + len(content)
    if _untrimmed[path.parent] < _TRIMMED_AFTER:
        return
    _untrimmed[path.parent] = 0
    entries = sorted(
        ((entry.stat(), entry.path) for entry in os.scandir(path.parent)), key=lambda e: -e[0].st_mtime
    )
    total = 0
    for status, name in entries:
        total += status.st_size
        if total > _MAX_BYTES:
            os.unlink(name)
