"""What the parties agree on before they start."""

import dataclasses
import functools
import itertools
import re
import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np

from fhejax._display import Displayed, Rows
from fhejax.ckks.inputs import is_whole
from fhejax.ckks.parameters import Parameters, caption, check_parameters
from fhejax.compiler.analysis.flooding import (
    DEFAULT_QUERIES,
    STATISTICAL_BITS,
    checked_parties,
    checked_queries,
    refuse_bootstrapping,
)
from fhejax.errors import InputError
from fhejax.multiparty.hashing import digest


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Group(Displayed):
    """The public terms of one joint key. Make it once, and send it to everyone with `fhe.dumps`.

    Any `threshold` of the `parties` can decrypt together, by default all of them. Each party takes part in at most
    `queries` releases. `seed` is public, and new by default: the common polynomials follow from it.
    """

    params: Parameters
    parties: int
    threshold: int
    queries: int
    seed: str

    def __init__(
        self,
        params: Parameters,
        parties: int,
        threshold: int | None = None,
        queries: int = DEFAULT_QUERIES,
        *,
        seed: str | None = None,
    ) -> None:
        if check_parameters(params).bootstraps:
            raise refuse_bootstrapping(f"{params.name} bootstraps")
        if (parties := checked_parties(parties)) > params.n:
            raise InputError(f"{params.name} serves up to {params.n} parties, not {parties}. Use more slots.")
        threshold = parties if threshold is None else threshold
        if not is_whole(threshold, 2) or threshold > parties:
            raise InputError(
                f"threshold is how many of the {parties} parties it takes to decrypt, from 2 to {parties}, not "
                f"{threshold!r}. For a key that one holder can use alone, use fhe.Client."
            )
        seed = secrets.token_hex(32) if seed is None else seed
        if not isinstance(seed, str) or not re.fullmatch("[0-9a-f]{64}", seed):
            raise InputError("a group's seed is 64 hexadecimal digits, as group.seed has. Leave it out.")
        vars(self).update(params=params, parties=parties, threshold=int(threshold), seed=seed)
        vars(self).update(queries=checked_queries(queries))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all the terms, which the parties' owners can compare by another channel."""
        params = self.params
        chain = params.n, params.levels, params.special, params.scale_bits, params.generator
        return digest("group", chain, self.parties, self.threshold, self.queries, self.seed)

    def _facts(self) -> Rows:
        return {
            "parameters": caption(self.params),
            "decryption": f"any {self.threshold} of {self.parties} parties",
            "releases": f"{self.queries} for each party, at {STATISTICAL_BITS} bits of statistical security",
            "fingerprint": self.fingerprint,
        }

    def __repr__(self) -> str:
        return f"Group({self.params.name}, {self.threshold} of {self.parties}, queries={self.queries})"


def check_group(group: Any) -> Group:
    """`group` itself, if it is one."""
    if not isinstance(group, Group):
        raise InputError(
            f"expected a multiparty.Group, not {type(group).__name__}. Make it once, with "
            "multiparty.Group(params, parties=, threshold=), and send it to everyone."
        )
    return group


def checked_quorum(group: Group, quorum: Any, member: int) -> tuple[int, ...]:
    """The parties that answer one request together, in order. None is all of them."""
    listed = list(quorum) if np.iterable(quorum) else [quorum]
    if quorum is None and group.threshold == group.parties:
        listed = list(range(group.parties))
    if not all(is_whole(index, 0) and index < group.parties for index in listed):
        raise InputError(
            f"quorum= lists the parties that answer together, by their indices from 0 to {group.parties - 1}, and "
            f"not {quorum!r}. All of them pass the same list."
        )
    members = tuple(sorted(map(int, listed)))
    if twice := [a for a, b in itertools.pairwise(members) if a == b]:
        raise InputError(f"the quorum lists party {twice[0]} twice. List each party once.")
    if len(members) < group.threshold:
        raise InputError(
            f"a quorum of only {name_parties(members)} is too few: this group needs {group.threshold} of its "
            f"{group.parties} parties."
        )
    if member not in members:
        raise InputError(f"party {member} is not in the quorum {list(members)}. Ask its members instead.")
    return members


def name_parties(indices: Iterable[int]) -> str:
    """Such as "party 0 and party 2"."""
    names = [f"party {index}" for index in indices] or ["nobody"]
    names[8:] = [f"{len(names) - 8} more"] * (len(names) > 8)
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
