"""Flax modules run unmodified, with weights that are closed over, clear arguments, or encrypted."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import fhejax as fhe
from tests.support import DEEP, UNIT, levels_used, uniform, worst

IMAGE = uniform(1, 4, 4, 2)
SPEC = fhe.Encrypted(IMAGE.shape, range=UNIT)


@pytest.fixture(autouse=True, scope="module")
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


class Linen(nn.Module):
    training: bool = False

    @nn.compact
    def __call__(self, x):
        y = nn.BatchNorm(use_running_average=not self.training)(nn.Conv(2, (3, 3))(x))
        y = nn.avg_pool(x + y * y, (2, 2), strides=(2, 2))
        return nn.Dense(3)(y.reshape(len(y), -1))


@pytest.fixture(scope="module")
def variables():
    shapes = jax.eval_shape(Linen().init, jax.random.key(0), IMAGE)
    made = jax.tree.map(lambda x: uniform(*x.shape).astype(np.float32), shapes)
    made["batch_stats"]["BatchNorm_0"]["var"] += 1.5
    return made


def test_linen_with_weights_closed_over(variables):
    program = fhe.jit(lambda x: Linen().apply(variables, x)).compile(SPEC)
    assert worst(program.simulate(IMAGE), Linen().apply(variables, IMAGE)) < 1e-5
    assert levels_used(program) == 3


def test_linen_with_weights_as_clear_arguments(variables):
    specs = jax.tree.map(lambda x: fhe.Public(x.shape, range=(x.min() - 0.1, x.max() + 0.1)), variables)
    program = fhe.jit(Linen().apply, params=DEEP).compile(specs, SPEC)
    for weights in (variables, jax.tree.map(lambda x: x + 0.05, variables)):
        assert worst(program.simulate(weights, IMAGE), Linen().apply(weights, IMAGE)) < 1e-5
    assert program.estimated_error < 1e-3


def test_linen_with_encrypted_weights(variables):
    def function(weights, x):
        return Linen().apply({**variables, "params": weights}, x)

    program = fhe.jit(function, params=DEEP).compile(
        fhe.Encrypted.tree(variables["params"], range=UNIT), SPEC
    )
    assert worst(program.simulate(variables["params"], IMAGE), Linen().apply(variables, IMAGE)) < 1e-5


def test_training_mode_says_what_to_call(variables):
    with pytest.raises(fhe.Error, match="use_running_average"):
        fhe.jit(lambda x: Linen(training=True).apply(variables, x)).compile(SPEC)
    with pytest.raises(fhe.Error, match="deterministic=True"):
        fhe.jit(lambda x: nn.Dropout(0.5, deterministic=False).apply({}, x)).compile(SPEC)
