"""Results carry their errors into the next program, into files and into `Release`."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from tests.support import DEEP, TINY, UNIT, all_keys, client, uniform

pytestmark = pytest.mark.usefixtures("standard_promotion")
SPEC, X = fhe.Encrypted(8, range=UNIT), uniform(8)


@pytest.fixture(scope="module")
def owner():
    return client(TINY, 0)


@pytest.fixture(scope="module")
def amplified(owner):
    """X again, after a gain of 5e4."""
    program = fhe.jit(lambda x: 5e4 * x, params=TINY).compile(
        fhe.Encrypted(8, range=(-2e-5, 2e-5)), spare_levels=1
    )
    return program(owner.public_key.encrypt(X / 5e4, program.interface.inputs[0]))


def total(spec):
    return np.max(spec.noise) + np.max(spec.fit_error)


def test_the_next_program_includes_its_arguments_error(owner, amplified):
    program = fhe.jit(lambda y: y + 1).compile(amplified)
    error = np.abs(owner.decrypt(z := program(amplified)) - (X + 1)).max()
    assert 1e-7 < error < program.estimated_error < 1e-3
    assert error < z.spec.noise == program.interface.outputs.noise and z.spec.fit_error == 0


def test_a_program_for_fresh_arguments_takes_a_result_and_passes_its_error_on(owner, amplified):
    function = fhe.jit(lambda y: 3 * y + 1, on_miss="error")
    program = function.compile(amplified.spec.replace(noise=None, fit_error=None))
    fresh = owner.encrypt(X, program.interface.inputs[0])
    staged = jax.jit(lambda program, x: program(x))
    for call in (function, program, lambda x: staged(program, x)):
        assert call(fresh).spec.noise == program.interface.outputs.noise < 1e-7
        assert 3 * amplified.spec.noise <= call(amplified).spec.noise <= 8 * amplified.spec.noise
    assert function.specializations == (program,)


def test_the_fits_error_stays_apart_from_the_noise():
    first = fhe.jit(jax.nn.relu, params=DEEP).compile(SPEC, spare_levels=1)
    second = fhe.jit(lambda y: jnp.sum(y) / 2).compile(first.interface.outputs)
    before, after = first.interface.outputs, second.interface.outputs
    assert before.noise < before.fit_error / 100 and after.noise < after.fit_error / 100
    assert 4 * before.fit_error <= second.estimated_error <= 5 * before.fit_error


def test_atol_limits_what_a_program_adds_and_warns_of_the_rest(amplified):
    with pytest.warns(RuntimeWarning, match="its arguments are earlier results"):
        assert fhe.jit(lambda y: y + 1, atol=1e-6).compile(amplified).estimated_error > 1e-6


def test_a_loop_of_traced_calls_reaches_one_spec(owner):
    y, seen = owner.encrypt(X, range=UNIT), []
    turn = fhe.jit(lambda x: jnp.roll(x, 1)).compile(y).bind(all_keys(0))
    with jax.enable_x64(True):
        for _ in range(36):
            seen.append(jax.tree.structure(y := jax.eval_shape(lambda turn, y: turn(y), turn, y)))
    assert seen[-4:] == [seen[-1]] * 4 and seen[0] != seen[-1]


def test_the_bound_of_a_running_sum_grows_by_one_step_a_call(owner):
    def step(x, sums):
        return ([fhe.assume_range(y + sign * x, -300, 300) for y, sign in zip(sums, (1, -1), strict=True)],)

    wide = fhe.Encrypted(8, range=(-300, 300))
    program = fhe.jit(step, state="sums", params=TINY).compile(SPEC, [wide, wide])
    program = fhe.loads(fhe.dumps(program), allow_insecure=True)
    x, sums = map(owner.public_key.encrypt, (X, [0 * X, 0 * X]), program.interface.inputs)
    first = program.interface.outputs[0][0].noise
    for count in range(1, 201):
        (sums,) = program(sums=sums, x=x)  # the same noise each time is the worst case
        assert sums[0].spec.noise == sums[1].spec.noise == count * first
    y = fhe.loads(fhe.dumps(sums[0], compact=False), allow_insecure=True)
    assert y.spec.noise / 100 < np.abs(owner.decrypt(y) - 200 * X).max() < y.spec.noise == 200 * first
    assert np.abs(owner.decrypt(y, release=fhe.Release(bits=10)) - 200 * X).max() < 0.1


def test_each_argument_has_its_own_gain(owner, amplified):
    plain = amplified.spec.replace(noise=None, fit_error=None)
    program, fresh = fhe.jit(lambda x, y: x + 64 * y).compile(plain, plain), owner.encrypt(X, plain)
    assert 1 < program(amplified, fresh).spec.noise / amplified.spec.noise < 1.1
    assert 64 < program(y=amplified, x=fresh).spec.noise / amplified.spec.noise < 65


def test_a_jax_loop_may_carry_a_value_which_then_has_no_bound(owner):
    x = owner.encrypt(X, range=UNIT)
    program = fhe.jit(lambda x: -x).compile(x)
    y = jax.lax.fori_loop(0, 3, lambda _, y: program(y), x)
    z = jax.lax.scan(lambda y, _: (program(y), None), program(x), length=2)[0]
    for result in (y, z):
        assert np.allclose(owner.decrypt(result), -X)
        with pytest.raises(fhe.Error, match="no bound on its noise"):
            owner.decrypt(result, release=fhe.Release())
    assert fhe.jit(lambda y: y + 1).compile(y).estimated_error is None


def test_files_keep_the_figures(amplified):
    program = fhe.jit(lambda y: y * np.logspace(-6, 0, 8)).compile(amplified)
    value, loaded, interface = (
        fhe.loads(fhe.dumps(x), allow_insecure=True) for x in (amplified, program, program.interface)
    )
    assert (value.spec.noise, value.spec.fit_error) == (amplified.spec.noise, amplified.spec.fit_error)
    assert loaded(value).spec.noise == interface.outputs.noise == program.interface.outputs.noise
    assert len(set(interface.outputs.noise)) > 3
    for x, version in (amplified, "1"), (fhe.Release(), "2"):
        data = fhe.dumps(x)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        assert (
            header["__metadata__"]["version"] == version and "noise" not in header["__metadata__"]["content"]
        )
    assert fhe.loads(fhe.dumps(fhe.Release(bits=20))) == fhe.Release(bits=20)


def test_an_interface_has_one_figure_for_rows_of_like_size():
    programs = [
        fhe.jit(lambda x, k=k: uniform(8, 8, seed=k) @ x, params=TINY).compile(SPEC) for k in range(4)
    ]
    assert {np.log2(program.interface.outputs.noise) % 1 for program in programs} == {0}


@pytest.mark.parametrize("figure", [-1.0, np.nan, (1.0, 2.0), "1"])
def test_a_figure_is_a_bound_of_the_right_shape(figure):
    with pytest.raises(fhe.Error, match="noise is a bound"):
        SPEC.replace(noise=figure)


def test_eager_results_and_fresh_values_need_a_stated_bound(owner, amplified):
    for value in (amplified + amplified, 2 * amplified, owner.encrypt(X, range=UNIT), amplified.ciphertext):
        with pytest.raises(fhe.Error, match=r"fhe.Release\(error_bound\)"):
            owner.decrypt(value, release=fhe.Release())


def test_each_entry_is_flooded_by_its_own_noise(owner):
    gains = np.repeat([1.0, 1e5], 32)
    program = fhe.jit(lambda x: x * gains, params=TINY).compile(fhe.Encrypted(64, range=UNIT))
    y, release = program(owner.encrypt(np.zeros(64), program.interface.inputs[0])), fhe.Release(bits=10)
    wanted = np.sqrt(24 * 64) * 2**5 * np.array(y.spec.noise)
    assert (
        np.array_equal(release.deviation(64, y.spec), wanted) and wanted[:32].max() < wanted[32:].min() / 1e3
    )
    shares = np.array([owner.decrypt(y, release=release) for _ in range(30)]) / wanted
    assert 0.85 < shares[:, :32].std() < 1.15 and 0.85 < shares[:, 32:].std() < 1.15


@pytest.mark.slow
def test_the_sums_of_the_cancer_data():
    """Its columns reach from 0.03 to 4000. Decoding rounds in float64, so the largest entry blurs the least."""
    table = pytest.importorskip("sklearn.datasets").load_breast_cancer().data
    params, tops = fhe.Parameters(slots=1024, scale_bits=58, depth=3, insecure=True), table.max(0)
    with jax.enable_x64(True):
        function = fhe.jit(lambda x: (x.sum(0), (x * x).sum(0), (x * x).sum(0) / tops), params=params)
        program = function.compile(fhe.Encrypted(table.shape, range=(0, tops)))
    owner, io = client(params, 0), program.interface
    results = program(owner.encrypt(table, io.inputs[0]), keys=owner.evaluation_keys(io.keys))
    with pytest.raises(fhe.Error, match=r"releasing entry \[4\] of this result"):
        owner.decrypt(results, release=fhe.Release())
    released, wanted = owner.decrypt(results[::2], release=fhe.Release()), function.reference(table)[::2]
    errors = np.abs(np.array(released) / wanted - 1)
    assert np.median(errors) < 2e-3 and errors.max() < 0.5


def test_stored_files_keep_their_figures(owner):
    folder = pathlib.Path(__file__).parents[1] / "runtime" / "fixtures" / "errors"
    program, y, release = (
        fhe.load(folder / f"{name}.fhe", allow_insecure=True) for name in ("program", "result", "release")
    )
    assert y.spec.noise == program.interface.outputs.noise == (2.0**-29, 2.0**-17)
    assert np.allclose(owner.decrypt(y, release=release), [0.5, -2500], rtol=1e-4)
