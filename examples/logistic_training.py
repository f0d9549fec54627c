"""Logistic regression, trained on the encrypted breast cancer data with `jax.grad` and `lax.scan`.

The server sees neither the patients' data nor the weights that it learns. The 30 steps take some 250 levels, so one
step is compiled, with its bootstraps, and repeated. That wants a GPU; `--simulate` runs the same schedule in the clear.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer

import fhejax as fhe

STEPS, RATE = 30, 0.1


@fhe.jit
def train(X, y):
    def loss(w):  # times the learning rate, which then takes no level of its own
        z = (X * w).sum(1)
        return RATE * jnp.mean(jax.nn.softplus(z) - y * z)

    return jax.lax.scan(lambda w, _: (w - jax.grad(loss)(w), None), jnp.zeros(X.shape[1]), length=STEPS)[0]


def prepared(features):
    """Standardised, with a column of ones for the bias, and one of zeros: 32 columns sum in a few rotations."""
    standard = (features - features.mean(0)) / features.std(0)
    return np.column_stack([standard, np.ones(len(features)), np.zeros(len(features))])


def public_sample(rows, seed):
    """Made-up data of the same kind, to calibrate on: skewed features that all rise with one hidden cause."""
    random = np.random.default_rng(seed)
    cause = random.standard_normal((rows, 1))
    features = np.exp(0.4 * (cause + 0.8 * random.standard_normal((rows, 30))))
    return prepared(features), (cause[:, 0] < 0.3).astype(float)


data = load_breast_cancer()
X, y = prepared(data.data), data.target.astype(float)
specs = fhe.Encrypted(X.shape, range=(-13, 13)), fhe.Encrypted(y.shape, range=(0, 1))

start = time.perf_counter()
program = train.compile(*specs, calibrate=[public_sample(len(y), seed) for seed in range(2)])
print(program.summary(), f"\ncompiled in {time.perf_counter() - start:.0f} s")

weights = program.simulate(X, y)  # the data's owner checks that the calibrated ranges hold
if "--simulate" not in sys.argv:
    io = program.interface
    client = fhe.Client(io.params)
    keys = client.evaluation_keys(io.keys)
    encrypted = [client.encrypt(value, spec) for value, spec in zip((X, y), io.inputs, strict=True)]
    start = time.perf_counter()
    weights = client.decrypt(program(*encrypted, keys=keys))
    print(f"trained in {time.perf_counter() - start:.1f} s, with the kernels' compilation")

error = np.abs(weights - train.reference(X, y)).max()
print(
    f"accuracy {np.mean((X @ weights > 0) == y):.1%}; the weights are within {error:.1e} of the clear loop's"
)
assert error < 1e-2
