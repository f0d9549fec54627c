"""Masks, ties and whole numbers: where a fit on the whole range would not see what matters. In simulation."""

import itertools
import operator
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax import compiler
from fhejax.errors import RangeError, UnsupportedError
from tests.compiler.fitting import SCHEDULE, compiled, error_of, fits
from tests.support import UNIT, cases, uniform, worst

pytestmark = pytest.mark.usefixtures("standard_promotion")
slow = pytest.mark.slow
KEPT, X = np.array([True, False, True, True]), np.array([-1, 0.9, -0.5, 0.5])


MASKED = {
    "argmax": lambda x: jnp.argmax(jnp.where(KEPT, x, -1e9)),
    "argmin": lambda x: jnp.argmin(x + np.array([1e4, 0, 0, 1e4])),
    "max": lambda x: jnp.max(x, where=KEPT, initial=-1e9),
    "argmax of -inf": lambda x: jnp.argmax(jnp.where(KEPT, x, -np.inf)),
    "min of inf": lambda x: jnp.min(
        x + np.where(KEPT[::-1], 0, np.inf), where=np.arange(4) > 0, initial=np.inf
    ),
    "min": lambda x: jnp.where(KEPT, -x, 1e6).min(),
    "a threshold": lambda x: jnp.where(KEPT, x, -1e9) > 0.3,
    "minimum": lambda x: jnp.minimum(x, np.where(KEPT, 0.1, 1e9)),
    "two halves": lambda x: jnp.maximum(jnp.where(KEPT, x, -1e9), jnp.where(KEPT, -1e9, -x)),
    "relu": lambda x: jax.nn.relu(x + np.where(KEPT, 0, -1e4)),
    "sigmoid": lambda x: jax.nn.sigmoid(jnp.where(KEPT, x, -1e9)),
}


@pytest.mark.parametrize("function", cases(MASKED, "argmax"))
@pytest.mark.parametrize("calibrate", [None, [(X,), (-X,)]], ids=["ranges", "samples"])
def test_a_constant_mask_stays_out_of_the_fit(function, calibrate):
    assert error_of(compiled(function, (4, UNIT), calibrate=calibrate), function, X) <= 0.02


@pytest.mark.parametrize("mask", [fhe.Public(4, bool, (0, 1)), fhe.Encrypted(4, range=(0, 1))], ids=repr)
@pytest.mark.parametrize("after", cases({"argmax": jnp.argmax, "max": jnp.max}, "argmax"))
def test_a_mask_at_run_time_needs_a_modest_filling(mask, after):
    with pytest.raises(RangeError, match=r"(?s)test_masks.py.*at most 2\..*just beyond"):
        compiled(lambda x, mask: after(jnp.where(mask, x, -1e9)), (4, UNIT), mask)

    def cured(x, mask):
        return after(jnp.where(mask, x, -2))

    assert error_of(compiled(cured, (4, UNIT), mask), cured, X, KEPT) <= 0.02


@pytest.mark.parametrize("filling", [np.inf, 1e9, pytest.param(float(np.finfo("f").max), marks=slow)])
@pytest.mark.parametrize("sign", [1, -1])
def test_extrema_under_every_constant_mask(filling, sign):
    kept = np.array(list(itertools.product([False, True], repeat=4))[1:])

    def function(x):
        return (jnp.max if sign > 0 else jnp.min)(jnp.where(kept, x, -sign * filling), 1)

    assert error_of(compiled(function, (4, UNIT)), function, X) <= 0.005


BOOLEANS, SECRET = fhe.Public(4, bool), fhe.Encrypted(4, range=(0, 1))
AT_RUN_TIME = {
    "no range": (lambda x, m: jnp.where(m, x, -1e9), BOOLEANS),
    "modest": (lambda x, m: jnp.where(m, x, -999), BOOLEANS),
    "scaled": (lambda x, m: jnp.where(m, x, -1e4) / 100, BOOLEANS),
    "added": (lambda x, m: x + (m - 1) * 1e9, SECRET),
    "its own": (lambda x, m: jnp.where(x < 0.95, x, -1e9), SECRET),
    "an update": (lambda x, m: x.at[m.sum()].set(-1e9), BOOLEANS),
}


