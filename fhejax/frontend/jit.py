"""`fhe.jit`, and the function that it returns."""

import dataclasses
import functools
import math
import numbers
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Literal, ParamSpec, TypeVar, overload

import jax
import numpy as np

from fhejax.ckks.keys import EvaluationKeys
from fhejax.ckks.parameters import Parameters, check_parameters
from fhejax.ckks.pytree import Pytree
from fhejax.ckks.security import limits
from fhejax.compiler.analysis.flooding import checked_parties, checked_queries
from fhejax.compiler.compilation import Compilation, Options
from fhejax.compiler.ir.evaluate import equations
from fhejax.compiler.ir.primitives import to_ciphertext_p
from fhejax.compiler.passes.levels import LevelTooHigh
from fhejax.compiler.passes.select_kernels import Backend, choices
from fhejax.compiler.pipeline import Pipeline, default_pipeline, remaining
from fhejax.compiler.search import run_cheapest
from fhejax.compiler.specs import Public
from fhejax.errors import InputError, ParameterError, UnsupportedError
from fhejax.frontend.advice import Advised
from fhejax.frontend.budgets import checked_budget, require_fit
from fhejax.frontend.calibration import checked_margin, with_samples
from fhejax.frontend.calls import Call, Caller
from fhejax.frontend.interface import Interface, fit_call, fitted
from fhejax.frontend.program import Program
from fhejax.frontend.shortcuts import Shortcuts
from fhejax.frontend.specializations import CallType, Specializations
from fhejax.frontend.tracing import current_trace, trace
from fhejax.frontend.unranged import warn_if_unranged

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class _Settings:
    params: Parameters | None
    options: Options
    pipeline: Pipeline
    backend: Backend
    static_argnums: Any
    static_argnames: Any
    on_miss: str
    wants_ranges: bool = True

    def link(self, compilation: Compilation) -> Program:
        program = Program(compilation)
        return program if self.backend is None else program.with_backend(self.backend)


