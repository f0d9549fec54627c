"""The bound on the error: nothing cancels in it, it is close to what encryption gives, and passes can add to it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax.compiler.analysis import noise
from fhejax.compiler.analysis.noise.sources import Sizes
from tests.compiler.fitting import LONG, SCHEDULE
from tests.support import DEEP, TINY, UNIT, all_keys, by_axes, cases, client, run_encrypted, uniform

BOOT = fhe.Parameters(slots=64, depth=4, bootstrap=True, insecure=True)
SIGNS = np.sign(uniform(64))


def compiled(function, *specs, params=TINY, atol=None, pipeline=None, **options):
    with jax.enable_x64(True):
        return fhe.jit(function, params=params, atol=atol, pipeline=pipeline).compile(*specs, **options)


def errors_under_encryption(program, *values, runs=8):
    """Against `simulate`, `[runs, ...]`. The arguments are encrypted with the public key, which adds more."""
    io = program.interface
    owner = client(io.params, 0)
    keys = all_keys(0) if io.params == TINY else owner.evaluation_keys(io.keys)
    batches = (np.broadcast_to(x, (runs, *np.shape(x))) for x in values)
    arguments = [
        owner.public_key.encrypt(x, spec, batch_dims=1) for x, spec in zip(batches, io.inputs, strict=True)
    ]
    return owner.decrypt(program(*arguments, keys=keys)) - program.simulate(*values)


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def test_equal_ranges_do_not_cancel():
    wide, share = fhe.Encrypted((), range=(0, 1e4)), fhe.Encrypted((), range=(0, 1))
    with jax.enable_x64(True):
        program = fhe.jit(lambda a, b, s: a * s - b * s, atol=1e-6).compile(wide, wide, share)
    simulated = program.simulate(np.full(200, 9000), 1000, 0.5, noise=True)
    assert program.estimated_error / 100 < np.abs(simulated - 4000).max() < program.estimated_error <= 1e-6
    tiny = compiled(lambda a, b, s: a * s - b * s, wide, wide, share)
    assert np.abs(errors_under_encryption(tiny, 9000, 1000, 0.5)).max() < tiny.estimated_error


def test_terms_whose_signs_an_input_can_align_add_up():
    """The error of the sum is shared by all terms, and the worst x has the signs of the weights."""

    def function(x, y):
        return jnp.sum(SIGNS * x * (1e3 * y.sum()))

    program = compiled(function, fhe.Encrypted(64, range=UNIT), fhe.Encrypted(64, range=(-1e-3, 1e-3)))
    spread = rms(errors_under_encryption(program, SIGNS, np.zeros(64)))
    assert 5 * spread < program.estimated_error < 60 * spread


EQUAL_WEIGHTS = {
    "diagonals": (lambda x: jnp.concatenate([2 * x.sum()[None], x[1:]]), (64,), contextlib.nullcontext),
    "a stencil": (lambda x: x @ np.tile(uniform(8), (256, 1)), (2, 256), by_axes),
    "items": (lambda x: jnp.sum((x @ (uniform(8, 8) / 2e5)) ** 2), (1024, 8), by_axes),
    "terms": (lambda x: sum(row * uniform(64) for row in x), (100, 64), contextlib.nullcontext),
}


@pytest.mark.parametrize("case", cases(EQUAL_WEIGHTS, "diagonals"))
def test_equal_weights_are_rounded_alike(case):
    (function, shape, packing), x = case, np.full(case[1], 6700.0)
    with packing():
        program = compiled(function, fhe.Encrypted(shape, range=(6600, 6800)))
    error = np.abs(errors_under_encryption(program, x, runs=1)).max()
    assert 1.5 * error < program.estimated_error < 30 * error


@pytest.mark.parametrize("calibrated", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_rounded_factor_errs_alike_in_every_ciphertext_and_follows_the_signs(calibrated):
    """Its error is a share of each term, so it adds up over the squares and cancels between the entries."""

    def function(x):
        return jnp.sum((x * 2.9e-5) ** 2)

    *samples, x = 1e4 * np.sign(uniform(5, 2048))
    program = compiled(
        function, fhe.Encrypted(2048, range=(-1e4, 1e4)), calibrate=samples if calibrated else None
    )
    error = np.abs(errors_under_encryption(program, x, runs=1)).max()
    assert 2 * error < program.estimated_error < 30 * error


def test_a_factor_that_is_encoded_exactly_adds_no_error():
    spec, x = fhe.Encrypted(64, range=(3000, 7000), params=TINY, level=3), np.full(64, 6000.0)
    program = compiled(lambda x: x.mean(), spec)
    error = np.abs(errors_under_encryption(program, x)).max()
    assert error < program.estimated_error < 1e-9


def test_independent_errors_add_up_as_squares():
    small, large = (compiled(lambda x: jnp.sum(x * x), fhe.Encrypted(n, range=UNIT)) for n in (4, 1024))
    assert 10 < large.estimated_error / small.estimated_error < 25  # and not 256


def test_each_entry_has_its_own_bound():
    gains = np.array([1.0, 1e2, 1e4, 1e6])
    program = compiled(lambda x: x * gains, fhe.Encrypted(4, range=UNIT))
    bounds, seen = np.array(program.interface.outputs.noise), errors_under_encryption(program, np.ones(4))
    assert np.all(np.abs(seen) < bounds)
    assert bounds[0] < 1e-7 and program.estimated_error < bounds[-1] < 2 * program.estimated_error


@pytest.mark.parametrize("seed", range(3))
def test_one_loud_entry_among_many_is_seen(seed):
    """A large program has few draws, which alone would often show a third of an entry's noise."""
    gains = np.where(np.arange(1 << 17) == 1000 * seed, 1e4, 1.0)
    params = fhe.Parameters(slots=1 << 15, scale_bits=40, depth=2)
    program = compiled(lambda x: x * gains, fhe.Encrypted(gains.shape, range=UNIT), params=params)
    assert 0.7 < program.estimated_error / (noise.TAIL * 1e4 * Sizes.of(params).fresh / 2**40) < 1.5


