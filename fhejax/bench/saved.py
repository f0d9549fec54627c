"""A saved program as a row of the benchmark, which is how the pretrained examples become rows."""

import pathlib
from typing import Any

import jax
import numpy as np

from fhejax.bench.programs import planned
from fhejax.bench.workloads import Workload
from fhejax.errors import InputError
from fhejax.frontend.program import Program
from fhejax.runtime import load

SUFFIX = ".fhe"


def saved(path: pathlib.Path) -> Workload:
    """On the arguments that lie beside it. Its error is the noise: the difference from `simulate`."""
    program = load(path, expect=Program)
    values = list(arguments(path, program))
    workload = planned(program, 0.0, values, _flat(program.simulate(*values)))
    read = workload.read
    workload.read = read and (lambda result: _flat(read(result)))
    return workload


def beside(path: pathlib.Path) -> pathlib.Path:
    """Where the arguments of the program at `path` are looked for."""
    return path.with_suffix(".inputs" + SUFFIX)


def arguments(path: pathlib.Path, program: Program, file: pathlib.Path | None = None) -> tuple[Any, ...]:
    """Clear arguments for the program at `path`, from a file, which by default lies beside it."""
    if file is None and not beside(path).exists():
        raise InputError(
            f"{path} needs arguments that keep to its calibrated ranges. Save them as a tuple in {beside(path)}."
        )
    file = file or beside(path)
    values, names = load(file, expect=tuple), program.interface.names
    if len(values) != len(names):
        raise InputError(f"{file} holds {len(values)} arguments. Save one for each of ({', '.join(names)}).")
    return values


def _flat(results: object) -> np.ndarray:
    return np.concatenate(jax.tree.leaves(results), axis=None)