class Function(Advised, Generic[P, R]):
    """What `fhe.jit` returns. A call compiles for its arguments' types, unless a program already takes them.

    `reference` is the undecorated function. It also serves a call in which nothing is encrypted.
    """

    _advice: ClassVar = {
        "counts estimated_error interface lower simulate summary": "Compile it first: program = f.compile(specs)."
    }

    def __init__(
        self, reference: Callable[P, R], settings: _Settings, cache: Specializations | None = None
    ) -> None:
        functools.update_wrapper(self, reference, updated=())
        self.reference, self._settings, self._cache = reference, settings, cache or Specializations()
        self._caller = Caller(reference, settings.static_argnums, settings.static_argnames)
        self._instances: dict[int, tuple[Any, Specializations]] = {}
        self._owner: type | None = None

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, keys: EvaluationKeys | None, **kwargs: Any) -> R: ...
    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if self._owner and args and isinstance(args[0], self._owner) and self._is_closed_over(args[0]):
            return self.__get__(args[0])(*args[1:], **kwargs)  # as in Base.method(self, x)
        if self._caller.has_static or current_trace() is not None:
            return self._checked_call(*args, **kwargs)
        return self._cache.shortcuts.call(self._checked_call, args, kwargs)

    def _checked_call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(self._caller.read(args, kwargs), lambda program: program, {})

    @property
    def specializations(self) -> tuple[Program, ...]:
        """The programs so far."""
        return self._cache.programs

    def clear_cache(self) -> None:
        """Forget the programs, as you must after changing weights that the function closes over."""
        self._cache.clear()

    def bind(self, keys: Any = None, **public: Any) -> Callable[..., R]:
        """The function with its keys or some clear arguments fixed. Each program encodes those once."""
        bound: weakref.WeakKeyDictionary[Program, Program] = weakref.WeakKeyDictionary()
        shortcuts: weakref.WeakKeyDictionary[Shortcuts, Shortcuts] = weakref.WeakKeyDictionary()
        clear = jax.tree.map(  # copies, since a program that is compiled later binds them later
            lambda x: x.copy() if isinstance(x, np.ndarray) else x, self._caller.read((), public).dynamic
        )
        public |= clear

        def prepare(program: Program) -> Program:
            if program not in bound:
                bound[program] = program.bind(**clear)
            return bound[program]

        def call(*args: Any, **kwargs: Any) -> R:
            if self._caller.has_static or current_trace() is not None:
                return checked_call(*args, **kwargs)
            if (own := shortcuts.get(self._cache.shortcuts)) is None:  # new ones when the programs change
                own = shortcuts[self._cache.shortcuts] = Shortcuts()
            return own.call(checked_call, args, kwargs)

        def checked_call(*args: Any, **kwargs: Any) -> R:
            if twice := set(kwargs) & set(public):
                raise InputError(f"{sorted(twice)} are bound already. Leave them out of the call.")
            given = {**({} if keys is None else {"keys": keys}), **kwargs, **public}
            return self._dispatch(self._caller.read(args, given, public), prepare, clear)

        return call

    def compile(
        self,
        *specs: Any,
        calibrate: Iterable[Any] | None = None,
        margin: float = Options.margin,
        interface: Interface | None = None,
        spare_levels: int = 0,
        budget: Any = None,
        **kwargs: Any,
    ) -> Program:
        """Compile ahead of time for these specs or example values, and remember the program for later calls.

        `calibrate` lists sample argument tuples, or is the rows of a single argument. They must be public: values
        are then taken to stay within `margin` times the largest that the samples give. `interface` fits an earlier
        program's parameters, inputs and keys. `spare_levels` are left in the results, for a program that comes after.
        `budget` is the bytes of device memory that keys, weights and one call's values may take: 64 GiB by default.
        """
        if budget is not None and self._caller.lacks("budget", specs):
            budget, kwargs = None, kwargs | {"budget": budget}
        call, params = self._caller.read(specs, kwargs), self._settings.params
        if not isinstance(spare_levels, numbers.Integral) or spare_levels < 0:
            raise InputError(f"spare_levels is a whole number of 0 or more, not {spare_levels!r}.")
        options = dataclasses.replace(
            self._settings.options,
            spare_levels=spare_levels,
            margin=checked_margin(margin),
            budget=None if budget is None else checked_budget(budget),
        )
        if interface is None:
            program = self._compile(call, params, options, calibrate)
        else:
            call, params = fit_call(call, interface), params or interface.params
            calibrate = list(calibrate) if isinstance(calibrate, Iterator) else calibrate
            program = fitted(
                functools.partial(self._compile, call, params, calibrate=calibrate), options, interface
            )
        self._cache.add(program, CallType.of(call))
        return self._announced(program)

    def trace(self, *specs: Any, **kwargs: Any) -> Compilation:
        """The function as a `Compilation` on which no pass has run. Unknown operations are kept in it.

        It takes `calibrate=` and `margin=` as `compile` does, unless the function has an argument of that name.
        """
        ours = [name for name in ("calibrate", "margin") if not self._caller.declares(name)]
        own = {name: kwargs.pop(name) for name in ours if name in kwargs}
        margin = checked_margin(own.get("margin", Options.margin))
        options = dataclasses.replace(self._settings.options, keep_unknown=True, margin=margin)
        traced = self._trace(self._caller.read(specs, kwargs), self._settings.params, options)
        return with_samples(traced, own.get("calibrate"))

    def __get__(self, instance: Any, owner: type | None = None) -> "Function[..., R]":
        """As a method it closes over its instance, which has programs of its own."""
        if instance is None:
            return self
        key = id(instance)
        if key not in self._instances:
            try:
                holder = weakref.ref(instance, lambda _: self._instances.pop(key, None))
            except TypeError:
                holder = instance
            self._instances.setdefault(key, (holder, Specializations()))
        numbers = self._settings.static_argnums
        shifted = [n - (n > 0) for n in (numbers if isinstance(numbers, Iterable) else [numbers]) if n]
        settings = dataclasses.replace(self._settings, static_argnums=shifted)
        return Function(types.MethodType(self.reference, instance), settings, self._instances[key][1])

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner

    def __reduce__(self) -> Any:
        """By name, as a function is, if it has one. Otherwise it is wrapped anew, with no programs."""
        name = getattr(self, "__qualname__", "")
        found = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (_wrap, (self.reference, self._settings))

    def __repr__(self) -> str:
        return f"fhe.jit({self._caller.name})"

    def _is_closed_over(self, instance: Any) -> bool:
        """Whether an instance can be no argument, being neither static nor a pytree."""
        return not self._caller.first_is_static and jax.tree_util.all_leaves([instance])

    def _dispatch(self, call: Call, prepare: Callable[[Program], Program], bound: dict[str, Any]) -> Any:
        state = current_trace()
        if state and self._settings.options.guard and not state.is_guarded:
            raise UnsupportedError(
                f"{self!r} has guard=True, and is inlined into a function that has not. Give that one guard=True."
            )
        kind = None if state else CallType.of(call)
        if kind is None or all(isinstance(spec, Public) for spec in kind.specs):
            args, kwargs = self._caller.spell(
                call.dynamic | dict(call.static), call.keys or (state and state.keys)
            )
            return self.reference(*args, **kwargs)
        if any(getattr(spec, "level", 0) is None for spec in kind.specs if not isinstance(spec, Pytree)):
            raise InputError("a call needs values, and this one has a spec. Specs are for f.compile(...).")

        def compile() -> Program:
            return self._announced(self._compile(call, self._settings.params, self._settings.options, None))

        program = prepare(self._cache.find(kind, compile if self._settings.on_miss == "compile" else None))
        return program(**{name: x for name, x in call.dynamic.items() if name not in bound}, keys=call.keys)

    def _announced(self, program: Program) -> Program:
        if self._settings.wants_ranges and not self._cache.has_warned:
            self._cache.has_warned = warn_if_unranged(program.compilation)
        return program

    def _trace(self, call: Call, params: Parameters | None, options: Options) -> Compilation:
        """Hand-written code needs levels while it is traced, so those of `to_slots` are guessed until they hold."""
        levels: dict[int, int] = {}
        while True:
            traced = trace(self.reference, self._caller, call, params, options, levels)
            if complete := getattr(self.reference, "_complete_specs", None):  # an imported model has labels
                traced = traced.replace(inputs=complete(traced.inputs))
            crosses = any(eqn.primitive is to_ciphertext_p for eqn in equations(traced.jaxpr))
            if not crosses or "levels" not in self._settings.pipeline.names:
                return traced
            try:
                self._settings.pipeline.until("levels").run(traced)
                return traced
            except LevelTooHigh as error:
                if error.levels.items() <= levels.items():
                    raise
                levels |= error.levels

    def _compile(self, call: Call, params: Parameters | None, options: Options, calibrate: Any) -> Program:
        traced = self._trace(call, params, options)
        if traced.params and (traced.params.security or options.security) < options.security:
            raise ParameterError(
                f"{traced.params.name} has {traced.params.security}-bit security, and security={options.security} "
                "was asked for. Leave out params= to have them chosen."
            )
        if traced.params is None and all(isinstance(spec, Public) for spec in traced.inputs):
            raise InputError(
                "nothing here is encrypted: an array stands for a clear argument. Describe an encrypted one as "
                "fhe.Encrypted(shape, range=(low, high))."
            )
        program = self._settings.link(run_cheapest(self._settings.pipeline, with_samples(traced, calibrate)))
        require_fit(program._static.link, traced)
        return program


