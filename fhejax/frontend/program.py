"""A compiled function."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import jax

from fhejax._jax import is_staging, is_traced
from fhejax.ckks.keys import EvaluationKeys, resolve_keys
from fhejax.ckks.needs import KeyName, KeyNeeds
from fhejax.ckks.pytree import to_device
from fhejax.ckks.values import Ciphertext
from fhejax.compiler.analysis.costs import counts
from fhejax.compiler.carried import Argument, Errors, result_specs, with_errors
from fhejax.compiler.compilation import Compilation, Report, Signature
from fhejax.compiler.ir.keys import key_needs
from fhejax.compiler.linking.executable import executable
from fhejax.compiler.linking.hosting import to_host
from fhejax.compiler.linking.link import Link, default_device, require_executable
from fhejax.compiler.linking.memory import Memory
from fhejax.compiler.linking.routes import Routes
from fhejax.compiler.passes.select_kernels import Backend, choices
from fhejax.compiler.specs import Encrypted, Public, by_spec
from fhejax.errors import Error, InputError
from fhejax.frontend import running
from fhejax.frontend.advice import Advised
from fhejax.frontend.arguments import Identities, admit
from fhejax.frontend.budgets import checked_budget, operand_types
from fhejax.frontend.client import Client
from fhejax.frontend.diagnostics.error_trace import ErrorTrace, check_item, check_traceable, error_trace
from fhejax.frontend.diagnostics.profiling import Profile, profile
from fhejax.frontend.diagnostics.summary import Summary, summarize
from fhejax.frontend.interface import Interface, public_spec
from fhejax.frontend.shortcuts import Shortcuts
from fhejax.frontend.simulation import simulate
from fhejax.frontend.streaming.stream import stream
from fhejax.frontend.tracing import current_trace

_CALL = inspect.signature(lambda *args, keys=None, **kwargs: None)


class _Code:
    """What a program shares with all that are bound or relinked from it."""

    def __init__(self, compilation: Compilation, budget: int | None = None) -> None:
        self.compilation, self.lock = compilation, threading.Lock()
        self.inputs, self.outputs = (
            tuple(map(public_spec, specs)) for specs in (compilation.inputs, compilation.outputs)
        )
        listed: list[Any] = [Errors(*x) for x in compilation.workspace.get("errors", ())]
        self.errors = listed or [None] * len(self.outputs)
        self.outputs = tuple(map(with_errors, self.outputs, self.errors))
        self.owners = compilation.signature.owners
        self.trees = dict(
            zip(compilation.signature.names, compilation.signature.arguments.children(), strict=True)
        )
        self.link = Link(compilation, budget=budget)
        self.prepared: tuple[Any, ...] | None = None

    @functools.cached_property
    def needs(self) -> KeyNeeds:
        if self.compilation.params is None or any(getattr(spec, "level", 0) is None for spec in self.inputs):
            require_executable(self.compilation)
            raise InputError(
                "this program has no parameters, since nothing in it is encrypted. Pass params=."
            )
        return key_needs(self.compilation)


@dataclasses.dataclass(frozen=True)
class _Static:
    code: _Code
    link: Link
    backend: tuple[tuple[str, str], ...] = ()
    identities: tuple[tuple[str, tuple[str, str]], ...] = ()


class _Fixed(NamedTuple):
    arrays: tuple[Any, ...]
    traced: bool
    key_names: tuple[KeyName, ...]
    routes: Routes


@jax.tree_util.register_pytree_node_class
class Program(Advised):
    """A function compiled for one type of arguments: callable, thread-safe, and a pytree of its materials.

    Its weights are encoded at the first call. It never compiles for other ciphertexts: it drops surplus levels,
    and refuses any other mismatch. Leading ciphertext axes are a batch.
    """

    _advice: ClassVar = {
        "inputs keys outputs params": "It is in program.interface.",
        "save": "Use fhe.save(program, path).",
    }
    _remembered: _Fixed | None = None

    def __init__(self, compilation: Compilation) -> None:
        if not isinstance(compilation, Compilation):
            raise InputError(
                f"a Program wraps a Compilation, not {type(compilation).__name__}. Use f.compile(...)."
            )
        code = _Code(compilation)
        self._static = _Static(code, code.link)
        self._values: tuple[Any, ...] | None = None
        self._keys: EvaluationKeys | None = None
        self._bound: dict[int, Any] = {}

    def tree_flatten(self) -> tuple[tuple[Any, ...], _Static]:
        """For JAX."""
        return (self._frontier(), self._keys, self._bound), self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence[Any]) -> "Program":
        """For JAX."""
        program = object.__new__(cls)
        program._static, (program._values, program._keys, program._bound) = static, children
        vars(program)["__signature__"] = _CALL  # or jax.vmap works it out at each call, a tenth of its time
        return program

    @property
    def compilation(self) -> Compilation:
        """The program after its last pass."""
        return self._static.code.compilation

    @property
    def signature(self) -> Signature:
        """The arguments' names, and the static values that it was compiled for."""
        return self.compilation.signature

    @property
    def interface(self) -> Interface:
        """All that a client needs, and no weights. Bound arguments are left out."""
        code, names = self._static.code, self._open_names()
        inputs = dict(zip(self.signature.names, self.signature.arguments.unflatten(code.inputs), strict=True))
        outputs = self.signature.results.unflatten(code.outputs)
        return Interface(code.needs.params, names, tuple(inputs[name] for name in names), outputs, code.needs)

    @property
    def counts(self) -> Mapping[str, int]:
        """How many rotations, relinearizations, rescales and products one batch item takes."""
        return MappingProxyType(counts(self._static.link.compilation))

    @property
    def estimated_error(self) -> float | None:
        """A statistical bound on the absolute error of every entry of every result, for inputs within their ranges.

        With `calibrate=`, or a repeated loop, it is for inputs like those that the compiler ran. It is None where a
        range is missing or code is hand-written.
        """
        return self.compilation.workspace.get("error")

    @property
    def reports(self) -> tuple[Report, ...]:
        """What each pass did."""
        return self.compilation.reports

    @property
    def stages(self) -> Mapping[str, Compilation]:
        """The program after each pass, by the pass's name."""
        return self.compilation.stages

    @property
    def bindings(self) -> dict[str, Any]:
        """What `bind` has fixed, as the arguments that would fix it again."""
        code, found = self._static.code, {}
        for name in sorted(set(self.signature.names) - set(self._open_names())):
            found[name] = code.trees[name].unflatten(
                [x for i, x in sorted(self._bound.items()) if code.owners[i] == name]
            )
        return found if self._keys is None else found | {"keys": self._keys}

    @property
    def backend(self) -> Mapping[str, str]:
        """The back end that `with_backend` has chosen for each operation."""
        return dict(self._static.backend)

    def summary(self) -> Summary:
        """The parameters and the reasons for them, the layouts, the counts and the sizes. It needs no key."""
        return summarize(self.compilation, self._static.code.needs, self.counts)

    def simulate(self, *args: Any, **kwargs: Any) -> Any:
        """The compiled schedule on clear arrays, without encryption. Leading axes are a batch.

        `noise=True` adds noise of the size that encryption does, and a NumPy generator draws it. If the function has
        an argument of that name, pass that one by position.
        """
        taken = (*self._open_names()[len(args) :], *dict(self.signature.static))
        noise = False if "noise" in taken else kwargs.pop("noise", False)
        return simulate(self.compilation, {**self._bound, **self._flatten(args, kwargs)}, noise)

    def with_backend(self, backend: Backend) -> "Program":
        """The same program on another back end: a name, or a dict by operation. No pass runs again."""
        return self._copy(dataclasses.replace(self._static, backend=tuple(choices(backend).items())))

    def memory(self, batch: int | None = None) -> Memory:
        """The device memory that a call takes, on `batch` items if given. It needs no key, and encodes nothing."""
        static, needs = self._static, self._static.code.needs
        used, names, routes = (
            (None, tuple(name for name, _ in needs.entries), ())
            if self._keys is None
            else self._select_keys(self._keys, Identities(static.identities))
        )
        run = executable(static.link, names, routes, dict(static.backend))
        return run.memory(*operand_types(static.link, needs, used, names, batch))

    def with_budget(self, nbytes: int) -> "Program":
        """The same program within `nbytes` of device memory. Its weights and bound keys live in pinned host memory."""
        code = _Code(self.compilation, checked_budget(nbytes))
        program = self.tree_unflatten(_Static(code, code.link, self._static.backend), (None, None, {}))
        return program.bind(**self.bindings)

    def bind(self, keys: EvaluationKeys | None = None, **public: Any) -> "Program":
        """The program with its keys or some clear arguments fixed. Those are checked and encoded now, once."""
        code, identities = self._static.code, Identities(self._static.identities)
        given = self._flatten((), public, partial=True)
        if encrypted := [code.owners[i] for i in given if isinstance(code.inputs[i], Encrypted | Ciphertext)]:
            raise InputError(
                f"bind fixes keys and clear arguments, and `{encrypted[0]}` is encrypted. Pass it in the call."
            )
        program = self._copy(self._static)
        if given:
            admitted = {i: admit(code.inputs[i], x, code.owners[i], identities) for i, x in given.items()}
            if any(batch for _, batch in admitted.values()):
                raise InputError("bind takes no batches. Pass that argument in the call.")
            arrays = {(i, k): x for i, (leaves, _) in admitted.items() for k, x in enumerate(leaves)}
            link = self._static.link.binding(given)
            static = dataclasses.replace(self._static, link=link, identities=tuple(identities.known.items()))
            kept = {
                i: _stored(arrays[i, 0]) if isinstance(code.inputs[i], Public) else x
                for i, x in given.items()
            }
            program = self.tree_unflatten(
                static, (link.prepare(self._frontier(), arrays), self._keys, self._bound | kept)
            )
        if keys is not None:
            program._keys = self._select_keys(keys, identities)[0]
        if code.link.budget is not None:
            program.memory()  # which refuses a budget that is too small
            program._keys = jax.tree.map(functools.partial(to_host, device=default_device()), program._keys)
        return program

    def __call__(self, *args: Any, keys: EvaluationKeys | None = None, **kwargs: Any) -> Any:
        if current_trace() is not None:
            raise InputError(
                "a Program cannot run inside fhe.jit. Call the function that it came from, which is inlined."
            )
        return self._shortcuts.call(self._checked_call, args, kwargs | {"keys": keys})

    @functools.cached_property
    def _shortcuts(self) -> Shortcuts:
        return Shortcuts()

    def _checked_call(self, /, *args: Any, keys: EvaluationKeys | None, **kwargs: Any) -> Any:
        code, link = self._static.code, self._static.link
        identities = Identities(self._static.identities)
        given = self._flatten(args, kwargs)
        admitted = {i: admit(code.inputs[i], x, code.owners[i], identities) for i, x in given.items()}
        if link.budget is not None and code.needs.entries and (keys is not None or self._keys is None):
            raise InputError(
                "a program with a memory budget keeps its keys on the host. Bind them, and drop your own copy: "
                "program = program.bind(keys); del keys."
            )
        fixed = self._fixed(keys, identities)
        run = executable(link, fixed.key_names, fixed.routes, dict(self._static.backend))
        operands = [(admitted[i][0][k], admitted[i][1]) for i, k in link.leaves]
        staged = (fixed.traced or is_traced(operands)) and is_staging()
        if staged:
            link.require_no_budget("run under jax.jit")
            running.refuse_closure(fixed.arrays)
        if staged or fixed.traced:
            operands = [(x, ()) for x in fixed.arrays] + operands
        else:
            run = run.holding(fixed.arrays)
        results = running.run_batched(run, operands, batch := running.common_batch(admitted, code.owners))
        arguments = [
            Argument(code.owners[i], given[i].spec, code.inputs[i])
            for i in sorted(given)
            if isinstance(code.inputs[i], Encrypted)
        ]
        specs = result_specs(code.outputs, code.errors, arguments, staged)
        outputs = [running.output(spec, arrays, identities) for spec, arrays in by_spec(specs, results)]
        outputs = running.guarded(self.compilation, outputs, results, given.values(), batch)
        return self.signature.results.unflatten(outputs)

    def map(
        self,
        batches: Iterable[Any],
        *,
        keys: EvaluationKeys | None = None,
        batch_size: int | None = None,
        prefetch: int = 2,
        **shared: Any,
    ) -> Iterator[Any]:
        """The result of each batch, lazily and in order. A batch is the one argument, or a tuple or dict of them.

        Batches are split and padded to `batch_size` items, so one executable serves them all, and `prefetch` pieces
        run ahead of the result that you hold. Other keywords are arguments that every batch shares.
        """
        code = self._static.code
        given = self._flatten((), shared, partial=True)
        secret = {code.owners[i] for i in given if isinstance(code.inputs[i], Encrypted | Ciphertext)}
        if keys is None and self._keys is None and code.needs.entries:
            keys = resolve_keys("this program", None)  # type: ignore[assignment]
        program = self.bind(keys, **{name: x for name, x in shared.items() if name not in secret})
        call = functools.partial(program, **{name: shared[name] for name in secret})
        names = [name for name in program._open_names() if name not in shared]
        return stream(call, names, batches, batch_size, prefetch)

    def profile(self, *args: Any, keys: EvaluationKeys | None = None, **kwargs: Any) -> Profile:
        """Time a call with these arguments, and share its time among the layers and the kinds of operation."""
        call = functools.partial(self, *args, keys=keys, **kwargs)
        return profile(self._static.link, dict(self._static.backend), call)

    def error_trace(
        self, client: Client, /, *args: Any, keys: EvaluationKeys | None = None, **kwargs: Any
    ) -> ErrorTrace:
        """For debugging: encrypt these clear arguments, run, and decrypt after each layer to see where precision goes.

        It makes the keys unless they are given or bound. Its figures are raw decryptions: keep them private.
        """
        check_traceable(self.compilation, client)
        code, given = self._static.code, self._flatten(args, kwargs)
        check_item(self.compilation, self._bound | given)
        encrypted = [
            client.encrypt(given[i], spec) if i in given else None for i, spec in enumerate(code.inputs)
        ]
        named = dict(zip(self.signature.names, self.signature.arguments.unflatten(encrypted), strict=True))
        if keys is None and self._keys is None:
            keys = client.evaluation_keys(code.needs)
        call = functools.partial(self.bind(keys), **{name: named[name] for name in self._open_names()})
        return error_trace(self.compilation, client, self._bound | given, call)

    def __repr__(self) -> str:
        params = self.compilation.params
        return f"Program({self.signature}, {params.name if params else 'no parameters'})"

    def _repr_html_(self) -> str | None:
        try:
            return self.summary()._repr_html_()
        except Error:  # its passes have not all run
            return None

    def _copy(self, static: _Static) -> "Program":
        return self.tree_unflatten(static, (self._values, self._keys, self._bound))

    def _frontier(self) -> tuple[Any, ...]:
        if self._values is not None:
            return self._values
        code = self._static.code
        with code.lock:
            if code.prepared is None:
                code.prepared = code.link.prepare()
        return code.prepared

    def _fixed(self, keys: EvaluationKeys | None, identities: Identities) -> _Fixed:
        """The materials and keys of a call. Bound keys are looked up once."""
        bound = keys is None and self._keys is not None
        if bound and self._remembered is not None:
            assert self._keys is not None
            identities.match(self.signature.key_owner, self._keys.key_id, "`keys`")
            return self._remembered
        used, names, routes = self._select_keys(self._keys if keys is None else keys, identities)
        static, key_arrays = self._static, [used.entries[name].data for name in names if used]
        if self._values is None and static.code.prepared is None:
            executable(static.link, names, routes, dict(static.backend)).start_compiling(key_arrays)
        arrays = (*self._frontier(), *key_arrays)
        fixed = _Fixed(arrays, is_traced(arrays), names, routes)
        if bound:
            self._remembered = fixed
        return fixed

    def _open_names(self) -> tuple[str, ...]:
        bound = {self._static.code.owners[i] for i in self._static.link.bound}
        return tuple(name for name in self.signature.names if name not in bound)

    def _flatten(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], partial: bool = False
    ) -> dict[int, Any]:
        """The flat inputs that these arguments give, by index."""
        code, names, static = self._static.code, self._open_names(), dict(self.signature.static)
        named = {name: x for name, x in kwargs.items() if name not in static or x != static[name]}
        given = [*names[: len(args)], *named]
        if (
            len(args) > len(names)
            or len(set(given)) < len(given)
            or not (set(given) <= set(names) if partial else set(given) == set(names))
        ):
            fixed = "".join(f", with {name}={value!r} compiled in" for name, value in static.items())
            raise InputError(
                f"this program takes ({', '.join(names)}){fixed}, and got {len(args)} positional arguments and the "
                f"keywords {list(kwargs)}. Keys go in keys=."
            )
        flat: dict[int, Any] = {}
        for name, value in (*zip(names, args, strict=False), *named.items()):
            try:
                leaves = code.trees[name].flatten_up_to(value)
            except (ValueError, TypeError):
                raise InputError(f"`{name}` must be a pytree shaped like {code.trees[name]}.") from None
            flat.update(enumerate(leaves, code.owners.index(name) if leaves else 0))
        return flat

    def _select_keys(self, keys: Any, identities: Identities) -> running.Selection:
        return running.select_keys(self._static.code.needs, keys, self.signature.key_owner, identities)


def _stored(x: Any) -> Any:
    return x if is_traced(x) else to_device(x)