@pytest.mark.parametrize(("size", "atol"), [(16, 0.02), (1024, 0.05)])
def test_a_tree_of_maxima_has_a_bound_near_its_error(size, atol):
    params, spec = fhe.preset("slots32768_scale40_boot"), fhe.Encrypted(size, range=UNIT)
    traced = fhe.jit(jnp.max, params=params).trace(spec)
    program = fhe.Program(fhe.compiler.default_pipeline().until("precision").run(traced))
    values = np.stack([uniform(size), np.full(size, 0.3), np.linspace(-1, 1, size)])
    error = np.abs(program.simulate(values, noise=np.random.default_rng(0)) - values.max(1)).max()
    assert error < program.estimated_error < min(atol, 10 * error)
    fhe.compiler.default_pipeline().until("precision").run(
        fhe.jit(jnp.max, params=params, atol=atol).trace(spec)
    )


def test_the_slope_beside_a_pole_is_no_ripple():
    program = compiled(lambda x: 1 / x, fhe.Encrypted(64, range=(0.01, 1)), params=DEEP)
    values = np.full((16, 64), 0.01)
    seen = np.abs(program.simulate(values, noise=np.random.default_rng(0)) - program.simulate(values)).max()
    assert seen < program.interface.outputs.noise < 30 * seen


def test_the_ripple_of_a_fit_counts_as_noise():
    """At the end of its interval, the polynomial is far steeper than relu."""
    program = compiled(jax.nn.relu, fhe.Encrypted(64, range=UNIT), params=DEEP)
    values = np.ones((16, 64))
    seen = np.abs(program.simulate(values, noise=np.random.default_rng(0)) - program.simulate(values)).max()
    assert seen < program.interface.outputs.noise < program.interface.outputs.fit_error / 100


def test_the_samples_with_the_largest_entries_are_run():
    samples = 1e-3 * uniform(500, 4)
    samples[137] = 100
    program = compiled(lambda x: x * x, fhe.Encrypted(4), calibrate=samples)
    assert np.abs(errors_under_encryption(program, samples[137])).max() < program.estimated_error


def test_the_worst_slot_follows_the_parties_and_ignores_the_samples():
    function, spec = lambda x: (x * x)[:3], fhe.Encrypted(4, range=(-100, 100))
    plain, calibrated = compiled(function, spec), compiled(function, spec, calibrate=uniform(8, 4))
    (one,), (nine,) = (noise.worst_slots(plain.compilation, parties) for parties in (1, 9))
    assert 2.5 < nine / one < 3.5 and 0.5 < one / plain.estimated_error < 2
    assert noise.worst_slots(calibrated.compilation)[0] > 10 * calibrated.estimated_error
    assert noise.worst_slots(fhe.loads(fhe.dumps(plain), allow_insecure=True).compilation) == (one,)


WEIGHTS = uniform(8, 8) * np.where(uniform(8, 8, seed=1) > 0, 1, 2e-3)


def pruning(declare):
    def prune(compilation):
        small = {k: np.where(np.abs(x) < 2e-3, x, 0) for k, x in compilation.materials.items()}
        pruned = compilation.replace(materials={k: x - small[k] for k, x in compilation.materials.items()})
        return declare(pruned, max(np.abs(x).sum(-1).max() for x in small.values()))

    return fhe.compiler.default_pipeline().after("inline", prune)


