"""Sweep guarded programs from just inside their ranges to far outside, and compare their cost with unguarded ones.

Without --resnet, --minilm or --load it runs the small programs, encrypted. Their ring of 64 slots suits the sweeps, but
its times are mostly Python's, so time a secure one: --slots 32768 --paths 0 --repeats 20.

A CPU's speed may drift by more than a guard costs. --by-step gives each kind of step one time in both programs, and
holds only one program at a time.

--save does all the clear work for ResNet-20, and --load the encrypted runs, so that those can go to another machine.
"""

import argparse
import collections
import dataclasses
import gc
import importlib
import pathlib
import sys
import time

import jax
import numpy as np

import fhejax as fhe
from fhejax.compiler.linking import pieces
from fhejax.compiler.linking.watching import watching
from tests.guard.cases import CASES, WILD
from tests.guard.sweeping import Case, Encrypting, Trial, estimated_cost, tally, trials
from tests.support import client

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
SECURE = 32768  # slots


def resnet(path, count):
    """Held-out digits grow brighter, whole or in a patch, past the training digits that calibrate it."""
    sys.path.insert(0, str(EXAMPLES / "resnet20"))
    data, model, train = map(importlib.import_module, ("data", "model", "train"))
    weights, (training, held_out) = train.load_weights(path), data.load()
    patch = np.pad(np.ones((6, 6, 3), bool), [(13, 13), (13, 13), (0, 0)])

    def brighter(k):
        x = held_out.images[k].astype(float)
        return lambda s: np.where(patch, x + (WILD - 1) ** s - 1, x) if k % 2 else x * WILD**s

    samples = [(x,) for x in training.images[:32]]
    spec, paths = fhe.Encrypted((32, 32, 3), range=(0, WILD)), list(map(brighter, range(count)))
    return Case(lambda x: model.ResNet20().apply(weights, x), spec, samples, paths)


def minilm():
    sys.path.insert(0, str(EXAMPLES))
    example = importlib.import_module("minilm_layer")
    weights, embedded = example.download(8)
    spec = fhe.Encrypted(embedded[0].shape, range=(-8, 8))
    return Case(lambda x: example.layer(weights, x), spec, [(x,) for x in embedded], [])


@dataclasses.dataclass
class Study(Encrypting):
    """A program with its guard and without, and the inputs to run."""

    program: fhe.Program
    plain: fhe.Program
    ordinary: np.ndarray
    trials: list[Trial]

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        fhe.save(self.program, folder / "guarded.fhe")
        fhe.save(self.plain, folder / "plain.fhe")
        columns = dict(zip(Trial._fields, zip(*self.trials, strict=True), strict=True))
        np.savez_compressed(folder / "inputs.npz", ordinary=self.ordinary, **columns)

    @classmethod
    def load(cls, folder):
        programs = (fhe.load(folder / f"{name}.fhe", allow_insecure=True) for name in ("guarded", "plain"))
        with np.load(folder / "inputs.npz") as arrays:
            return cls(*programs, arrays["ordinary"], list(map(Trial, *map(arrays.get, Trial._fields))))

    def seconds(self, repeats):
        """Of each call of the two programs, taken in turns: CPU time on a CPU, and else the time on the clock."""
        clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
        io = self.plain.interface
        owner = client(io.params, 0)
        plain = self.plain.bind(owner.evaluation_keys(io.keys)), owner.encrypt(self.ordinary, io.inputs[0])
        runs = (self.server, self.encrypt(self.ordinary)), plain

        def timed(server, x):
            start = clock()
            jax.block_until_ready(server(x))
            return clock() - start

        return np.array([[timed(*run) for run in runs] for _ in range(repeats + 2)])[2:]

    def seconds_by_step(self, repeats):
        """Of a call of each program, if each of its steps takes the median of all that do the same work."""
        times, counts = collections.defaultdict(list), []
        for program in self.program, self.plain:
            steps = timed_steps(program, self.ordinary, repeats)
            gc.collect()
            counts.append(collections.Counter(name for name, _ in steps))
            for name, seconds in steps:
                times[name].append(seconds)
        return [sum(n * np.median(times[name]) for name, n in count.items()) / repeats for count in counts]


