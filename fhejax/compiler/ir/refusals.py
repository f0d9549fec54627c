"""Why an operation cannot run on encrypted values, and what to write in its place."""

from typing import Any

from fhejax._jax import JaxprEqn
from fhejax.compiler.ir.op import op_of
from fhejax.compiler.ir.source import called_function, refused_at

NOT_FITTED = 'that needs a fit, which the pass "approximate" makes for real values alone'


class Refusal(Exception):
    """A rule cannot serve this use of its primitive. The text says why, and what to do."""


def reason(eqn: JaxprEqn) -> str:
    """For a primitive that has no rule."""
    if op_of(eqn).is_approximated:
        return (
            "it needs a fit, and the pass `approximate` has not seen it. Put the pass that adds it before that one, "
            "and end it with compiler.inline if it calls jax.numpy"
        )
    unknown = "it has no rule. Give it one with fhe.compiler.register_rule, or apply it after decrypting"
    return (op_of(eqn).refusal or unknown) + training_hint(eqn.source_info)


def training_hint(source_info: Any) -> str:
    """One more sentence, if the equation comes from a Flax BatchNorm."""
    frames = source_info.traceback.frames if source_info.traceback else []
    if any("flax" in frame.file_name and "BatchNorm" in frame.function_name for frame in frames):
        return (
            ". This BatchNorm's statistics are encrypted, as they are in training mode: call `.eval()` or pass "
            "use_running_average=True, and keep its running statistics clear"
        )
    return ""


def message(name: str, why: str, source_info: Any) -> str:
    """The whole sentence, for the primitive `name`. It starts with the function that the user called."""
    function = called_function(source_info) or name
    said = function.rpartition(".")[2] == name
    inside = "" if said else f", because its `{name}` cannot"
    return (
        f"`{function}` cannot run on encrypted values{inside}: {why}.\n"
        f"  It is used at {refused_at(source_info)}."
    )