def test_a_pass_declares_its_error():
    function, spec = lambda x: WEIGHTS @ x, fhe.Encrypted(8, range=UNIT)
    program = compiled(function, spec, atol=1e-2, pipeline=pruning(fhe.compiler.add_error))
    error = max(np.abs(program.simulate(x) - WEIGHTS @ x).max() for x in np.sign(WEIGHTS))
    assert 1e-3 < error <= program.estimated_error < 1.01 * error
    assert error <= program.interface.outputs.fit_error and program.interface.outputs.noise < 1e-7
    with pytest.raises(fhe.Error, match=r"a pass adds an error of 0\.00\d+, and only 0\.0001 is left"):
        compiled(function, spec, atol=1e-4, pipeline=pruning(fhe.compiler.add_error))


@pytest.mark.parametrize("bound", [-1, np.nan, np.inf, "1", True])
def test_a_declared_error_is_a_number(bound):
    with pytest.raises(fhe.Error, match="finite number"):
        fhe.compiler.add_error(fhe.jit(lambda x: x).trace(fhe.Encrypted(2)), bound)


def test_an_error_cannot_be_declared_too_late():
    with pytest.raises(fhe.Error, match="before it"):
        fhe.compiler.add_error(compiled(lambda x: x + 1, fhe.Encrypted(2, range=UNIT)).compilation, 0.1)


MATRIX = uniform(64, 64) / 4
SIMULATED = {
    "product": (lambda x: 30 * x * x[::-1], TINY),
    "matrix": (lambda x: (MATRIX @ x) ** 2, TINY),
    "repeats": (lambda x: jnp.roll(x, 1) - x + 100 * x * x[0], TINY),
    "bootstraps": (lambda x: jax.lax.fori_loop(0, 7, lambda _, y: 1 - 1.2 * y * y, x), BOOT),
}


@pytest.mark.parametrize(
    "name", ["product", "matrix", "repeats", pytest.param("bootstraps", marks=pytest.mark.slow)]
)
def test_simulated_noise_has_the_real_size(name):
    (function, params), x = SIMULATED[name], uniform(64)
    program = compiled(function, fhe.Encrypted(64, range=UNIT), params=params)
    simulated = program.simulate(np.stack([x] * 8), noise=np.random.default_rng(0)) - program.simulate(x)
    assert 0.6 < rms(simulated) / rms(errors_under_encryption(program, x)) < 2


@pytest.mark.slow
def test_simulated_noise_has_the_real_size_in_stacks():
    weights, x = uniform(32, 32) / 4, uniform(8, 32)
    params = fhe.Parameters(slots=64, scale_bits=40, depth=7, insecure=True)
    with by_axes():
        program = compiled(
            lambda x: jnp.tanh(x @ weights / 8), fhe.Encrypted(x.shape, range=UNIT), params=params
        )
    simulated = program.simulate(np.stack([x] * 4), noise=np.random.default_rng(0)) - program.simulate(x)
    assert 0.5 < rms(simulated) / rms(errors_under_encryption(program, x, runs=4)) < 2


def test_a_saved_program_simulates_with_noise():
    program = compiled(lambda x: x * x, fhe.Encrypted(4, range=UNIT))
    loaded, x = fhe.loads(fhe.dumps(program), allow_insecure=True), uniform(4)
    first, second = (p.simulate(x, noise=np.random.default_rng(3)) for p in (program, loaded))
    assert np.array_equal(first, second) and 0 < np.abs(first - x * x).max() < program.estimated_error
    assert not np.array_equal(loaded.simulate(x, noise=True), loaded.simulate(x, noise=True))
    with pytest.raises(fhe.Error, match="noise is True, False or a generator"):
        program.simulate(x, noise=0.1)


def test_an_argument_may_be_called_noise():
    spec, x = fhe.Encrypted(4, range=UNIT), uniform(4)
    program = compiled(lambda x, noise: x + noise, spec, spec)
    assert np.array_equal(program.simulate(x, noise=x), 2 * x)
    assert 0 < np.abs(program.simulate(x, x, noise=True) - 2 * x).max() < program.estimated_error
    assert np.allclose(run_encrypted(program, x, x), 2 * x)


@pytest.mark.parametrize("samples", [None, np.array([[1e-9, -1e-9], [0, 1e-9]])])
def test_noise_that_takes_a_fit_out_of_its_interval_shows(samples):
    with pytest.warns(RuntimeWarning, match="exceeds half"):
        spec = fhe.Encrypted(2, range=(-1e-9, 1e-9))
        program = compiled(lambda x: jnp.abs(x * 1e6), spec, params=DEEP, calibrate=samples)
    assert program.estimated_error > 1e3


def test_the_sample_beside_a_pole_is_run():
    samples = 1.5 + uniform(500, 8) / 2
    samples[137, 3] = 0.01
    program = compiled(lambda x: 1 / x, fhe.Encrypted(8), params=DEEP, calibrate=samples)
    noisy = program.simulate(np.stack([samples[137]] * 50), noise=np.random.default_rng(0))
    assert np.abs(noisy - program.simulate(samples[137])).max() < np.max(program.interface.outputs.noise)


