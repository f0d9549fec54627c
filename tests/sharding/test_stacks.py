"""Dividing one request's stacks of ciphertexts, and their bootstraps."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fhejax as fhe
from fhejax import ckks
from fhejax.bench import scaling
from fhejax.bench.traffic import traffic, traffic_of
from fhejax.compiler.linking import pieces, stepwise
from fhejax.compiler.linking.division import divided
from fhejax.compiler.linking.exchanges import Axis
from fhejax.compiler.linking.executable import Executable
from fhejax.compiler.linking.routes import find_routes
from fhejax.runtime.sharding import stacks
from tests.sharding.helpers import KEYS, OWNER, mesh, same_bits
from tests.support import TINY, UNIT, by_axes, client, uniform, worst

BOOT = fhe.Parameters(slots=8, depth=2, bootstrap="fast", insecure=True)


def compiled(function, *shapes, params=TINY, **options):
    with by_axes(), jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        specs = (fhe.Encrypted(shape, range=UNIT) for shape in shapes)
        return fhe.jit(function, params=params, **options).compile(*specs)


def arguments(program, *batch):
    owner, specs = client(program.interface.params, 0), program.interface.inputs
    clear = [uniform(*batch, *spec.shape, seed=i) for i, spec in enumerate(specs)]
    return clear, [
        owner.encrypt(x, spec, batch_dims=len(batch)) for x, spec in zip(clear, specs, strict=True)
    ]


def on_one_device(program, devices):
    return divided(program._static.link, Axis("stacks", devices))


def key_switches(program, devices):
    """How many ciphertexts go through an operation with keys, on each device."""
    switching = (eqn for eqn in on_one_device(program, devices) if "gadget" in eqn.params)
    return sum(np.prod(eqn.outvars[0].aval.shape[:-3], dtype=int) for eqn in switching)


def predicted(program, devices):
    prediction = scaling.predict(program, devices)
    return prediction.collectives, prediction.received


@pytest.fixture
def long(monkeypatch):
    """Every program counts as long. It gives a function for the traffic so far, from what XLA compiled."""
    made, last, piece_of = [], [], stacks._piece

    def counted(eqn, backend, mesh):
        piece, known = piece_of(eqn, backend, mesh), {}

        def run(*operands):
            if (kind := jax.tree.structure(operands)) not in known:
                executable = piece.lower(*operands).compile()
                known[kind] = executable, traffic_of(executable, mesh.shape["stacks"])
            made.append(known[kind][1])
            assert all(y.is_ready() for y in last), "queued launches can starve a collective of threads"
            last[:] = jax.tree.leaves(results := known[kind][0](*operands))
            return results

        return run

    monkeypatch.setattr(stacks, "_piece", counted)
    monkeypatch.setattr(stacks, "_pieces", pieces.Once())
    monkeypatch.setattr(stepwise, "_MOST_IN_ONE", -1)
    monkeypatch.setattr(Executable, "traceable", lambda *_: pytest.fail("it was compiled whole"))
    return lambda: tuple(np.sum(made, axis=0).tolist())


def check(program, function, devices, keys, *batch, atol=1e-6):
    """On the mesh it gives the bits of one device, and the function's values."""
    clear, xs = arguments(program, *batch)
    with fhe.sharded(devices):
        y = program(*xs, keys=keys)
    assert all(len(leaf.devices()) == devices.size for leaf in jax.tree.leaves(y))
    assert same_bits(y, program(*xs, keys=keys))
    assert worst(client(program.interface.params, 0).decrypt(y), function(*clear)) < atol


def square(x):
    return x * x + 0.5


@functools.cache
def squares():
    """Of a stack of five."""
    return compiled(square, (5, 64))


def scores(q, k):
    return np.einsum("thd,shd->hts", q, k) if isinstance(q, np.ndarray) else jnp.einsum("thd,shd->hts", q, k)


def test_each_device_takes_its_share_of_a_stack_that_does_not_divide():
    assert [key_switches(squares(), devices) for devices in (1, 2, 3, 4, 8)] == [5, 3, 2, 2, 1]
    check(squares(), square, mesh(stacks=4), KEYS())


def test_stacks_combine_with_an_uneven_batch():
    check(squares(), square, mesh(batch=2, stacks=2), KEYS(), 3)


