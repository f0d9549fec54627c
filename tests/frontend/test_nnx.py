"""NNX modules run unmodified, as linen's do."""

import pytest

import fhejax as fhe
from tests.frontend.test_flax import IMAGE, SPEC, standard_promotion  # noqa: F401 (a fixture)
from tests.support import DEEP, import_nnx, worst

nnx = import_nnx()


class Modern(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(2, 2, (3, 3), rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
        self.dropout, self.dense = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        y = self.dropout(self.norm(self.conv(x)))
        y = nnx.avg_pool(x + y * y, (2, 2), strides=(2, 2))
        return self.dense(y.reshape(len(y), -1))


def test_nnx_in_every_way():
    model = Modern(nnx.Rngs(0))
    model.eval()
    wanted = model(IMAGE)
    assert worst(fhe.jit(model).compile(SPEC).simulate(IMAGE), wanted) < 1e-5

    graph, state = nnx.split(model)
    by_state = fhe.jit(lambda state, x: nnx.merge(graph, state)(x), params=DEEP).compile(state, SPEC)
    assert worst(by_state.simulate(state, IMAGE), wanted) < 1e-5
    by_module = fhe.jit(lambda model, x: model(x), params=DEEP).compile(model, SPEC)
    assert worst(by_module.simulate(model, IMAGE), wanted) < 1e-5

    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    secret = fhe.jit(lambda weights, x: nnx.merge(graph, weights, rest)(x), params=DEEP)
    assert worst(secret.compile(fhe.Encrypted.tree(weights), SPEC).simulate(weights, IMAGE), wanted) < 1e-5


def test_training_mode_says_what_to_call():
    with pytest.raises(fhe.Error, match=r"\.eval\(\)"):
        fhe.jit(Modern(nnx.Rngs(0))).compile(SPEC)
    with pytest.raises(fhe.Error, match=r"\.eval\(\)"):
        fhe.jit(lambda model, x: model(x)).compile(Modern(nnx.Rngs(0)), SPEC)


def test_a_tree_refuses_random_keys():
    with pytest.raises(fhe.Error, match=r"nnx\.Param"):
        fhe.Encrypted.tree(nnx.state(Modern(nnx.Rngs(0))))
