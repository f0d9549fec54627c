"""Modular arithmetic inside kernels, in FP64 or in integers behind one contract.

A *working value* is a signed integer that stands for its residue: a float64 when every prime of the
operation is below 2^50, an int64 for primes below 2^61. Bounds are in units of q, and every working
value stays within 4: 2^52 in FP64, where sums are exact, and under 2^63 in integers.

A *constant* is a working value prepared on the host: centred, and times 2^64 in integer mode, whose
product is Montgomery's. Kernels must be compiled without floating-point contraction.
"""

# Triton compiles what follows a `return` too, so a branch on types needs its `else`.
# ruff: noqa: RET505

import triton
import triton.language as tl

TWO_52_BITS = tl.constexpr(0x4330000000000000)
FOLD = tl.constexpr(4)  # a reduced sum takes this many products (0.75 each) and stays within 3.5


@triton.jit
def load_modulus(job: tl.tensor, FLOAT: tl.constexpr) -> tl.tuple:
    """The first words of a job, which `plans.Arithmetic.modulus` writes. The first entry is q."""
    if FLOAT:
        return tl.load(job).to(tl.float64, bitcast=True), tl.load(job + 1).to(tl.float64, bitcast=True)
    else:
        estimator = tl.load(job + 2)
        return (
            tl.load(job).to(tl.int64, bitcast=True),
            tl.load(job + 1).to(tl.int64, bitcast=True),
            (estimator >> 32).to(tl.int64) & 63,
            estimator.to(tl.int32),
            tl.load(job + 3).to(tl.int64, bitcast=True),
        )


@triton.jit
def _minus_quotient(x: tl.tensor, q_inverse: tl.tensor) -> tl.tensor:
    """-round(x / q), for |x / q| < 2^51: adding 1.5 * 2^52 leaves no bits for a fraction."""
    magic = tl.full((), 1.5 * 2**52, tl.float64)
    return magic - tl.fma(x, q_inverse, magic)


@triton.jit
def _digits(x: tl.tensor) -> tl.tuple:
    """Signed 32-bit digits, x = high * 2^32 + low: modulo 2^64, and exactly if x < 2^63 - 2^31."""
    low = x.to(tl.uint32)
    return ((x >> 32).to(tl.uint32) + (low >> 31)).to(tl.int32), low.to(tl.int32)


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c for 32-bit a and b, in one instruction. Written out, it becomes a 64-bit product of three."""
    return tl.inline_asm_elementwise("mad.wide.s32 $0, $1, $2, $3;", "=l,r,r,l", [a, b, c], tl.int64, True, 1)


@triton.jit
def _montgomery(v: tl.tensor, w: tl.tensor, q: tl.tensor, q_inverse: tl.tensor) -> tl.tensor:
    """(v * w - m * q) / 2^64 for the m that makes it exact, with |v| < 3.99 * 2^61 and |w| < 2^61.

    With signed digits the two products of low digits differ by less than 2^63, so they are never computed:
    rounding the middle digits' sum to a multiple of 2^32 accounts for them. Work on w alone is shared.
    """
    v1, v0 = _digits(v)
    w1, w0 = _digits(w)
    m1, m0 = _digits(v * (w * q_inverse))
    q1, q0 = _digits(-q)
    middle = _multiply_add(v1, w0, _multiply_add(v0, w1, tl.full((), 2**31, tl.int64)))
    rest = _multiply_add(m1, q0, _multiply_add(m0, q1, middle & 0xFFFFFFFF))  # one sum could overflow
    return _multiply_add(v1, w1, _multiply_add(m1, q1, (middle >> 32) + (rest >> 32)))


@triton.jit
def product(v: tl.tensor, w: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    """v * w mod q (over 2^64 in integer mode). For bounds a and b with a * b < 2, within 1/2 + a * b / 4.

    In FP64, `high + low` is the exact product. The quotient is below a * b * 2^50 < 2^51. The roundings of
    `high` and of 1/q each move it by at most a * b / 8, and the remainder is exact because it is below
    2^53. The unit of `a` may be another prime's, as in base conversion: only |v| <= a * 2^50 (2^61) is used.
    In integers the result is within 1/2 + a * b / 8, which keeps every later factor within 3.99.
    """
    q = modulus[0]
    if q.dtype == tl.float64:
        high = v * w
        low = tl.fma(v, w, high * -1.0)  # -high would be 0 - high, a seventh instruction
        return tl.fma(_minus_quotient(high, modulus[1]), q, high) + low
    else:
        return _montgomery(v, w, q, modulus[1])


@triton.jit
def reduce(x: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    """x mod q for x within 4: exactly centred in FP64, within 1/2 + 2^-24 in integers.

    x / q is more than 2^-51 away from a half, and the rounding of 1/q moves it by at most 2^-51.
    """
    q = modulus[0]
    if q.dtype == tl.float64:
        return tl.fma(_minus_quotient(x, modulus[1]), q, x)
    else:
        top = ((x << modulus[2]) >> 32).to(tl.int32)
        quotient = (_multiply_add(top, modulus[3], tl.full((), 2**55, tl.int64)) >> 56).to(tl.int32)
        return x - quotient.to(tl.int64) * q


@triton.jit
def centre(x: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    """The one representative in (-q/2, q/2), for x within 4."""
    q = modulus[0]
    x = reduce(x, modulus)
    if q.dtype != tl.float64:
        x = tl.where(x > q >> 1, x - q, tl.where(x < -(q >> 1), x + q, x))
    return x


@triton.jit
def settle(x: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    """Finish a sum (within 4) of products of two values, neither a constant. The result is within 0.76."""
    if modulus[0].dtype == tl.float64:
        return reduce(x, modulus)
    else:
        return product(x, modulus[4], modulus)  # 2^128, which undoes both divisions by 2^64


@triton.jit
def from_bits(word: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    """A working value or a constant, from the uint64 that holds its bits."""
    return word.to(modulus[0].dtype, bitcast=True)


@triton.jit
def to_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint64, bitcast=True)


@triton.jit
def from_residue(word: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    """A residue in [0, q) as a working value, within 1."""
    if modulus[0].dtype == tl.float64:
        return (word | TWO_52_BITS).to(tl.float64, bitcast=True) - tl.full((), 2.0**52, tl.float64)
    else:
        return word.to(tl.int64, bitcast=True)


@triton.jit
def to_residue(x: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    """The residue in [0, q) of a working value strictly within 1."""
    q = modulus[0]
    if q.dtype == tl.float64:
        two_52 = tl.full((), 2.0**52, tl.float64)
        return to_bits(x + tl.where(x < 0, two_52 + q, two_52)) ^ TWO_52_BITS
    else:
        return to_bits(x + ((x >> 63) & q))


@triton.jit
def reduce_all(xs: tl.tuple, modulus: tl.tuple) -> tl.tuple:
    return [reduce(x, modulus) for x in xs]


@triton.jit
def rarely() -> None:
    """Marks a branch that is not always taken. The empty assembly keeps LLVM from computing it every time."""
    tl.inline_asm_elementwise("", "=r", [], tl.int32, False, 1)


@triton.jit
def fold(xs: tl.tuple, modulus: tl.tuple) -> tl.tuple:
    """`reduce_all` under a rare condition."""
    rarely()
    return reduce_all(xs, modulus)


@triton.jit
def zeros(like: tl.tensor, modulus: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT empty sums, shaped like `like`."""
    xs: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        xs += (tl.full(like.shape, 0, modulus[0].dtype),)
    return xs
