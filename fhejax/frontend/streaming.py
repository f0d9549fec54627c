"""`Program.map`: a stream of batches, cut into pieces of one size, with a few pieces in flight.

It needs no thread. JAX's calls return before the device has finished, so the next piece is read and sent while the
last one is computed, and waiting for the oldest piece keeps the queue, and so the memory, bounded.
"""

import collections
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fhejax._jax import is_staging, is_traced, x64
from fhejax._progress import track
from fhejax.ckks.pytree import Pytree, to_device
from fhejax.ckks.values import Polynomials
from fhejax.compiler.linking.link import default_device
from fhejax.errors import Error, InputError
from fhejax.frontend.arguments import flatten
from fhejax.frontend.arrays import Packed

_PIECE_BYTES = 256 << 20  # arguments of this size fill a device, so larger pieces would only take memory


def stream(
    call: Callable[..., Any],
    names: Sequence[str],
    batches: Iterable[Any],
    batch_size: int | None,
    prefetch: int,
) -> Iterator[Any]:
    """`call` of each batch, in order. `names` are the arguments that a batch gives."""
    for option, value, least in (
        ("batch_size", 1 if batch_size is None else batch_size, 1),
        ("prefetch", prefetch, 0),
    ):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
            raise InputError(f"{option} is a whole number from {least} up, not {value!r}.")
    if is_staging():
        raise InputError("program.map cannot be traced. Under jax.jit, call the program on a batch.")
    if isinstance(batches, Pytree):  # iterating over it would index the array, not the batch
        batches = [batches]
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | str | bytes):
        raise InputError(f"map takes a list or an iterator of batches, not {type(batches).__name__}.")
    pieces = _Launcher(call, names, batch_size, prefetch).pieces(batches)
    total = len(batches) if isinstance(batches, Sized) else None
    return track(_results(pieces, prefetch), "Running batches", total)


def _arguments(names: Sequence[str], batch: Any) -> dict[str, Any]:
    """A batch is the only argument, or else a tuple or a dict of them."""
    if len(names) == 1:
        return {names[0]: batch}
    if isinstance(batch, tuple | list) and len(batch) == len(names):
        return dict(zip(names, batch, strict=True))
    if isinstance(batch, Mapping):
        return dict(batch)
    raise InputError(
        f"each batch must be a tuple or a dict of ({', '.join(names)}), and this is a {type(batch).__name__}. Pair "
        "streams with zip, and pass what all batches share as a keyword of map."
    )


