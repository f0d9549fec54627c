"""Sets the bounds of trained, calibrated networks beside their worst errors on held-out inputs.

The Flax CNN runs encrypted. The others are simulated with noise, since they need a GPU.
"""

import argparse
import contextlib
import importlib
import pathlib
import sys
from unittest import mock

import jax
import numpy as np
from sklearn.datasets import load_digits

import fhejax as fhe

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def example(folder, name):
    sys.path.insert(0, str(EXAMPLES / folder))
    return importlib.import_module(name)


def flax_cnn(_):
    cnn, digits = example("", "flax_cnn"), load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order, :, :, None] / 16, digits.target[order]
    weights = cnn.train(images[360:], labels[360:])
    model = fhe.jit(lambda x: cnn.CNN().apply(weights, x), atol=cnn.TOLERANCE)
    spec = fhe.Encrypted((8, 8, 1), range=(0, 1))
    return model, model.compile(spec, calibrate=images[360:560], margin=3), images[:120]


def resnet(options):
    data, net, train = (example("resnet20", name) for name in ("data", "model", "train"))
    weights, (training, held_out) = train.load_weights(options.weights), data.load()
    model = fhe.jit(lambda x: net.ResNet20().apply(weights, x))
    spec = fhe.Encrypted((32, 32, 3), range=(0, 1))
    return model, model.compile(spec, calibrate=training.images[:32]), held_out.images


def minilm_layer(_):
    minilm = example("", "minilm_layer")
    weights, embedded = minilm.download(12)
    model, spec = fhe.jit(lambda x: minilm.layer(weights, x)), fhe.Encrypted(embedded[0].shape, range=(-8, 8))
    return model, model.compile(spec, calibrate=embedded[:8]), embedded[8:]


def distilbert_norm(_):
    """The last LayerNorm of the fifth layer, whose input has a channel in the hundreds."""
    bert, texts = example("pretrained", "bert"), example("pretrained", "texts")
    distilbert, norm, name = bert.MODELS["distilbert"], bert.layer_norm, "encoder.layer.4.output.LayerNorm"
    weights = distilbert.weights()

    @jax.jit
    def before_norm(weights, x, mask):
        seen = {}
        with mock.patch.object(bert, "layer_norm", lambda w, at, x: norm(w, at, seen.setdefault(at, x))):
            distilbert(weights, x, mask)
        return seen[name]

    samples, held_out = (
        np.array([before_norm(weights, *bert.embed(weights, ids)) for ids in distilbert.tokenize(part, 32)])
        for part in (texts.texts(24, 0), texts.texts(8, 1))
    )
    model = fhe.jit(lambda x: norm(weights, name, x))
    return model, model.compile(fhe.Encrypted((32, 768)), calibrate=samples), held_out


NETWORKS = {network.__name__: network for network in (flax_cnn, resnet, minilm_layer, distilbert_norm)}


def results(program, inputs, encrypted):
    """Each input with its result. Those that leave the calibrated ranges are left out."""
    io = program.interface
    if encrypted:
        client = fhe.Client(io.params)
        server = program.bind(client.evaluation_keys(io.keys))
    for x in inputs:
        with contextlib.suppress(fhe.errors.RangeError):
            noisy = program.simulate(x, noise=True)
            yield (
                x,
                client.decrypt(server(client.public_key.encrypt(x, io.inputs[0]))) if encrypted else noisy,
            )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.networks", description=__doc__)
    parser.add_argument("networks", nargs="+", choices=NETWORKS)
    parser.add_argument("--weights", type=pathlib.Path, help="from examples/resnet20/train.py")
    options = parser.parse_args()
    for name in options.networks:
        model, program, inputs = NETWORKS[name](options)
        found = list(results(program, inputs, name == "flax_cnn"))
        with jax.enable_x64(True):
            error = max(np.abs(y - model.reference(np.float64(x))).max() for x, y in found)
        print(
            f"{name}: the bound is {program.estimated_error:.2g}, {program.estimated_error / error:.2g} times the "
            f"worst error of {error:.2g} on {len(found)} of {len(inputs)} inputs",
            flush=True,
        )


if __name__ == "__main__":
    main()
