"""Train ResNet-20 in the clear, with no thought for encryption, and save its weights."""

import argparse
import pathlib

import jax
import numpy as np
import optax
from data import load
from flax import traverse_util
from model import ACTIVATIONS, ResNet20

BATCH = 32


def train(net, images, labels, epochs):
    steps = len(images) // BATCH
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(epochs * steps, 5e-3), weight_decay=0.05)

    def loss(params, stats, images, labels):
        logits, changed = net.apply({"params": params, **stats}, images, train=True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

    @jax.jit
    def step(params, stats, state, images, labels):
        (value, stats), gradient = jax.value_and_grad(loss, has_aux=True)(params, stats, images, labels)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), stats, state, value

    stats = jax.jit(net.init)(jax.random.key(0), images[:1])
    params = stats.pop("params")
    state, random = optimizer.init(params), np.random.default_rng(0)
    for epoch in range(epochs):
        losses = []
        for batch in random.permutation(len(images))[: steps * BATCH].reshape(steps, BATCH):
            params, stats, state, value = step(params, stats, state, images[batch], labels[batch])
            losses.append(float(value))
        print(f"epoch {epoch + 1} of {epochs}: loss {np.mean(losses):.3f}", flush=True)
    return {"params": params, **stats}


def predict(net, weights, images):
    """The clear logits, at full float32 precision on any device."""
    with jax.default_matmul_precision("highest"):
        apply = jax.jit(net.apply)
        return np.concatenate([apply(weights, images[i : i + 100]) for i in range(0, len(images), 100)])


def save_weights(path, weights):
    with open(path, "wb") as file:
        np.savez(file, **traverse_util.flatten_dict(weights, sep="/"))


def load_weights(path):
    with np.load(path) as arrays:
        return traverse_util.unflatten_dict(dict(arrays), sep="/")


def arguments(description):
    """The options that training and running share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--activation", choices=ACTIVATIONS, default="relu")
    parser.add_argument("--cifar", metavar="FOLDER", help="CIFAR-10's binary files; by default, MNIST")
    parser.add_argument("--weights", type=pathlib.Path, help="by default resnet20_DATA_ACTIVATION.npz")
    return parser


def weights_path(options):
    data = "cifar" if options.cifar else "mnist"
    return options.weights or pathlib.Path(f"resnet20_{data}_{options.activation}.npz")


def main():
    parser = arguments(__doc__)
    parser.add_argument("--epochs", type=int, help="by default 3 for MNIST and 30 for CIFAR-10")
    options = parser.parse_args()
    net, (training, held_out) = ResNet20(ACTIVATIONS[options.activation]), load(options.cifar)
    weights = train(net, *training, options.epochs or (30 if options.cifar else 3))
    save_weights(weights_path(options), weights)
    accuracy = np.mean(predict(net, weights, held_out.images).argmax(1) == held_out.labels)
    print(f"accuracy {accuracy:.1%} on {len(held_out.labels)} held-out images; saved {weights_path(options)}")


if __name__ == "__main__":
    main()
