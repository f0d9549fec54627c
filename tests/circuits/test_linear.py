import numpy as np
import pytest

import fhejax as fhe
from fhejax.circuits import bsgs, linear_transform
from tests.support import TINY, all_keys, client, uniform, worst


@pytest.mark.parametrize("offsets", [range(8), [1, 5, 9, -3], [0, 16, 32, 48], [7]])
def test_every_plan_reaches_every_offset_once(offsets):
    for plan in bsgs.candidates(list(offsets), 64):
        table = plan.table(list(offsets), 64)
        assert sorted(table[table >= 0]) == list(range(len(offsets)))
        assert all(
            (plan.giants[g] + plan.babies[b] - offsets[table[g, b]]) % 64 == 0
            for g, b in np.argwhere(table >= 0)
        )


def test_against_rolled_sums():
    owner, x = client(TINY, 0), uniform(64) + 1j * uniform(64, seed=1)
    diagonals = {k: uniform(16, seed=k + 9) * (1 + 1j) for k in (-1, 0, 1, 4)}
    y = fhe.ckks.rescale(linear_transform(owner.encrypt_slots(x), diagonals, all_keys(0), baby_steps=2))
    assert worst(owner.decrypt(y), sum(np.tile(d, 4) * np.roll(x, k) for k, d in diagonals.items())) < 1e-8


@pytest.mark.parametrize(
    "diagonals", [{}, {0: [1, 2, 3]}, {1: [1], 65: [1]}, {0: [1], 1: [1, 2]}, {0.5: [1]}]
)
def test_bad_diagonals(diagonals):
    with pytest.raises(fhe.Error):
        linear_transform(client(TINY, 0).encrypt_slots(1.0), diagonals, all_keys(0))


@pytest.mark.parametrize(("offsets", "width"), [([65], 2), ([-1], 64), ([2, 67], 2)])
def test_steps_that_wrap_round_the_slots(offsets, width):
    owner, x = client(TINY, 0), uniform(64)
    diagonals = {k: uniform(64, seed=k + 9) for k in offsets}
    y = linear_transform(owner.encrypt_slots(x), diagonals, all_keys(0), baby_steps=width)
    assert worst(owner.decrypt(y), sum(d * np.roll(x, k) for k, d in diagonals.items())) < 1e-8
