"""Encrypting and decrypting arrays, eager operators, and releases."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fhejax as fhe
from tests.support import TINY, UNIT, all_keys, client, uniform, worst

X = uniform(8)


@pytest.fixture
def owner():
    return client(TINY, 0)


FORMS = [
    [[1, 0], [0, 1]],
    [[True, False], [False, True]],
    [np.array([1, 0]), np.array([0, 1])],
    *(np.eye(2, dtype=dtype) for dtype in (bool, np.int8, np.uint64, np.float32, np.float64)),
    np.eye(4)[::2, ::2],
    np.asfortranarray(np.eye(2)),
    pd.DataFrame({"a": [1, 0], "b": [False, True]}),
    jnp.eye(2, dtype=jnp.bfloat16),
]


@pytest.mark.parametrize("value", FORMS, ids=range(len(FORMS)))
def test_input_as_people_have_it(owner, value):
    x = owner.encrypt(value, fhe.Encrypted((2, 2)))
    assert x.spec == owner.encrypt(np.eye(2)).spec
    result = owner.decrypt(x)
    assert result.dtype == np.float64 and worst(result, np.eye(2)) < 1e-8


def test_scalars_complex_numbers_and_pytrees(owner):
    value = {
        "number": 3,
        "list": [[1, 2.5]],
        "complex": X + 1j,
        "series": pd.Series(X),
        "long": uniform(3, 50),
    }
    wanted = {name: np.asarray(x) for name, x in value.items()}
    for encrypter in (owner, owner.public_key):
        assert worst(owner.decrypt(encrypter.encrypt(value)), wanted) < 1e-8


def test_a_tree_in_a_batch(owner):
    value = {"a": uniform(2, 40), "b": [uniform(2, 5, 6), uniform(2)]}
    x = owner.encrypt(value, fhe.Encrypted.tree(jax.tree.map(lambda leaf: leaf[0], value)), batch_dims=1)
    assert isinstance(x, fhe.EncryptedTree) and x.batch_shape == (2,) and x.ciphertext.batch_shape == (2, 2)
    doubled = fhe.jit(lambda tree: jax.tree.map(lambda leaf: 2 * leaf, tree))(x)
    assert isinstance(doubled, fhe.EncryptedTree)
    assert worst(owner.decrypt(doubled), jax.tree.map(lambda leaf: 2 * leaf, value)) < 1e-8


def test_clipping(owner):
    assert (
        worst(owner.decrypt(owner.encrypt([-3, 0.5, 3], range=UNIT, clip=True)), np.array([-1, 0.5, 1]))
        < 1e-8
    )


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ([1, np.nan], {}, "index 1 is nan"),
        ([[1], [np.inf]], {}, r"index \(1, 0\) is inf"),
        ([1e306, 1], {}, "index 0 .* too large for the modulus"),
        ([0, 2], {"range": UNIT}, r"index 1 is 2.0, outside the declared range \(-1, 1\)"),
        ([[1, 2], [3]], {}, "ragged"),
        ("12", {}, "text"),
        ([1, None], {}, "numbers"),
        ([1, "2"], {}, "text"),
        (None, {}, "nothing to encrypt"),
        (X, {"spec": fhe.Encrypted(4)}, r"shape \(8,\), and the spec has \(4,\)"),
        ([X, X], {"spec": fhe.Encrypted(8)}, "batch_dims=1"),
        (X * 1j, {"spec": fhe.Encrypted(8)}, "dtype=complex"),
        (X, {"spec": UNIT}, "range="),
        (X, {"spec": fhe.Encrypted(8, params=fhe.preset("slots4096_scale40_depth2"))}, "parameters"),
        (X, {"spec": fhe.Encrypted(8, range=UNIT), "range": (-2, 2)}, "within"),
        (X, {"batch_dims": 2}, "batch_dims=2"),
        (X, {"clip": True}, "needs a range"),
    ],
)
def test_bad_input(owner, value, options, message):
    with pytest.raises(fhe.Error, match=message):
        owner.encrypt(value, **options)


def test_encryption_refuses_tracing(owner):
    for traced in (jax.vmap(owner.encrypt), jax.jit(lambda _: owner.public_key.encrypt(X))):
        with pytest.raises(fhe.Error, match="cannot be traced"):
            traced(jnp.zeros(2))


def test_seeds_are_for_tests():
    with pytest.warns(UserWarning, match="for tests"):
        one, two = fhe.Client(TINY, seed=5), fhe.Client(TINY, seed=5)
    assert one.key_id == two.key_id != fhe.Client(TINY).key_id
    assert not np.array_equal(one.encrypt_slots(X).data, two.encrypt_slots(X).data)


def test_public_values_copy_and_the_secret_does_not(owner):
    x = pickle.loads(pickle.dumps(owner.public_key)).encrypt(X)
    assert worst(owner.decrypt(copy.deepcopy(x)), X) < 1e-8
    with pytest.raises(fhe.Error, match="allow_secret"):
        pickle.dumps(owner)


def test_an_array_cannot_be_read_by_accident(owner):
    x = owner.encrypt(X)
    for mistake in (np.asarray, bool, lambda x: x == x, lambda x: x > 0):
        with pytest.raises(fhe.Error, match=r"(?i)decrypt"):
            mistake(x)
    with pytest.raises(fhe.Error, match=r"jax\.tree\.map"):
        owner.decrypt(jax.tree.map(lambda a: a + a, x))
    with pytest.raises(fhe.Error, match=f"{owner.key_id}.*{client(TINY, 1).key_id}"):
        client(TINY, 1).decrypt(x)


def test_eager_operators(owner):
    x, matrix = owner.encrypt(X, range=UNIT), uniform(1, 8)
    with fhe.keys(all_keys(0)):
        results = [x + x, 1 - x, -x * 3, x * x, x**2, X * x, x / 4, matrix @ x, x[2:4], x.sum(), sum([x] * 5)]
    wanted = [X + X, 1 - X, -X * 3, X * X, X**2, X * X, X / 4, matrix @ X, X[2:4], X.sum(), 5 * X]
    assert worst(owner.decrypt(results), wanted) < 2e-7
    assert [y.level for y in results[:4]] == [3, 3, 3, 2]
    with pytest.raises(fhe.Error, match=r"fhe\.keys"):
        x * x


def test_eager_powers_and_indices_may_be_arrays(owner):
    def uses(x):
        return [x ** (np.arange(8) % 3), x ** jnp.array(2), x[range(2)]]

    with fhe.keys(all_keys(0)):
        assert worst(owner.decrypt(uses(owner.encrypt(X))), [X ** (np.arange(8) % 3), X**2, X[:2]]) < 2e-7


def test_eager_methods_with_keys_for_any_program(owner):
    clear = X.reshape(2, 4)
    x = owner.encrypt(clear)

    def uses(x):
        return [x.dot(X[:4]), x.ravel(), x.flatten(), x[None].squeeze(), x.swapaxes(0, 1), x[1, 2], x.sum()]

    with fhe.keys(owner.evaluation_keys("any")):
        assert worst(owner.decrypt(uses(x.block_until_ready())), uses(clear)) < 2e-7


def test_a_running_sum_compiles_in_its_first_steps_alone(owner, monkeypatch):
    def step(total, i):
        x = owner.encrypt(X * i, range=(-i, i))
        return total + x + i * x - i + x / (i + 2) + (i + 0.5) * x

    total = 0
    for i in (1, 2):
        total = step(total, i)
    monkeypatch.setattr(type(fhe.jit(abs)), "_compile", lambda *_: pytest.fail("it compiled again"))
    for i in range(3, 9):
        total = step(total, i)
    wanted = sum(X * i * (1.5 + 2 * i + 1 / (i + 2)) - i for i in range(1, 9))
    assert worst(owner.decrypt(total), wanted) < 1e-6 and total.level == TINY.depth - 1


def test_a_jax_array_leaves_its_operators_to_the_encrypted_one(owner):
    assert worst(owner.decrypt(jnp.ones(8) + owner.encrypt(X)), X + 1) < 1e-7


def test_eager_operators_keep_the_precision_of_clear_operands(owner):
    x = owner.encrypt(X)
    results = [x + (2**24 + 1), pd.Series(X + 1000) + x, +x]
    assert worst(owner.decrypt(results), [X + 2**24 + 1, 2 * X + 1000, X]) < 1e-7


def test_eager_parts_of_complex_arrays(owner):
    z = owner.encrypt(X + 2j * X)
    with fhe.keys(all_keys(0)):
        assert worst(owner.decrypt([z.imag, z.conj()]), [2 * X, X - 2j * X]) < 1e-7


@pytest.mark.parametrize(
    "misuse",
    [
        abs,
        float,
        lambda x: x // 2,
        lambda x: 2**x,
        lambda x: 1 / x,
        lambda x: x**0.5,
        lambda x: x + np.ones(3),
        lambda x: x @ np.ones(3),
    ],
)
def test_eager_misuse(owner, misuse):
    with pytest.raises(fhe.Error, match=r"polynomial|decrypt|shapes"):
        misuse(owner.encrypt(X))


def test_a_trees_example_is_read_like_its_values(owner):
    value = {"w": [[1, 2], [3, 4]], "b": 5}
    tree = owner.decrypt(owner.encrypt(value, fhe.Encrypted.tree(value)))
    assert worst(tree, {"w": np.array(value["w"]), "b": 5}) < 1e-8
    for leaf, cause in (("a", "text"), ([[1], [2, 3]], "ragged"), (X * 1j, "complex")):
        with pytest.raises(fhe.Error, match=cause):
            fhe.Encrypted.tree({"w": leaf})


def test_an_overflow_is_reported(owner):
    x = owner.encrypt(np.full(64, 200.0) * np.sign(uniform(64)), fhe.Encrypted(64, params=TINY, level=0))
    with pytest.raises(fhe.Error, match="overflowed"):
        owner.decrypt(x * 1000)


def test_crossing_to_slots_and_back(owner):
    assert worst(owner.decrypt(fhe.to_slots(owner.encrypt(X[:3]))), np.tile(np.pad(X[:3], (0, 1)), 16)) < 1e-8
    slots = uniform(64)
    x = fhe.from_slots(owner.encrypt_slots(slots), like=np.zeros(3))
    assert (
        worst(owner.decrypt(fhe.jit(lambda x: jnp.roll(x, 1))(x, keys=all_keys(0))), np.roll(slots[:3], 1))
        < 1e-8
    )
    with pytest.raises(fhe.Error, match="own scale"):
        fhe.from_slots(fhe.ckks.multiply(owner.encrypt_slots(slots), 0.5))


def test_a_release_floods_with_gaussian_noise(owner):
    values, release = uniform(2000), fhe.Release(1e-11, queries=4)
    x = owner.encrypt(values, range=UNIT)
    deviation = np.sqrt(24 * 4 * 2000) * 2**15 * 1e-11
    first, second = (owner.decrypt(x, release=release) - values for _ in range(2))
    assert stats.kstest(first / deviation, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15
    with pytest.raises(fhe.Error, match="no precision would remain"):
        owner.decrypt(x, release=fhe.Release(1e-7))
    with pytest.raises(fhe.Error, match="estimated_error"):
        fhe.Release(None)