@dataclasses.dataclass
class _Batch:
    """A result under construction. `items` is None where the batch runs in one piece, as it came."""

    items: int | None
    hosted: bool
    tree: Any = None
    arrays: list[Any] = dataclasses.field(default_factory=list)
    parts: list[list[Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Piece:
    batch: _Batch
    start: int
    last: bool
    outputs: list[Any]
    lent: list[np.ndarray]  # the host buffers that it reads


def _results(pieces: Iterator[_Piece], prefetch: int) -> Iterator[Any]:
    flying: collections.deque[_Piece] = collections.deque()

    def land(leave: int) -> Iterator[Any]:
        while len(flying) > leave:
            piece = flying.popleft()
            _collect(piece)
            if piece.last:
                yield jax.tree.unflatten(piece.batch.tree, piece.batch.arrays)

    while True:
        try:
            flying.append(next(pieces))
        except StopIteration:
            break
        except Exception:  # a bad batch must not cost the results before it
            yield from land(0)
            raise
        yield from land(prefetch)
    yield from land(0)


def _collect(piece: _Piece) -> None:
    batch, outputs = piece.batch, jax.block_until_ready(piece.outputs)
    if not batch.hosted:
        return
    outputs = [np.asarray(y) for y in outputs]
    if batch.items is None or (piece.start == 0 and all(len(y) == batch.items for y in outputs)):
        # On a CPU, an argument that is returned as it came still lies in our buffer.
        batch.arrays = [
            y.copy() if any(np.may_share_memory(y, x) for x in piece.lent) else y for y in outputs
        ]
        return
    batch.arrays = batch.arrays or [np.empty((batch.items, *y.shape[1:]), y.dtype) for y in outputs]
    for whole, y in zip(batch.arrays, outputs, strict=True):
        whole[piece.start : piece.start + len(y)] = y[: batch.items - piece.start]


class _Launcher:
    """Cuts batches into pieces and starts them. It owns the buffers that pieces are cut into."""

    def __init__(
        self, call: Callable[..., Any], names: Sequence[str], size: int | None, prefetch: int
    ) -> None:
        self._call, self._names, self._size = call, names, size
        self._any_size = size is None and default_device().platform == "cpu"  # which runs item by item
        self._hosted: collections.deque[dict[Any, np.ndarray]] = collections.deque(
            {} for _ in range(prefetch + 1)
        )
        self._placed: dict[Any, jax.Array] = {}  # one set is enough, since a device works in order

    def pieces(self, batches: Iterable[Any]) -> Iterator[_Piece]:
        """Each piece, once it has been handed to the device."""
        for number, batch in enumerate(batches):
            try:
                yield from self._pieces_of(batch)
            except Error as error:
                error.args = (f"batch {number}: {error}",)
                raise

    def _pieces_of(self, given: Any) -> Iterator[_Piece]:
        values, tree = flatten(_arguments(self._names, given))
        secret = {i: x.check() for i, x in enumerate(values) if isinstance(x, Packed | Polynomials)}
        if is_traced(values):
            raise InputError("program.map cannot be traced. Under jax.vmap, call the program itself.")
        items, cut = _leading_axis({i: x.batch_shape for i, x in secret.items()})
        placed = any(map(_is_spread, jax.tree.leaves([secret[i] for i in cut])))  # by the caller, on a mesh
        if self._any_size or placed or not items:
            items, cut = None, set()
        elif self._size is None:
            parts = -(-sum(secret[i].nbytes for i in cut) // _PIECE_BYTES)
            self._size = -(-items // parts)
        leading = [secret[i] for i in cut] or list(secret.values())
        batch = _Batch(items, any(isinstance(x, np.ndarray) for x in jax.tree.leaves(leading)))
        starts = range(0, items, self._size) if items and self._size else range(1)
        for start in starts:
            self._hosted.rotate()
            for i, value in secret.items():
                arrays, shell = jax.tree.flatten(value)
                begin = start if i in cut else None
                values[i] = jax.tree.unflatten(
                    shell, [self._stage((i, k), x, begin) for k, x in enumerate(arrays)]
                )
            outputs, batch.tree = jax.tree.flatten(self._call(**tree.unflatten(values)))
            if batch.hosted:
                for y in outputs:
                    y.copy_to_host_async()
            else:
                batch.arrays = self._assemble(batch, start, outputs)
            waited = outputs if batch.hosted or start != starts[-1] else batch.arrays
            yield _Piece(batch, start, start == starts[-1], waited, list(self._hosted[0].values()))

    @x64
    def _stage(self, place: Any, x: Any, start: int | None) -> Any:
        """One piece of x on the device, padded with copies of the last item. With no `start`, all of x."""
        shape: Any = x.shape if start is None else (self._size, *x.shape[1:])
        if isinstance(x, np.ndarray):
            # Always a copy: the transfer takes its time, and the caller may refill x for the next batch.
            buffer = self._hosted[0].get(place)
            if buffer is None or buffer.shape != shape:
                buffer = self._hosted[0][place] = np.empty(shape, x.dtype)
            part = x if start is None else x[start : start + len(buffer)]
            buffer[: len(part)] = part
            buffer[len(part) :] = part[-1:]
            return to_device(buffer)
        if x.shape == shape:
            return x
        spare = self._placed.pop(place, None)
        if spare is None or spare.shape != shape or spare.devices() != x.devices():
            spare = _empty_like(x, shape)
        self._placed[place] = _cut(spare, x, start)
        return self._placed[place]

    @x64
    def _assemble(self, batch: _Batch, start: int, outputs: list[Any]) -> list[Any]:
        if batch.items is None or batch.items == self._size:
            return outputs
        # A result that is the argument itself would be donated with the next cut, while we still wait for it.
        self._placed = {k: x for k, x in self._placed.items() if not any(x is y for y in outputs)}
        if any(map(_is_spread, outputs)):  # JAX chooses where the whole lies, so no buffer can be made ahead
            batch.parts.append(outputs)
            if start + len(outputs[0]) < batch.items:
                return []
            return [jnp.concatenate(parts)[: batch.items] for parts in zip(*batch.parts, strict=True)]
        wholes = batch.arrays or [_empty_like(y, (batch.items, *y.shape[1:])) for y in outputs]
        return [_paste(whole, y, start) for whole, y in zip(wholes, outputs, strict=True)]


def _leading_axis(shapes: Mapping[int, tuple[int, ...]]) -> tuple[int | None, set[int]]:
    """The length of the first batch axis, and the arguments that have it. The others broadcast along it."""
    try:
        batch = np.broadcast_shapes(*shapes.values())
    except ValueError:  # the call says so
        return None, set()
    if not batch or 0 in batch:
        return None, set()
    return batch[0], {i for i, shape in shapes.items() if len(shape) == len(batch) and shape[0] == batch[0]}


def _is_spread(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.sharding.num_devices > 1


def _empty_like(x: jax.Array, shape: Any) -> jax.Array:
    return jnp.zeros(shape, x.dtype, device=x.device if x.committed else None)


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _cut(spare: jax.Array, x: jax.Array, start: Any) -> jax.Array:
    return jnp.take(x, start + jnp.arange(len(spare)), axis=0, mode="clip")


@functools.partial(jax.jit, donate_argnums=0)
def _paste(whole: jax.Array, piece: jax.Array, start: Any) -> jax.Array:
    return whole.at[start + jnp.arange(len(piece))].set(piece, mode="drop", unique_indices=True)
