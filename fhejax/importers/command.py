"""`fhejax compile`: from an ONNX file and public samples to a saved program."""

import dataclasses
import pathlib
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import numpy as np
import typer

from fhejax import runtime
from fhejax._extras import needing
from fhejax._progress import track
from fhejax.ckks.inputs import as_numbers
from fhejax.compiler.labels import labels_of, show_labels
from fhejax.errors import InputError, RangeError
from fhejax.frontend.jit import jit
from fhejax.frontend.program import Program
from fhejax.importers.functions import Argument, Imported

_LEAST_SAMPLES, _MOST_HELD_OUT = 5, 200
_CALIBRATED_ENTRIES, _LEAST_CALIBRATED = 2**17, 32  # the compiler holds every value of each sample


def compile_model(
    model: Annotated[pathlib.Path, typer.Argument(help="An ONNX file.")],
    samples: Annotated[
        pathlib.Path,
        typer.Option(help="Public samples, one a row: CSV, .npy, or .npz with an array for each input."),
    ],
    out: Annotated[pathlib.Path, typer.Option("--out", "-o", help="Where to save the program.")],
    atol: Annotated[float | None, typer.Option(help="The largest absolute error of any result.")] = None,
    margin: Annotated[
        float, typer.Option(min=1, help="How many times wider than the samples' ranges are.")
    ] = 4,
    columns: Annotated[
        str | None, typer.Option(help="The features' names in the model's order, with commas between them.")
    ] = None,
    decimal: Annotated[str, typer.Option(help="The decimal mark in a CSV file: . or ,")] = ".",
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", help="A tensor to start from, in place of the model's inputs."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", help="A tensor to return. By default a classifier's scores."),
    ] = None,
) -> None:
    """Compile an ONNX model with a guard, check it on held-out samples, and save it. It exits with 1 if that fails."""
    with needing("onnx"):
        from fhejax.importers.onnx.models import convert
        from fhejax.importers.tables import read_samples

    if decimal not in (".", ","):
        raise InputError(f"--decimal is . or , and not {decimal!r}.")
    if out.is_dir() or not out.parent.is_dir() or out.resolve() in (model.resolve(), samples.resolve()):
        raise InputError(
            f"the program cannot be saved as {out}. Give -o a file of its own, in a folder that exists."
        )
    _say(f"reading {model}")
    f = convert(model, inputs or None, outputs or None, name=model.name, without_labels=True)
    arguments = _with_columns(f.arguments, columns)
    tables = read_samples(samples, arguments, decimal)
    labels = [argument.labels or labels_of(x) for argument, x in zip(arguments, tables, strict=True)]
    if labels[0] and not arguments[0].labels:
        _say(
            "warning: the model does not name its features, so they are taken in the file's order: "
            f"{show_labels(labels[0])}.\n  If the model's order is another, give it with --columns."
        )
    fitted, held_out = _divided(list(map(as_numbers, tables)))
    with jax.enable_x64(True), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        specs = [
            x.replace(labels=names)
            for x, names in zip(_listed(f.spec(*fitted, margin=margin)), labels, strict=True)
        ]
        count = max(_CALIBRATED_ENTRIES // sum(spec.size for spec in specs), _LEAST_CALIBRATED)
        calibrate = list(zip(*(x[:count] for x in fitted), strict=True))
        _say(f"compiling, with {len(calibrate)} samples")
        program = jit(f, atol=atol, guard=True).compile(
            *specs, calibrate=calibrate, margin=max(margin / 2, 1)
        )
        print(program.summary(), flush=True)
        _say(f"simulating {len(held_out[0])} held-out samples")
        error = _report(program, f, list(zip(*held_out, strict=True)))
    if atol is not None and error > atol:
        raise RangeError(
            f"a held-out sample is off by more than --atol {atol:g}, so nothing is saved. Add samples, raise "
            "--margin, or allow a larger error."
        )
    runtime.save(program, out)
    print(f"saved {out}")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _listed(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


def _with_columns(arguments: Sequence[Argument], columns: str | None) -> Sequence[Argument]:
    if not arguments:
        raise InputError("this model has no inputs, so there is nothing to encrypt.")
    if columns is None:
        return arguments
    if len(arguments) > 1 or arguments[0].labels:
        raise InputError(
            "--columns is for a model with one input, whose features have no names. Leave it out."
        )
    return [dataclasses.replace(arguments[0], labels=tuple(name.strip() for name in columns.split(",")))]


def _divided(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The rows to compile with, and a fifth to hold out. Files are often sorted, so they are shuffled first."""
    counts = {len(x) if x.ndim else 0 for x in arrays}
    if len(counts) > 1 or min(counts) < _LEAST_SAMPLES:
        raise InputError(
            f"the samples have {' and '.join(map(str, sorted(counts)))} rows. Give at least {_LEAST_SAMPLES}, and as "
            "many for each input."
        )
    order = np.random.default_rng(0).permutation(counts.pop())
    held = min(len(order) // 5, _MOST_HELD_OUT)
    return [x[order[held:]] for x in arrays], [x[order[:held]] for x in arrays]


def _report(program: Program, f: Imported, samples: Sequence[tuple[np.ndarray, ...]]) -> float:
    """Print how the simulation compares with the model on the samples as they are, and give the largest error."""
    pairs, refusals, noise = [], [], np.random.default_rng(0)
    for sample in track(samples, "held-out samples"):
        try:
            pairs.append((_listed(program.simulate(*sample, noise=noise)), _listed(f(*sample))))
        except RangeError as refusal:
            refusals.append(str(refusal).partition("\n")[0])
    if not pairs:
        raise RangeError(
            f"every held-out sample was refused, the first as {refusals[0]}\n  Add samples, or raise --margin."
        )
    error = max(
        np.abs(a - np.asarray(b)).max(initial=0)
        for got, wanted in pairs
        for a, b in zip(got, wanted, strict=True)
    )
    print(f"Simulated with noise on {len(samples)} held-out samples\n  largest error  {error:.2g}")
    if pairs[0][0][0].size == max(pairs[0][0][0].shape, default=1) > 1:
        agree = sum(got[0].argmax() == np.asarray(wanted[0]).argmax() for got, wanted in pairs)
        print(f"  highest entry  the model's own in {agree} of {len(pairs)}")
    print(f"  refused        {len(refusals)}" + "".join(f", the first as {text}" for text in refusals[:1]))
    return float(error)
