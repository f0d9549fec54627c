"""Named operations: each is found however it is spelled, and nothing else is taken for one. In simulation."""

import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fhejax as fhe
from fhejax import compiler
from fhejax.compiler.fitting import minimax
from fhejax.compiler.ir.concrete import compute
from fhejax.compiler.ir.evaluate import evaluate
from fhejax.compiler.ir.roles import on_encrypted_arrays
from fhejax.compiler.raising.definitions import DefUse
from fhejax.compiler.raising.normalization import Normalization
from fhejax.compiler.raising.operations import raise_operations
from fhejax.compiler.raising.softmax import Bias, Select, Softmax
from fhejax.errors import RangeError
from tests.compiler.fitting import compiled, error_of, fits
from tests.support import UNIT, cases, uniform, worst

pytestmark = pytest.mark.usefixtures("standard_promotion")
softmax, logsumexp = jax.nn.softmax, jax.nn.logsumexp
KEPT, CAUSAL = np.array([True, False, True, True]), np.tril(np.ones((4, 4), bool))
GAINS = np.array([0.5, -2, 1, 3], np.float32)


def until(name, function, shape, calibrate=None):
    traced = fhe.jit(function).trace(fhe.Encrypted(shape, range=UNIT), calibrate=calibrate)
    return compiler.default_pipeline().until(name).run(traced)


def found(kind, function):
    compilation = until("dead_code", function, (4, 4))
    encrypted = {var for eqn in on_encrypted_arrays(compilation) for var in eqn.outvars}
    operations = raise_operations(DefUse(compilation), encrypted).operations.values()
    return list({op for op in operations if isinstance(op, kind)})


def shares(e):
    return e / e.sum(-1, keepdims=True)


def attention(x):
    heads = x.reshape(4, 1, 4)
    return nn.dot_product_attention(heads, heads, heads, mask=CAUSAL)


SOFTMAXES = {
    "softmax": (softmax, ()),
    "log_softmax": (lambda x: jax.nn.log_softmax(x + GAINS), (Bias,)),
    "logsumexp": (lambda x: logsumexp(x, 1, where=CAUSAL), (Select, Select)),
    "where=": (lambda x: softmax(x, where=KEPT), (Select,)),
    "a gradient": (jax.grad(lambda x: softmax(x)[0] @ GAINS), ()),
    "Flax": (attention, (Select,)),
    "by hand": (lambda x: shares(jnp.exp(x - x.max(-1, keepdims=True))), ()),
    "with no shift": (lambda x: shares(jnp.exp(x)), ()),
    "zeroed": (lambda x: shares(jnp.where(KEPT, jnp.exp(x), 0)), (Select,)),
    "several steps": (lambda x: softmax(jnp.where(KEPT, x, -1e9) + GAINS - CAUSAL), (Select, Bias)),
}


@pytest.mark.parametrize(("function", "steps"), SOFTMAXES.values(), ids=SOFTMAXES)
def test_a_softmax_is_one_operation_with_its_mask(function, steps):
    (op,) = found(Softmax, function)
    assert tuple(map(type, op.mask)) == steps and len(op.totals) == 1


NO_SOFTMAXES = {
    "no sum": lambda x: jnp.exp(x - x.max(1, keepdims=True)),
    "another axis": lambda x: shares(jnp.exp(x - x.max(0, keepdims=True))),
    "the maximum is read": lambda x: shares(jnp.exp(x - (top := x.max(1, keepdims=True)))) + top,
    "a padded sum": lambda x: (e := jnp.exp(x - x.max(1, keepdims=True))) / (e.sum(1, keepdims=True) + 1),
    "the maximum is a result": lambda x: (shares(jnp.exp(x - (top := x.max(1, keepdims=True)))), top),
}


@pytest.mark.parametrize("function", NO_SOFTMAXES.values(), ids=NO_SOFTMAXES)
def test_no_shift_is_changed_that_a_result_depends_on(function):
    assert not [op for op in found(Softmax, function) if op.has_shift]


def test_no_shift_is_added_that_a_result_would_depend_on():
    assert found(Softmax, lambda x: (e := jnp.exp(x)) / (s := e.sum(1, keepdims=True)) + s) == []
    assert found(Softmax, lambda x: (e := jnp.exp(x)) / e.sum(1)) == []


BOOLEANS, SECRET = fhe.Public(4, bool), fhe.Encrypted(4, range=(0, 1))
MASKS = {
    "two kinds": (lambda x, m: softmax(jnp.where(m, x, -1e9) + np.where(CAUSAL, GAINS, -1e9)), BOOLEANS),
    "two wheres": (lambda x, m: softmax(jnp.where(CAUSAL, jnp.where(m, x, -1e9), -np.inf)), BOOLEANS),
    "a modest filling after it": (
        lambda x, m: softmax(jnp.where(CAUSAL, jnp.where(m, x, -1e9), 1.5)),
        BOOLEANS,
    ),
    "subtracted": (lambda x, m: softmax(x - 1e9 * ~CAUSAL), BOOLEANS),
    "where=": (lambda x, m: softmax(x, where=m), BOOLEANS),
    "encrypted and causal": (
        lambda x, m: softmax(jnp.where(CAUSAL, jnp.where(m > 0.5, x, -1e9), -1e9)),
        SECRET,
    ),
    "logsumexp": (lambda x, m: logsumexp(x, 1, where=m), BOOLEANS),
    "logsumexp of a bias": (lambda x, m: logsumexp(x + np.where(CAUSAL, GAINS + 7, -1e9), 1), BOOLEANS),
    "no shift": (lambda x, m: shares(jnp.where(m, jnp.exp(x), 0)), BOOLEANS),
    "absorbed": (lambda x, m: softmax(x + np.where(np.triu(CAUSAL.T, 1), 0, -3e38)), BOOLEANS),
}


