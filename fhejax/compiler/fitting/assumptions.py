"""Making sure that a guard will see each range that the user assumes."""

from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import hints
from fhejax.compiler.ir.evaluate import variables
from fhejax.compiler.ir.source import where
from fhejax.compiler.raising.definitions import DefUse
from fhejax.errors import UnsupportedError

_SCALING = ("add", "sub", "mul", "convert_element_type")


def require_checked(fitted: Compilation) -> None:
    """Refuse an assumption that has turned all that follows it into constants, before its mark is swept away.

    Its mark is also unread where a fit takes the value from before it, and the guard then checks that fit.
    """
    if not fitted.options.guard:
        return
    program = DefUse(fitted)
    marks = [eqn for eqn in program.eqns if eqn.primitive is hints.within_p]
    checked = {
        e.invars[0] for e in marks if e.params["kind"] in hints.STARTS and e.outvars[0] in program.needed
    }
    for eqn in reversed(program.eqns):
        if eqn.primitive.name in _SCALING and eqn.outvars[0] in checked:
            checked.update(variables(eqn.invars))
    for eqn in marks:
        unread = eqn.params["kind"] == hints.ASSUMED and eqn.outvars[0] not in program.needed
        if unread and eqn.invars[0] not in checked:
            raise UnsupportedError(
                f"the range that is assumed at {where(eqn.source_info)} decides all that follows from that value "
                "when compiling, so guard=True has nothing to check.\n  Widen the range, or write the constant."
            )