def test_an_entry_that_the_samples_leave_at_zero_keeps_its_bound():
    samples, x = 100 * uniform(40, 4) * [1, 1, 1, 0], np.array([0, 0, 0, 100.0])
    program = compiled(lambda x: x * x, fhe.Encrypted(4, range=(-100, 100)), calibrate=samples)
    assert np.all(np.abs(errors_under_encryption(program, x)) < program.interface.outputs.noise)


def test_calibrated_columns_have_bounds_of_their_own():
    sizes = np.array([1, 1e3])
    program = compiled(
        lambda x: x * x, fhe.Encrypted(2, range=(-sizes, sizes)), calibrate=uniform(40, 2) * sizes
    )
    small, large = program.interface.outputs.noise
    assert small < large / 30 and np.all(np.abs(errors_under_encryption(program, sizes)) < [small, 4 * large])


def test_a_large_calibrated_program_bounds_what_an_arguments_error_can_do():
    x, params = uniform(1 << 17), fhe.preset("slots8192_scale40_depth7")
    program = compiled(jnp.sum, fhe.Encrypted(x.shape), params=params, calibrate=[x])
    ((_, _, (gain,)),) = program.compilation.workspace["errors"]
    assert x.size / 2 < gain < 10 * x.size


def test_a_layer_norm_with_an_outlying_channel_has_a_bound_near_its_error():
    """As in DistilBERT, one token has a channel near -500, and the variances reach from 0.6 to 400."""

    def normalize(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / ((centred**2).mean(-1, keepdims=True) + 1e-12) ** 0.5

    rows = np.random.default_rng(0).normal(0, 0.8, (10, 32, 768))
    rows[:, -1, 308] = -500 + 40 * uniform(10)
    pipeline, params = (
        fhe.compiler.default_pipeline().until("precision"),
        fhe.preset("slots32768_scale40_boot"),
    )
    program = compiled(
        normalize, fhe.Encrypted((32, 768)), params=params, pipeline=pipeline, calibrate=rows[:8]
    )
    # Most of it is the rounding of one mask, which is a single draw in each simulation.
    runs = [program.simulate(rows[8:], noise=np.random.default_rng(seed)) for seed in range(12)]
    error = np.abs(np.array(runs) - normalize(rows[8:])).max()
    assert error < program.estimated_error < min(30 * error, 0.1)


def above_the_middle(scale_bits, **options):
    """A step that is so flat beside its rise that no slope there shows the noise."""
    params = fhe.Parameters(slots=64, scale_bits=scale_bits, depth=36, insecure=True)
    spec = fhe.Encrypted(64, int, (0, 2**22))
    return compiled(lambda n: n > 2**21 + 5, spec, params=params, atol=1e-7, **options)


@pytest.mark.parametrize("samples", [None, np.full((2, 64), 2**22) * [[0], [1]]], ids=["ranges", "samples"])
def test_noise_that_flips_a_step_shows(samples):
    with pytest.raises(fhe.Error, match=r"out of reach.*estimated error is inf"):
        above_the_middle(40, pipeline=SCHEDULE, calibrate=samples)
    program, bits = above_the_middle(52, pipeline=SCHEDULE, calibrate=samples), np.arange(64) % 2
    assert np.abs(program.simulate(2**21 + 5 + bits, noise=np.random.default_rng(0)) - bits).max() < 1e-7


def test_an_earlier_error_that_flips_a_step_shows():
    spec = fhe.Encrypted(2, range=UNIT)
    earlier = compiled(fhe.approximate(jnp.tanh, range=UNIT, degree=1), spec).interface.outputs
    spec = spec.replace(fit_error=earlier.fit_error)
    with pytest.warns(RuntimeWarning, match="arguments are earlier results"):
        program = compiled(lambda y: y > 0.5, spec, params=LONG, atol=1e-5, pipeline=SCHEDULE)
    assert program.estimated_error >= 1


def test_the_noise_of_a_large_value_is_not_set_against_a_small_one_in_another_sample():
    """Together they would cross the pole. A layer norm has both in one slot, where the outlying token moves about."""

    def function(x):
        return jax.lax.rsqrt((1e5 * x) ** 2)

    rows = np.where(np.eye(4), 1e-3, 2e-6)
    params, pipeline = fhe.Parameters(slots=64, scale_bits=36, depth=24, insecure=True), SCHEDULE
    program = compiled(function, fhe.Encrypted(4), params=params, pipeline=pipeline, calibrate=rows)
    error = np.abs(program.simulate(rows, noise=np.random.default_rng(0)) - function(rows)).max()
    assert error < program.estimated_error < 100 * error