@pytest.mark.parametrize("reach", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", cases(MASKS, "two kinds", "logsumexp of a bias", "no shift", "absorbed"))
def test_masks_combine(case, reach):
    function, spec = case
    program, mask = compiled(function, ((4, 4), (-reach, reach)), spec), KEPT.astype(spec.dtype)
    for x in (reach * uniform(4, 4), reach * np.sign(uniform(4, 4))):
        assert error_of(program, function, x, mask) <= (0.02 if spec is SECRET else 1e-4)


def test_the_lowest_float64_is_a_filling():
    def function(x, m):
        return softmax(jnp.where(m, x, np.finfo(float).min) + GAINS)

    with jax.enable_x64(True):
        program = compiled(function, (4, UNIT), BOOLEANS)
    for mask in (KEPT, np.zeros(4, bool)):
        assert error_of(program, function, uniform(4), mask) <= 1e-4


def test_a_filling_among_the_logits_is_no_mask():
    def function(x):
        return softmax(jnp.where(np.array([True, False]), x, -1e4))

    program = compiled(function, (2, (-10001, -10000)))
    assert worst(program.simulate([-10001, -10000]), np.array([0.26894, 0.73106])) <= 1e-4


def test_a_softmax_gets_a_shift_only_if_it_needs_one():
    def function(x):
        return shares(jnp.exp(x))

    for reach, count in ((3, 2), (12, 3)):
        program = compiled(function, (2, (-reach, reach)))
        assert len(fits(program)) == count
        for x in ([-reach, 1 - reach], [reach, -reach], [0.5, 0]):
            assert error_of(program, function, np.array(x, float)) <= 1e-3


def test_simulate_reports_a_row_that_an_argument_leaves_empty():
    program = compiled(lambda x, m: softmax(x, where=m), (4, UNIT), BOOLEANS)
    with pytest.raises(RangeError, match="below the interval"):
        program.simulate(np.zeros(4), np.zeros(4, bool))


def centred(x):
    return x - x.mean(1, keepdims=True)


NORMS = {
    "Flax": (lambda x: nn.LayerNorm(0.01, use_bias=False).apply({"params": {"scale": GAINS}}, x), 4),
    "Flax RMS": (lambda x: nn.RMSNorm(0.01, use_scale=False).apply({}, x), 4),
    "standardize": (lambda x: jax.nn.standardize(x, epsilon=0.01), 4),
    "jnp.var": (lambda x: centred(x) / jnp.sqrt(x.var(1, ddof=1, keepdims=True) + 0.01), 3),
    "squares": (lambda x: centred(x) * (0.01 + (centred(x) ** 2).mean(1, keepdims=True)) ** -0.5, 4),
    "a reciprocal": (lambda x: 1 / jnp.sqrt((x * x).mean(1, keepdims=True) + 0.01) * x, 4),
    "a unit vector": (lambda x: x * lax.rsqrt((x * x).sum(1, keepdims=True) + 0.01), 1),
}


@pytest.mark.parametrize(("function", "count"), NORMS.values(), ids=NORMS)
def test_a_normalization_is_one_operation(function, count):
    (op,) = found(Normalization, function)
    assert (op.axes, op.count, op.epsilon) == ((1,), count, pytest.approx(0.01))
    x = np.array([[1, 0, 0, 0], [1, -1, -1, -1], *uniform(2, 4)], np.float32)
    assert np.all(np.abs(function(x)) <= np.abs(op.scale) * count**0.5)


NO_NORMS = {
    "not centred": lambda x: x / jnp.sqrt(x.var(1, keepdims=True) + 0.01),
    "Flax's variance": lambda x: x * lax.rsqrt((x**2).mean(1, keepdims=True) - x.mean(1, keepdims=True) ** 2),
    "another mean": lambda x: (x - x.mean(0, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 0.01),
    "columns by rows": lambda x: x * lax.rsqrt((x * x).mean(1) + 0.01),
    "another array": lambda x: x.T * lax.rsqrt((x * x).mean(1, keepdims=True) + 0.01),
    "a negative epsilon": lambda x: x * lax.rsqrt((x * x).mean(1, keepdims=True) - 0.01),
    "a product with the root": lambda x: x * jnp.sqrt((x * x).mean(1, keepdims=True) + 0.01),
}


@pytest.mark.parametrize("function", NO_NORMS.values(), ids=NO_NORMS)
def test_what_has_no_such_bound_is_no_normalization(function):
    assert found(Normalization, function) == []


def test_a_fit_after_a_normalization_knows_its_range():
    def function(x):
        return jnp.tanh(NORMS["Flax RMS"][0](x))

    program = compiled(function, ((2, 4), (-3, 3)))
    assert "tracked range (-2.03" in fits(program)[-1]
    assert error_of(program, function, np.array([[3, 0, 0, 0], [0.01, -3, 2, 1]])) <= 1e-4


A, B = uniform(130, 100).astype("f"), uniform(100, 90).astype("f")
MATMULS = {
    "in the middle": lambda x: (x[:, :, None] * B).sum(1),
    "last, and swapped": lambda x: (B.T[:, None] * x).mean(-1),
    "broadcast in full": lambda x: (jnp.broadcast_to(x[:, :, None], (130, 100, 90)) * B).sum(
        1, keepdims=True
    ),
    "batched, of two secrets": lambda x: (x.reshape(130, 1, 4, 25) * x.reshape(130, 4, 25)).sum(3),
    "an axis of one factor": lambda x: (x[:, :, None] * B).sum((1, 2)),
}


@pytest.mark.parametrize("function", MATMULS.values(), ids=MATMULS)
def test_a_large_sum_of_products_is_a_matmul(function):
    compilation = until("dead_code", function, A.shape)
    eqns = compilation.jaxpr.eqns
    assert sum(eqn.primitive is lax.dot_general_p for eqn in eqns) == 1
    assert max(eqn.outvars[0].aval.size for eqn in eqns) < 100_000

    def value(eqn, *operands):
        if eqn.primitive.name in ("argument", "material"):
            return compilation.materials.get(eqn.params.get("name"), A)
        return compute(eqn, *operands)

    (result,), wanted = evaluate(compilation.jaxpr, value), np.asarray(function(A))
    assert result.shape == wanted.shape and worst(result, wanted) <= 1e-5 * np.abs(wanted).max()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:4, :, None] * B).sum(1),
        lambda x: (x[:, :, None] * B).sum(2),
        lambda x: ((y := x[:, :, None] * B).sum(1), y),
    ],
    ids=["small", "no shared axis", "the products are read"],
)
def test_other_sums_of_products_stay(function):
    assert all(
        eqn.primitive is not lax.dot_general_p for eqn in until("inline", function, A.shape).jaxpr.eqns
    )


