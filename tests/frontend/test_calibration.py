"""The forms that `calibrate=` takes, and samples that span no range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from tests.support import DEEP, TINY, UNIT, run_encrypted, uniform, worst

ROWS = 3 * uniform(6, 4)
LIMIT = np.abs(ROWS).max()


def frame(rows):
    return pytest.importorskip("pandas").DataFrame(rows, columns=list("abcd"))


@pytest.mark.parametrize(
    "form",
    [
        *(np.asarray, frame, list, iter, np.ndarray.tolist),
        lambda rows: [(row,) for row in rows],
        lambda rows: [(frame(rows),)],
        lambda rows: list(frame(rows).itertuples(index=False)),
        lambda rows: [rows[:2], rows[2:]],
    ],
)
def test_the_rows_of_one_argument(form):
    program = fhe.jit(lambda x: x * x, params=TINY).compile(fhe.Encrypted(4), calibrate=form(ROWS))
    assert program.interface.inputs[0].range == (-2 * LIMIT, 2 * LIMIT)
    assert worst(program.simulate(ROWS), ROWS**2) < 1e-12


def test_a_dict_of_columns_for_an_argument_that_is_a_dict():
    specs = {"a": fhe.Encrypted(()), "b": fhe.Encrypted(())}
    columns = {"a": ROWS[:, 0], "b": ROWS[:, 1]}
    program = fhe.jit(lambda x: x["a"] * x["b"], params=TINY).compile(specs, calibrate=columns)
    assert program.interface.inputs[0]["b"].range[1] == 2 * np.abs(ROWS[:, 1]).max()


def test_the_advice_for_several_arguments_works():
    function, spec = fhe.jit(lambda x, y: x * y, params=TINY), fhe.Encrypted(4)
    with pytest.raises(fhe.Error, match=r"calibrate=\[\(x, y\)\]"):
        function.compile(spec, spec, calibrate=(ROWS, ROWS))
    program = function.compile(spec, spec, calibrate=[(ROWS, frame(2 * ROWS))])
    assert [spec.range[1] for spec in program.interface.inputs] == [2 * LIMIT, 4 * LIMIT]


@pytest.mark.parametrize("samples", [[], ROWS[:0], ROWS.T, 3, "rows.csv"])
def test_what_holds_no_samples_is_refused(samples):
    with pytest.raises(fhe.errors.InputError):
        fhe.jit(lambda x: x * x, params=TINY).compile(fhe.Encrypted(4), calibrate=samples)


def test_a_trace_takes_samples():
    traced = fhe.jit(lambda x: x * x, params=TINY).trace(fhe.Encrypted(4), calibrate=ROWS, margin=3)
    assert fhe.jit(traced).interface.inputs[0].range == (-3 * LIMIT, 3 * LIMIT)


def test_a_trace_leaves_a_function_its_own_margin():
    function = fhe.jit(lambda x, margin=1.0: x + margin, params=TINY, static_argnames="margin")
    assert fhe.jit(function.trace(fhe.Encrypted(()), margin=5.0)).simulate(1) == 6


def centred_sum(x):
    return (x - x.mean(-1, keepdims=True)).sum(-1)


def dead_product(x):
    return x[:, 0] * x[:, -1]


SILENT = uniform(8, 4, 6) * (np.arange(6) < 5)  # the last column is zero
ON_ZERO = {"relu": jax.nn.relu, "exp": jnp.exp, "root": lambda s: jnp.sqrt(s + 1)}


def on_zero(function, argument, **options):
    compiler = fhe.jit(lambda x: function(argument(x)) + x[:, 0], **options)
    with jax.enable_x64(True):
        wanted = np.asarray(function(jnp.zeros(())) + SILENT[..., 0])
        return compiler.compile(fhe.Encrypted((4, 6), range=UNIT), calibrate=SILENT), wanted


@pytest.mark.parametrize("argument", [centred_sum, dead_product])
@pytest.mark.parametrize("name", ON_ZERO)
def test_a_fit_of_what_is_zero_on_every_sample_holds_its_noise(name, argument):
    program, wanted = on_zero(ON_ZERO[name], argument, params=DEEP, guard=True)
    got = program.simulate(SILENT, noise=np.random.default_rng(0))
    assert worst(got, wanted) <= program.estimated_error <= 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ZERO)
def test_the_guard_accepts_it_encrypted(name):
    params = fhe.Parameters(slots=64, scale_bits=40, depth=11, insecure=True)
    program, wanted = on_zero(ON_ZERO[name], centred_sum, params=params, guard=True)
    assert worst(run_encrypted(program, SILENT[0]), wanted[0]) <= program.estimated_error <= 1e-5


def test_room_for_the_noise_costs_no_level():
    """Entries that are equal on every sample need no kink to find their maximum."""
    rows = ROWS[:, :1] * np.ones(4)
    with jax.enable_x64(True):
        program = fhe.jit(jnp.max, params=TINY).compile(fhe.Encrypted(4), calibrate=rows)
    assert worst(program.simulate(rows), rows[:, 0]) < 1e-9


def test_tiny_values_in_a_tiny_range_keep_a_tiny_fit():
    function = fhe.jit(lambda x: jax.nn.relu(1e-9 * x) * 1e9, params=DEEP)
    with jax.enable_x64(True):
        program = function.compile(fhe.Encrypted(4, range=(-100, 100)), calibrate=ROWS)
    assert worst(program.simulate(ROWS), np.maximum(ROWS, 0)) < 0.01
