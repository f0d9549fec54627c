"""The results that a party may release, and how much it floods each. It goes by the approved programs alone."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from fhejax.compiler.analysis import flooding
from fhejax.compiler.specs import Encrypted, Public
from fhejax.errors import DepthError, InputError, MismatchError, RefusedError
from fhejax.frontend.arguments import flatten
from fhejax.frontend.program import Program
from fhejax.multiparty.group import Group

PAD_MARGIN = 128  # bits by which a refresh's pad exceeds the coefficients that it hides


class Terms(NamedTuple):
    """How results like `spec` are released. A release may hold `per_release` ciphertexts."""

    spec: Encrypted
    noise: float  # in the worst slot, as the party bounds it
    deviation: float  # of one party's flooding in a coefficient
    planned: float  # the most that the program's error allows for, of a whole quorum's
    per_release: int


class Approvals:
    """The results of the programs that a party's owner has approved, before and after a refresh."""

    def __init__(self, group: Group, index: int, programs: Any) -> None:
        listed = list(programs) if np.iterable(programs) else [programs]
        waiting = [_checked(group, program) for program in listed]
        self._index, self._params, self._terms = index, group.params, list[Terms]()
        while waiting:  # a program comes after those whose results it takes
            if not (ready := [x for x in waiting if math.inf not in self._brought(x)]):
                raise RefusedError(
                    f"{waiting[0]} was compiled for another program's result, and party {index} bounds the noise "
                    "of that itself.\n  List the earlier program in programs= too."
                )
            self._terms += [x for one in ready for x in _terms(group, one, self._brought(one))]
            waiting = [x for x in waiting if not any(x is one for one in ready)]
        self._terms += [x._replace(spec=refreshed(x.spec)) for x in self._terms]

    def terms(self, spec: Encrypted, members: int) -> Terms:
        """The strictest terms of the approved results that `spec` describes. None of its figures enters them."""
        if not (alike := [x for x in self._terms if _describes(spec, x.spec)]):
            raise RefusedError(
                f"party {self._index} has approved no program that returns {spec} with this noise.\n  Release a "
                "result as its program returned it, and list that program in Party(..., programs=). Its arguments "
                "must be new encryptions, refreshed results, or the results that it was compiled for."
            )
        noisiest = max(alike, key=lambda x: x.deviation)
        if (together := noisiest.deviation * math.sqrt(members)) > min(x.planned for x in alike):
            raise RefusedError(
                f"party {self._index} has approved several results that look like {spec}, and the flooding that one "
                "needs would spoil another.\n  Compile one of their programs with other spare_levels=."
            )
        floods = 2 if spec.noise is None else 1  # a refreshed result holds one already
        error = flooding.entry_error(together / self._params.scales[spec.level or 0], self._params)
        if math.sqrt(floods) * error > (stated := float(np.min(spec.fit_error or 0.0))):
            raise RefusedError(
                f"the flooding of party {self._index} would add up to {error:.2g} to a result whose stated error is "
                f"{stated:.2g}, so it comes from a program that was planned for less.\n  Run the program that the "
                "parties approved, with the same parties= and queries=."
            )
        return noisiest._replace(per_release=min(x.per_release for x in alike))

    def _brought(self, program: Program) -> list[float]:
        """The noise of each flat argument: 0 if it is new or refreshed, and inf if no known result is like it."""

        def bound(spec: Encrypted) -> float:
            alike = (x.noise for x in self._terms if (x.spec.shape, x.spec.noise) == (spec.shape, spec.noise))
            return max(alike, default=math.inf)

        return [bound(x) if getattr(x, "noise", None) else 0.0 for x in program.compilation.inputs]


def refreshed(outputs: Any) -> Any:
    """The specs that a program's `interface.outputs` have after a refresh, to compile the next program for.

    A refresh floods the noise, so what is left of it is an error that does not depend on the key. The flooding may
    take a value out of its range, so that is a little wider.
    """

    def raised(spec: Any) -> Any:
        if isinstance(spec, Public):
            return spec
        if not isinstance(spec, Encrypted) or spec.params is None or not spec.range or spec.noise is None:
            raise InputError(
                f"refreshed takes the interface.outputs of a program that was compiled with parties=, not {spec!r}."
            )
        return flooded(spec).replace(level=spec.params.depth)

    return jax.tree.map(raised, outputs)