@pytest.mark.parametrize("case", cases(AT_RUN_TIME, "no range", "added"))
def test_every_spelling_of_a_mask_at_run_time_is_noticed(case):
    with pytest.raises(RangeError, match="just beyond"):
        compiled(lambda *xs: case[0](*xs).argmax(), (4, UNIT), case[1], calibrate=[(X, KEPT), (-X, ~KEPT)])


SPELLINGS = {
    "chosen": (lambda x, m, filling: jnp.where(m, x, filling), BOOLEANS),
    "added": (lambda x, m, filling: x + (1 - m) * filling, BOOLEANS),
    "added in secret": (lambda x, m, filling: x + (1 - m) * filling, fhe.Encrypted(4, bool)),
}


@pytest.mark.parametrize("case", cases(SPELLINGS, "chosen"))
@pytest.mark.parametrize(("middle", "size"), [(0, 1e-4), (0, 1e4), (1e3, 1.0)])
def test_a_filling_is_too_far_whatever_the_unit_and_the_origin(case, middle, size):
    def largest(distance):
        return lambda x, m: case[0](x, m, -distance * size).argmax()

    spec = 4, (middle - size, middle + size)
    with pytest.raises(RangeError, match="just beyond"):
        compiled(largest(300), spec, case[1])
    if not middle:
        assert error_of(compiled(largest(30), spec, case[1]), largest(30), size * X, KEPT) <= 0.02


@pytest.mark.parametrize("mask", [fhe.Public(4, range=(0, 1)), pytest.param(SECRET, marks=slow)], ids=repr)
def test_a_term_that_may_be_a_mask_warns(mask):
    with pytest.warns(RuntimeWarning, match=r"(?s)test_masks.py.*at most 2\..*may be a mask"):
        compiled(lambda x, m: (x + (m - 1) * 1e9).argmax(), (4, UNIT), mask)


@pytest.mark.filterwarnings("error")
def test_a_far_filling_is_harmless_if_the_jump_is_far_from_the_data():
    def is_kept(x, mask):
        return jnp.where(mask, x, -1e4) > -5e3

    assert error_of(compiled(is_kept, (4, UNIT), BOOLEANS), is_kept, X, KEPT) <= 0.002


NO_MASKS = {
    "smooth": (lambda x, b: jnp.log(x + b), 1e-5),
    "one sign": (lambda x, b: jax.nn.relu(x + b), 1e-6),
    "cancelled": (lambda x, b: x + b > 750, 0.002),
    "a small term": (lambda x, b: jax.nn.relu(x + 1e-5 * x[::-1] ** 2), 0.002),
    "on both sides of zero": (lambda x, b: jax.nn.relu(1e-3 * x + b - 750), 0.003),
    "thresholds": (lambda x, b: 2e6 * x > np.arange(4), 0.002),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", cases(NO_MASKS, "smooth", "a small term"))
def test_terms_of_unlike_sizes_are_no_mask(case):
    program = compiled(case[0], (4, UNIT), fhe.Public(4, range=(749, 751)))
    assert error_of(program, case[0], X, np.full(4, 750.0)) <= case[1]


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: jnp.where(KEPT, x, -np.inf) > 0, "(?s)a mask of -inf.*just beyond"),
        (lambda x: jax.nn.softmax(jnp.where(KEPT, x, -1e9) / 2), "Mask once, after any scale"),
        (lambda x: jax.nn.logsumexp(jnp.where(np.triu(KEPT, 1), x, -1e9), 1), "every entry is masked"),
        (lambda x: jax.nn.log_softmax(jnp.where(np.triu(KEPT, 1), x, -1e9)), "every entry is masked"),
    ],
)
def test_other_masks_name_their_cure(function, advice):
    with pytest.raises(RangeError, match=advice):
        compiled(function, (4, UNIT))


