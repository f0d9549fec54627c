"""A tripped guard reaches the client by every way that a result can take, or that way is refused."""

import functools
import pickle

import jax
import numpy as np
import pytest

import fhejax as fhe
from fhejax.errors import InputError, RangeError, UnsupportedError
from tests.runtime.objects import FIXTURES, seeded_client
from tests.support import client, worst

PARAMS = fhe.Parameters(slots=64, scale_bits=40, depth=8, insecure=True)
SPEC = fhe.Encrypted(8, range=(-100, 100))
INSIDE = np.linspace(-4, 4, 8)
OUTSIDE = np.append(INSIDE[:-1], 4.3)  # so near that the result looks right
WANTED = 1 / (1 + np.exp(-INSIDE))


def sigmoid(x):
    return jax.nn.sigmoid(fhe.assume_range(x, -4, 4))


@functools.cache
def keys():
    return client(PARAMS, 0).evaluation_keys(relinearize=True)


@functools.cache
def program(guard=True):
    return fhe.jit(sigmoid, params=PARAMS, guard=guard).compile(SPEC, spare_levels=2).bind(keys())


def encrypt(x):
    return client(PARAMS, 0).encrypt(x, program().interface.inputs[0], batch_dims=np.ndim(x) - 1)


def decrypt(y, **options):
    return client(PARAMS, 0).decrypt(y, **options)


def reloaded(x):
    return fhe.loads(fhe.dumps(x), allow_insecure=True)


def eagerly(y):
    with fhe.keys(keys()):
        return (y * y - y * y + y + 0.0) * 1


