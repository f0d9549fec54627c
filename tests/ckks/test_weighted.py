"""The weighted sum of ciphertexts, against Python's integers and against NumPy."""

import numpy as np
import pytest

import fhejax as fhe
from fhejax import ckks
from fhejax.ckks.weighted import weighted_sum, weighted_sum_p
from tests.support import TINY, client, uniform, worst


def test_residues_of_longer_and_batched_terms():
    basis, random = TINY.basis(1), np.random.default_rng(0)
    shapes = (2, 2, 1), (2, 2, TINY.n), (3, 2, 4, TINY.n)
    weights, x, y = (random.integers(0, min(basis.primes), shape, np.uint64) for shape in shapes)
    exact = weights[0].astype(object) * x + weights[1].astype(object) * y[..., :2, :]
    got = weighted_sum_p(weights, x, y, basis=basis)
    assert np.array_equal(np.asarray(got).astype(object), exact % np.array(basis.primes, object)[:, None])
    with pytest.raises(fhe.Error, match="cannot take"):
        weighted_sum_p(weights, x, basis=basis)


@pytest.mark.slow
def test_terms_at_different_levels():
    owner, values, weights = client(TINY, 0), uniform(2, 64), (0.3, -1.7)
    terms = [owner.encrypt_slots(row, level=level) for row, level in zip(values, (3, 1), strict=True)]
    total = ckks.rescale(weighted_sum(terms, weights, TINY.scales[1] ** 2))
    assert total.level == 0 and worst(owner.decrypt(total), weights @ values) < 1e-8