@pytest.mark.parametrize("reach", [1, pytest.param(4, marks=slow)])
def test_padded_rows_of_attention_get_equal_shares(reach):
    def attend(x, kept=KEPT):
        return jax.nn.softmax(jnp.where(nn.make_attention_mask(kept, kept)[0] > 0, x, -3e38))

    x, spec = reach * uniform(4, 4), ((4, 4), (-reach, reach))
    assert error_of(compiled(attend, spec), attend, x) <= 1e-4
    assert error_of(compiled(attend, spec, fhe.Public(4, bool, (0, 1))), attend, x, ~KEPT) <= 1e-4


CAUSAL, SHARES = np.tril(np.ones((4, 4))), fhe.Public(4, range=(0, 1))
ADDED = {
    "scaled": (lambda x, m: x + (1 - m) * -1e9, SHARES, KEPT * 1.0),
    "chosen": (lambda x, m: jnp.where(m, 0, -np.inf) + x, BOOLEANS, KEPT),
    "subtracted": (lambda x, m: x - (1 - CAUSAL) * 1e9 + 0 * m, SHARES, KEPT * 1.0),
    "padded and causal": (lambda x, m: x + (m - 1) * 1e4 + (CAUSAL - 1) * 1e4, SHARES, KEPT * 1.0),
    "any bias": (operator.add, fhe.Public(4), np.array([-3, 2.5, -1e9, -7])),
    "all far down": (operator.add, fhe.Public(4, range=(-1e4, 0)), np.array([-103, -100, -101, -1e4])),
    "one row for all": (lambda x, m: x[:1] + (CAUSAL * m - 1) * 1e9, SHARES, KEPT * 1.0),
}


@pytest.mark.parametrize("reach", [1, pytest.param(4, marks=slow)])
@pytest.mark.parametrize("case", cases(ADDED, "scaled", "any bias"))
def test_a_clear_bias_of_any_size_is_a_mask(case, reach):
    def attend(x, m):
        return jax.nn.softmax(case[0](x, m))

    program = compiled(attend, ((4, 4), (-reach, reach)), case[1])
    for x in (reach * uniform(4, 4), reach * np.sign(uniform(4, 4))):
        assert error_of(program, attend, x, case[2]) <= 1e-4


def padded(x, m):
    return jax.nn.softmax(x + (1 - m) * -1e9)


@slow
@pytest.mark.parametrize(("reach", "seen"), [(1, np.ones((4, 4))), (4, 1 - np.eye(4))])
def test_an_added_mask_that_no_sample_shows(reach, seen):
    samples = list(zip(reach * uniform(30, 4), itertools.cycle(seen)))
    program = compiled(padded, (4, (-9, 9)), SHARES, calibrate=samples)
    assert error_of(program, padded, reach * X, np.array([0.0, 1, 1, 0])) <= 1e-4


@slow
def test_the_gradient_passes_an_added_mask():
    slope = jax.grad(lambda x, m: padded(x, m) @ X)
    assert error_of(compiled(slope, (4, UNIT), SHARES), slope, X, KEPT * 1.0) <= 1e-4


def test_a_root_of_a_clear_argument_keeps_its_range():
    def function(x, p):
        return x + p**1.5

    assert error_of(compiled(function, (4, UNIT), SHARES, atol=1e-3), function, X, KEPT * 0.5) <= 1e-6


@slow
def test_a_mask_before_a_cast():
    def function(x):
        return jax.nn.softmax(jnp.where(KEPT, x, -1e30).astype(np.float32))

    with jax.enable_x64(True):
        assert error_of(compiled(function, (4, UNIT)), function, X) <= 1e-5


@slow
def test_an_encrypted_mask_keeps_extreme_logits_in_range():
    def function(x, mask):
        return jax.nn.softmax(jnp.where(mask > 0.5, x, -1e9))

    program = compiled(function, (3, UNIT), (3, (0, 1)))
    assert error_of(program, function, np.array([1.0, 0, -1]), np.array([1.0, 1, 0])) <= 0.005


