"""Each plot draws the numbers that it stands for, checked through matplotlib's own objects."""

import io
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import fhejax as fhe
from fhejax import plot
from fhejax.compiler.specs import Layout
from fhejax.frontend.diagnostics.error_trace import ErrorTrace, Step
from tests.support import DEEP, TINY, UNIT

SPEC = fhe.Encrypted((4,), range=UNIT)
BOOTSTRAPPING = fhe.Parameters(slots=8, depth=2, bootstrap=True, insecure=True)


def drawn(function, *args):
    ax = Figure().subplots()
    assert function(*args, ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), format="svg")
    return ax


def points(ax, label):
    (found,) = (marks.get_offsets() for marks in ax.collections if marks.get_label() == label)
    return np.asarray(found)


@pytest.fixture(scope="module")
def fitted():
    return fhe.jit(lambda x: jnp.exp(x), params=DEEP, atol=1e-3).compile(SPEC)


def test_the_chain_is_as_long_as_the_modulus():
    params = fhe.preset("slots32768_scale40_boot")
    ax = drawn(plot.chain, params)
    assert math.isclose(sum(box.get_width() for box in ax.patches), params.log_qp)
    assert ax.lines[0].get_xdata()[0] == 1747


def test_levels_that_are_used_up_are_hollow():
    ax = drawn(plot.chain, fhe.ckks.encode([1.0], TINY, level=1))
    assert [box.get_fill() for box in ax.patches[:5]] == [True, True, False, False, True]
    assert "INSECURE" in ax.get_title("left")


def test_a_layout_shows_entries_copies_and_spare_slots():
    ax = drawn(plot.layout, fhe.Encrypted((2, 3), params=TINY))
    labels = {text.get_position()[0]: text.get_text() for text in ax.texts}
    assert labels == {3 * i + j + copy: f"{i},{j}" for i, j in np.ndindex(2, 3) for copy in (0, 8)}
    ax = drawn(plot.layout, fhe.Encrypted(150, params=TINY, layout=Layout(64, clean=False)))
    assert ax.images[0].get_array().shape[:2] == (3, 64)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["entry", "junk"]


def test_a_schedule_falls_by_rescales_and_rises_by_bootstraps():
    program = fhe.jit(lambda x: x**8, params=BOOTSTRAPPING).compile(SPEC)
    ax = drawn(plot.schedule, program)
    assert points(ax, "bootstrap")[:, 1].tolist() == [2] * program.counts["bootstrap"] == [2]
    assert len(points(ax, "encrypted product")) == 3
    assert points(ax, "input or result")[-1, 1] == program.interface.outputs.level


def test_a_schedule_marks_only_the_relinearizations_that_run():
    spec = fhe.Encrypted((8, 8), range=UNIT)
    program = fhe.jit(lambda x: (x * x).sum(1), params=TINY).compile(spec)
    assert len(points(drawn(plot.schedule, program), "relinearize")) == program.counts["relinearize"] == 1


def test_a_repeated_block_is_shaded():
    def rounds(x):
        return jax.lax.fori_loop(0, 40, lambda _, x: 1 - x * x / 2, x)

    program = fhe.jit(rounds, params=BOOTSTRAPPING).compile(SPEC)
    for function in (plot.schedule, plot.precision):
        assert any(box.get_label().startswith("repeated") for box in drawn(function, program).patches)


def test_a_measured_trace_is_drawn_by_layer():
    rows = (
        Step("Net/$x^$", "a.py:1", False, None, 2, 1.0, 2**-25, 0.0),
        Step("", "a.py:2", True, None, 2, 1.0, 2**-19, None),
        Step("", "a.py:3", False, None, 1, 1.0, 2**-18, 2**-10),
    )
    ax = drawn(plot.precision, ErrorTrace(rows, 1e-3, 1e-5, 1e-3, None))
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[0, 25], [1, 19], [2, 18]], [[2, 10]]]
    assert points(ax, "bootstrap").tolist() == [[1, 19]]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["$x^$", "a.py:2", "a.py:3"]


def test_a_fit_is_the_one_that_the_program_runs(fitted):
    function, fit, error = (
        line.get_xydata() for ax in drawn(plot.fit, fitted).figure.axes for line in ax.lines
    )
    assert function[[0, -1], 0].tolist() == [-1, 1] and np.allclose(function[:, 1], np.exp(function[:, 0]))
    some = fit[::600]
    assert np.abs(fitted.simulate(some[:, 0]) - some[:, 1]).max() < 1e-6
    assert fitted.estimated_error / 2 < np.abs(error[:, 1]).max() <= fitted.estimated_error


def test_precision_ends_at_the_estimated_error():
    program = fhe.jit(lambda x: 1024 * (x * x), params=TINY).compile(SPEC)
    first, last = points(drawn(plot.precision, program), "input or result")[:, 1]
    assert math.isclose(2**-last, program.estimated_error, rel_tol=0.5) and 10 < first - last < 13


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (lambda p: plot.chain(p), "interface.params"),
        (lambda p: plot.chain(TINY, ax=Figure()), "Leave it out"),
        (lambda p: plot.layout(SPEC), "interface.inputs"),
        (lambda p: plot.schedule(p.stages["pack"]), "f.compile"),
        (lambda p: plot.schedule(fhe.jit(abs)), "f.compile"),
        (lambda p: plot.fit(p, 1), "fits 0 to 0"),
        (lambda p: plot.fit(p.stages["inline"]), "no fit to draw"),
        (lambda p: plot.precision(fhe.jit(lambda x: x + x, params=TINY).compile(fhe.Encrypted(4))), "range="),
    ],
)
def test_mistakes(fitted, mistake, cure):
    with pytest.raises(fhe.Error, match=cure):
        mistake(fitted)


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(fhe.Error, match=r'(?s)needs matplotlib.*pip install "\.\[plot\]"'):
        plot.chain(TINY)
