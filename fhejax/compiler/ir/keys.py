"""Evaluation keys inside a program: `key` equations stand for them until a call brings the real ones."""

import jax
from jax import Array

from fhejax._jax import JaxprEqn
from fhejax.ckks.needs import KeyName, KeyNeeds, key_shape
from fhejax.ckks.values import Ciphertext
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir.primitives import key_p
from fhejax.errors import MismatchError


@jax.tree_util.register_static
class SymbolicKeys:
    """What `keys` is while a function is traced: it has every key, and records each one that is used."""

    owner: str | None = None

    @property
    def rotations(self) -> range:
        """Every step, so that none is composed. Python 3.11 reads this at each `isinstance(_, KeySource)`."""
        return range(1 << 16, 0, -1)

    def fetch(self, operation: str, name: KeyName, x: Ciphertext) -> Array:
        """The stand-in for the key `name` at the level of x."""
        if self.owner not in (None, x.key_id):
            raise MismatchError(
                f"{operation}: one call takes one client's keys, and this function uses them under the key "
                f"identities {self.owner} and {x.key_id}.\n  Make one call for each client."
            )
        self.owner = x.key_id
        return key_p.bind(kind=name[0], step=name[1], level=x.level, shape=key_shape(x.params, x.level, name))


def key_name(eqn: JaxprEqn) -> KeyName:
    """Which key a `key` equation reads."""
    return eqn.params["kind"], eqn.params["step"]


def key_needs(compilation: Compilation) -> KeyNeeds:
    """The keys that a lowered program reads."""
    assert compilation.params is not None
    uses = ((key_name(eqn), eqn.params["level"]) for eqn in compilation.jaxpr.eqns if eqn.primitive is key_p)
    return KeyNeeds.collect(compilation.params, uses)
