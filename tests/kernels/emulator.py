"""Runs Triton kernels on the CPU with NumPy, bit for bit, as a launcher.

Triton's own interpreter runs one program at a time and its `fma` rounds twice. Here all programs run at once,
along a leading axis, until a branch splits them. Memory is checked: an access out of bounds, a read of a word
that no kernel wrote, and two different values for one word are errors. So is a signed sum that overflows.
"""

import functools
import operator
import types

import jax
import numpy as np
import triton
import triton.language

POISON = np.uint64(0x7FF8DEAD7FF8BEEF)  # neither a residue nor a working value


class Divergence(Exception):
    """The programs disagree on a condition or a loop count, given for each."""


def _align(*values):
    """Arrays that broadcast, with the programs' axis kept in front. Python numbers stay weakly typed."""
    rank = max(v.data.ndim for v in values if isinstance(v, Tensor))
    return [
        v.data.reshape(v.data.shape[:1] + (1,) * (rank - v.data.ndim) + v.shape)
        if isinstance(v, Tensor)
        else v
        for v in values
    ]


def _binary(function, reflected=False):
    def apply(a, b):
        if isinstance(b, Pointer):
            return NotImplemented
        x, y = _align(b, a) if reflected else _align(a, b)
        result = function(x, y)
        assert result.dtype != np.float64 or np.float64 in (a.dtype, getattr(b, "dtype", None)), "mixed signs"
        if result.dtype.kind == "i" and function in (operator.add, operator.sub):
            assert not np.any((x ^ result) & ((y if function is operator.add else ~y) ^ result) < 0), (
                "overflow"
            )
        if result.dtype == np.float64 and function in (operator.add, operator.sub):
            assert np.all(abs(result) <= 2.0**53), "inexact sum"
        return Tensor(result)

    return apply


class Tensor:
    """`data` is [programs or 1, *shape]."""

    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape[1:], data.dtype

    def to(self, dtype, bitcast=False):
        return Tensor(self.data.view(dtype) if bitcast else self.data.astype(dtype))

    def __neg__(self):
        return 0 - self

    def __index__(self):
        assert self.shape == ()
        if np.any(self.data != self.data[0]):
            raise Divergence(self.data)
        return int(self.data[0])

    def __bool__(self):
        return bool(self.__index__())


for _name in ("add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor"):
    setattr(Tensor, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Tensor, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Tensor, f"__{_name}__", _binary(getattr(operator, _name)))


class Pointer:
    def __init__(self, array, offset):
        self.array, self.offset = array, offset

    def __add__(self, step):
        return Pointer(self.array, self.offset + step)

    def indices(self, mask):
        index, mask = np.broadcast_arrays(*_align(self.offset, mask))
        assert np.all(~mask | ((index >= 0) & (index < self.array.size))), "out of bounds"
        return index, mask


def _load(pointer, mask=True, other=0, **hints):
    index, mask = pointer.indices(mask)
    words = np.where(mask, pointer.array[np.where(mask, index, 0)], pointer.array.dtype.type(other))
    assert not np.any(words == POISON), "read of an unwritten word"
    return Tensor(words)


def _store(pointer, value, mask=True, **hints):
    assert value.dtype == pointer.array.dtype
    index, mask, words = np.broadcast_arrays(*pointer.indices(mask), _align(value, pointer.offset)[0])
    index, words = index[mask], words[mask]
    old = pointer.array[index]
    pointer.array[index] = words
    assert np.all(((old == POISON) | (old == words)) & (pointer.array[index] == words)), "conflicting stores"


def _where(condition, a, b):
    if isinstance(a, Pointer):
        if a.array is b.array:
            return Pointer(a.array, _where(condition, a.offset, b.offset))
        if condition.shape:  # each thread has its own array
            return Pointer(
                np.concatenate([a.array, b.array]), _where(condition, a.offset, b.offset + a.array.size)
            )
        return a if condition else b
    return Tensor(np.where(*_align(condition, a, b)))


def _two_sum(a, b):
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _halves(a):
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def fused_multiply_add(a, b, c):
    """a * b + c rounded once: an exact product and sum, whose errors are added with rounding to odd."""
    (a1, a0), (b1, b0), high = _halves(a), _halves(b), a * b
    total, error = _two_sum(c, high)
    rest, lost = _two_sum(error, ((a1 * b1 - high) + a1 * b0 + a0 * b1) + a0 * b0)
    even = (lost != 0) & (rest.view(np.int64) & 1 == 0)
    return total + np.where(even, np.nextafter(rest, np.copysign(np.inf, lost)), rest)


def _multiply_add(a, b, c):
    assert a.dtype == b.dtype == np.int32
    return a.to(np.int64) * b.to(np.int64) + c


