"""The static description of residue arrays: which prime each limb belongs to."""

import dataclasses
import functools
import itertools
import math

from fhejax.errors import ParameterError
from fhejax.ring.primes import check_prime


@dataclasses.dataclass(frozen=True)
class Basis:
    """The ring Z[X] / (X^n + 1) modulo distinct primes, one a limb.

    `family` lists every prime of the parameter set and survives slicing, so one table serves all levels.
    """

    n: int
    primes: tuple[int, ...]
    family: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "primes", tuple(map(int, self.primes)))
        if self.n < 2 or self.n & (self.n - 1):
            raise ParameterError(f"the ring degree must be a power of two, not {self.n}.")
        if not self.primes or len(set(self.primes)) != len(self.primes):
            raise ParameterError(f"a basis needs one or more distinct primes, not {self.primes}.")
        if not self.family:
            for q in self.primes:
                check_prime(self.n, q)
            object.__setattr__(self, "family", self.primes)

    def __len__(self) -> int:
        return len(self.primes)

    def __getitem__(self, limbs: slice) -> "Basis":
        return Basis(self.n, self.primes[limbs], self.family)

    def __add__(self, other: "Basis") -> "Basis":
        if self.n != other.n:
            raise ParameterError(f"bases that are joined need one ring degree, not {self.n} and {other.n}.")
        return Basis(self.n, self.primes + other.primes, tuple(dict.fromkeys(self.family + other.family)))

    def __repr__(self) -> str:
        return f"Basis(n={self.n}, limbs={len(self)}, bits={self.modulus.bit_length()})"

    @functools.cached_property
    def modulus(self) -> int:
        """The product of the primes."""
        return math.prod(self.primes)

    @property
    def rows(self) -> tuple[int, ...]:
        """Each limb's position in the family."""
        return tuple(self.family.index(q) for q in self.primes)


@dataclasses.dataclass(frozen=True)
class Gadget:
    """The bases of a hybrid key switch: Q cut into `digits` (sizes in limbs), and the special primes P."""

    q: Basis
    p: Basis
    digits: tuple[int, ...]

    def __post_init__(self) -> None:
        if sum(self.digits) != len(self.q) or min(self.digits) < 1:
            raise ParameterError(f"digits of sizes {self.digits} do not cover {len(self.q)} limbs.")
        if self.q.n != self.p.n:
            raise ParameterError(f"a gadget's bases need one ring degree, not {self.q.n} and {self.p.n}.")

    def __repr__(self) -> str:
        return f"Gadget(digits={self.digits}, special={len(self.p)})"

    @functools.cached_property
    def qp(self) -> Basis:
        """Q's limbs, then P's."""
        return self.q + self.p

    @property
    def spans(self) -> tuple[slice, ...]:
        """The limbs of each digit."""
        edges = itertools.accumulate(self.digits, initial=0)
        return tuple(slice(start, stop) for start, stop in itertools.pairwise(edges))

    def first(self, limbs: int) -> "Gadget":
        """The same gadget on the first `limbs` limbs of Q; its last digit may be shorter."""
        sizes = (min(span.stop, limbs) - span.start for span in self.spans)
        return Gadget(self.q[:limbs], self.p, tuple(size for size in sizes if size > 0))
