"""Deciding which loops outrun the chain, and how many of their turns go in one block."""

from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.passes.rolling import LEAST_TURNS, scans


def candidates(compilation: Compilation) -> dict[int, int]:
    """Blocks of one turn, for every scan that is long enough to gain by it."""
    found = enumerate(scans(compilation.jaxpr))
    return {site: 1 for site, eqn in found if eqn.params["length"] >= LEAST_TURNS}


def outrunning(packed: Compilation, chain: int) -> dict[int, int]:
    """From a program packed with blocks of one turn: the blocks of those loops that need more than `chain` levels."""
    assert packed.params is not None
    blocks: dict[int, int] = {}
    for loop in (x for x in loops.nest(packed.jaxpr.eqns) if isinstance(x, loops.Loop)):
        rolled = packed.workspace["rolled"][loop.number]
        if _depth(loop, rolled.length, chain) > chain:
            turns = max(
                min((packed.params.depth - loops.LEVEL) // _depth(loop, 1, chain), rolled.length // 2), 1
            )
            blocks[rolled.site] = min(turns, blocks.get(rolled.site, turns))
    return blocks


def _depth(loop: loops.Loop, turns: int, enough: int) -> int:
    """The levels that so many turns take from the carries, counted until they pass `enough`."""

    def visit(eqn: loops.JaxprEqn, *depths: int | None) -> int | list[None] | None:
        if eqn.primitive not in slots.DIALECT:
            return [None] * len(eqn.outvars) if eqn.primitive.multiple_results else None
        known = [depth for depth in slots.ciphertexts(eqn.primitive, depths) if depth is not None]
        return max(known) + (eqn.primitive in slots.PRODUCTS) if known else None

    state: loops.State = dict.fromkeys(loop.nexts, 0)
    for _ in range(turns):
        before, state = state, loop.turn(visit, [None] * len(loop.invars), 0, state)
        state = {place: max(depth or 0, before[place]) for place, depth in state.items()}
        if state == before or max(state.values()) > enough:
            break
    return max(state.values())