TIES = {
    ">= max": lambda x: x >= x.max(1, keepdims=True),
    "< max": lambda x: x < x.max(1, keepdims=True),
    "max <=": lambda x: x.max(1, keepdims=True) <= x,
    "<= min": lambda x: x <= x.min(0, keepdims=True),
    "min <": lambda x: x.min(0, keepdims=True) < x,
    "always and never": lambda x: x * (x <= x.max()) + 2 * (x > x.max()) + 4 * (x.min() > x),
}


@pytest.mark.parametrize("function", cases(TIES, ">= max"))
def test_a_comparison_with_its_own_extremum(function):
    x = np.array([[0.625, 0.375, 0.125, -0.375], [-1, 0.75, 0.75, 0]])
    assert error_of(compiled(function, (x.shape, UNIT), atol=1e-2), function, x) <= 1e-2


@slow
def test_a_loose_atol_does_not_widen_a_gap():
    def gap(**options):
        program = compiled(lambda x: jax.nn.relu(x[0]) > jax.nn.relu(x[1]), (2, UNIT), **options)
        return float(re.search(r"no promise .* < (\S+)", fits(program)[-1])[1])

    assert gap(atol=0.2) <= gap() < 0.01


def test_one_hot_tells_neighbours_apart():
    def function(i):
        return (i == np.arange(1000))[495:505]

    assert error_of(compiled(function, ((), (0, 999))), function, np.array(500.0)) <= 0.005


def test_a_gap_of_the_users_holds_for_the_gradient_and_in_text():
    function, x = fhe.approximate(lambda i: i > 18, gap=1), np.array([17.0, 18, 19, 5000])
    program = compiled(function, (4, (0, 5000)))
    assert error_of(program, function, x) <= 0.002 and fits(program)[0].endswith("0 < x < 1")
    again = fhe.jit(compiler.from_text(str(program.stages["inline"])), pipeline=SCHEDULE)
    assert worst(again.simulate(x), program.simulate(x)) <= 1e-9
    slope = jax.grad(lambda x: fhe.approximate(jax.nn.relu, gap=1)(x - 18).sum())
    assert worst(compiled(slope, (4, (0, 5000))).simulate(x), np.array([0, 0, 1, 1])) <= 0.002


def test_hints_hold_for_scanned_items_and_when_nested():
    def function(x):
        inner = fhe.approximate(lambda i: i + 1, gap=1)
        outer = fhe.approximate(lambda i: inner(i) > 19, gap=1)
        return jax.lax.map(lambda i: outer(fhe.assume_range(i, 0, 5000)), x)

    assert error_of(compiled(function, (2, (0, 1e9))), function, np.array([18.0, 19])) <= 0.002


@slow
def test_a_count_that_earlier_fits_blur_shows_in_the_estimate():
    def function(x):
        return (x > 0) @ np.ones(1000, bool)

    x = np.full(1000, -0.42673448)  # where the comparison errs most
    assert compiled(function, (1000, UNIT)).estimated_error >= 1
    assert error_of(compiled(function, (1000, UNIT), atol=1e-2), function, x) <= 1e-2


def test_a_product_of_booleans_is_a_boolean():
    def function(x):
        return np.array([[1, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 1]], bool) @ (x > 0)

    assert error_of(compiled(function, (4, UNIT)), function, np.array([0.5, 0.5, 0.5, -0.5])) <= 0.002


def test_a_short_integer_is_refused_where_it_would_wrap_round():
    def scaled(x):
        return (x > 0).astype(np.uint8) * 255

    assert error_of(compiled(scaled, (4, UNIT)), scaled, X) <= 0.3
    with pytest.raises(UnsupportedError, match="wrap round in uint8"):
        compiled(lambda x: (x > 0).astype(np.uint8) - 1, (4, UNIT))
    with jax.enable_x64(True), pytest.raises(UnsupportedError, match="wrap round in uint64"):
        compiled(lambda x: ((x > 0).astype(np.uint8).sum() - 3) * 1.0, (4, UNIT))
    with jax.enable_x64(True), pytest.raises(fhe.Error, match=r"astype\(float\)"):
        compiled(lambda x: (x > 0).astype(np.uint8).sum(), (4, UNIT))
