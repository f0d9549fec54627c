"""Calibrating a large program on many samples, in the time and memory of a few.

Each sample runs through the exact program once, and leaves only the extremes of the arrays that are fitted. The fits'
intervals come from those. All other analyses get the few samples on which values are largest.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fhejax._jax import Var
from fhejax._progress import track
from fhejax.compiler.analysis.sampling import Extremes, covering
from fhejax.compiler.analysis.simulate import has_clear_meaning
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.fitting.correspondence import watching
from fhejax.compiler.fitting.sites import find_sites
from fhejax.compiler.fitting.tracked import Envelope
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.concrete import compute, on_host
from fhejax.compiler.ir.evaluate import evaluate, variables
from fhejax.compiler.ir.primitives import material_p
from fhejax.compiler.raising.operations import Raised

MOST_ENTRIES = 1 << 27  # that the samples may take through all the analyses, over all of a program's arrays
_FEWEST, _GROUPS = 4, 4  # samples to keep; groups of samples, which show how far an envelope is settled
_PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(frozen=True)
class Envelopes:
    """Of some `values`, and of the maxima of each softmax's rows, by the result of its first equation."""

    values: Mapping[Var, Envelope] = dataclasses.field(default_factory=dict)
    maxima: Mapping[Var, Envelope] = dataclasses.field(default_factory=dict)


def thinned(
    compilation: Compilation, raised: Raised, encrypted: Collection[Var]
) -> tuple[Compilation, Envelopes]:
    """The compilation with as many samples as it can afford, and what all of them showed."""
    samples, options = compilation.options.samples, compilation.options
    affordable = max(MOST_ENTRIES // max(sum(var.aval.size for var in encrypted), 1), _FEWEST)
    if len(samples) <= affordable or "moments" in compilation.workspace or not has_clear_meaning(compilation):
        return compilation, Envelopes()
    with on_host():
        survey = _Survey(compilation, raised, encrypted)
    peaks = np.array([survey.run(sample) for sample in track(samples, "Calibrating", len(samples))]).T
    # The margin must leave room for each sample that is left out.
    kept = covering(peaks, affordable, least=1 / options.margin**0.75)
    kept += [i for i in range(_FEWEST) if i not in kept][: max(_FEWEST - len(kept), 0)]
    options = dataclasses.replace(options, samples=tuple(samples[i] for i in kept))
    workspace = compilation.workspace | {"sample_count": len(samples)}
    return compilation.replace(options=options, workspace=workspace), survey.envelopes()


class _Survey:
    def __init__(self, compilation: Compilation, raised: Raised, encrypted: Collection[Var]) -> None:
        self.compilation, self.count = compilation, 0
        self.softmaxes = {op.logits: op for op in raised.softmaxes}
        eqns = [eqn for eqn in raised.program.eqns if eqn.outvars and eqn.outvars[0] in encrypted]
        self.fitted = find_sites(raised, encrypted).arguments
        self.products = {
            var
            for eqn in eqns
            if eqn.primitive.name in (*_PRODUCTS, "argument")
            for var in variables([*eqn.invars, *eqn.outvars])
            if var in encrypted
        } | (raised.program.results & set(encrypted))
        factors = {var for eqn in eqns if eqn.primitive.name in _PRODUCTS for var in variables(eqn.invars)}
        sources = (eqn for eqn in raised.program.eqns if eqn.primitive is material_p)
        weights = {eqn.params["name"] for eqn in sources if eqn.outvars[0] in factors}
        # The weights as JAX's arrays, or each run would copy them.
        self.materials = {
            name: jnp.asarray(x) if name in weights else x for name, x in compilation.materials.items()
        }
        self.values, self.maxima = dict[Var, Extremes](), dict[Var, Extremes]()

    def run(self, sample: Sequence[np.ndarray]) -> list[float]:
        """Widen the envelopes, and give the sample's largest values and the reciprocals of its small ones."""
        peaks: list[float] = []

        def watch(var: Var, x: Any) -> Any:
            if var in self.fitted or var in self.products:
                peaks.append(slots.largest(x))
            if var in self.fitted and x.dtype.kind != "c" and x.size:
                peaks.append(1 / least if (least := float(x.min())) > 0 else 0.0)
                peaks.append(1 / usual if (usual := float(np.abs(x).mean())) > 0 else 0.0)  # near a kink
                self._widen(self.values, var, x)
            if op := self.softmaxes.get(var):
                self._widen(self.maxima, op.start.outvars[0], x.max(op.axes, keepdims=True))
            return x

        evaluate(self.compilation.jaxpr, watching(self.materials, sample, compute, watch))
        self.count += 1
        return peaks

    def envelopes(self) -> Envelopes:
        """Those that are finite."""
        return Envelopes(
            *(
                {
                    var: Envelope(ends.lows, ends.highs, self.count)
                    for var, ends in found.items()
                    if np.isfinite(ends.lows).all() and np.isfinite(ends.highs).all()
                }
                for found in (self.values, self.maxima)
            )
        )

    def _widen(self, found: dict[Var, Extremes], var: Var, x: np.ndarray) -> None:
        if var not in found:
            found[var] = Extremes(_GROUPS, x.shape, np.result_type(x, np.float32))
        found[var].add(self.count, x)
