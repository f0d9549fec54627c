"""Giving the results their ranges."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fhejax._jax import JaxprEqn
from fhejax.compiler.analysis.bounds import Bounds, bounds
from fhejax.compiler.analysis.channels import caution, pooled, sampled_sizes, scaling_of
from fhejax.compiler.analysis.sampling import Extremes
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import slots
from fhejax.compiler.specs import Encrypted, Public, Range, by_spec

_HELD, _FEWEST_GROUPS = 1 << 23, 8  # entries; groups of samples


def ranges(compilation: Compilation) -> Compilation:
    """Propagate the declared ranges. With samples, calibrate the values, and the inputs that declare none."""
    notes = []
    if samples := compilation.options.samples:
        margin = compilation.options.margin
        compilation = with_sampled_ranges(compilation, Encrypted | Public)
        few = caution(len(samples)) if scaling_of(compilation).allowed else 1
        more = f", and up to {few:.2g} times more for so few" * (few > 1.05)
        if count := compilation.workspace.get("sample_count"):
            more = f". The {len(samples)} on which values are largest bound the errors"
        count = count or len(set(compilation.workspace.get("moment_samples", ())))
        notes.append(
            f"ranges are calibrated on {count or len(samples)} samples, with a margin of {margin:g} times{more}"
        )
    found = bounds(compilation)
    packed = {eqn.outvars[0]: eqn for eqn in compilation.jaxpr.eqns if eqn.primitive is slots.output_p}
    by_entry = any(np.ndim(end) for spec in compilation.inputs for end in getattr(spec, "range", None) or ())
    outputs = tuple(
        spec.replace(range=_result_range(found, packed[atoms[0]], by_entry))
        if isinstance(spec, Encrypted) and atoms[0] in packed
        else spec
        for spec, atoms in by_spec(compilation.outputs, compilation.jaxpr.outvars)
    )
    if any(isinstance(spec, Encrypted) and spec.range is None for spec in outputs):
        notes.append("a result has no range, since an argument declares none")
    return compilation.replace(outputs=outputs).noting(*notes)


def with_sampled_ranges(compilation: Compilation, kinds: Any) -> Compilation:
    """With ranges for the arguments of these kinds that declare none: by channel, and centred on zero."""

    def ranged(index: int, spec: Any) -> Any:
        if not isinstance(spec, kinds) or spec.range is not None:
            return spec
        sizes = _grouped(compilation.options.samples, index)
        limits = _least(sampled_sizes(sizes, compilation.options.margin))
        return spec.replace(range=(-limits, limits))

    return compilation.replace(inputs=tuple(itertools.starmap(ranged, enumerate(compilation.inputs))))


def _grouped(samples: Sequence[Sequence[np.ndarray]], index: int) -> np.ndarray:
    """One argument's absolute values on each sample or, if those are too many to hold, their largest in each group."""
    shape = np.shape(samples[0][index])
    sizes = Extremes(min(len(samples), max(_HELD // max(math.prod(shape), 1), _FEWEST_GROUPS)), shape)
    for i, sample in enumerate(samples):
        sizes.add(i, np.abs(sample[index]))
    return sizes.highs


def _result_range(found: Bounds, output: JaxprEqn, by_entry: bool) -> Range | None:
    """Up to a power of two, so that a range says little about the weights. Its widest entry covers the unused slots."""
    ball = found.balls.get(output.outvars[0])
    if ball is None or ball.magnitude > 1e300:
        return None
    limit = float(_power_of_two(ball.magnitude))
    whole = 0.0 if ball.is_real and np.all(ball.ends[0] >= 0) else -limit, limit
    if not by_entry or not output.outvars[0].aval.size:
        return whole
    blocks, params = [found.balls[var] for var in output.invars], output.params | {"dtype": np.dtype(float)}
    high = _power_of_two(slots.output_p.impl(*(block.sizes for block in blocks), **params))
    positive = ball.is_real & (slots.output_p.impl(*(block.ends[0] for block in blocks), **params) >= 0)
    low, high = pooled(np.where(positive, 0.0, -high), high)
    if high.size == 1:
        return whole
    return _least(low), _least(np.where(high == high.max(), limit, high))


def _power_of_two(sizes: Any) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 2.0 ** np.ceil(np.log2(sizes) - 1e-9)


def _least(x: np.ndarray) -> np.ndarray:
    """Without the leading axes of size 1."""
    while x.shape[:1] == (1,):
        x = x[0]
    return x
