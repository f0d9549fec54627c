"""From a Python function to a `Compilation`."""

import contextlib
import contextvars
import dataclasses
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fhejax._jax import eagerly, is_random_key
from fhejax.ckks.keys import using_keys
from fhejax.ckks.parameters import Parameters
from fhejax.ckks.pytree import Pytree
from fhejax.compiler.compilation import MAIN_KEY, Compilation, Options, Signature
from fhejax.compiler.ir.keys import SymbolicKeys
from fhejax.compiler.ir.primitives import argument_p
from fhejax.compiler.ir.rewrite import Rewriter, retrace
from fhejax.compiler.ir.source import is_library, show_line
from fhejax.compiler.specs import Encrypted, Public, Structure
from fhejax.errors import Error, InputError, MismatchError, UnsupportedError
from fhejax.frontend.arguments import flatten, rename, specs_of
from fhejax.frontend.arrays import EncryptedValue
from fhejax.frontend.calls import Call, Caller
from fhejax.ring import registry

_ARGUMENT = " (an argument)"
_IMPORTERS = {
    **dict.fromkeys(("sklearn", "xgboost", "lightgbm"), 'fhe.from_sklearn(model, "predict_proba")'),
    "onnxruntime": "fhe.from_onnx(path)",
    "torch": "fhe.from_torch(module, example)",
}


@dataclasses.dataclass
class Trace:
    """What code under `fhe.jit` may ask while it is traced."""

    params: Parameters | None
    main_key: str
    keys: SymbolicKeys
    levels: Mapping[int, int]  # what each `to_slots`, in order, has turned out to have at most
    top: int | None  # the most that any other can have, if that is not the whole chain
    is_guarded: bool
    sites: int = 0


_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def current_trace() -> Trace | None:
    """The `fhe.jit` trace that this code runs in, if any."""
    return _current.get()


def trace(
    function: Callable[..., Any],
    caller: Caller,
    call: Call,
    params: Parameters | None,
    options: Options,
    levels: Mapping[int, int],
) -> Compilation:
    """The function's equations, as traced in the caller's own 64-bit mode and with no pass run.

    Encrypted whole numbers are floats to a function that can take them so, since it may compute on them as reals.
    They are integers and booleans to one that cannot, and where the float type would round their thresholds.
    """
    attempt = functools.partial(_trace, function, caller, call, params, options, levels)
    specs = [x.spec if isinstance(x, EncryptedValue) else x for x in flatten(call.dynamic)[0]]
    if not (whole := [spec for spec in specs if isinstance(spec, Encrypted) and spec.is_whole]):
        return attempt(typed=False)
    largest = max((np.abs(spec.bounds()).max(initial=0) for spec in whole if spec.range), default=0)
    typed = bool(2.0 ** (jnp.finfo(_canonical(float)).nmant + 1) < largest <= np.iinfo(_canonical(int)).max)
    with contextlib.suppress(Exception):
        return attempt(typed=typed)
    return attempt(typed=not typed)


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype)