def test_a_small_stack_is_gathered_among_few_devices_under_jit():
    program = compiled(square, (2, 64))
    _, (x,) = arguments(program)
    wanted = program(x, keys=KEYS())
    with fhe.sharded(mesh(model=4), stacks="model"):
        assert same_bits(jax.jit(program.bind(KEYS()))(x), wanted)
        assert traffic(program.bind(KEYS()), 4, x) == predicted(program, 4) == (1, wanted.nbytes // 2)


def test_a_long_loaded_program_makes_the_collectives_that_are_predicted(long):
    program = fhe.loads(fhe.dumps(compiled(scores, (6, 3, 4), (6, 3, 4))), allow_insecure=True)
    check(program, scores, mesh(stacks=4), KEYS())
    assert long() == predicted(program, 4) > (1, 0)
    assert key_switches(program, 4) < key_switches(program, 1) / 3


def test_a_long_program_on_an_uneven_batch(long):
    check(fhe.Program(squares().compilation), square, mesh(batch=2, stacks=2), KEYS(), 3)
    assert long() == tuple(2 * n for n in predicted(squares(), 2))  # each pair of devices takes two items


def test_a_guard_watches_the_last_devices_share():
    def narrow(x):
        return square(fhe.assume_range(x, -0.5, 0.5))

    params = fhe.Parameters(slots=8, scale_bits=40, depth=5, insecure=True)
    program, owner = compiled(narrow, (3, 8), params=params, guard=True), client(params, 0)
    server, clear = program.bind(owner.evaluation_keys(program.interface.keys)), uniform(3, 8) / 2
    inside, outside = (owner.encrypt(x, *program.interface.inputs) for x in (clear, np.eye(3, 8, -2)))
    with fhe.sharded(mesh(stacks=4)):
        y, refused = server(inside), server(outside)
    assert key_switches(program, 4) < key_switches(program, 1) and same_bits(y, server(inside))
    assert worst(owner.decrypt(y), square(clear)) < 1e-6
    with pytest.raises(fhe.errors.RangeError):
        owner.decrypt(refused)


@pytest.mark.slow
def test_a_long_program_with_composed_rotations(long):
    def mixed(x):
        return x @ uniform(4, 4) + uniform(32, 32) @ x / 8

    program, keys = compiled(mixed, (32, 4)), OWNER().evaluation_keys("any")
    assert find_routes(program.interface.keys, keys)
    check(program, mixed, mesh(stacks=3), keys)
    assert long() == predicted(program, 3) > (0, 0)


def eighth_power(x):
    return ((x * x) ** 2) ** 2


def unlike(x, y):
    """Bootstraps of a pair, of a real ciphertext, and of one with another bound."""
    return eighth_power(x), eighth_power(1.25 * y)


def repeated(x):
    return lax.fori_loop(0, 12, lambda _, y: square(y) / 2, x)


@pytest.mark.parametrize("count, rounds", [(8, 1), (7, 1), (3, 1), (10, 2)])
def test_bootstraps_go_in_rounds(count, rounds):
    program = compiled(eighth_power, (count, 8), params=BOOT)
    assert program.counts["bootstrap"] == -(-count // 2)
    raises = [eqn for eqn in on_one_device(program, 4) if eqn.primitive.name == "convert_base"]
    assert [eqn.outvars[0].aval.ndim for eqn in raises] == [3] * rounds


def test_a_bootstrap_waits_for_those_that_it_reads():
    program = compiled(lambda x: eighth_power(eighth_power(x)), (2, 8), params=BOOT)
    raises = [eqn for eqn in on_one_device(program, 4) if eqn.primitive.name == "convert_base"]
    assert len(raises) == program.counts["bootstrap"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("function, shapes", [(unlike, [(3, 8), (8,)]), (repeated, [(4, 8)])])
def test_bootstraps_side_by_side_give_the_bits_of_one_device(function, shapes, long):
    program = compiled(function, *shapes, params=BOOT)
    assert program.counts["bootstrap"] >= 3
    check(
        program, function, mesh(stacks=4), client(BOOT, 0).evaluation_keys(program.interface.keys), atol=1e-3
    )
    assert long() == predicted(program, 4)
    assert scaling.predict(program, 4).computing < 0.6 * scaling.predict(program, 1).computing


@pytest.mark.parametrize("steps, measured", [([1], 265e-6), (range(1, 8), 1.19e-3)])
def test_the_prices_reproduce_the_manuals_times_on_one_h100(steps, measured):
    params = fhe.preset("slots32768_scale49_depth27")
    rotations = fhe.jit(lambda x: ckks.rotate_many(fhe.to_slots(x), steps), params=params)
    program = rotations.compile(fhe.Encrypted(params.slots, range=UNIT, params=params, level=params.depth))
    assert scaling.predict(program, 1).seconds == pytest.approx(measured, rel=0.25)


def test_the_command_reads_a_saved_program(tmp_path, capsys):
    fhe.save(squares(), path := tmp_path / "squares.fhe")
    scaling.main([str(path), "4"])
    title, one, four = capsys.readouterr().out.splitlines()
    assert "prediction" in title and "in 0 collectives" in one and "in 1 collectives" in four
    fhe.save(squares().interface, other := tmp_path / "interface.fhe")
    for words, message in [
        ([path, 0], "from 1 to"),
        ([other], "compiled program"),
        ([tmp_path / "none"], "none"),
    ]:
        with pytest.raises(SystemExit):
            scaling.main(list(map(str, words)))
        assert message in capsys.readouterr().err
