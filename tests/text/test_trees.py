"""Pytrees and static arguments in a signature."""

import collections
import dataclasses
import enum
import sys

import jax
import numpy as np
import pytest

import fhejax as fhe
from fhejax.compiler.text import from_text, to_text
from fhejax.compiler.text.trees import flatten_like
from tests.support import import_nnx
from tests.text.helpers import PARAMS, VECTOR, round_trip

Point = collections.namedtuple("Point", "y x")
X = np.array([0.5, -1, 0.125, 0.25])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    bias: object
    note: object = dataclasses.field(default="plain", metadata={"static": True})


def doubled(example):
    return fhe.jit(lambda tree: jax.tree.map(lambda x: x + x, tree), params=PARAMS).trace(example)


def _local_point():
    return collections.namedtuple("Local", "b a")(VECTOR, VECTOR)


@pytest.mark.parametrize(
    "example",
    [
        {"b": [VECTOR, None, ()], "a": (VECTOR,), 'odd "#\n': {3: VECTOR, 1: {}}},
        Point(VECTOR, [VECTOR]),
        _local_point(),
        Layer(VECTOR, Point(VECTOR, None)),
        collections.OrderedDict(z=VECTOR, a=VECTOR),
    ],
)
def test_a_structure_whose_classes_are_here_comes_back_as_it_was(example):
    traced = doubled(example)
    assert round_trip(traced).signature == traced.signature


def test_a_flax_state_comes_back_as_a_state():
    nnx = import_nnx()
    state = nnx.State({"layer": {"kernel": nnx.Param(X), "bias": nnx.Param(X)}})
    traced = doubled(fhe.Encrypted.tree(state))
    assert round_trip(traced).inputs == traced.inputs


@pytest.mark.parametrize("example", [Point(VECTOR, VECTOR), Layer(VECTOR, VECTOR)])
def test_a_class_that_is_not_here_gets_a_stand_in_and_is_not_imported(example, tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    text = to_text(doubled([example])).replace(type(example).__module__, "elsewhere")
    parsed = from_text(text)
    assert to_text(parsed) == text and "elsewhere" not in sys.modules
    first, second = Point._fields if isinstance(example, Point) else ("weight", "bias")
    (result,) = parsed.signature.results.unflatten([1, 2])
    assert (getattr(result, first), getattr(result, second)) == (1, 2)
    for given in ({second: 2, first: 1}, type(example)(1, 2), result):
        assert flatten_like(parsed.signature.results, [given]) == [1, 2]
    with pytest.raises(ValueError):
        flatten_like(parsed.signature.results, [{first: 1, "other": 2}])


def test_static_data_that_text_cannot_hold_gets_a_stand_in():
    parsed = round_trip(doubled(Layer(VECTOR, VECTOR, note=print)))
    assert dict(parsed.signature.results.unflatten([1, 2])) == {"weight": 1, "bias": 2}


def test_static_arguments_are_still_recognised():
    Mode = enum.Enum("Mode", "fast slow")
    function = fhe.jit(lambda x, mode, k: x * k[0], params=PARAMS, static_argnames=("mode", "k"))
    program = fhe.jit(round_trip(function.trace(VECTOR, Mode.fast, (2, "a"))))
    np.testing.assert_allclose(program.simulate(X, mode=Mode.fast, k=(2, "a")), 2 * X)
    with pytest.raises(fhe.Error, match="compiled in"):
        program.simulate(X, mode=Mode.slow)
