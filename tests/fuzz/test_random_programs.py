"""Random programs against NumPy: simulated, through text, and encrypted."""

import collections
import dataclasses
import statistics

import pytest

import fhejax as fhe
from tests.fuzz import bounds, checks
from tests.fuzz.__main__ import main
from tests.fuzz.data import arguments
from tests.fuzz.generator import generate
from tests.fuzz.oracle import FAILED, REFUSED, RIGHT, VACUOUS, judge
from tests.support import by_axes, worst


def batches(quick, slow, count):
    """Runs of seeds: a quick one, and `count` slow ones after it."""
    rest = [range(quick + i * slow, quick + (i + 1) * slow) for i in range(count)]
    return [
        pytest.param(seeds, id=f"{seeds[0]}-{seeds[-1]}", marks=pytest.mark.slow if seeds[0] else ())
        for seeds in (range(quick), *rest)
    ]


def run(family, seeds, *further_checks, refused=0.0, vacuous=0.0):
    """No program may fail, and at most these shares may be refused or have a vacuous bound."""
    reports = collections.defaultdict(list)
    for seed in seeds:
        verdict = judge(generate(family, seed), *further_checks)
        reports[verdict.outcome].append(verdict.report)
    for outcome, share in {FAILED: 0, REFUSED: refused, VACUOUS: vacuous}.items():
        if len(found := reports[outcome]) > share * len(seeds):
            pytest.fail(f"{len(found)} of {len(seeds)} are {outcome}:\n" + "\n".join(found), pytrace=False)


@pytest.mark.parametrize("seeds", batches(20, 60, 2))
def test_general_programs_are_within_their_bounds(seeds):
    run("general", seeds, refused=0.1, vacuous=0.15)


@pytest.mark.parametrize("seeds", batches(30, 65, 2))
def test_programs_without_fits_are_exact(seeds):
    run("exact", seeds, checks.passes_the_checkers, vacuous=0.05)


@pytest.mark.any_jax
@pytest.mark.parametrize("seeds", batches(4, 6, 1))
def test_every_stage_round_trips_through_text(seeds):
    run("exact", seeds, checks.round_trips_through_text)


@pytest.mark.any_jax
@pytest.mark.parametrize("seeds", batches(4, 14, 1))
def test_shallow_programs_run_encrypted(seeds):
    run("shallow", seeds, checks.runs_encrypted, refused=0.4)  # for the ring's depth of 3


@pytest.mark.parametrize("seeds", batches(10, 40, 1))
def test_programs_packed_by_axes_account_for_every_slot(seeds):
    with by_axes():
        run("tensors", seeds, checks.accounts_for_every_slot, vacuous=0.05)


@pytest.mark.slow
def test_programs_packed_by_axes_run_encrypted():
    with by_axes():
        run("shallow_tensors", range(6), checks.runs_encrypted, refused=0.5)


@pytest.mark.slow
def test_wide_ranges_run_encrypted():
    run("shallow_wide", range(10), checks.runs_encrypted, refused=0.4, vacuous=0.1)


def one_line(source):
    specs = {"x": fhe.Encrypted((5,), range=(-1, 1))}
    return dataclasses.replace(generate("exact", 0), specs=specs, lines=[("y", source)], results=["y"])


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("x * x", RIGHT),
        ("x * x + (0 if jnp is np else 1e-9)", FAILED),
        ("jnp.tanh(x) + (0 if jnp is np else 1e-4)", FAILED),
        ("x * (1 if jnp is np else None)", FAILED),
        ("jnp.nextafter(x, 2 * x)", REFUSED),
        ("nn.relu(x) - nn.relu(x - 1e-4 * x[::-1])", VACUOUS),
    ],
)
def test_the_oracle_tells_the_outcomes_apart(source, outcome):
    assert judge(one_line(source)).outcome == outcome


@pytest.mark.usefixtures("standard_promotion")
def test_a_report_is_source_that_runs():
    case, scope = generate("general", 1), {}
    assert case.script("ends") == generate("general", 1).script("ends")
    exec(case.script("ends"), scope)
    wanted = case.reference(arguments(case.specs.values(), "ends"))
    assert worst(scope["got"], wanted) <= scope["program"].estimated_error


def test_the_command_prints_a_tally(capsys):
    assert main(["--family", "exact", "--count", "2", "--seed", "5"]) == 0
    assert capsys.readouterr().out == "# 2 right\n"


@pytest.mark.any_jax
@pytest.mark.parametrize(
    "seeds",
    [range(20, 26), pytest.param((*range(12, 20), *range(34, 38)), marks=pytest.mark.slow)],
    ids=["polynomial", "all kinds"],
)
def test_encrypted_runs_stay_within_bounds_that_are_close(seeds):
    outcomes = bounds.chunk(seeds)
    assert len(outcomes) >= len(seeds) / 3 and not any(x.failure for x in outcomes)
    assert 1 <= statistics.median(x.ratio for x in outcomes) <= 30 and "calibrated" in bounds.table(outcomes)
