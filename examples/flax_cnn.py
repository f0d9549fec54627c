"""An unmodified Flax CNN on scikit-learn's digits, under encryption.

Its activation is a square, or with `--relu` a ReLU, which in practice needs a GPU. `--simulate` runs the compiled
schedule in the clear. Other arguments are batch sizes.
"""

import sys
import time

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import fhejax as fhe

RELU, SIMULATE = "--relu" in sys.argv, "--simulate" in sys.argv
TOLERANCE = None if RELU else 1e-3
activation = nn.relu if RELU else jax.numpy.square


class CNN(nn.Module):
    @nn.compact
    def __call__(self, image):
        x = image
        for features in (4, 8):
            x = nn.avg_pool(activation(nn.Conv(features, (3, 3))(x)), (2, 2), strides=(2, 2))
        return nn.Dense(10)(x.reshape(*x.shape[:-3], -1))


def train(images, labels):
    optimizer = optax.adamw(1e-2, weight_decay=0.1)

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(CNN().apply(weights, images), labels).mean()

    @jax.jit
    def step(weights, state):
        updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    weights = jax.jit(CNN().init)(jax.random.key(0), images[0])
    state = optimizer.init(weights)
    for _ in range(150):
        weights, state = step(weights, state)
    return weights


def main(batches):
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order, :, :, None] / 16, digits.target[order]
    weights = train(images[360:], labels[360:])

    @fhe.jit(atol=TOLERANCE)
    def model(image):
        return CNN().apply(weights, image)

    # Worst-case bounds grow with every layer, so the values are bounded by those of the training images.
    spec = fhe.Encrypted((8, 8, 1), range=(0, 1))
    program = model.compile(spec, calibrate=[(image,) for image in images[360:560]], margin=3)
    print(program.summary())

    def encrypted(batch):
        return client.decrypt(score(client.encrypt(batch, program.interface.inputs[0], batch_dims=1)))

    if not SIMULATE:
        client = fhe.Client(program.interface.params)
        score = program.bind(client.evaluation_keys(program.interface.keys))
    with jax.enable_x64(True):
        clear = np.asarray(model.reference(images[:360]))
    for size in batches:
        start = time.perf_counter()
        logits = (program.simulate if SIMULATE else encrypted)(images[:size])
        seconds, error = time.perf_counter() - start, np.max(np.abs(logits - clear[:size]))
        accuracy, wanted = (np.mean(scores.argmax(1) == labels[:size]) for scores in (logits, clear[:size]))
        print(
            f"batch of {size}: accuracy {accuracy:.1%} ({wanted:.1%} in the clear), worst error {error:.1e}, "
            f"{seconds:.1f} s with compiling"
        )
        assert error <= program.estimated_error and abs(accuracy - wanted) <= 0.01


if __name__ == "__main__":
    sizes = [int(size) for size in sys.argv[1:] if size.isdigit()]
    main(sizes or ([1, 7] if jax.default_backend() == "cpu" and not SIMULATE else [1, 7, 360]))