def test_equal_layers_share_one_search_for_their_fit():
    def layers(x):
        for _ in range(12):
            x = jax.nn.gelu(fhe.assume_range(x @ (20 * np.eye(4, dtype="f")), -1.234, 1.234))
        return x

    before = minimax.fit_within.cache_info().misses
    report = until("approximate", layers, (4,)).reports[-1]
    # The errors of the first layers widen the assumed range, until that reaches its cap.
    assert report.matched == 12 and minimax.fit_within.cache_info().misses - before <= 5


def test_calibration_keeps_only_the_arrays_that_are_still_read():
    def function(x):
        for _ in range(30):
            x = (x - x[::-1] / 2).T
        return jnp.tanh(x / 1e5)

    samples = [(x,) for x in uniform(8, 100, 100)]
    until("approximate", jnp.tanh, (100, 100), samples)  # whatever the first fit imports
    tracemalloc.start()
    until("approximate", function, (100, 100), samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * 8 * 100 * 100 * 8  # the program has 120 arrays


def test_a_users_function_is_not_taken_for_the_one_of_jax_that_has_its_name():
    @jax.jit
    def solve(a, b):
        return jnp.linalg.solve(a + 0.01 * jnp.eye(2), b)

    @jax.jit
    def polyval(p, x):
        return jnp.polyval(p, jnp.clip(x, -1, 1))

    a, b = np.array([[0.03, 0.01], [0.01, 0.02]]), np.array([0.01, 0.02])
    ridge = compiled(lambda a, b: solve(a, b), ((2, 2), UNIT), (2, UNIT), calibrate=[(a, b), (1.1 * a, b)])
    assert error_of(ridge, solve, a, b) < 1e-3
    clipped = compiled(lambda p, x: polyval(p, x), fhe.Public(4, range=UNIT), (2, (-2, 2)))
    assert error_of(clipped, polyval, np.ones(4), np.array([2.0, -2])) < 0.05


def test_a_spelling_that_agrees_by_chance_is_not_taken():
    def crossed(x):
        return jax.vmap(jnp.floor_divide, (0, 1))(x, np.array([[2, 3], [4, 5]]))

    x = np.array([[9, 8], [-7, 6]])
    jitted = fhe.jit(crossed, pipeline=compiler.default_pipeline().until("pack"))
    program = jitted.compile(fhe.Encrypted((2, 2), int, range=(-9, 9)))
    assert worst(program.simulate(x), crossed(x)) < 0.05


def test_a_product_of_floats_in_integers_rounds_its_operands():
    def square(x):
        return lax.mul(x, x, out_dtype=np.int32)

    x = np.float32([1.75, -0.5, 2.5])
    assert worst(compiled(square, (3, (-3, 3))).simulate(x), square(x)) < 0.05
