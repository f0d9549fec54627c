"""Every supported operation, simulated against JAX's own result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fhejax as fhe
from tests.support import UNIT, simulated, uniform

MASK = uniform(3, 5) > 0
SOLVABLE = uniform(4, 4) + 3 * np.eye(4)
COMPLEX = fhe.Encrypted((6,), complex, UNIT)


def public(*shape, range=UNIT, dtype=None):
    return fhe.Public(shape, dtype, range)


def conv(x, k, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(
        x, k, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
    )


@jax.custom_jvp
def cube(x):
    return x * x * x


cube.defjvp(lambda primals, tangents: (cube(*primals), 3 * primals[0] ** 2 * tangents[0]))


def recurrence(xs):
    return lax.scan(lambda h, x: (0.5 * h * x + x, h.sum()), jnp.zeros(3), xs)


def descent(x, y):
    def step(w, i):
        rows, targets = lax.dynamic_slice_in_dim(x, 2 * i, 2), lax.dynamic_slice_in_dim(y, 2 * i, 2)
        return w - 0.1 * jax.grad(lambda w: jnp.mean((rows @ w - targets) ** 2))(w), None

    return lax.scan(step, jnp.zeros(3), jnp.arange(2))[0]


CASES = {
    "identity": (lambda x: x, 5),
    "scalars": (lambda x, y: x * y - 3 * x + 0.25, (), ()),
    "empty": (lambda x, y: (x + 1, x.sum() + y), (0, 3), 2),
    "empty product": (lambda x, y: x @ np.ones((0, 2)) + y, (3, 0), 2),
    "broadcast": (lambda x, y, z: x * y - z, (3, 1, 5), (4, 1), ()),
    "negate and divide": (lambda x: -x / 3 - (1 - x) / uniform(7), 7),
    "powers": (lambda x: (x**0, x**1, x**2.0, x**5, x**11, jnp.square(x)), 5),
    "mixed depths": (lambda x, y: x**4 + y * x + 0.3 * y - x, 5, 5),
    "sum": (lambda x: (x.sum(), x.sum(0), x.sum((0, 2)), x.sum(-1, keepdims=True)), (3, 4, 5)),
    "mean and var": (lambda x: (x.mean(), x.var(), x.var(0, ddof=1), x.mean(1)), (6, 5)),
    "prod": (lambda x: (x.prod(), x.prod(0), x.prod(1)), (3, 5)),
    "prod across ciphertexts": (lambda x: (1 + x / 50).prod(0), (7, 30)),
    "cumsum": (lambda x: (x.cumsum(), x.cumsum(0), lax.cumsum(x, 1, reverse=True)), (9, 17)),
    "reshape and transpose": (lambda x: x.reshape(4, 15).T.reshape(5, 3, 4).swapaxes(0, 2), (3, 4, 5)),
    "slice": (lambda x: (x[1:, ::2], x[-1], x[::-1, 3], x[None, 2, 1]), (3, 5)),
    "index": (
        lambda x: (x[np.array([2, 0, 2])], x[MASK], jnp.take(x, np.array([4, 9]), 1, fill_value=7)),
        (3, 5),
    ),
    "at set": (
        lambda x, y: (x.at[1].set(y), x.at[:, 2].set(3.0), jnp.zeros((3, 5)).at[np.array([2])].set(y)),
        (3, 5),
        5,
    ),
    "at add": (lambda x, y: (x.at[np.array([1, 1, 0, 9, 2]), 3].add(y), x.at[0].subtract(y)), (3, 5), 5),
    "at multiply": (lambda x, y: (x.at[1].multiply(y), x.at[:, 0].multiply(0.5)), (3, 5), 5),
    "update slice": (lambda x, y: lax.dynamic_update_slice(x, y, (1, 9)), (3, 5), (2, 2)),
    "join": (lambda x, y: (jnp.concatenate([x, np.ones(2), y]), jnp.stack([x, y * y], 1)), 40, 40),
    "split": (lambda x: (*jnp.split(x, [1, 4], 1), *jnp.unstack(x)), (2, 5)),
    "pad": (lambda x: [jnp.pad(x, (1, 2), mode) for mode in ("constant", "edge", "reflect", "wrap")], (3, 5)),
    "pad with a value": (lambda x, v: lax.pad(x, v, [(1, -1, 2)]), 5, ()),
    "flip and roll": (lambda x: (jnp.flip(x), jnp.roll(x, 4), jnp.roll(x, (1, -2), (0, 1))), (3, 5)),
    "tile and repeat": (
        lambda x: (jnp.tile(x, (2, 3)), jnp.repeat(x, 3, 0), jnp.repeat(x, np.array([0, 2]), 0)),
        (2, 5),
    ),
    "where": (lambda x, y: (jnp.where(MASK, x, y * y), jnp.where(MASK, 2.0, x), jnp.tril(x)), (3, 5), 5),
    "diagonals": (lambda x: (jnp.diag(x), jnp.diag(x[0]), jnp.trace(x), jnp.diff(x)), (4, 4)),
    "clear on the left": (lambda x: uniform(7, 5) @ x, 5),
    "clear on the right": (lambda x: x @ uniform(5, 90), (3, 5)),
    "wide": (lambda x: uniform(3, 150) @ x, 150),
    "dot": (lambda x, y: (x @ y, jnp.outer(x, y)), 11, 11),
    "matrix and vector": (lambda a, x: (a @ x, a.T @ (a @ x)), (5, 7), 7),
    "matrices": (lambda a, b: a @ b, (4, 4), (4, 4)),
    "batched matrices": (lambda a, b: a @ b, (5, 7, 3), (5, 3, 2)),
    "einsum": (lambda a, b: jnp.einsum("bij,jk,bkl->lbi", a, uniform(3, 4), b), (2, 2, 3), (2, 4, 3)),
    "covariance": (lambda x: jnp.cov(x, rowvar=False), (9, 3)),
    "convolution": (lambda x: conv(x, uniform(3, 3, 2, 3)), (1, 5, 6, 2)),
    "strided convolution": (lambda x: conv(x, uniform(3, 2, 2, 3), (2, 3), ((1, 2), (0, 1))), (2, 5, 6, 2)),
    "dilated convolution": (
        lambda x: conv(
            x, uniform(2, 3, 2, 2), padding=((1, 1), (2, 0)), lhs_dilation=(2, 1), rhs_dilation=(1, 2)
        ),
        (1, 4, 6, 2),
    ),
    "grouped convolution": (lambda x: conv(x, uniform(3, 3, 2, 6), feature_group_count=2), (1, 4, 4, 4)),
    "encrypted kernel": (lambda k: conv(uniform(1, 4, 4, 2), k), (3, 3, 2, 2)),
    "both convolved": (
        lambda x, k: (conv(x, k), jnp.convolve(x[0, 0, :, 0], k[0, :, 0, 0])),
        (1, 4, 4, 1),
        (2, 2, 1, 2),
    ),
    "pooling": (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 3), (2, 1), "SAME") / 6, (5, 6)),
    "polyval": (lambda x, c: (jnp.polyval(uniform(6), x), jnp.polyval(c, x)), 5, 3),
    "complex": (lambda z, x: (z * z.conj() + 1j * x, z.real * x, z.imag, lax.complex(x, 2 * x)), COMPLEX, 6),
    "fft": (lambda z: (jnp.fft.fft(z), jnp.fft.ifft(z, 8), jnp.fft.irfft(z)), COMPLEX),
    "real fft": (
        lambda x: (jnp.fft.rfft(x), jnp.fft.fft2(x), jnp.fft.irfft2(jnp.fft.rfft2(x) * 0.5)),
        (4, 6),
    ),
    "nested calls": (lambda x: jax.jit(cube)(x) + jax.checkpoint(jnp.square)(x) + lax.stop_gradient(x), 5),
    "inner vmap": (lambda x, y: jax.vmap(lambda a, b: jnp.roll(a, 1) @ b, (0, 1))(x, y), (3, 5), (5, 3)),
    "scan": (recurrence, (4, 3)),
    "reverse scan": (lambda x: lax.scan(lambda c, v: (c + v, c * v), 1.0, x, reverse=True), 4),
    "fori_loop": (lambda x: lax.fori_loop(0, 4, lambda i, v: 1 - 0.5 * v * v + 0.01 * i, x), 5),
    "while_loop": (
        lambda x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, x))[1],
        5,
    ),
    "known branches": (
        lambda x: (lax.cond(True, cube, jnp.sin, x), lax.switch(1, [jnp.exp, jnp.square], x)),
        5,
    ),
    "cond on an argument": (lambda x, t: lax.cond(t > 0, cube, jnp.negative, x), 5, public()),
    "where on an argument": (lambda x, t: jnp.where(t > 0, x, 0.5), 5, public(5)),
    "switch on an argument": (
        lambda x, i: lax.switch(i, [cube, jnp.negative, jnp.ones_like], x),
        5,
        public(range=(0, 3), dtype=np.int32),
    ),
    "grad": (lambda w, x: jax.grad(lambda w: jnp.sum((cube(x @ w) - 1) ** 2))(w), 3, (4, 3)),
    "grad of a convolution": (
        lambda x: jax.grad(lambda k: jnp.sum(conv(x, k) ** 2))(uniform(2, 2, 1, 1)),
        (1, 3, 3, 1),
    ),
    "minibatch descent": (descent, (4, 3), 4),
    "clear arguments": (lambda x, w, b: (x @ jnp.tanh(w) + b) * b / (2 + b), (2, 5), public(5, 9), public(9)),
    "clear kernel and mask": (
        lambda x, k, m: jnp.where(m > 0, conv(x, k), 1.0),
        (1, 4, 4, 2),
        public(3, 3, 2, 1),
        public(4, 1),
    ),
    "clear results": (lambda x, w: (x + 1, w * 2, 3.0), 5, public(2)),
    "unused argument": (lambda x, y: y, 3, 4),
    "cumprod": (lambda x: (x.cumprod(1), lax.cumprod(x, 0, reverse=True)), (5, 14)),
    "several exponents": (lambda x: (jnp.vander(x, 4), x ** np.array([0.0, 5, 2]), x.at[1].power(2)), 3),
    "device_put": (lambda x: jax.device_put(x) * 2, 3),
    "solve": (
        lambda x, a: (
            jnp.linalg.solve(np.stack([SOLVABLE, SOLVABLE.T]), jnp.stack([x, x * x])),
            lax.linalg.triangular_solve(a + 3 * np.eye(4), x.T, lower=True, transpose_a=True),
        ),
        (4, 2),
        public(4, 4),
    ),
    "large and complex fillings": (
        lambda x, z: (
            jnp.take(x, np.array([1, 9]), fill_value=1e15),
            jnp.take(z, np.array([9, 1]), fill_value=2 + 3j),
        ),
        3,
        COMPLEX,
    ),
    "transformed polyval": (
        lambda c, x: (
            jax.vmap(jnp.polyval, (None, 0))(c, x),
            jax.grad(lambda c, x: jnp.polyval(c, x).sum(), (0, 1))(c, x),
        ),
        5,
        5,
    ),
    "a broadcast that transposes": (
        lambda x, w: lax.broadcast_in_dim(x, (3, 4, 2), (2, 0)) * lax.broadcast_in_dim(w, (3, 4, 2), (1, 0)),
        (2, 3),
        public(4, 3),
    ),
    "clear random numbers": (lambda x: x * jax.random.uniform(jax.random.key(0), (5,)), 5),
    "indices that are arguments": (
        lambda x, i: (
            x[i[0]],
            x[:, i] ** 2,
            jnp.roll(x, i[1], 1),
            x.at[i[2]].set(x[0] * x[1]),
            jnp.zeros(9).at[i[0]].set(x[0, 0]),
            jnp.take(x + 1, 3 * i, 1, fill_value=7),
            lax.dynamic_update_slice(x, np.ones((1, 2)), (i[0], i[1])),
        ),
        (3, 5),
        public(3, range=(-4, 5), dtype=np.int32),
    ),
    "clear apply": (lambda x, w: x * w.at[1].apply(lambda v: v + 100), 4, public(4)),
    "casts": (lambda x: x.astype(complex).real + jnp.asarray(x, float), 5),
}


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    simulated(*CASES[name])


@pytest.mark.parametrize("name", ["sum", "wide", "matrices", "prod", "convolution", "clear arguments"])
def test_with_junk_left_in_the_spare_slots(name):
    simulated(*CASES[name], clear_unused=False)


@pytest.mark.parametrize("name", ["wide", "matrices", "join", "clear arguments", "complex"])
def test_with_parameters_of_the_compilers_choice(name):
    assert simulated(*CASES[name], params=None).interface.params.security >= 128
