"""Sorting, rounding, look-ups and inverses give what JAX gives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fhejax as fhe
from fhejax.errors import RangeError, UnsupportedError
from tests.compiler.fitting import SCHEDULE, fits
from tests.support import by_axes, cases, run_encrypted, uniform, worst

pytestmark = pytest.mark.usefixtures("standard_promotion")
slow = pytest.mark.slow
ROOMY = fhe.Parameters(slots=256, scale_bits=50, depth=100, insecure=True)  # for simulation only
FAST = fhe.preset("slots32768_scale40_fastboot")


def compiled(function, *specs, calibrate=None, params=ROOMY, **options):
    return fhe.jit(function, params=params, pipeline=SCHEDULE, **options).compile(*specs, calibrate=calibrate)


def reals(shape, low=0, high=1):
    return fhe.Encrypted(shape, range=(low, high))


def whole(shape, low, high):
    return fhe.Encrypted(shape, int, (low, high))


def checked(function, specs, *inputs, atol=1e-2, **options):
    """The program, once it is within its own bound of JAX on each tuple of inputs."""
    program = compiled(function, *specs, atol=atol, **options)
    for values in inputs:
        values = [np.asarray(x, spec.dtype or float) for x, spec in zip(values, specs, strict=True)]
        with jax.enable_x64(True):
            wanted = jax.tree.map(lambda x: np.asarray(x, float), function(*map(jnp.asarray, values)))
        assert (
            worst(program.simulate(*values), wanted) <= program.estimated_error + 1e-6 <= (atol or 1) + 1e-6
        )
    return program


def crowded(*shape):
    """Inputs in (0, 1) with ties and near ties at every distance, and with all entries at either end."""
    spread = uniform(*shape) / 2 + 0.5
    return [
        (x,)
        for x in (
            spread,
            spread.round(1),
            *(0.4 + spread * 4.0**-k for k in range(2, 8)),
            0 * spread,
            0 * spread + 1,
        )
    ]


VALUES = {
    "sort": (jnp.sort, (6,)),
    "descending, by columns": (lambda x: jnp.sort(x, 0, descending=True), (3, 2)),
    "median": (jnp.median, (10,)),
    "quantiles, by rows": (lambda x: jnp.quantile(x, np.array([0.1, 0.5, 1.0]), 1), (2, 7)),
    "percentile, mapped": (jax.vmap(lambda x: jnp.percentile(x, 30, method="nearest")), (2, 5)),
    "top_k": (lambda x: lax.top_k(x, 2)[0], (2, 5)),
    "one entry": (jnp.sort, (1,)),
}


@pytest.mark.parametrize("case", cases(VALUES, "sort", "median"))
def test_values_have_no_gap(case):
    function, shape = case
    program = checked(function, [reals(shape)], *crowded(*shape), atol=1e-3)
    assert "no promise" not in str(fits(program))


@slow
@pytest.mark.parametrize(
    ("function", "n", "atol"),
    [(jnp.sort, 200, 0.05), (jnp.median, 600, 0.02)],
)
def test_long_arrays_are_counted_against_thresholds(function, n, atol):
    params = fhe.Parameters(slots=4096, scale_bits=50, depth=100, insecure=True)
    assert "thresholds" in fits(checked(function, [reals(n)], *crowded(n), atol=atol, params=params))[0]


@slow
@pytest.mark.parametrize(
    ("function", "spec", "points"),
    [
        (lambda n: jnp.quantile(n, np.array([0, 0.5, 1])), whole(2100, -3, 12), np.arange(-3, 13)),
        (lambda n: lax.top_k(n.T, 2)[0], whole((90, 2), [0, 100], [7, 101]), np.arange(8)),
        (lambda n: jnp.median(n / 4 + 0.1), whole(90, 1, 6), np.arange(1, 7)),
    ],
    ids=["quantiles", "columns with ranges of their own", "quarters"],
)
def test_long_arrays_on_a_grid_are_counted_exactly(function, spec, points):
    (low, high), random = spec.bounds(), np.random.default_rng(0)
    drawn = np.clip(random.choice(points, spec.shape) + low - low.min(), low, high)
    halves = np.where(np.arange(len(low)) % 2, low.T, high.T).T
    params = fhe.Parameters(slots=4096, scale_bits=50, depth=100, insecure=True)
    program = checked(function, [spec], (drawn,), (halves,), (low,), (high,), atol=1e-4, params=params)
    assert "points of its grid" in fits(program)[0]


@slow
def test_a_fine_fit_beside_a_count_adds_no_thresholds():
    def function(x):
        return jnp.median(x), 30 * jnp.tanh(4 * x[0])

    params = fhe.Parameters(slots=4096, scale_bits=50, depth=100, insecure=True)
    program = checked(function, [reals(200)], *crowded(200)[:2], atol=0.1, params=params)
    assert "32 thresholds" in fits(program)[0]


@slow
def test_each_column_is_ordered_on_its_own_scale():
    high = np.array([0.01, 1e5])
    x = (uniform(5, 2) / 2 + 0.5) * high
    got = compiled(lambda x: jnp.median(x, 0), reals((5, 2), 0, high)).simulate(x)
    assert np.all(np.abs(got - np.median(x, 0)) <= 2e-3 * high)


POSITIONS = {
    "argsort": jnp.argsort,
    "descending": lambda x: jnp.argsort(x.reshape(3, 2), 0, descending=True),
    "top_k": lambda x: lax.top_k(x, 3),
    "keys and values": lambda x: lax.sort_key_val(x, x[::-1] ** 2),
    "an index of itself": lambda x: x[jnp.argsort(x)[-2]],
    "the gradient of a sort": jax.grad(lambda x: jnp.sort(x) @ np.arange(6.0)),
}


@pytest.mark.parametrize("function", cases(POSITIONS, "argsort"))
def test_positions_are_right_at_ties(function):
    checked(
        function, [reals(6)], ([0.5, 0.1, 0.5, 1, 0, 0.5],), ([0.3] * 6,), ([0.9, 0.8, 0.1, 0.2, 0.5, 0.51],)
    )


@slow
def test_close_entries_are_reported_only_where_their_positions_are_read():
    x = np.array([0.2001, 0.2, 0.9, 0.7])
    program = checked(lambda x: lax.top_k(x, 2)[1], [reals(4)], (x,))
    with pytest.raises(RangeError, match=r"`top_k` at test_ordering.py.*inside its gap at entry 1"):
        fhe.loads(fhe.dumps(program), allow_insecure=True).simulate([0.7, 0.1, 0.9, 0.7001])
    with pytest.raises(RangeError, match=r"`argsort`.*inside its gap"):
        compiled(jnp.argsort, reals(4)).simulate(x)
    checked(jnp.argsort, [reals(4)], (x,), calibrate=[x])


@slow
def test_whole_numbers_are_ordered_exactly():
    program = checked(
        lambda n: (jnp.sort(n), jnp.argsort(n)), [whole(5, 0, 5000)], ([4000, 3999, 0, 4000, 5000],)
    )
    assert fits(program)[1].endswith("exact on its grid")


@slow
@pytest.mark.parametrize(("n", "function"), [(178, jnp.argmax), (700, jnp.argmin)])
def test_the_position_of_the_largest_among_many(n, function):
    x, params = uniform(n) * 0.4 + 0.5, fhe.Parameters(slots=4096, scale_bits=55, depth=128, insecure=True)
    tied, last = x.copy(), x.copy()
    tied[[18, 19, 150]], tied[[20, 160, 161]], last[[-1, 3, -2]] = 0.95, 0.05, (1, 0.99, 0)
    checked(function, [reals(n)], (tied,), (last,), (0 * x,), atol=None, params=params)


@slow
def test_the_best_of_many_lie_in_the_best_blocks():
    program = compiled(lambda x: lax.top_k(x, 3)[1], reals(1100), params=FAST)
    assert "blocks of 16" in fits(program)[0] and program.estimated_error < 0.01
    for best in (
        {1099: 1, 17: 0.95, 18: 0.95},
        {900: 1, 901: 0.95, 3: 0.95, 4: 0.95},  # a block's second ties with an earlier block's first
        {8: 1, 500: 0.98, 40: 0.905, **{9 + i: 0.9 + 1e-4 * i for i in range(7)}},  # a blur behind the first
        dict.fromkeys(range(1100), 0),
        *(  # all in one block, and the next blocks share their ranks
            {19: 1, 16: 0.98, 23: 0.96, **{100 * i: 0.95 + 2.0**-9 * share * i for i in range(1, count)}}
            for count, share in itertools.product((3, 4), (0.5, 0.99, 1.01))
        ),
    ):
        x = uniform(1100) * 0.4 + 0.5
        x[list(best)] = list(best.values())
        assert worst(program.simulate(x, noise=True), np.argsort(-x, kind="stable")[:3]) <= 0.002


def test_a_late_position_alone_is_refused_in_a_long_row():
    """Nothing would report that the entries before it are too close."""
    with pytest.raises(UnsupportedError, match="only the first few positions"):
        compiled(lambda x: lax.top_k(x, 3)[1][2], reals(3000))


@slow
def test_the_largest_of_many_takes_a_count_after_a_few_rounds():
    program = checked(jnp.max, [reals(1000)], *crowded(1000), params=FAST)
    assert "and counting" in fits(program)[0] and program.counts["bootstrap"] <= 7


@slow
def test_the_least_of_long_columns():
    mask, low = np.arange(300)[:, None] % 7 > 0, np.array([0, 100.0])
    columns = [(x + low,) for (x,) in crowded(300, 2)]
    checked(lambda x: jnp.where(mask, x, 1e4).min(0), [reals((300, 2), low, low + 1)], *columns, params=FAST)


@slow
def test_the_largest_of_many_whole_numbers_is_exact():
    drawn = np.random.default_rng(0).integers(-3, 12, (3, 700))
    inputs = (drawn,), (0 * drawn - 3,), (drawn + 1,)
    assert "no promise" not in str(fits(checked(jnp.max, [whole((3, 700), -3, 12)], *inputs, params=FAST)))


def test_empty_slots_add_no_noise_to_a_sum_of_steps():
    """Their zeros lie on the rise, which multiplies noise by the range over the gap."""
    x = np.random.default_rng(0).integers(0, 2**16, 33)
    params = fhe.Parameters(slots=64, scale_bits=40, depth=40, insecure=True)
    with by_axes():
        program = compiled(
            lambda n: (n > 30000).astype(float).sum(), whole(33, 0, 2**16), params=params, atol=1e-4
        )
    assert abs(program.simulate(x, noise=True) - np.sum(x > 30000)) <= 1e-6


def test_a_guard_says_which_gap_it_leaves_out():
    with pytest.warns(RuntimeWarning, match="does not check the gap of the `top_k`"):
        compiled(lambda x: jax.lax.top_k(x, 2)[1], reals(4, 0, 2), guard=True)


@slow
def test_a_mask_stays_out_of_a_long_argmax():
    x, mask = np.linspace(0, 1, 40), np.arange(40) < 33
    checked(lambda x: jnp.argmax(jnp.where(mask, x, -np.inf)), [reals(40)], (x,), atol=None)


ROUNDING = {
    "floor": jnp.floor,
    "ceil": jnp.ceil,
    "round": jnp.round,
    "away from zero": lax.round,
    "cast": lambda x: x.astype(int),
    "decimals": lambda x: jnp.round(x * 1.01, 1),
    "//": lambda x: x // 0.75,
    "%": lambda x: x % -1.5,
    "fmod": lambda x: jnp.fmod(x, 2.0),
}


@pytest.mark.parametrize("function", cases(ROUNDING, "round", "%"))
def test_rounding(function):
    checked(function, [reals(12, -3, 3)], ([-3, -2.5, -1.5, -1, -0.5, -0.1, 0, 0.5, 1.2, 2, 2.5, 3],))


@slow
def test_rounding_over_a_wide_range_and_inside_its_gap():
    program = checked(jnp.floor, [reals(6, -1000, 3000)], ([-1000, -0.01, 0, 23.99, 24, 3000],))
    assert "and then" in fits(program)[0] and "0 < |x| < 0.0039" in fits(program)[0]
    with pytest.raises(RangeError, match=r"`floor`.*inside its gap at entry 2"):
        program.simulate([0, 0, 23.9999, 0, 0, 0])
    with pytest.raises(UnsupportedError, match="limit is 65536"):
        compiled(jnp.floor, reals(2, 0, 1e6))


INTEGERS = {
    "//": lambda n: n // 7,
    "%": lambda n: jnp.asarray(uniform(7))[n % 7],
    "div and rem": lambda n: (lax.div(n, 3), lax.rem(n, -3)),
    "tenths": lambda n: jnp.round(n / 10),
    "bits": lambda n: (n & 5, n | n[::-1], ~n ^ 3),
}


@pytest.mark.parametrize("function", cases(INTEGERS, "//"))
def test_whole_numbers_round_exactly(function):
    program = checked(function, [whole(8, -20, 40)], ([-20, -7, -1, 0, 5, 15, 35, 40],))
    assert "no promise" not in str(fits(program))


TABLE = uniform(5, 3)
LOOKUPS = {
    "a table": lambda i, x: jnp.asarray(TABLE)[i],
    "one index": lambda i, x: jnp.asarray(TABLE)[i[0], 1:],
    "two indices": lambda i, x: jnp.asarray(TABLE)[i, i[::-1] // 2],
    "a filling": lambda i, x: jnp.take(TABLE, i, 1, fill_value=7),
    "an encrypted table": lambda i, x: x[i - 2],
    "along an axis": lambda i, x: jnp.take_along_axis(x.reshape(2, 3), i[:2, None], 1, mode="clip"),
    "bincount": lambda i, x: jnp.bincount(i, length=4),
    "segment_sum": lambda i, x: jax.ops.segment_sum(jnp.stack([x, 1 - x], 1), i, 6),
    "segment_sum, mapped": lambda i, x: jax.vmap(lambda x, i: jax.ops.segment_sum(x, i, 5))(
        x.reshape(2, 3), i.reshape(2, 3)
    ),
    "subtract": lambda i, x: x.at[i + 3].subtract(x, mode="clip"),
    "searchsorted": lambda i, x: (
        jnp.searchsorted(np.array([0.25, 0.5]), x),
        jnp.digitize(i, np.array([1, 3])),
    ),
    "histogram": lambda i, x: jnp.histogram(x, 4, (0, 1))[0],
    "histogram, weighted": lambda i, x: jnp.histogram(i, np.array([1, 2, 3.0]), weights=x)[0],
}


@pytest.mark.parametrize("function", cases(LOOKUPS, "a table", "segment_sum", "histogram"))
def test_encrypted_indices(function):
    checked(function, [whole(6, 0, 4), reals(6)], ([4, 0, 2, 2, 3, 1], [0, 0.25, 0.3, 0.5, 0.9, 1]))


@slow
def test_a_clear_table_that_is_an_argument():
    checked(lambda i, table: table[i], [whole(2, 0, 4), fhe.Public((5, 3), range=(-1, 1))], ([4, 1], TABLE))


def gram(seed):
    rows = uniform(12, 3, seed=seed) * [1, 30, 0.5]
    return rows.T @ rows / 12


@pytest.mark.parametrize(
    "function",
    [lambda a: jnp.linalg.solve(a, a[0] - 1), pytest.param(jnp.linalg.inv, marks=slow)],
    ids=["solve", "inv"],
)
def test_a_positive_definite_system(function):
    samples = np.array([gram(seed) for seed in range(20)])
    program = checked(function, [reals((3, 3), -900, 900)], (gram(20),), (samples[0],), calibrate=samples)
    singular = np.outer(*[np.sqrt(np.diag(gram(0)))] * 2) * (
        0.5 + 0.5 * np.array([[1, 0, 1], [0, 1, 0], [1, 0, 1]])
    )
    with pytest.raises(RangeError):
        program.simulate(singular)


@pytest.mark.parametrize(
    ("function", "samples", "cause"),
    [
        (jnp.linalg.inv, None, "`linalg.inv`.*calibrate="),
        (jnp.linalg.inv, [np.array([[1, 0.5], [0, 1]])], "positive definite"),
        (
            lambda a: jnp.linalg.solve(a, a[0]),
            [np.array([[0.5, 1], [1, 0.5]])],
            "`linalg.solve`.*positive definite",
        ),
        (lambda a: jnp.histogram(a, 3), None, "`histogram`.*Give range="),
        (lambda a: jnp.lexsort(a), None, "one key"),
        (lambda a: jnp.take(a[0], (3 * a[1, 0]).astype(int)), None, "fill_value"),
    ],
)
def test_refusals(function, samples, cause):
    with pytest.raises(UnsupportedError, match=cause):
        compiled(function, reals((2, 2)), calibrate=samples)


@slow
def test_encrypted():
    def function(x, key):
        return jnp.sort(x), jnp.argsort(x), jnp.floor(3 * x), jax.ops.segment_sum(x, key, 2)

    params = fhe.Parameters(slots=64, scale_bits=45, depth=44, insecure=True)
    program = fhe.jit(function, params=params, atol=0.02).compile(reals(4), whole(4, 0, 1))
    x, key = np.array([0.5, 0.1, 0.9, 0.5]), np.array([0, 1, 1, 0])
    wanted = np.sort(x), np.array([1, 0, 3, 2]), np.array([1, 0, 2, 1]), np.ones(2)
    assert worst(run_encrypted(program, x, key), wanted) <= program.estimated_error