@overload
def jit(function: Program | Compilation, /, **options: Any) -> Program: ...  # type: ignore[overload-overlap]
@overload
def jit(function: Callable[P, R], /, **options: Any) -> Function[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def jit(  # type: ignore[misc]
    function: Any = None,
    /,
    *,
    params: Parameters | None = None,
    atol: float | None = None,
    security: int = 128,
    pipeline: Pipeline | None = None,
    backend: Backend = None,
    clear_unused: bool = True,
    guard: bool = False,
    state: str | None = None,
    parties: int | None = None,
    queries: int | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    on_miss: Literal["compile", "error"] = "compile",
) -> Any:
    """Compile a JAX function to run on encrypted arguments. It is a decorator, with or without options.

    `params` default to those of the ciphertexts, or else to the cheapest that reach `security` bits and keep
    every result within `atol`. With `clear_unused=False`, a result's spare slots may keep partial sums, which
    can save a level and can reveal weights. With `guard=True`, `client.decrypt` raises `RangeError` if a value left its
    calibrated or assumed range. `parties` plans for a key that so many hold together, and for the flooding of `queries`
    releases by each, 1000 by default. `state` names an argument whose next value the function returns first, and which
    then comes out with the spec that it went in with. A `Compilation` gets the passes that it has not had yet, and
    comes back as a `Program`; so does a `Program`.
    """
    if atol is not None and (not isinstance(atol, numbers.Real) or not 0 < atol < math.inf):
        raise InputError(f"atol is a positive number, such as 1e-4, not {atol!r}.")
    if on_miss not in ("compile", "error"):
        raise InputError(f'on_miss is "compile" or "error", not {on_miss!r}.')
    if not isinstance(pipeline, Pipeline | None):
        raise InputError(
            f"pipeline= takes a Pipeline, not {type(pipeline).__name__}. Start from default_pipeline()."
        )
    if not isinstance(state, str | None):
        raise InputError(f'state= is the name of an argument, such as "cache", not {type(state).__name__}.')
    limits(security)
    choices(backend)
    options = Options(
        atol, security, bool(clear_unused), keep_unknown=False, guard=bool(guard) or None, state=state
    )
    options = dataclasses.replace(
        options,
        parties=None if parties is None else checked_parties(parties),
        queries=None if queries is None else checked_queries(queries),
    )
    params = None if params is None else check_parameters(params)
    pipeline = default_pipeline() if pipeline is None else pipeline
    settings = _Settings(params, options, pipeline, backend, static_argnums, static_argnames, on_miss)
    return functools.partial(_wrap, settings=settings) if function is None else _wrap(function, settings)


def eager_jit(function: Callable[..., R]) -> Function[..., R]:
    """`fhe.jit` for an eager operator, whose first argument is static and whose operands never have a range."""
    settings = jit(function, static_argnums=0)._settings
    return Function(function, dataclasses.replace(settings, wants_ranges=False))


def _wrap(function: Any, settings: _Settings) -> Any:
    if isinstance(function, Program | Compilation):
        return _finish(function, settings)
    if not callable(function):
        raise InputError(
            f"fhe.jit takes a function, not {type(function).__name__}. Options go in by keyword. For a fitted "
            "model or its file, fhe.from_sklearn and fhe.from_onnx give a function."
        )
    return Function(function.reference if isinstance(function, Function) else function, settings)


def _finish(given: Program | Compilation, settings: _Settings) -> Program:
    compilation = given.compilation if isinstance(given, Program) else given
    done = [report.name for report in compilation.reports if report.name in settings.pipeline.names]
    asked = {name: value for name, value in vars(settings.options).items() if value != getattr(Options, name)}
    changes = asked.keys() - {"keep_unknown"} or settings.params not in (None, compilation.params)
    if changes and ("pack" in done or isinstance(given, Program) or (settings.params and compilation.params)):
        raise InputError(
            "this program's parameters and precision are settled. Compile its function again instead."
        )
    rest = remaining(settings.pipeline, compilation)
    if isinstance(given, Program) and (not rest.names or settings.pipeline == default_pipeline()):
        return given if settings.backend is None else given.with_backend(settings.backend)
    if isinstance(given, Program):
        raise InputError("a Program runs no more passes. Call fhe.jit(program.compilation, pipeline=...).")
    options = dataclasses.replace(compilation.options, **asked)
    compilation = compilation.replace(params=compilation.params or settings.params, options=options)
    program = settings.link(run_cheapest(rest, compilation))
    if "levels" in rest.names:
        warn_if_unranged(program.compilation)
    return program
