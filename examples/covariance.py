"""The covariance matrix of scikit-learn's wine data, from encrypted raw features whose sizes differ 10,000-fold."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_wine

import fhejax as fhe

TOLERANCE = 1e-4
# Public limits for each feature, from alcohol to proline. They say nothing of these particular wines.
LIMITS = [20, 10, 5, 40, 200, 5, 10, 1, 5, 20, 2, 5, 2000]


@fhe.jit(atol=TOLERANCE)
def covariance(wines):
    return jnp.cov(wines, rowvar=False)


def main():
    wines = load_wine().data
    with jax.enable_x64(True):  # in float32, 1 / 177 alone would be off by 0.002 in the largest entry
        program = covariance.compile(fhe.Encrypted(wines.shape, range=(0, LIMITS)))
    print(program.summary())

    client = fhe.Client(program.interface.params)
    # The program composes its rotations from these, a fifth of its own keys.
    keys = client.evaluation_keys("any")
    result = client.decrypt(program(client.encrypt(wines, program.interface.inputs[0]), keys=keys))
    error = np.max(np.abs(result - np.cov(wines, rowvar=False)))
    print(
        f"variances from {result.diagonal().min():.4f} to {result.diagonal().max():.0f}; worst error {error:.1e}"
    )
    assert error <= TOLERANCE


if __name__ == "__main__":
    main()
