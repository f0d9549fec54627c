"""Runs random programs encrypted, and compares each bound with the worst error: python -m tests.fuzz.bounds."""

import argparse
import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import pathlib
import sys
import tempfile
import warnings

import jax
import numpy as np

import fhejax as fhe
from tests import compiling
from tests.fuzz.data import point
from tests.fuzz.generator import generate
from tests.fuzz.oracle import describe
from tests.support import TINY, by_axes, client

FITTING = fhe.Parameters(slots=64, scale_bits=40, depth=12, insecure=True)
BOOTSTRAPPING, FAST = (
    fhe.Parameters(slots=16, depth=4, bootstrap=way, insecure=True) for way in (True, "fast")
)
# Each kind of program with its family, its ring and its share of twenty seeds.
KINDS = {
    "polynomial": ("shallow", TINY, 6),
    "wide ranges": ("shallow_wide", TINY, 6),
    "by axes": ("shallow_tensors", TINY, 2),
    "fitted": ("short_fitted", FITTING, 4),
    "bootstrapped": ("deep", BOOTSTRAPPING, 1),
    "fast bootstraps": ("deep", FAST, 1),
}
SAMPLES, INPUTS, CHUNK, CLOSE = 32, 12, 200, 30


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`ratio` is `estimated_error` over the worst error. `failure` tells of any bound that was exceeded."""

    kind: str
    calibrated: bool
    ratio: float
    failure: str = ""
    seed: int = 0


@functools.cache
def keys_of(params, index):
    """All at the top level, so that programs share executables."""
    steps = range(1, params.slots)
    return client(params, index).evaluation_keys(
        rotations=steps, relinearize=True, conjugate=True, bootstrap=params.bootstraps
    )


def inputs(case, kinds, start):
    """One tuple of arguments for each kind of point."""
    specs = list(case.specs.values())
    return [
        tuple(point(spec, kind, start + 10 * k + i) for i, spec in enumerate(specs))
        for k, kind in enumerate(kinds)
    ]


def decrypted(program, values, index, public):
    owner, io = client(program.interface.params, index), program.interface
    sender = owner.public_key if public else owner
    results = program(*map(sender.encrypt, values, io.inputs), keys=keys_of(io.params, index))
    return [owner.decrypt(y) if isinstance(y, fhe.EncryptedArray) else np.asarray(y) for y in results]


def kind_of(seed):
    return [name for name, (_, _, share) in KINDS.items() for _ in range(share)][seed % 20]


def measure(seed):
    """None for a program that is refused, that is not of its kind, or that no input like its samples fits."""
    kind = kind_of(seed)
    family, params, _ = KINDS[kind]
    case, calibrated = generate(family, seed), seed // 20 % 2 == 1
    options = {"params": params, "clear_unused": case.options.get("clear_unused", True)}
    case = dataclasses.replace(case, options=options, x64=True, calibrated=False)
    samples = inputs(case, ["inside"] * SAMPLES, 1000) if calibrated else None
    packing = by_axes() if kind == "by axes" else contextlib.nullcontext()
    with (
        packing,
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            program = fhe.jit(case.function, **options).compile(*case.specs.values(), calibrate=samples)
        except fhe.Error:
            return None
        if program.compilation.schedule is None:  # nothing encrypted is left in it
            return None
        if params.bootstraps and not 0 < program.counts.get("bootstrap", 0) <= 4:
            return None
        ends = [] if calibrated else ["low", "high", "ends", "ends"]
        fresh = inputs(case, [*ends, *["inside"] * (INPUTS if calibrated else 2)], 0)
        worst, failure = -1.0, ""
        for k, values in enumerate(fresh + (samples or [])):
            if k >= len(fresh) and not 0 < CLOSE * worst < program.estimated_error:
                break  # the samples, which the bound also covers, are only run while it seems loose
            try:
                program.simulate(*values)
            except fhe.Error:
                if calibrated:  # it leaves the calibrated ranges
                    continue
                raise
            error, exceeded = compare(program, case.reference(values), values, k)
            worst, failure = (
                max(worst, error),
                failure or (exceeded and describe(case, "inside", f"input {k}: {exceeded}")),
            )
    if worst < 0:
        return None
    return Outcome(kind, calibrated, program.estimated_error / worst if worst else np.inf, failure, seed)


def compare(program, wanted, values, k):
    """The worst error of two runs under different keys, and which bound fails. Most inputs use the public key."""
    try:
        runs = decrypted(program, values, k % 4, True), decrypted(program, values, (k + 1) % 4, k % 2 == 0)
    except fhe.errors.RangeError:  # the error is then at least what the lowest level holds
        least, bound = program.interface.params.capacity(0), program.estimated_error
        return least, f"it overflowed, and the bound is {bound:.3g}" * (bound < least)
    # The clear result has the rounding of float64, even where its arguments cancel.
    rounding = 2.0**-48 * max(np.abs(np.asarray(x, complex)).max(initial=0) for x in (*wanted, *values))
    worst, exceeded = 0.0, ""
    for first, second, right, spec in zip(*runs, wanted, program.interface.outputs, strict=True):
        errors = np.maximum(np.abs(first - right), np.abs(second - right))
        worst = max(worst, errors.max(initial=0))
        if isinstance(spec, fhe.Encrypted) and np.any(errors > np.add(spec.noise, spec.fit_error) + rounding):
            exceeded = (
                f"an entry is off by more than its own bound, {np.add(spec.noise, spec.fit_error)}: {errors}"
            )
        if isinstance(spec, fhe.Encrypted) and np.any(
            np.abs(first - second) > np.sqrt(2) * np.array(spec.noise)
        ):
            exceeded = f"two keys differ by more than the noise, {spec.noise}: {first - second}"
    if worst > program.estimated_error + rounding:
        exceeded = f"the error is {worst:.3g}, and the bound {program.estimated_error:.3g}"
    return worst * (worst > rounding), exceeded


def table(outcomes):
    """The ratios of each kind, in Markdown. A program whose results are exact has none."""
    lines = [
        "| Programs | Count | Above a bound | Least | Median | 90% | 99% | Most | Within 30 |",
        "|---" * 9 + "|",
    ]
    for calibrated in (False, True):
        for kind in KINDS:
            group = [x for x in outcomes if (x.kind, x.calibrated) == (kind, calibrated)]
            if len(ratios := np.array([x.ratio for x in group if 0 < x.ratio < np.inf])):
                shares = [
                    f"{x:.2g}" if not 100 <= x < 1e6 else f"{x:.0f}"
                    for x in np.quantile(ratios, [0, 0.5, 0.9, 0.99, 1])
                ]
                row = [
                    kind + ", calibrated" * calibrated,
                    len(group),
                    sum(bool(x.failure) for x in group),
                    *shares,
                ]
                lines.append(f"| {' | '.join(map(str, row))} | {np.mean(ratios <= CLOSE):.0%} |")
    return "\n".join(lines)


def chunk(seeds):
    return [outcome for outcome in map(measure, seeds) if outcome]


def start_worker(folder):
    compiling.share_executables(folder)
    compiling.skip_optimizing_small_modules()
    gc.set_threshold(50_000, 20, 20)  # as in the tests


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.bounds", description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="seeds to try; refused programs are left out")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--loose", type=float, default=np.inf, help="name calibrated programs above this ratio"
    )
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="skip the seeds of others")
    options = parser.parse_args(argv)
    seeds, outcomes = range(options.seed, options.seed + options.count), []
    seeds = [seed for seed in seeds if kind_of(seed) in options.kinds]
    parts = [seeds[start : start + CHUNK] for start in range(0, len(seeds), CHUNK)]
    # A new process for each part, or executables use up its memory maps.
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(
            options.jobs, start_worker, [pathlib.Path(folder)], 2
        ) as pool,
    ):
        for part, found in zip(parts, pool.imap(chunk, parts), strict=True):
            outcomes += found
            for x in found:
                if x.failure or (x.calibrated and options.loose < x.ratio < np.inf):
                    print(
                        x.failure or f"# seed {x.seed}, {x.kind}: the bound is {x.ratio:.3g} times the error"
                    )
            print(f"# {len(outcomes)} programs, up to seed {part[-1]}\n{table(outcomes)}", flush=True)
    return int(any(x.failure for x in outcomes))


if __name__ == "__main__":
    sys.exit(main())
