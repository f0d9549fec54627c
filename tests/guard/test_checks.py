"""Each thing that a guard checks: quiet inside its range, and loud wherever the result is wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax.errors import DepthError, RangeError, UnsupportedError
from tests.guard.cases import BOOT, CASES, CHAIN, WILD, W, calibrated, layer_norm
from tests.guard.sweeping import Case, estimated_cost, sweep
from tests.support import by_axes, cases, uniform, worst

SHORT = fhe.Parameters(slots=64, depth=4, bootstrap=True, insecure=True)
LONG = fhe.Parameters(slots=64, scale_bits=40, depth=48, insecure=True)


def assumed(function, low, high, params=LONG, **options):
    """One entry goes up from the middle of the range, or down: to zero, if the range is positive."""
    middle, width = (low + high) / 2, high - low
    down = (lambda s: middle * 1e-9**s) if low > 0 else (lambda s: middle - 2 * width * s)
    return Case(
        lambda x: function(fhe.assume_range(x, low, high)),
        fhe.Encrypted(4, range=(middle - 2 * width, middle + 2 * width)),
        None,
        [
            lambda s, path=path: np.array([path(s), *[middle] * 3])
            for path in (lambda s: middle + 2 * width * s, down)
        ],
        {"params": params, **options},
        (low, high),
    )


def repeated(turn, count):
    return lambda x: jax.lax.fori_loop(0, count, lambda _, y: turn(y, x), 0.5 * x)


def stacked(make):
    with by_axes():
        case = make()
        assert any(probe.var.aval.ndim > 1 for total in case.totals for probe, _ in total.terms)
    return case


def channels():
    sizes = np.geomspace(0.01, 4, 8)
    return calibrated(lambda x: jnp.tanh(x * sizes) / sizes, (32, 8), 3, params=CHAIN)


KINDS = {
    **{name: functools.partial(case, 3) for name, case in CASES.items()},
    "a softmax of two squarings": lambda: calibrated(jax.nn.softmax, (4, 16), 3, size=8.0, params=LONG),
    "exp": lambda: assumed(jnp.exp, -3, 2),
    "an even function": lambda: assumed(jnp.cos, -6, 6),
    "log": lambda: assumed(jnp.log, 0.01, 10),
    "Goldschmidt": lambda: assumed(jnp.reciprocal, 0.01, 100),
    "Newton": lambda: assumed(jax.lax.rsqrt, 0.001, 100),
    "relu by a sign": lambda: assumed(jax.nn.relu, -4, 4, atol=1e-4),
    "a comparison": lambda: assumed(lambda x: (x > 1).astype(float), -4, 4),
    "Newton across bootstraps": lambda: assumed(jax.lax.rsqrt, 0.001, 100, BOOT),
    "a fit across bootstraps": lambda: assumed(jax.nn.gelu, -8, 8, SHORT),
    "a stack": lambda: stacked(lambda: calibrated(jnp.tanh, (40, 8), 3, params=CHAIN)),
    "a stack by channel": lambda: stacked(channels),
    "a stack of LayerNorms": lambda: stacked(
        lambda: calibrated(layer_norm, (256, 4), 3, shrinking=True, params=LONG)
    ),
    "an iteration in a loop": lambda: calibrated(
        repeated(lambda y, x: x / (0.002 + (y * y).sum() / 50 + (x * x).sum()), 12), (8,), 3, params=BOOT
    ),
    "nested loops": lambda: calibrated(
        repeated(lambda y, x: 0.5 * repeated(lambda z, _: jnp.tanh(0.3 * z + x), 10)(y), 6),
        (8,),
        1,
        params=BOOT,
    ),
}


def assert_sound(found):
    assert found["inside"] and found["harmful"]
    assert (found["false alarms"], found["raised"]) == (0, found["harmful"])


QUICK = (
    "sigmoid",
    "LayerNorm",
    "softmax",
    "Goldschmidt",
    "Newton",
    "relu by a sign",
    "a comparison",
    "a stack",
)


@pytest.mark.parametrize("make", cases(KINDS, *QUICK))
def test_sweeps_in_the_clear(make):
    case = make()
    assert_sound(sweep(case, case.in_the_clear, 4, steps=18))


@pytest.mark.parametrize("make", cases(CASES, "sigmoid"))
def test_encrypted_sweeps(make):
    case = make(1)
    assert_sound(sweep(case, case.encrypted, 4, steps=18))


@pytest.mark.parametrize("make", cases({k: KINDS[k] for k in ("a stack of LayerNorms", "nested loops")}))
def test_the_encrypted_guard_holds_the_values_of_the_clear_one(make):
    case = make()
    x = case.paths[0](0)
    guards = case.server(case.encrypt(x)).guards
    for guard, wanted in zip(guards[:-1], case.guard_values(x)[1], strict=True):
        assert worst(case.owner.decrypt(guard.ciphertext), np.resize(wanted, 64)) < guard.limit / 100
    assert case.encrypted(case.paths[0](0.3))[1]


def test_a_stack_shares_the_products_of_its_series():
    case = KINDS["a stack"]()
    with by_axes():
        plain = case.compile(guard=False)
    own = sum(probe.own_levels for total in case.totals for probe, _ in total.terms)
    assert case.program.counts["relinearize"] - plain.counts["relinearize"] == own <= 5 * 2
    assert [case.encrypted(case.paths[1](s))[1] for s in (0, 0.3)] == [False, True]


def test_a_scalar_that_wraps_round_the_modulus_gives_no_number():
    """Its ciphertext holds one coefficient, so a wrapped value may look like any other."""
    case = Case(lambda x: jnp.tanh(fhe.assume_range(x, -1, 1)), fhe.Encrypted((), range=(-50, 50)), None, [])
    case.options = {"params": fhe.Parameters(slots=64, scale_bits=40, depth=4, insecure=True)}
    results, raised = zip(*map(case.encrypted, np.geomspace(1.2, 50, 200)), strict=True)
    assert all(raised)
    assert np.isfinite(results).sum() > 50  # these would have decrypted


@pytest.mark.parametrize(
    ("function", "inside_gap"),
    [
        (lambda x: (x > 0).astype(float), [0, 1e-9, -1e-5, 3e-4]),
        (jnp.sign, [0, 1e-9]),
        (jnp.argmax, [0.7001]),
    ],
    ids=["greater", "sign", "argmax"],
)
def test_a_comparison_inside_its_gap_trips_the_guard(function, inside_gap):
    case = Case(function, fhe.Encrypted(4, range=(-1, 1)), None, [], {"params": CHAIN})
    run = case.encrypted if function not in (jnp.sign, jnp.argmax) else case.in_the_clear
    for value in (-1, -0.004, 0.004, 1, *inside_gap):
        result, raised = run(x := np.array([value, 0.7, -0.9, 0.2]))
        assert raised == (value in inside_gap)
        assert raised or not case.is_harmful(x, result)


@pytest.mark.parametrize(
    ("function", "jump"),
    [
        (jnp.floor, 1),
        (jnp.floor, 3),
        (jnp.ceil, -3),
        (jnp.round, 0.5),
        (lambda x: jnp.floor(8 * x), 1),
        (jnp.argsort, 1.3),
    ],
    ids=["floor", "floor at the top", "ceil at the bottom", "round", "floor in two stages", "argsort"],
)
def test_rounding_and_ranks_are_right_or_trip_the_guard(function, jump):
    case = Case(function, fhe.Encrypted(4, range=(-3, 3)), None, [], {"params": LONG})
    for distance in (0, 1e-9, -1e-9, 3e-4, -3e-4, 1e-3, -1e-3, 0.03, -0.03):
        result, raised = case.in_the_clear(x := np.array([np.clip(jump + distance, -3, 3), -2.6, 2.9, 1.3]))
        assert raised or not case.is_harmful(x, result)
        assert not raised or abs(x[0] - jump) < 0.01


def test_whole_numbers_may_tie():
    spec = fhe.Encrypted(4, dtype=int, range=(0, 9))
    case = Case(lambda x: (x > 3).astype(float), spec, None, [], {"params": CHAIN})
    result, raised = case.in_the_clear(np.array([3.0, 4, 0, 9]))
    assert not raised and worst(result, np.array([0, 1, 0, 1])) < 0.01


def test_each_entry_keeps_to_its_own_assumed_range():
    low, high = np.array([0, -5, 100.0]), np.array([0.01, 5, 101])
    spec = fhe.Encrypted(3, range=(-200, 200))
    case = Case(lambda x: fhe.assume_range(x, low, high) ** 2, spec, None, [], {"params": CHAIN})
    assert not case.encrypted(low)[1] and not case.encrypted(high)[1]
    assert all(case.encrypted(high + 0.02 * step)[1] for step in np.diag(high - low))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 0).astype(float),
        lambda x: jnp.sign(2 * x + 1),
        lambda x: jax.nn.relu(-2 * x),
        jax.nn.relu,
        jnp.abs,
    ],
    ids=["greater", "sign", "a relu of 0", "a relu that is a line", "abs"],
)
def test_an_assumption_that_decides_a_kink_or_a_step_is_checked_or_refused(function):
    case = assumed(lambda x: x, 1, 5)
    case.function = lambda x: x + function(fhe.assume_range(x, 1, 5))
    try:
        raised = [case.in_the_clear(np.array([x, 2, 3, 5]))[1] for x in (1, -3)]
    except UnsupportedError as error:
        assert "guard=True has nothing to check" in str(error)
    else:
        assert raised == [False, True]


def test_a_calibrated_polynomial_is_checked_at_its_factors_and_its_result():
    def cancelling(x):
        return (x[:4] * 3 + 1) ** 2 - (x[4:] * 3 + 1) ** 2

    case, large = calibrated(cancelling, (8,), 0, params=CHAIN), np.full(8, 900.0)
    assert [case.encrypted(x)[1] for x in (uniform(8), large)] == [False, True]
    case = calibrated(lambda x: W @ x, (8,), 0, params=CHAIN)
    assert not case.program.compilation.guards
    assert [case.encrypted(x)[1] for x in (uniform(8), large)] == [False, True]
    with pytest.raises(RangeError, match="range of a result"):
        case.owner.decrypt(case.server(case.encrypt(large)) * 0)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "schedule"), [(float, True), (complex, "fast")])
def test_a_value_beyond_the_bound_of_its_bootstrap_trips_the_guard(dtype, schedule):
    def halved(x):
        return jax.lax.fori_loop(0, 8, lambda _, y: 0.5 * y + 0.1 * x, x)

    unit = np.ones(4) * (1j if dtype is complex else 1)
    spec = fhe.Encrypted(4, dtype, range=(-WILD, WILD))
    params = fhe.Parameters(slots=64, depth=4, bootstrap=schedule, insecure=True)
    case = Case(halved, spec, [(unit,), (-unit,)], [], {"params": params})
    assert "bootstrap" in case.program.compilation.guards[0].about
    assert not case.encrypted(1.9 * unit)[1]
    for size in (100, 300):
        result, raised = case.encrypted(size * unit)
        assert raised and case.is_harmful(size * unit, result)
        with pytest.raises(RangeError, match="bootstrap"):
            case.owner.decrypt(case.server(case.encrypt(size * unit)))


def test_the_cost_of_a_program_with_bootstraps_grows_by_under_five_percent():
    case = CASES["residual network"](0)
    assert 1 < estimated_cost(case.program) / estimated_cost(case.compile(guard=False)) < 1.05


@pytest.mark.parametrize("make", cases({k: KINDS[k] for k in ("softmax", "a softmax of two squarings")}))
def test_a_softmax_has_three_checks_and_they_take_no_product(make):
    case = make()
    assert [len(total.terms) for total in case.totals] == [1, 1, 1]
    assert case.program.counts["multiply"] == case.compile(guard=False).counts["multiply"]
    loaded = fhe.loads(fhe.dumps(case.program), allow_insecure=True)
    assert loaded.compilation.guards == case.program.compilation.guards


def test_a_comparison_needs_a_level_more():
    spec, greater = fhe.Encrypted(4, range=(-1, 1)), lambda x: (x > 0).astype(float)
    depth = fhe.jit(greater, params=CHAIN).compile(spec).interface.inputs[0].level
    params = fhe.Parameters(slots=64, scale_bits=40, depth=depth, insecure=True)
    with pytest.raises(DepthError, match=f"needs {depth + 1} levels"):
        fhe.jit(greater, params=params, guard=True).compile(spec)


def test_a_loop_that_is_too_long_for_its_chain_says_so():
    loop = repeated(lambda y, x: jnp.tanh(fhe.assume_range(0.2 * y + x, -2, 2)), 3000)
    params = fhe.Parameters(slots=64, depth=3, bootstrap=True, insecure=True)
    with pytest.warns(RuntimeWarning, match="the guard may miss"):
        fhe.jit(loop, params=params, guard=True).compile(fhe.Encrypted(4, range=(-1, 1)))


def test_the_summary_names_the_guard_wherever_a_range_is_calibrated_or_assumed():
    for case in (CASES["sigmoid"](0), assumed(jnp.exp, -3, 2), calibrated(lambda x: W @ x, (8,), 0)):
        plain = fhe.loads(fhe.dumps(case.compile(guard=False)), allow_insecure=True)
        assert "with guard=True so does `decrypt`" in plain.summary()
        assert "guard=True: `decrypt` raises" in case.program.summary()
    assert "guard" not in fhe.jit(jnp.exp, params=CHAIN).compile(fhe.Encrypted(4, range=(0, 1))).summary()


def test_the_diagnostics_see_past_the_guard():
    case = CASES["sigmoid"](0)
    x = uniform(8)
    trace = case.server.error_trace(case.owner, x)
    assert trace.error < case.program.estimated_error and max(step.noise for step in trace.rows) < 1e-6
    assert not fhe.compiler.check_mathematics(case.program) + fhe.compiler.check_execution(case.program)
    assert (
        worst(case.owner.decrypt(case.server.with_budget(1 << 30)(case.encrypt(x))), case.program.simulate(x))
        < 1e-6
    )
