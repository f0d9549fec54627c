"""Run a pretrained ResNet-18 on encrypted photographs, or in simulation.

It measures agreement with the clear model, which is no ImageNet score.
"""

import numpy as np
import running
from photographs import crops
from resnet18 import download, resnet18

import fhejax as fhe


def compile_network(weights, samples, **options):
    """All that encryption asks for: the pixels' range, and some public images that bound the activations."""
    function = fhe.jit(lambda image: resnet18(weights, image), guard=True, **options)
    return function.compile(fhe.Encrypted(samples.shape[1:], range=(0, 1)), calibrate=samples)


def main(arguments=None):
    parser = running.parser_for(__doc__, samples=16)
    parser.add_argument("--size", type=running.count, default=224, help="the side of an image, in pixels")
    parser.set_defaults(atol=2.5)  # a bound, which the real error stays far below
    options = running.parsed(parser, arguments)
    weights, samples = download(), crops(options.samples, 0, options.size)
    program = running.program_for(
        lambda: compile_network(weights, samples, atol=options.atol), options.program, (samples[0],)
    )
    held_out = [(image,) for image in crops(options.inputs, 1, options.size)]
    _, *results = zip(
        *running.beside_clear(program, options.simulate, resnet18, weights, held_out), strict=True
    )
    got, wanted = map(np.array, results)
    running.report(got, wanted)
    running.report_labels(got, wanted)
    return got, wanted


if __name__ == "__main__":
    main()
