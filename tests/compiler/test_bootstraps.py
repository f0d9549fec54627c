"""Programs that outrun their chain: in the clear, and then encrypted on a small ring."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax.compiler import check_mathematics, default_pipeline, from_text, to_text
from fhejax.compiler.analysis.simulate import simulate
from fhejax.compiler.search import run_cheapest
from tests.support import UNIT, client, run_encrypted, uniform, worst

E = fhe.Encrypted
BOOT = fhe.Parameters(slots=64, depth=4, bootstrap=True, insecure=True)
PLANNING = default_pipeline().until("precision")


def rounds(count):
    return lambda x: jax.lax.fori_loop(0, count, lambda _, y: 1 - 0.5 * y * y, x)


def squares(count):
    return lambda x: functools.reduce(lambda y, _: y * y, range(count), x)


def planned(function, *specs, params=BOOT, spare_levels=0, samples=(), **options):
    with jax.enable_x64(True):
        traced = fhe.jit(function, params=params, **options).trace(*specs)
    options = type(traced.options)(
        **{**vars(traced.options), "spare_levels": spare_levels, "samples": samples}
    )
    schedule = run_cheapest(PLANNING, traced.replace(options=options))
    assert check_mathematics(schedule) == []
    return schedule


def bootstraps(schedule):
    return [eqn for eqn in schedule.jaxpr.eqns if eqn.primitive.name == "slots_bootstrap"]


def agrees(schedule, function, *values):
    with jax.enable_x64(True):
        return worst(simulate(schedule, values), [function(*values)]) < 1e-11


@pytest.mark.parametrize("depth, count", [(4, 0), (5, 1), (8, 1), (9, 2), (30, 7)])
def test_as_few_as_the_depth_needs(depth, count):
    schedule = planned(squares(depth), E(8, range=(-0.9, 0.9)), atol=1e-3)
    assert len(bootstraps(schedule)) == count and agrees(schedule, squares(depth), uniform(8) * 0.9)


@pytest.mark.parametrize("length", [8, 100, 64])
def test_thirty_rounds(length):
    assert agrees(planned(rounds(30), E(length, range=UNIT)), rounds(30), uniform(length))


@pytest.mark.parametrize("peak, count", [(30, 1), (1e4, 2)])
def test_a_towering_slot_is_worth_a_further_bootstrap(peak, count):
    def function(x, gain, loss):
        y = squares(2)(x) * gain
        return squares(2)((y + jnp.roll(y, 2)) * loss)

    gains = np.where(np.arange(1024) == 1, peak, 1.0)
    sample = np.linspace(0.9, 1, 1024), gains, 1 / (gains + np.roll(gains, 2))
    params = fhe.Parameters(slots=1024, depth=4, bootstrap="fast", insecure=True)
    specs = E(1024, range=(0, 1)), E(1024, range=(0, peak)), E(1024, range=(0, 1))
    program = fhe.jit(function, params=params, pipeline=PLANNING).compile(*specs, calibrate=[sample] * 4)
    assert len(bootstraps(program.compilation)) == count
    assert worst(program.simulate(*sample, noise=True), np.asarray(function(*sample))) < 5e-4


def test_residual_branches_share_their_bootstraps():
    weights = uniform(6, 8, 8) / 16

    def network(x):
        for w in weights:
            x = x + (w @ x) ** 2
        return x

    schedule = planned(network, E(8, range=(-0.5, 0.5)))
    assert len(bootstraps(schedule)) <= 3 and agrees(schedule, network, uniform(8) / 2)


def test_an_argument_that_every_step_reads_is_never_bootstrapped():
    def function(x, y):
        return jax.lax.fori_loop(0, 12, lambda _, z: z * y, x)

    schedule = planned(function, E(8, range=UNIT), E(8, range=UNIT))
    assert len(bootstraps(schedule)) <= 2 and agrees(schedule, function, uniform(8), uniform(8, seed=1))


def test_each_stretch_starts_as_low_as_it_can():
    schedule = planned(squares(6), E(8, range=UNIT))
    levels = [eqn.params["level"] for eqn in schedule.jaxpr.eqns if eqn.primitive.name == "slots_multiply"]
    assert levels == [3, 2, 1, 3, 2, 1] and schedule.inputs[0].level == 3


def test_a_low_input_and_spare_levels():
    schedule = planned(squares(2), E(8, range=UNIT, params=BOOT, level=0), spare_levels=4)
    assert len(bootstraps(schedule)) == 2 and schedule.outputs[0].level == 4


def test_the_text_form_keeps_them():
    schedule = planned(squares(5), E(8, range=UNIT))
    assert to_text(from_text(to_text(schedule), schedule.materials)) == to_text(schedule)


@pytest.mark.slow
def test_the_preset_is_chosen_when_no_chain_is_deep_enough():
    def spelled_out(x):
        return functools.reduce(lambda y, _: rounds(1)(y), range(100), x)

    for function, reason in (spelled_out, "no secure chain"), (rounds(100), "a loop outruns the chain"):
        schedule = planned(function, E(8, range=UNIT), params=None)
        assert schedule.params == fhe.preset("slots32768_scale40_fastboot")
        assert reason in str(schedule.reports) and agrees(schedule, function, uniform(8))


def test_bootstraps_are_chosen_when_they_are_cheaper():
    weights = uniform(256, 256) / 512

    def wide(x):
        return functools.reduce(lambda y, _: (weights @ y) ** 2 + 0.5, range(25), x)

    assert planned(wide, E(256, range=UNIT), params=None).params.bootstraps
    assert not planned(squares(21), E(8, range=(0, 0.5)), params=None).params.bootstraps


def test_a_fit_may_be_cut_by_a_bootstrap():
    def function(x):
        return jnp.tanh(jnp.sin(3 * x) + jnp.roll(x, 1))

    schedule = planned(function, E(8, range=UNIT), atol=1e-3)
    assert 0 < max(eqn.params["bound"] for eqn in bootstraps(schedule)) <= 4
    assert (
        worst(simulate(schedule, [uniform(8)]), [function(uniform(8))]) <= schedule.workspace["error"] <= 1e-3
    )


def test_refusals():
    with pytest.raises(fhe.Error, match=r"(?s)test_bootstraps.py.*needs a bound.*range="):
        planned(squares(6), E(8))
    with pytest.raises(fhe.Error, match=r"(?s)test_bootstraps.py.*no precision.*calibrate="):
        planned(squares(12), E(8, range=(0, 1e3)))
    with pytest.raises(fhe.Error, match="Encrypt at a higher level"):
        planned(squares(1), E(8, range=(0, 4), params=BOOT, level=0))


def test_a_value_beyond_a_bootstraps_bound_is_reported():
    schedule = planned(squares(5), E(8, range=UNIT))
    with pytest.raises(fhe.Error, match="beyond the bound of its bootstrap"):
        simulate(schedule, [np.full(8, 1.1)])


def large_values(x):
    return jax.lax.fori_loop(0, 6, lambda _, y: jnp.roll(y, 1) * x / 2000 + 500, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, length, bounds",
    [(rounds(30), 8, UNIT), (rounds(30), 64, UNIT), (large_values, 8, (1000, 2000))],
)
def test_encrypted(function, length, bounds):
    values = np.random.default_rng(0).uniform(*bounds, length)
    with jax.enable_x64(True):
        program, wanted = fhe.jit(function, params=BOOT).compile(E(length, range=bounds)), function(values)
    assert program.counts["bootstrap"] > 0 and program.interface.keys.bootstrap
    assert worst(run_encrypted(program, values), wanted) <= min(program.estimated_error, 1e-4 * bounds[1])


@pytest.mark.parametrize(
    "atol, name", [(None, "scale40_fast"), (1e-3, "scale40_fast"), (1e-8, "scale49_precise")]
)
def test_atol_chooses_the_preset(atol, name):
    schedule = planned(rounds(100), E(8, range=UNIT), params=None, atol=atol)
    assert schedule.params.name == f"slots32768_{name}boot" and schedule.params.name in str(schedule.reports)
    assert schedule.workspace["error"] <= (atol or 1e-3) and agrees(schedule, rounds(100), uniform(8))


@pytest.mark.slow
def test_an_atol_beyond_every_preset_names_the_most_precise():
    with pytest.raises(fhe.Error, match="out of reach with slots32768_scale49_preciseboot"):
        planned(rounds(300), E(8, range=UNIT), params=None, atol=1e-11)


@pytest.mark.slow
def test_the_precise_preset_serves_where_a_long_chain_has_too_small_a_scale():
    def spelled_out(x):
        return functools.reduce(lambda y, _: 1 - 0.5 * y * y, range(80), x)

    schedule = planned(spelled_out, E(8, range=UNIT), params=None, atol=1e-8)
    assert schedule.params.schedule == "precise" and schedule.workspace["error"] <= 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("name, scale_bits, bits", [("fast", 40, 19), ("precise", 49, 28)])
def test_a_loop_on_a_batch_with_a_schedule(name, scale_bits, bits):
    params = fhe.Parameters(slots=8, scale_bits=scale_bits, depth=3, bootstrap=name, insecure=True)
    with jax.enable_x64(True):
        program = fhe.jit(rounds(30), params=params).compile(E(4, range=UNIT))
        wanted = rounds(30)(uniform(2, 4))
    program = fhe.loads(fhe.dumps(program), allow_insecure=True)
    io, owner = program.interface, client(params, 0)
    y = program(owner.encrypt(uniform(2, 4), io.inputs[0], batch_dims=1), keys=owner.evaluation_keys(io.keys))
    assert worst(owner.decrypt(y), wanted) <= min(program.estimated_error, 2**-bits)