def _trace(
    function: Callable[..., Any],
    caller: Caller,
    call: Call,
    params: Parameters | None,
    options: Options,
    levels: Mapping[int, int],
    typed: bool,
) -> Compilation:
    leaves, arguments = flatten(tuple(call.dynamic.values()))
    signature = Signature(tuple(call.dynamic), arguments, jax.tree.structure(None), call.static)
    specs, placeholders = specs_of(leaves, signature.owners)
    specs = tuple(map(_with_dtype, specs))
    params = _common_parameters(specs, signature.owners, params)
    # Errors should name real identities, and a value that is closed over must never pass for an argument's.
    labels = {placeholder: key_id + _ARGUMENT for key_id, placeholder in placeholders.items()}
    unlabelled = {label: placeholder for placeholder, label in labels.items()}
    top = _highest_level(specs, params)
    state = Trace(params, labels.get(MAIN_KEY, MAIN_KEY), SymbolicKeys(), levels, top, bool(options.guard))
    settings = _user_settings()
    found: dict[str, Any] = {}

    real, integer = _canonical(float), _canonical(int)

    def program() -> list[Any]:
        values = [
            _argument(i, spec, labels, real, integer if typed else None) for i, spec in enumerate(specs)
        ]
        values = [
            jax.random.wrap_key_data(x, impl=jax.random.key_impl(given)) if is_random_key(given) else x
            for x, given in zip(values, leaves, strict=True)
        ]
        named = dict(zip(call.dynamic, arguments.unflatten(values), strict=True)) | dict(call.static)
        args, kwargs = caller.spell(named, state.keys)
        token = _current.set(state)
        try:
            with settings[0], settings[1], settings[2], using_keys(state.keys):
                arrays, outputs, found["results"] = _results(function(*args, **kwargs), specs)
        finally:
            _current.reset(token)
        found["outputs"] = tuple(rename(x, lambda label: unlabelled.get(label, label)) for x in outputs)
        return arrays

    empty = Compilation(None, {}, signature, specs, (), params, options)  # type: ignore[arg-type]
    rewriter = Rewriter(empty)
    try:
        with eagerly(), registry.backend(None):
            jaxpr = retrace(rewriter, program)
    except Exception as error:
        if (explained := _explained(error, placeholders, specs)) is None:
            raise
        raise explained from error
    owner = unlabelled.get(state.keys.owner or MAIN_KEY, state.keys.owner or MAIN_KEY)
    if owner != MAIN_KEY and any(isinstance(spec, Encrypted) for spec in specs):
        raise MismatchError(
            "one call takes one client's keys, and this function needs those of two. Split it in two."
        )
    signature = dataclasses.replace(signature, results=found["results"], key_owner=owner)
    return empty.replace(
        jaxpr=jaxpr, materials=rewriter.materials, signature=signature, outputs=found["outputs"]
    )


def _highest_level(specs: Sequence[Any], params: Parameters | None) -> int | None:
    """That of the arguments, if all have one and nothing can give levels back."""
    levels = [getattr(spec, "level", None) for spec in specs if not isinstance(spec, Public)]
    known = [level for level in levels if level is not None]
    return max(known, default=None) if params and not params.bootstraps and known == levels else None


def _user_settings() -> list[Any]:
    """The caller's modes, which the compiler's own tracing overrides."""
    config: Any = jax.config
    return [
        jax.enable_x64(config.jax_enable_x64),
        jax.numpy_dtype_promotion(config.jax_numpy_dtype_promotion),
        jax.numpy_rank_promotion(config.jax_numpy_rank_promotion),
    ]


def _with_dtype(spec: Any) -> Any:
    if (
        not isinstance(spec, Encrypted | Public)
        or spec.dtype == np.uint64
        or getattr(spec, "is_whole", False)
    ):
        return spec
    return spec.replace(dtype=jax.dtypes.canonicalize_dtype(float if spec.dtype is None else spec.dtype))


def _common_parameters(
    specs: Sequence[Any], owners: Sequence[str], given: Parameters | None
) -> Parameters | None:
    holder = "params="
    for spec, owner in zip(specs, owners, strict=True):
        own = getattr(spec, "params", None)
        if given is None:
            given, holder = own, f"`{owner}`"
        elif own not in (None, given):
            raise MismatchError(
                f"{holder} has {given}, and `{owner}` has {own}{' with other primes' * (repr(own) == repr(given))}.\n"
                "  One program works in one parameter set: encrypt everything with the same."
            )
    return given


def _argument(index: int, spec: Any, labels: Mapping[str, str], real: Any, integer: Any) -> Any:
    """Whole numbers arrive as the float type `real`. They are converted if an `integer` type is given."""
    if isinstance(spec, Pytree):
        types, structure = jax.tree.flatten(
            rename(spec, lambda placeholder: labels.get(placeholder, placeholder))
        )
        return jax.tree.unflatten(
            structure,
            [argument_p.bind(index=index, leaf=k, shape=x.shape, dtype=x.dtype) for k, x in enumerate(types)],
        )
    is_whole = isinstance(spec, Encrypted) and spec.is_whole
    array = argument_p.bind(index=index, leaf=0, shape=spec.shape, dtype=real if is_whole else spec.dtype)
    if is_whole and integer is not None:
        array = array.astype(bool if spec.dtype == bool else integer)
    return spec.structure.split(array) if getattr(spec, "structure", None) else array