def _reverse_bits(x):
    return sum(((x >> bit) & 1) << (31 - bit) for bit in range(32))


def _load_pair(pointer):
    assert not np.any(pointer.offset.data % 2), "misaligned"
    return _load(pointer), _load(pointer + 1)


def _from_lane(x, lane):
    if isinstance(x, Pointer):
        return Pointer(x.array, _from_lane(x.offset, lane))
    return Tensor(np.repeat(x.data[:, operator.index(lane) :: 32], 32, axis=1))


def _advance(step, size, pointer):
    assert step.dtype == np.int32 and np.all(step.data >= 0)
    return pointer + step.to(np.int64) * (size.to(np.int64) // 8)


def _assembly(text, constraints, values, *rest):
    """Runs the entry whose key is the longest start of `text`."""
    start = max((key for key in _ASSEMBLY if text.startswith(key)), key=len)
    assert start or not text, f"no emulation of {text}"
    return _ASSEMBLY[start](*values)


_ASSEMBLY = {
    "": lambda: None,
    "{ .reg .b32 a, b;": _from_lane,
    "shfl.sync.idx.b32": _from_lane,
    "mad.wide.u32": _advance,
    "{ .reg .pred p;": lambda pointer, wanted: _load(pointer, wanted != 0),
    "mad.wide.s32": _multiply_add,
    "prefetch.global.L2": _load,
    "ld.global.nc.L1::no_allocate.L2::128B.b64": _load,
    "brev.b32": lambda x: Tensor(_reverse_bits(x.data)),
    "ld.global.nc.b64": _load,
    "ld.global.nc.v2.b64": _load_pair,
    "st.global.b64": _store,
}


def _language(programs, grid):
    """What kernels see as `tl`. `programs` is [3, count]."""
    return types.SimpleNamespace(
        **{name: np.dtype(name) for name in ("float64", "int64", "uint64", "int32", "uint32")},
        program_id=lambda axis: Tensor(programs[axis]),
        num_programs=lambda axis: Tensor(np.array([grid[axis]], np.int32)),
        arange=lambda start, stop: Tensor(np.arange(start, stop, dtype=np.int32)[None]),
        full=lambda shape, value, dtype: Tensor(np.full((1, *shape), value, dtype)),
        static_range=range,
        range=lambda *bounds, **hints: range(*bounds),
        load=_load,
        store=_store,
        where=_where,
        fma=lambda *values: Tensor(fused_multiply_add(*_align(*values))),
        inline_asm_elementwise=_assembly,
        join=lambda a, b: Tensor(np.stack(np.broadcast_arrays(a.data, b.data), axis=-1)),
        split=lambda x: (Tensor(x.data[..., 0]), Tensor(x.data[..., 1])),
        reshape=lambda x, shape: Tensor(x.data.reshape(len(x.data), *shape)),
        permute=lambda x, order: Tensor(x.data.transpose(0, *(axis + 1 for axis in order))),
    )


def emulated(function, programs=((0,),) * 3, grid=(1, 1, 1), replace=None):
    """A Triton function as a Python function of `Tensor`s, for the given programs. `replace` swaps names."""
    language = _language(np.asarray(programs, np.int32), grid)

    @functools.cache
    def rebuild(python):
        scope = dict(python.__globals__)
        for name in set(python.__code__.co_names).union(
            *(c.co_names for c in python.__code__.co_consts if isinstance(c, types.CodeType))
        ):
            value = scope.get(name)
            if replace and name in replace:
                scope[name] = replace[name]
            elif isinstance(value, triton.JITFunction):
                scope[name] = rebuild(value.fn)
            elif isinstance(value, triton.language.constexpr):
                scope[name] = value.value
        return types.FunctionType(python.__code__, scope | {"tl": language})

    return rebuild(function.fn)


def _run(kernel, grid, results, *operands):
    outputs = [np.full(result.shape, POISON) for result in results]
    zero = Tensor(np.zeros(1, np.int64))
    pointers = [Pointer(np.asarray(x).reshape(-1), zero) for x in (*operands, *outputs)]
    pending = [np.indices(grid).reshape(3, -1)]
    while pending:
        programs = pending.pop()
        try:
            emulated(kernel.function, programs, grid)(*pointers, **dict(kernel.constants))
        except Divergence as divergence:
            (values,) = divergence.args
            pending += [programs[:, values == value] for value in np.unique(values)]
    return outputs


def through_emulator(kernel, grid, operands, results, capability):
    """A launcher for concrete arrays, outside jit."""
    return list(map(jax.numpy.asarray, _run(kernel, grid, results, *operands)))
