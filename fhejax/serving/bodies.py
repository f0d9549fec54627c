"""Reading what clients send. The interface says how large a body may be, and all that it may hold."""

import dataclasses
import functools
import io
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fhejax.ckks.keys import SwitchingKey
from fhejax.ckks.needs import KeyName, KeyNeeds, describe, key_parameters, key_shape
from fhejax.ckks.parameters import Parameters
from fhejax.ckks.values import Ciphertext
from fhejax.compiler.specs import Public
from fhejax.compiler.text.values import Writer
from fhejax.errors import FormatError, MismatchError
from fhejax.frontend.arguments import Identities, admit
from fhejax.frontend.arrays import wrap
from fhejax.ring import Basis
from fhejax.runtime import files
from fhejax.runtime.decoder import Decoder
from fhejax.runtime.residues import uniform_half
from fhejax.serving.protocol import Terms, size_of

_OF_CALLS = frozenset({"Array", "BitPacked", "Ciphertext", "SeededCiphertext"})
_OF_KEYS = frozenset({"Array", "BitPacked", "SwitchingKey"})
_MOST_IN_A_CALL = 32 << 20  # bytes, unless one item takes more


@dataclasses.dataclass(frozen=True)
class Awaited:
    """The limits of one kind of body. `masks` lists the digits and the basis of each half that a seed may stand for."""

    params: Parameters
    constructors: Collection[str]
    masks: Collection[tuple[int, Basis]]
    values: int
    array_bytes: int

    @functools.cached_property
    def header_bytes(self) -> int:
        """Each value spells its parameters, its fields and its arrays' places."""
        limbs = len(self.params.whole.gadget(self.params.whole.depth).qp)
        return 1024 + self.values * (len(self.spelling) + 8 * limbs + 1024)

    @functools.cached_property
    def spelling(self) -> str:
        """The parameters, as a file gives them."""
        return Writer()(self.params)

    @property
    def size(self) -> int:
        """The most bytes that a body may have."""
        return self.header_bytes + self.array_bytes

    def warm(self) -> None:
        """Compile all that `read` can run."""
        for digits, basis in self.masks:
            uniform_half(np.zeros(8, np.uint32), digits, basis)

    def read(self, body: bytes, name: str = "this body") -> Any:
        """The object in a body, with the checks of `fhe.load`."""
        if self.header_bytes < int.from_bytes(body[:8], "little") <= len(body):
            raise FormatError(
                f"the header of {name} is longer than the {self.header_bytes} bytes that it can need."
            )
        decoder = functools.partial(_StrictDecoder, self)
        return files.decode(name, io.BytesIO(body), len(body), None, 3 * self.size, True, decoder=decoder)[0]


class _StrictDecoder(Decoder):
    """Refuses what is not awaited before it builds or compiles anything for it."""

    def __init__(self, awaited: Awaited, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._awaited = awaited

    def read(self, content: str) -> Any:
        """The awaited parameters are half of a description, and need no parsing."""
        return super().read(content.replace(self._awaited.spelling, "Parameters()"))

    def _allowed(self, constructors: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
        def refuse(name: str, /, *positional: Any, **named: Any) -> None:
            raise FormatError(f"no {name} belongs here. See /openapi.json for what does.")

        allowed = {
            name: make if name in self._awaited.constructors else functools.partial(refuse, name)
            for name, make in constructors.items()
        }
        return allowed | {"Parameters": self._parameters}

    def _parameters(self, **fields: Any) -> Parameters:
        params = self._awaited.params
        if fields:
            raise FormatError(f"its parameters are not {params.name}. Use those of the program's interface.")
        return params

    def _halves(self, first: np.ndarray, seed: np.ndarray, digits: int, basis: Basis) -> np.ndarray:
        if (digits, basis) not in self._awaited.masks or np.shape(seed) != (8,):
            raise FormatError("its level or its shape is not one that the program's interface asks for.")
        return super()._halves(first, seed, digits, basis)


class KeyReader:
    """Reads the keys that a program needs, one to a body."""

    def __init__(self, needs: KeyNeeds) -> None:
        self.levels, self.awaited = dict(needs.entries), {}
        for name, level in needs.entries:
            params, (digits, _, limbs, n) = (
                key_parameters(name, needs.params),
                key_shape(needs.params, level, name),
            )
            masks = {(digits, params.whole.gadget(level).qp)}
            self.awaited[name] = Awaited(params, _OF_KEYS, masks, 1, 8 * digits * limbs * n)

    def read(self, body: bytes, name: KeyName, key_id: str) -> SwitchingKey:
        """The key `name` of the client `key_id`."""
        key = self.awaited[name].read(body)
        if not isinstance(key, SwitchingKey) or key.level != self.levels[name]:
            raise MismatchError(f"this body must hold the {describe(name)} at level {self.levels[name]}.")
        if (key.key_id, key.target_id) != (key_id, key_id):
            raise MismatchError("this key belongs to another client than the one in the address.")
        return key


class CallReader:
    """Reads the arguments of up to `items` items. Only the first call of a session brings its state."""

    def __init__(self, terms: Terms, batch: int) -> None:
        self._terms, params = terms, terms.interface.params
        sizes = map(size_of, (*terms.inputs, *terms.returned[0]))
        self.items = 1 if terms.kept else min(max(_MOST_IN_A_CALL // sum(sizes), 1), batch)

        def awaited(specs: list[Any]) -> Awaited:
            masks = {(1, params.basis(spec.level)) for spec in specs if not isinstance(spec, Public)}
            counts = [1 if isinstance(spec, Public) else self.items for spec in specs]
            size = sum(count * size_of(spec) for count, spec in zip(counts, specs, strict=True))
            return Awaited(params, _OF_CALLS, masks, sum(counts) + len(terms.kept), size)

        self.whole = awaited(terms.inputs)
        self.continued = awaited([spec for i, spec in enumerate(terms.inputs) if i not in terms.kept])

    def read(self, body: bytes, key_id: str, continued: bool) -> list[list[Any]]:
        """The flat arguments of each item, which the program is sure to take. A state that is held is None."""
        terms, entries = self._terms, (self.continued if continued else self.whole).read(body)
        if type(entries) is not list or len(entries) != len(terms.inputs):
            raise MismatchError(
                f"this body must hold a list of {len(terms.inputs)}: one for each flat argument."
            )
        columns = [
            [None] if continued and i in terms.kept else self._column(i, entry, key_id)
            for i, entry in enumerate(entries)
        ]
        if len({len(column) for column in columns} - {1}) > 1:
            raise MismatchError(
                "these arguments have different numbers of items. Send one, or one for each item."
            )
        return [[column[k % len(column)] for column in columns] for k in range(max(map(len, columns)))]

    def _column(self, index: int, entry: Any, key_id: str) -> list[Any]:
        spec, owner = self._terms.inputs[index], self._terms.owners[index]
        if isinstance(spec, Public):
            if not isinstance(entry, np.ndarray):
                raise MismatchError(f"`{owner}` is a clear argument, so its entry must be an array.")
            return admit(spec, entry, owner, Identities())[0]
        if type(entry) is not list or not 0 < len(entry) <= self.items:
            raise MismatchError(f"the entry of `{owner}` must be a list of 1 to {self.items} ciphertexts.")
        if not all(isinstance(x, Ciphertext) and x.data.shape == spec.data_shape for x in entry):
            raise MismatchError(f"each item of `{owner}` must be the ciphertext of one {spec}.")
        if any(x.key_id != key_id for x in entry):
            raise MismatchError(f"`{owner}` was encrypted for another client than the one in the address.")
        return [wrap(x, spec).check() for x in entry]