def summed(y):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("i",))
    with jax.enable_x64(True):
        return jax.shard_map(lambda y: fhe.psum(y, "i"), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(y)


def from_text():
    given = program().compilation
    return fhe.jit(fhe.compiler.from_text(fhe.compiler.to_text(given), given.materials)).bind(keys())


WAYS = {
    "a call": lambda x: program()(x),
    "jit": lambda x: jax.jit(lambda p, x: p(x))(program(), x),
    "a file": lambda x: reloaded(program()(x)),
    "a compact file": lambda x: fhe.loads(fhe.dumps(program()(x), compact=True), allow_insecure=True),
    "a pickle": lambda x: pickle.loads(pickle.dumps(program()(x))),
    "a saved program": lambda x: reloaded(program())(x),
    "a program's text": lambda x: from_text()(x),
    "a following program": lambda x: fhe.jit(lambda y: {"a": y + 1 - 1})(program()(x))["a"],
    "eager operators": lambda x: reloaded(eagerly(program()(x))),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_guard_travels_with_the_result(way):
    assert worst(decrypt(WAYS[way](encrypt(INSIDE))), WANTED) < 1e-5
    with pytest.raises(RangeError, match="cannot be trusted"):
        decrypt(WAYS[way](encrypt(OUTSIDE)))


def test_without_a_guard_the_same_input_is_silently_wrong():
    error = worst(decrypt(program(False)(encrypt(OUTSIDE))), 1 / (1 + np.exp(-OUTSIDE)))
    assert 10 * program(False).estimated_error < error < 0.01


def test_the_guard_changes_no_bit_of_the_result_and_nothing_without_it():
    x = encrypt(INSIDE)
    plain, guarded = program(False)(x), program()(x)
    assert np.array_equal(plain.ciphertext.data, guarded.ciphertext.data)
    assert len(jax.tree.leaves(plain)) == 1
    assert "guard" not in fhe.compiler.to_text(program(False)).replace("tests/guard", "")
    assert b"guard" not in fhe.dumps(plain)


def test_the_error_names_the_line_and_does_not_quote_it():
    with pytest.raises(RangeError, match=r"outside the interval of the fit at test_travel\.py:\d+\.\n"):
        decrypt(program()(encrypt(OUTSIDE)))


@pytest.mark.parametrize(
    "run",
    [
        lambda x: program()(x),
        lambda x: jax.vmap(program())(x),
        lambda x: next(program().map([x], batch_size=2)),
        lambda x: next(program().map([jax.tree.map(np.asarray, x)], batch_size=2)),
        lambda x: reloaded(program()(x)),
    ],
    ids=["batch", "vmap", "map", "map from the host", "file"],
)
def test_each_item_of_a_batch_has_its_own_guard(run):
    y = run(encrypt(np.stack([INSIDE, INSIDE, OUTSIDE])))
    with pytest.raises(RangeError, match="item 2 of the batch"):
        decrypt(y)
    assert worst(decrypt(jax.tree.map(lambda a: a[:2], y)), np.stack([WANTED] * 2)) < 1e-5


def test_a_guard_spreads_over_the_batch_that_its_value_meets():
    y = program()(encrypt(OUTSIDE)) + program()(encrypt(np.stack([INSIDE] * 2)))
    with pytest.raises(RangeError, match="items 0, 1 of"):
        decrypt(y)


def test_a_value_that_is_used_many_times_carries_its_guards_once():
    y = program()(encrypt(INSIDE))
    total = functools.reduce(lambda total, _: total + total + y, range(4), y)
    assert len(total.guards) == len(y.guards)


def test_a_tripped_result_is_not_released_and_a_release_holds_no_guard():
    release = fhe.Release(1e-9, bits=10)
    assert decrypt(program()(encrypt(INSIDE)), release=release).shape == (8,)
    with pytest.raises(RangeError, match="cannot be trusted"):
        decrypt(program()(encrypt(OUTSIDE)), release=release)


@pytest.mark.parametrize(
    "drop",
    [
        fhe.to_slots,
        lambda y: fhe.jit(lambda y: fhe.to_slots(y), params=PARAMS)(y),
        summed,
        lambda _: fhe.compiler.to_python(program()),
        lambda _: fhe.jit(fhe.to_slots, params=PARAMS, guard=True).compile(SPEC),
        lambda _: fhe.jit(lambda x: fhe.jit(sigmoid, guard=True)(x) + 1, params=PARAMS).compile(SPEC),
    ],
    ids=[
        "to_slots",
        "a bare result",
        "psum",
        "to_python",
        "guarding a bare result",
        "inside another function",
    ],
)
def test_what_would_drop_a_guard_is_refused(drop):
    with pytest.raises(UnsupportedError, match="guard"):
        drop(program()(encrypt(INSIDE)))


def test_a_guard_cannot_be_added_to_a_finished_program():
    with pytest.raises(InputError, match="Compile its function again"):
        fhe.jit(program(False), guard=True)


def test_a_ciphertext_that_is_indexed_apart_from_its_guard_is_refused():
    y = program()(encrypt(np.stack([INSIDE, INSIDE, OUTSIDE])))
    with pytest.raises(InputError, match="its guard is"):
        decrypt(y.replace(ciphertext=jax.tree.map(lambda a: a[1:], y.ciphertext)))


@pytest.mark.slow
def test_a_state_keeps_the_guard_of_an_earlier_step():
    def step(state, x):
        return 0.5 * fhe.assume_range(state + x, -1, 1), x

    params = fhe.Parameters(slots=8, depth=2, bootstrap=True, insecure=True)
    specs = fhe.Encrypted(4, range=(-1, 1)), fhe.Encrypted(4, range=(-2, 2))
    run = fhe.jit(step, state="state", guard=True, params=params).compile(*specs)
    owner, io = client(params, 0), run.interface
    run, state = run.bind(owner.evaluation_keys(io.keys)), owner.encrypt(np.zeros(4), io.inputs[0])
    for x in (0.5, 0.8, 0):
        state, y = run(state, owner.encrypt(np.full(4, x), io.inputs[1]))
        if x == 0.5:
            assert worst(owner.decrypt(state), np.full(4, 0.25)) < 1e-4
    with pytest.raises(RangeError, match="assumed range"):
        owner.decrypt(y)


@functools.cache
def running_total():
    def step(total, x):
        return fhe.assume_range(total + x, -8, 8), sigmoid(x)

    specs = fhe.Encrypted(8, range=(-8, 8)), SPEC
    return fhe.jit(step, state="total", guard=True, params=PARAMS).compile(*specs).bind(keys())


def steps(inputs, reads):
    """The last total and result. Those steps are decrypted that `reads` marks."""
    run, owner = running_total(), client(PARAMS, 0)
    total = owner.encrypt(np.zeros(8), run.interface.inputs[0])
    for x, read in zip(inputs, reads, strict=True):
        total, y = run(total, owner.encrypt(x, run.interface.inputs[1]))
        if read:
            assert worst(decrypt(y), 1 / (1 + np.exp(-x))) < 1e-3
    return total, y


def test_a_state_whose_steps_are_read_does_not_grow():
    (few, _), (many, _) = (steps([INSIDE, -INSIDE] * n + [INSIDE], [True] * (2 * n + 1)) for n in (1, 10))
    assert len(many.guards) == len(few.guards)
    assert worst(decrypt(many), INSIDE) < 1e-4


def test_a_step_that_was_not_read_still_trips_a_later_one():
    for _ in range(2):  # so that calls of every kind have been made before
        steps([INSIDE, -INSIDE] * 2, [True] * 4)
    for at in range(3):
        inputs = [(-1) ** k * (OUTSIDE if k == at else INSIDE) for k in range(4)]
        for value in steps(inputs, [k < at for k in range(4)]):
            for _ in range(2):  # nor does a refusal settle anything
                with pytest.raises(RangeError, match="cannot be trusted"):
                    decrypt(value)


def test_stored_guards_keep_their_meaning():
    stored = {p.stem: fhe.load(p, allow_insecure=True) for p in (FIXTURES / "guard2").iterdir()}
    owner, io = seeded_client(1), stored["program"].interface
    run = stored["program"].bind(owner.evaluation_keys(io.keys))
    inside, outside = (run(owner.encrypt(np.full(4, x), io.inputs[0])) for x in (0.5, 1.5))
    for quiet, tripped in ((stored["quiet"], stored["tripped"]), (inside, outside)):
        assert worst(owner.decrypt(quiet), np.full(4, 0.25)) < 1e-6
        with pytest.raises(RangeError, match="assumed range"):
            owner.decrypt(tripped)
    assert b'"version":"2"' in fhe.dumps(inside).replace(b" ", b"")
