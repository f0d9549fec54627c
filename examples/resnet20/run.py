"""Classify held-out images with the trained ResNet-20, under encryption or in simulation."""

import contextlib
import pathlib
import time

import jax
import numpy as np
from data import load
from model import ACTIVATIONS, ResNet20
from train import arguments, load_weights, predict, weights_path

import fhejax as fhe


@contextlib.contextmanager
def timed(what):
    start = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - start:.1f} s", flush=True)


def compile_network(net, weights, samples, budget=None, guard=True, **options):
    """All that encryption asks for: the pixels' range, and some public images that bound the activations."""
    model = fhe.jit(lambda image: net.apply(weights, image), guard=guard, **options)
    limit = {} if budget is None else {"budget": int(budget * 2**30)}
    return model.compile(
        fhe.Encrypted(samples[0].shape, range=(0, 1)), calibrate=[(x,) for x in samples], **limit
    )


def encrypted_logits(program, images, profile=False):
    """Each image is encrypted, classified without the secret key, and decrypted."""
    io, logits, seconds = program.interface, [], []
    with timed("making keys"):
        client = fhe.Client(io.params)
        keys = jax.block_until_ready(client.evaluation_keys(io.keys))
    server = program.bind(keys)
    for image in images:
        x = jax.block_until_ready(client.encrypt(image, io.inputs[0]))
        start = time.perf_counter()
        y = jax.block_until_ready(server(x))
        seconds.append(time.perf_counter() - start)
        logits.append(client.decrypt(y))
        if len(seconds) == 1:
            print(f"first image, with linking and encoding the weights: {seconds[0]:.1f} s", flush=True)
    if len(seconds) > 1:
        print(f"each further image: {np.median(seconds[1:]):.2f} s (median)", flush=True)
    if profile:
        print(program.profile(x, keys=keys), program.error_trace(client, images[-1], keys=keys), sep="\n")
    return np.array(logits)


def compare(logits, clear, labels):
    same, right = (np.sum(logits.argmax(1) == wanted) for wanted in (clear.argmax(1), labels))
    print(f"of {len(labels)} predictions, {same} equal the clear one and {right} are right")
    print(f"worst error of a logit: {np.abs(logits - clear).max():.2g}", flush=True)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--images", type=int, help="held-out images to classify: 30, or 1 encrypted on a CPU")
    parser.add_argument("--samples", type=int, default=32, help="how many training images to calibrate on")
    parser.add_argument(
        "--atol", type=float, help="the largest error of a logit; it sets how fine the fits are"
    )
    parser.add_argument("--simulate", action="store_true", help="run in the clear with noise, on any machine")
    parser.add_argument("--profile", action="store_true", help="show each layer's time and error too")
    parser.add_argument(
        "--program", type=pathlib.Path, help="a file to load the program from, or else to save it to"
    )
    parser.add_argument("--budget", type=float, help="GiB of memory for the program to stay within")
    parser.add_argument("--no-guard", action="store_true", help="do not check the calibrated ranges")
    options = parser.parse_args()
    if options.images is None:
        options.images = 1 if jax.default_backend() == "cpu" and not options.simulate else 30
    if options.profile and options.simulate:
        parser.error("--profile measures an encrypted run, so it cannot go with --simulate")
    if min(options.images, options.samples) < 1:
        parser.error("--images and --samples are at least 1")
    if not (path := weights_path(options)).is_file():
        parser.error(f"there are no weights at {path}. Run train.py first, with the same options")
    net, weights = ResNet20(ACTIVATIONS[options.activation]), load_weights(path)
    training, held_out = load(options.cifar)
    images, labels = (part[: options.images] for part in held_out)

    if options.program and options.program.exists():
        with timed("loading"):
            program = fhe.load(options.program)
    else:
        with timed("compiling"):
            samples, guard = training.images[: options.samples], not options.no_guard
            program = compile_network(net, weights, samples, options.budget, guard, atol=options.atol)
        if options.program:
            fhe.save(program, options.program)
            fhe.save((samples[0],), options.program.with_suffix(".inputs.fhe"))  # for `fhejax bench`
    print(program.summary(), flush=True)
    if options.simulate:
        logits = program.simulate(images, noise=np.random.default_rng(0))
    else:
        logits = encrypted_logits(program, images, options.profile)
    compare(logits, predict(net, weights, images), labels)


if __name__ == "__main__":
    main()
