"""From a file's description and arrays to an object. Every field is checked, since anyone can write a file."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fhejax._jax import PyTreeDef
from fhejax.ckks.encryption import EncryptionKey
from fhejax.ckks.keys import SwitchingKey
from fhejax.ckks.needs import KeyNeeds, key_shape
from fhejax.ckks.parameters import Parameters, check_parameters
from fhejax.ckks.pytree import Pytree, to_device
from fhejax.ckks.rounding import RoundingStream
from fhejax.ckks.secret import SecretKey
from fhejax.ckks.seeds import with_seed
from fhejax.ckks.values import Ciphertext, CompressedPlaintext, Plaintext
from fhejax.compiler.carried import carriers, read_figure
from fhejax.compiler.compilation import FINDINGS, Compilation
from fhejax.compiler.fitting.gaps import Gap, Gaps
from fhejax.compiler.specs import Encrypted, Public
from fhejax.compiler.text import from_text, values
from fhejax.compiler.text.kinds import check_kinds
from fhejax.compiler.text.tokens import Cursor
from fhejax.errors import FormatError
from fhejax.frontend.arrays import EncryptedArray, EncryptedTree, wrap
from fhejax.frontend.client import Client, PublicKey
from fhejax.frontend.guards import Guard
from fhejax.frontend.interface import Interface
from fhejax.frontend.program import Program
from fhejax.frontend.release import Release
from fhejax.multiparty import Group, Message
from fhejax.ring import Basis
from fhejax.runtime.compact import BitPacked, TrimmedValue
from fhejax.runtime.programs import binding_bytes
from fhejax.runtime.residues import require_all_reduced, require_reduced, uniform_half


class Decoder:
    """Reads one file. `max_bytes` bounds its arrays together with all that is made from them."""

    def __init__(self, tensors: dict[str, Any], max_bytes: int, allow_insecure: bool) -> None:
        self._tensors, self._allow_insecure = tensors, allow_insecure
        self._max_bytes, self._spent = max_bytes, sum(map(len, tensors.values()))

    def read(self, content: str) -> Any:
        """The object that `content` describes."""
        polynomials = (Ciphertext, Plaintext, CompressedPlaintext)
        constructors: dict[str, Callable[..., Any]] = {
            **{kind.__name__: functools.partial(_polynomials, kind) for kind in polynomials},
            **{kind.__name__: functools.partial(_packed, kind) for kind in (EncryptedArray, EncryptedTree)},
            "Array": self._array,
            "BitPacked": self._unpacked,
            "Client": _client,
            "Compilation": self._compilation,
            "DeviceArray": lambda name, kind: to_device(self._array(name, kind)),
            "Group": lambda params, *, seed, **terms: Group(params, seed=seed or "", **terms),
            "Guard": _guard,
            "Interface": _interface,
            "KeyNeeds": _needs,
            "Message": Message,
            "Program": self._program,
            "PublicKey": self._public_key,
            "Pytree": _pytree,
            "Release": Release,
            "RoundingStream": lambda **fields: _on_device(values.read_record(RoundingStream, **fields)),
            "SeededCiphertext": self._seeded,
            "Spec": lambda text: self._read(text, {}),
            "SwitchingKey": self._switching_key,
            "TrimmedValue": functools.partial(_packed, TrimmedValue),
        }
        result = self._read(content, constructors)
        if self._tensors:
            raise FormatError("it holds arrays that belong to nothing. Save it again.")
        return result

    def _read(self, text: str, constructors: dict[str, Callable[..., Any]]) -> Any:
        reader = values.reader(cursor := Cursor(text))
        reader.constructors |= constructors
        reader.constructors["Parameters"] = lambda **fields: self._secure(values.read_parameters(**fields))
        reader.constructors = self._allowed(reader.constructors)
        try:
            result = reader.value()
            if cursor.token.kind != "end":
                raise cursor.unexpected("the end")
        except FormatError as error:  # a column of the header would help nobody
            raise FormatError(getattr(error, "reason", error)) from None
        return result

    def _allowed(self, constructors: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
        """What a file may call. A server that knows what it awaits allows less."""
        return constructors

    def _secure(self, params: Parameters | None) -> Parameters | None:
        if params is not None and params.security is None and not self._allow_insecure:
            raise FormatError(
                f"its parameters, {params.name}, are insecure: they protect nothing. Tests may pass "
                "allow_insecure=True."
            )
        return params

    def _spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._max_bytes:
            raise FormatError(
                f"it takes {self._spent} bytes or more once it is loaded, and max_bytes={self._max_bytes}. Raise "
                "that if you trust it."
            )

    def _array(self, name: str, kind: jax.ShapeDtypeStruct) -> np.ndarray:
        """Each array serves once, so a small file cannot stand for a large object."""
        data = self._tensors.pop(name, None)
        if data is None or len(data) != math.prod(kind.shape) * kind.dtype.itemsize:
            raise FormatError("one of its arrays is missing, or has the wrong size. Save it again.")
        array = np.frombuffer(data, np.uint8)
        return (array != 0 if kind.dtype == bool else array.view(kind.dtype)).reshape(kind.shape)

    def _unpacked(self, planes: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
        packed = BitPacked(planes, widths)
        self._spend(8 * math.prod(packed.shape))
        return packed.unpack()

    def _seeded(self, first: np.ndarray, seed: np.ndarray, **fields: Any) -> Ciphertext:
        """One ciphertext at a time, so that a single executable expands every batch."""
        check_kinds(fields)
        _require(first, np.ndarray)
        _require(seed, np.ndarray)
        basis = fields["params"].basis(fields["level"])
        if first.shape[:-2] != seed.shape[:-1] or not first.size:
            raise FormatError("a ciphertext's halves do not match its seeds. Encrypt it again.")
        parts = [self._halves(first[i][None], seed[i], 1, basis) for i in np.ndindex(seed.shape[:-1])]
        data = np.concatenate(parts).reshape(*seed.shape[:-1], *parts[0].shape[1:])
        x = _on_device(values.read_record(Ciphertext, data, **fields))
        with_seed(x.data, seed)
        return x

    def _halves(self, first: np.ndarray, seed: np.ndarray, digits: int, basis: Basis) -> np.ndarray:
        _require(first, np.ndarray)
        _require(seed, np.ndarray)
        shape = (*seed.shape[:-1], digits, len(basis), basis.n)
        if (first.dtype, first.shape, seed.dtype, seed.shape[-1:]) != (np.uint64, shape, np.uint32, (8,)):
            raise FormatError(
                "the arrays of a key or a ciphertext do not fit its parameters and level. Make it again."
            )
        self._spend(first.nbytes)
        require_reduced("ciphertext or key", first, basis)
        return np.stack([first, uniform_half(seed, digits, basis)], axis=-3)

    def _switching_key(self, first: np.ndarray, seed: np.ndarray, **fields: Any) -> SwitchingKey:
        check_kinds(fields)
        params, level = fields["params"], fields["level"]
        data = self._halves(first, seed, key_shape(params, level)[0], params.whole.gadget(level).qp)
        return _on_device(values.read_record(SwitchingKey, data, seed, **fields))

    def _public_key(
        self, first: np.ndarray, seed: np.ndarray, *, params: Parameters, key_id: str
    ) -> PublicKey:
        check_kinds({"params": params, "key_id": key_id})
        data = self._halves(first, seed, 1, params.gadget(params.depth).qp)[..., 0, :, :, :]
        return PublicKey(_on_device(EncryptionKey(data, seed, params, key_id)))  # type: ignore[arg-type]

    def _compilation(
        self,
        text: np.ndarray,
        materials: dict[str, Any],
        findings: Any = None,
        schedule: Any = None,
        gaps: Any = None,
    ) -> Compilation:
        for array in materials.values():
            _require(array, np.ndarray | jax.Array)
            if isinstance(array, np.ndarray):
                array.flags.writeable = False  # or the compilation would take a copy
        compilation = from_text(text.tobytes(), materials)
        for holder in (compilation, *compilation.inputs, *compilation.outputs):
            self._secure(getattr(holder, "params", None))
        found = {key: value for key, value in (findings or {}).items() if key in FINDINGS}
        for bound in (found.get("error") or 0.0, *found.get("calibrated", ())):
            _require(bound, int | float)
        if "errors" in found:
            found["errors"] = _errors(found["errors"], compilation)
        if gaps is not None:
            text, own, listed = gaps
            found["gaps"] = _gaps(self._compilation(text, _filled(own, materials)), listed, compilation)
        if schedule is not None:
            text, own, findings = schedule
            schedule = self._compilation(text, _filled(own, materials), findings)
            if _layouts(schedule) != _layouts(compilation):
                raise FormatError("its layouts differ from those of its schedule. Compile and save it again.")
        return compilation.replace(workspace=compilation.workspace | found, schedule=schedule)

    def _program(self, compilation: Compilation, *, bindings: dict[str, Any], backend: Any) -> Program:
        program = Program(compilation)
        if bound := bindings.keys() - {"keys"}:
            self._spend(binding_bytes(compilation, bound))
        program = program.with_backend(backend) if backend else program
        return program.bind(**bindings) if bindings else program


def _require(value: Any, kind: Any) -> None:
    if not isinstance(value, kind):
        raise FormatError(f"it has a {type(value).__name__} in the wrong place. Save it again.")


def _filled(own: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    return {name: shared[name] if array is None else array for name, array in own.items()}


def _errors(listed: Any, compilation: Compilation) -> tuple[Any, ...]:
    outputs, count = compilation.outputs, len(carriers(compilation.signature.owners, compilation.inputs))
    if (
        type(listed) is not tuple
        or [type(x) is tuple and len(x) for x in listed] != [3] * len(outputs)
        or any(type(gain) is tuple and len(gain) != count for *_, gain in listed)
    ):
        raise FormatError("its bounds on errors do not fit its results. Compile and save it again.")
    for spec, (noise, fit_error, gain) in zip(outputs, listed, strict=True):
        for figure, shape in (
            (noise, getattr(spec, "shape", ())),
            (fit_error, getattr(spec, "shape", ())),
            (gain, (count,) * (type(gain) is tuple)),
        ):
            _require(read_figure("an error", figure, shape), float | tuple)
    return listed


def _gaps(exact: Compilation, listed: Any, compilation: Compilation) -> Gaps:
    for gap in listed:
        for field, kind in zip(gap, (tuple, str, str, np.ndarray, bool), strict=True):
            _require(field, kind)
    gaps = Gaps(exact, tuple(Gap(*gap) for gap in listed))
    shapes = [[getattr(x, "shape", None) for x in (*c.inputs, *c.outputs)] for c in (exact, compilation)]
    if not gaps.is_consistent or shapes[0] != shapes[1]:
        raise FormatError("its gaps do not fit its comparisons. Compile and save it again.")
    return gaps


def _layouts(compilation: Compilation) -> list[Any]:
    return [x.layout for x in (*compilation.inputs, *compilation.outputs) if isinstance(x, Encrypted)]


def _on_device(value: Any) -> Any:
    for leaf in jax.tree.leaves(value):
        _require(leaf, np.ndarray | jax.Array)
    return jax.tree.map(to_device, value)


def _polynomials(kind: type, /, **fields: Any) -> Any:
    _require(fields["data"], np.ndarray)
    value = values.read_record(kind, **fields)
    require_all_reduced(value)
    return _on_device(value)


def _packed(kind: type, ciphertext: Ciphertext, spec: Encrypted, guards: tuple[Guard, ...] = ()) -> Any:
    _require(ciphertext, Ciphertext)
    _require(ciphertext.data, jax.Array)
    _require(spec, Encrypted)
    _require(value := (kind if kind is TrimmedValue else wrap)(ciphertext, spec), kind)
    _require(guards, tuple)
    for guard in guards:
        _require(guard, Guard)
    return value.replace(guards=guards).check()


def _guard(ciphertext: Ciphertext | None, limit: float, about: str) -> Guard:
    check_kinds({"limit": limit, "about": about})
    if ciphertext is not None:
        _require(ciphertext, Ciphertext)
        _require(ciphertext.data, jax.Array)
    return Guard(ciphertext, limit, about)


def _client(seed: np.ndarray, params: Parameters, key_id: str) -> Client:
    client = Client(params)
    client._key = SecretKey(params, seed.tobytes())
    if client.key_id != key_id:
        raise FormatError("its secret does not belong to its key identity. Restore it from a copy.")
    return client


def _needs(params: Parameters, entries: Any) -> KeyNeeds:
    check_parameters(params)
    for name, level in entries:
        values.check_key_name(name, params)
        check_kinds({"level": level})
        key_shape(params, level, name)
    return KeyNeeds.collect(params, entries)


def _interface(params: Parameters, names: Any, inputs: Any, outputs: Any, keys: KeyNeeds) -> Interface:
    check_kinds({"params": params, "names": names})
    _require(keys, KeyNeeds)
    _require(inputs, tuple)
    specs = jax.tree.leaves((inputs, outputs), lambda x: isinstance(x, Pytree))
    for spec in specs:
        _require(spec, Encrypted | Public | Pytree)
    if len(names) != len(inputs) or any(
        getattr(x, "params", None) not in (None, params) for x in (keys, *specs)
    ):
        raise FormatError("its names, inputs and parameters do not agree. Save the interface again.")
    return Interface(params, names, inputs, outputs, keys)


def _pytree(tree: PyTreeDef, children: list[Any]) -> Any:
    _require(tree, PyTreeDef)
    return tree.unflatten(children)
