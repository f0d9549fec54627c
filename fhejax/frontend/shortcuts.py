"""Calls that skip their checks, because a call of the very same kind has passed them.

The checks read only metadata: the arguments' tree, which holds every spec, level and key identity, and their arrays'
types. So the first call of a kind is recorded. If all it did was to hand those arrays to one executable and wrap the
results, later calls do only that. A call that converts a clear argument or drops a level is checked each time.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Tracer

from fhejax._jax import PyTreeDef, ambient_mesh, is_mapped, is_staging, refuse_forked
from fhejax.ckks.keys import EvaluationKeys, ambient_keys
from fhejax.compiler.linking import launches
from fhejax.compiler.linking.watching import is_watched
from fhejax.ring import registry

_MOST = 32  # kinds of call that are kept for one set of keys


class _Shortcut(NamedTuple):
    run: launches.Run
    operands: tuple[int, ...]  # positions among the arguments' arrays
    results: tuple[int, ...]  # among those arrays and the executable's results
    tree: PyTreeDef


class Shortcuts:
    """Those of one callable. They keep no keys alive."""

    def __init__(self) -> None:
        self._keyless: dict[Hashable, _Shortcut] = {}
        self._by_keys: weakref.WeakKeyDictionary[Any, dict[Hashable, _Shortcut]] = weakref.WeakKeyDictionary()

    def call(self, checked: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`checked(*args, **kwargs)`."""
        named = dict(kwargs)
        given = named.pop("keys", None)
        keys = ambient_keys() if given is None else given
        kind, arrays = _kind(args, named, given is None)
        if kind is None or not (keys is None or type(keys) is EvaluationKeys):
            return checked(*args, **kwargs)
        known = self._keyless if keys is None else self._by_keys.setdefault(keys, {})
        if (shortcut := known.get(kind)) is not None:
            refuse_forked()
            with jax.enable_x64(True):
                arrays += shortcut.run([arrays[i] for i in shortcut.operands])
            return shortcut.tree.unflatten([arrays[i] for i in shortcut.results])
        with launches.recording() as made:
            result = checked(*args, **kwargs)
        if len(made) == 1 and made[0] and (shortcut := _shortcut(arrays, made[0], result)):
            if len(known) >= _MOST:
                known.clear()
            known[kind] = shortcut
        return result


def _kind(args: tuple[Any, ...], named: dict[str, Any], keyless: bool) -> tuple[Hashable | None, list[Any]]:
    """All that the checks can read of a call, and its arrays. None for a call that takes the long way."""
    if ambient_mesh.value is not None or is_watched() or launches.current.get() is not None:
        return None, []
    try:
        arrays, tree = jax.tree_util.tree_flatten((args, named))
    except (TypeError, ValueError):
        return None, []
    types: list[Any] = []
    first: dict[int, int] = {}  # a record cannot tell apart the places of an array that comes twice
    traced = False
    for i, x in enumerate(arrays):
        if isinstance(x, Tracer) and is_mapped(x):
            traced, place = True, jax.typeof(x)
        elif isinstance(x, Tracer) or not isinstance(x, jax.Array):
            return None, []
        else:
            place = x.sharding
        types.append((x.shape, x.dtype, place, first.setdefault(id(x), i)))
    if traced and is_staging():
        return None, []
    modes = jax.enable_x64.value, registry.selected_backend(), registry.generation()
    return (tree, keyless, *modes, *types), arrays


def _shortcut(arrays: Sequence[Any], launch: launches.Launch, result: Any) -> _Shortcut | None:
    given = {id(x): i for i, x in enumerate(arrays)}
    known = given | {id(y): i for i, y in enumerate(launch.results, len(arrays))}
    leaves, tree = jax.tree.flatten(result)
    if any(id(x) not in given for x in launch.operands) or any(id(y) not in known for y in leaves):
        return None
    operands, results = tuple(given[id(x)] for x in launch.operands), tuple(known[id(y)] for y in leaves)
    return _Shortcut(launch.run, operands, results, tree)
