import functools

import jax
import numpy as np
import pytest

from fhejax import ring
from fhejax.kernels import conformance
from fhejax.kernels.cases import Case, Residues, family
from fhejax.ring import registry


@pytest.mark.parametrize("operation", ["ntt", "inverse_ntt"])
def test_a_small_ring_equals_the_reference(operation):
    assert registry.usable_backends("pallas", None)[0] == "pallas"  # or the reference would meet itself
    basis = family("integer", 8).qp
    conformance.check_case("pallas", Case(operation, "n=8", [Residues(basis, (2,))], {"basis": basis}))


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["ntt", "inverse_ntt"])
@pytest.mark.parametrize("width", [1, 2, 32])
def test_compact_rows_equal_the_reference(operation, width):
    basis = family("mixed", 8192).q
    conformance.check_case("pallas", Case(operation, "", [Residues(basis, (), width)], {"basis": basis}))


@pytest.mark.gpu
@pytest.mark.parametrize("operation", ["ntt", "inverse_ntt"])
@pytest.mark.parametrize("n", [8192, 65536])
def test_it_runs_compiled_on_the_gpu(operation, n):
    basis = family("integer", n).q
    conformance.check_case("pallas", Case(operation, "", [Residues(basis, (2,))], {"basis": basis}))
    x = Residues(basis).sample("random", np.random.default_rng(0))
    with jax.enable_x64(True), registry.backend("pallas"):
        text = jax.jit(functools.partial(getattr(ring, operation), basis=basis)).lower(x).as_text()
    assert "triton" in text and "xla.gpu.ptx" not in text