def flooded(spec: Encrypted, flood: float = math.inf) -> Encrypted:
    """The spec of a result to whose entries flooding has added at most `flood`, which its stated error includes.

    A fit explodes just outside its interval, and the bound on the noise ends there too. So the range must hold it.
    """
    assert spec.range is not None
    (low, high), margin = spec.range, min(flood, _margin(spec))
    wider = np.subtract(low, margin), np.add(high, margin)
    error = np.add(spec.noise or 0.0, spec.fit_error or 0.0)
    return spec.of_any_value().replace(range=wider, noise=None, fit_error=error)


def pad_bits(terms: Terms, members: int) -> int:
    """The size of a refresh's pads: the largest whose sum fits the modulus, if that hides the result."""
    params, level = terms.spec.params, terms.spec.level
    assert params is not None and level is not None
    if terms.spec.noise is None:
        raise RefusedError("this result has been refreshed already. Pass it to the next program as it is.")
    largest = 2 * _size(terms.spec) * params.scales[level] + 16 * members * terms.deviation
    bits = params.basis(level).modulus.bit_length() - 3 - members.bit_length()
    if (lacking := PAD_MARGIN + math.log2(largest) - bits) > 0:
        raise DepthError(
            f"a refresh hides the result under a pad that is {PAD_MARGIN} bits larger, and level {level} of "
            f"{params.name} is {math.ceil(lacking)} bits short of that.\n  Compile the program with "
            f"spare_levels={level + math.ceil(lacking / params.scale_bits)}."
        )
    return bits


def _checked(group: Group, program: Any) -> Program:
    if not isinstance(program, Program):
        raise InputError(
            f"programs= lists compiled programs, not {type(program).__name__}. A party bounds the noise itself, "
            "so it needs all of fhe.jit(f, parties=).compile(...)."
        )
    compilation, params = program.compilation, group.params
    parties, queries = compilation.options.parties, compilation.options.queries or flooding.DEFAULT_QUERIES
    if program.interface.params != params:
        raise MismatchError(
            f"{program} has other parameters than {group}. Compile all of a group's programs with one params=."
        )
    if parties is None or parties < group.parties or queries < group.queries:
        planned = "one key holder" if parties is None else f"parties={parties} and queries={queries}"
        raise MismatchError(
            f"{program} was planned for {planned}, so its error does not allow for this group's flooding.\n"
            f"  Compile it with fhe.jit(f, parties={group.parties}, queries={group.queries})."
        )
    if compilation.schedule is None:
        raise InputError(
            f"{program} lacks its schedule, which bounds its noise. Save it with all its materials."
        )
    flooding.require_floodable(compilation)
    return program


def _terms(group: Group, program: Program, brought: list[float]) -> list[Terms]:
    compilation, params, terms = program.compilation, group.params, []
    bounds = flooding.slot_noise(compilation, params, group.parties, brought)
    releases = flooding.most_releases(group.parties, group.threshold, group.queries)
    deviations = flooding.deviations(compilation, bounds, params, group.parties, releases)
    specs, plans = flatten(program.interface.outputs)[0], flooding.planned(compilation, params)
    for spec, bound, deviation, planned in zip(specs, bounds, deviations, plans, strict=True):
        if not isinstance(spec, Encrypted):
            continue
        if bound is None or deviation is None or not math.isfinite(deviation) or not spec.range:
            raise RefusedError(f"the noise of {program} has no bound. Give each argument a range=.")
        if not spec.layout or not spec.layout.clean:
            raise RefusedError(f"{program} leaves partial sums in unused slots, and a share would show them.")
        if deviation * math.sqrt(group.parties) > planned:
            raise RefusedError(
                f"the results that {program} takes are noisier than their specs say, so its error does not allow "
                "for the flooding.\n  Compile both programs from their source, or as one function."
            )
        scale = params.scales[spec.level or 0]
        terms.append(Terms(spec, bound, deviation * scale, planned * scale, flooding.ciphertext_count(specs)))
    return terms


def _describes(given: Encrypted, approved: Encrypted) -> bool:
    """A new encryption has no error, so it never passes for a result.

    Ranges may differ by a machine's rounding, and after a refresh by what the quorum has left of the margin.
    """
    a, b = ((x.shape, x.is_complex, x.level, x.layout, x.structure, x.noise) for x in (given, approved))
    margin = _margin(approved) if approved.noise is None else 0
    near = 1e-6 * _size(approved) + margin
    return a == b and given.fit_error is not None and np.allclose(given.bounds(), approved.bounds(), 0, near)


def _margin(spec: Encrypted) -> float:
    """The most that a result's flooding can be. Each entry's stated error includes it, but may have no bound."""
    return min(float(np.min(spec.fit_error or 0.0)), max(_size(spec), 1.0))


def _size(spec: Encrypted) -> float:
    return float(np.max(np.abs(spec.bounds()), initial=0))