def timed_steps(program, x, repeats):
    """What each step of so many calls does, and its seconds. A copy runs, so that its encoded weights do not stay."""
    program, steps = fhe.loads(fhe.dumps(program), allow_insecure=True), []
    io, owner = program.interface, client(program.interface.params, 0)
    server, x = program.bind(owner.evaluation_keys(io.keys)), owner.encrypt(x, io.inputs[0])

    def watch(visit, eqn, *operands):
        start = time.perf_counter()
        result = jax.block_until_ready(visit(eqn, *operands))
        if pieces.is_piece(eqn):
            name = pieces.name_on((eqn, [atom.aval for atom in eqn.invars], None), None)
            steps.append((name, time.perf_counter() - start))
        return result

    with watching(watch):
        server(x)
        steps.clear()  # the first call compiles
        for _ in range(repeats):
            server(x)
    return steps


def prepare(name, case, options):
    guarded, plain = case.program, case.compile(guard=False)
    more = {k: f"{plain.counts[k]} -> {n}" for k, n in guarded.counts.items() if n != plain.counts[k]}
    print(f"{name}: the guard has {len(case.totals)} ciphertexts")
    print(f"  estimated cost {estimated_cost(guarded) / estimated_cost(plain) - 1:+.1%}, counts {more}")
    return Study(guarded, plain, case.samples[0][0], list(trials(case, options.points, options.steps)))


def report(study, run, repeats, by_step):
    params = study.program.interface.params
    print(f"  {params.name}, security {params.security}: the bound is {study.program.estimated_error:.2g}")
    if by_step:
        guarded, plain = study.seconds_by_step(repeats or 1)
        print(f"  time by steps {guarded / plain - 1:+.1%}, of {plain:.3g} s", flush=True)
        return
    if study.trials:
        print(f"  {tally(study.program, run, study.trials)}", flush=True)
    if repeats:
        seconds = study.seconds(repeats)
        for name, pick in ("least", np.min), ("median", np.median):
            guarded, plain = pick(seconds, axis=0)
            print(f"  {name} time {guarded / plain - 1:+.1%}, of {plain:.3g} s", flush=True)


def on_ring(case, slots):
    params = case.options["params"]
    way = params.schedule or params.bootstraps
    params = fhe.Parameters(slots=slots, depth=params.depth, bootstrap=way, insecure=slots < SECURE)
    return dataclasses.replace(case, options={"params": params})


def chosen(options):
    if options.load:
        return {}
    if options.minilm:
        return {"MiniLM layer": minilm()}
    if options.resnet:
        return {"ResNet-20": resnet(options.resnet, options.paths)}
    return {name: on_ring(CASES[name](options.paths), options.slots) for name in options.only}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--resnet", type=pathlib.Path, metavar="WEIGHTS", help="from examples/resnet20/train.py"
    )
    parser.add_argument(
        "--minilm", action="store_true", help="the estimated cost of examples/minilm_layer.py"
    )
    parser.add_argument("--simulate", action="store_true", help="compute results and guards in the clear")
    parser.add_argument("--paths", type=int, default=6, help="how many inputs to start from")
    parser.add_argument("--points", type=int, default=8, help="how many runs to take at each edge")
    parser.add_argument("--steps", type=int, default=16, help="of the bisection that finds each edge")
    parser.add_argument("--repeats", type=int, default=0, help="how many calls to time")
    parser.add_argument("--by-step", action="store_true", help="time them step by step, with no sweep")
    parser.add_argument("--slots", type=int, default=64, help="of the small programs' ring")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, help="of the small programs")
    parser.add_argument("--save", type=pathlib.Path, metavar="FOLDER", help="for one program and its inputs")
    parser.add_argument("--load", type=pathlib.Path, metavar="FOLDER", help="from --save")
    options = parser.parse_args()
    if options.save and not (options.paths and (options.resnet or len(options.only) == 1)):
        parser.error("--save takes one program, with at least one path")
    if options.load:
        study = Study.load(options.load)
        report(study, study.encrypted, options.repeats, options.by_step)
    for name, case in chosen(options).items():
        study = prepare(name, case, options)
        if options.save:
            study.save(options.save)
        elif not options.minilm:
            run = case.in_the_clear if options.simulate else study.encrypted
            report(study, run, options.repeats, options.by_step)


if __name__ == "__main__":
    main()