def _results(result: Any, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], Any]:
    """The flat arrays, a spec for each result, and the results' tree. One shaped like a packed tree stays packed."""
    if result is None:
        raise InputError("this function returns None, so there is nothing to compute. Return its result.")
    packed = [
        s.structure for s in inputs if getattr(s, "structure", None) and s.structure.treedef.num_nodes > 1
    ]

    def is_packed(x: Any) -> bool:
        shaped = any(jax.tree.structure(x) == structure.treedef for structure in packed)
        return shaped and Structure.of(x) in packed and not any(map(jnp.iscomplexobj, jax.tree.leaves(x)))

    leaves, tree = jax.tree.flatten(result, lambda x: isinstance(x, Pytree) or is_packed(x))
    arrays, specs = [], []
    for x in leaves:
        if isinstance(x, EncryptedValue):
            raise InputError(
                "this function returns an encrypted value that it closes over. Pass it as an argument."
            )
        if isinstance(x, Pytree):
            arrays += jax.tree.leaves(x)
            specs.append(jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), x))
        elif is_packed(x):
            arrays.append(jnp.concatenate([jnp.ravel(part).astype(float) for part in jax.tree.leaves(x)]))
            specs.append(Encrypted.tree(x))
        else:
            try:
                arrays.append(array := x if isinstance(x, jax.Array) else jnp.asarray(x))
            except (TypeError, ValueError):
                raise InputError(
                    f"a result must be an array or a pytree of them, not {type(x).__name__}."
                ) from None
            specs.append(
                Public(array.shape, np.uint64)
                if array.dtype == np.uint64
                else Encrypted(array.shape, array.dtype).of_any_value()
            )
    return arrays, specs, tree


def _explained(error: Exception, placeholders: Mapping[str, str], specs: Sequence[Any]) -> Exception | None:
    """Our own error for one that JAX or Flax raises while tracing, where we know the cure."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]
    line = f"\n  It happens at {show_line(frames[-1].filename, frames[-1].lineno or 0)}." if frames else ""
    all_clear = bool(specs) and all(isinstance(spec, Public) for spec in specs)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if library := next((x for name in modules if (x := name.partition(".")[0]) in _IMPORTERS), None):
        return UnsupportedError(
            f"{library} cannot run on an argument of a compiled function. Make the model a JAX function first, with "
            f"{_IMPORTERS[library]}.{line}"
        )
    if isinstance(error, jax.errors.TracerArrayConversionError) and not all_clear:
        return UnsupportedError(
            f"NumPy cannot read an argument of a compiled function. Use jax.numpy there.{line}"
        )
    if isinstance(
        error,
        jax.errors.ConcretizationTypeError
        | jax.errors.TracerIntegerConversionError
        | jax.errors.NonConcreteBooleanIndexError,
    ):
        return UnsupportedError(
            "this code needs the value of an argument while it is compiled. An encrypted value can never steer a "
            "branch, a loop or an index, or become a Python number, since the server cannot read it. Use jnp.where "
            f"and other jax.numpy functions. A clear one may also go to lax.cond, or in static_argnames.{line}"
        )
    if type(error).__name__ in ("TraceContextError", "ModifyScopeVariableError", "InvalidRngError"):
        return InputError(
            "this Flax module updates its state, as BatchNorm and Dropout do in training mode. Call `.eval()` on "
            f"it, or pass use_running_average=True and deterministic=True.{line}"
        )
    if isinstance(error, MismatchError) and any(str(error).count(key_id) > 1 for key_id in placeholders):
        return MismatchError(
            "this function closes over keys or a ciphertext, which would tie the program to one client.\n"
            f"  Pass ciphertexts as arguments, and declare a `keys` argument.{line}"
        )
    if isinstance(error, TypeError | ValueError) and all_clear:
        return InputError(
            f"{error}{line}\n  Nothing here is encrypted: an array or a tuple stands for a clear argument. Describe "
            "an encrypted one as fhe.Encrypted(shape, range=(low, high))."
        )
    raised_by_library = is_library(traceback.extract_tb(error.__traceback__)[-1].filename)
    if raised_by_library and "shape" in str(error) and not isinstance(error, Error):
        shapes = ", ".join(str(spec.shape) for spec in specs if isinstance(spec, Encrypted))
        cure = f"The encrypted arguments have shapes {shapes}. For a batch, encrypt with batch_dims=1."
        return InputError(f"{error}{line}\n  {cure}") if shapes else None
    return None
