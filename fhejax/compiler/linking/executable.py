"""Calling a linked program: whole, piece by piece, within a budget, or on a mesh."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from fhejax._jax import JaxprEqn, eagerly, is_staging, is_traced, x64
from fhejax.ckks.needs import KeyName, galois_element
from fhejax.compiler.ir import loops
from fhejax.compiler.ir.evaluate import read
from fhejax.compiler.ir.keys import key_name
from fhejax.compiler.ir.primitives import argument_p, key_p
from fhejax.compiler.linking import budget, launches, pieces, stepwise
from fhejax.compiler.linking.division import divided
from fhejax.compiler.linking.exchanges import Axis
from fhejax.compiler.linking.groups import grouped
from fhejax.compiler.linking.hosting import to_device
from fhejax.compiler.linking.link import Link, default_device, leaf_of
from fhejax.compiler.linking.memory import Memory, batch_chunk, size_of, working
from fhejax.compiler.linking.primitive import Mapped, program_p
from fhejax.compiler.linking.residency import Residents
from fhejax.compiler.linking.routes import Route, Routes
from fhejax.compiler.linking.structure import structure
from fhejax.compiler.linking.watching import is_watched, watched
from fhejax.errors import UnsupportedError
from fhejax.ring import dispatch, registry
from fhejax.ring.chunks import in_chunks
from fhejax.ring.primitive import Operation, residues


class Executable:
    """A link with its back ends and its keys' names settled.

    Its operands are the link's frontier, then the keys in `key_names`, then the link's argument leaves. On an
    accelerator a program of moderate length is one XLA executable, which replays as a graph. A longer one, and
    any on a CPU, runs piece by piece and item by item, and so compiles far less.
    """

    def __init__(
        self,
        link: Link,
        key_names: tuple[KeyName, ...],
        routes: Routes,
        forced: Mapping[str, str],
        ambient: str | None,
    ) -> None:
        self.link, self.key_names, self.routes = link, key_names, dict(routes)
        self._forced, self._ambient = forced, ambient
        self._eqns: Sequence[Any] = link.eqns
        self._held: tuple[Array, ...] = ()
        self._compiled: pieces.Once[Any] = pieces.Once()

    def __repr__(self) -> str:
        return f"Executable({len(self.link.eqns)} equations)"

    def holding(self, arrays: Sequence[Array]) -> "Executable":
        """The executable with its first operands given, so that `jax.vmap` need not handle each key at each call."""
        held = object.__new__(Executable)
        vars(held).update(vars(self), _held=tuple(arrays))
        return held

    @x64
    def __call__(self, operands: Sequence[Any], mapped: Mapped) -> list[Any]:
        """The flat results, each with the batch axis if any operand has it."""
        if (mesh := dispatch.mesh_for([*self._held, *operands])) is not None:
            self.link.require_no_budget("run on a mesh")
            if is_watched():
                raise UnsupportedError(
                    "a profile or an error trace runs on one device. Call it outside fhe.sharded, on values that "
                    "lie on no mesh."
                )
            operands, mapped = self.with_held(operands, mapped)
            return mesh.run(self._task(mapped), operands)
        if any(isinstance(x, Tracer) for x in operands):
            return launches.launch(lambda xs: program_p.bind(*xs, executable=self, mapped=mapped), operands)
        return launches.launch(self._run(operands, mapped), operands)

    def _run(self, given: Sequence[Any], mapped: Mapped) -> launches.Run:
        """The call on concrete arrays of these types, which lie where these do. It holds none of them."""
        held, (operands, mapped) = self._held, self.with_held(given, mapped)
        placed = next((x for x in reversed(operands) if isinstance(x, jax.Array)), None)
        devices = {default_device()} if placed is None else placed.devices()
        if len(devices) > 1:
            jitted = self._compiled.get(mapped, lambda: jax.jit(self.traceable(mapped)))
            return eagerly()(lambda xs: jitted(*held, *xs))
        (device,) = devices
        if stepwise.is_stepwise(self.link, device.platform):
            return eagerly()(lambda xs: self._stepwise([*held, *xs], mapped, device))
        with eagerly():
            whole = self._whole(operands, mapped, device)
        return lambda xs: whole(*held, *xs)

    def _whole(self, operands: Sequence[Any], mapped: Mapped, device: Any) -> jax.stages.Compiled:
        def build() -> jax.stages.Compiled:
            link, platform = self.link, registry.platform_name(device.platform)
            facts = mapped, self.key_names, tuple(self.routes.items()), link.leaves, link.compilation.params
            results = link.compilation.jaxpr.outvars
            computes = structure(link.eqns, link.frontier, results, self._backend, platform, *facts)
            return pieces.compile_for(self.traceable(mapped, platform), operands, device, computes)

        shapes = tuple([x.shape for x in operands[len(self.link.frontier) :]])
        return self._compiled.get((mapped, shapes, device), build)

    def _task(self, mapped: Mapped, *stacks: Any) -> dispatch.Task:
        """With the name and the size of a mesh axis, it is one device's part of the work on the stacks."""

        def make() -> dispatch.Task:
            lasting = tuple(i < len(mapped) - len(self.link.leaves) for i in range(len(mapped)))
            own, long = self.holding(()), stepwise.is_long(self.link)
            if stacks:
                own._eqns = divided(self.link, Axis(*stacks))
                if long:
                    own._eqns = grouped(own._eqns, self.link.compilation.jaxpr.outvars, self._backend)
            item = functools.partial(own._results, False, None) if long else None
            by_stacks = None if stacks else functools.partial(own._task, mapped)
            return dispatch.Task(functools.partial(own.traceable, mapped), mapped, lasting, item, by_stacks)

        return self._compiled.get(("mesh", mapped, *stacks), make)

    def with_held(self, operands: Sequence[Any], mapped: Mapped) -> tuple[list[Any], Mapped]:
        """All the operands, with those of `holding` first."""
        return [*self._held, *operands], (False,) * len(self._held) + mapped

    def traceable(self, mapped: Mapped, platform: str | None = None) -> Callable[..., list[Any]]:
        """The program as a function for JAX to trace."""

        self.link.require_no_budget("run under jax.jit")

        def fhejax_program(*operands: Any) -> list[Any]:
            item = functools.partial(self._evaluate, pieces.bind, True, None)
            with registry.backend(None):
                if not any(mapped):
                    return item(*operands)
                limit, results = 1, self.link.compilation.jaxpr.outvars
                if platform not in stepwise.ITEMWISE:
                    one = working(self.link.eqns, results, functools.partial(self._scratch, platform))
                    limit = batch_chunk(operands, mapped, size_of(x.aval for x in results), one.size)
                return in_chunks(jax.vmap(item, [0 if m else None for m in mapped]), operands, mapped, limit)

        return fhejax_program

    def _scratch(self, platform: str | None, eqn: JaxprEqn) -> int | None:
        if not isinstance(eqn.primitive, Operation):
            return None
        return eqn.primitive.scratch(
            platform, [atom.aval for atom in eqn.invars], **{**eqn.params, "backend": self._backend(eqn)}
        )

    def _backend(self, eqn: JaxprEqn) -> str | None:
        return self._forced.get(eqn.primitive.name) or eqn.params.get("backend") or self._ambient

    def _evaluate(
        self, step: Callable[..., Any], staged: bool, residents: Residents | None, *operands: Any
    ) -> list[Any]:
        return list(map(jnp.asarray, self._results(staged, residents, step, *operands)))

    def _results(
        self, staged: bool, residents: Residents | None, step: Callable[..., Any], *operands: Any
    ) -> list[Any]:
        link, params = self.link, self.link.compilation.params
        values = dict(zip(link.frontier, operands, strict=False))
        keys = dict(zip(self.key_names, operands[len(values) :], strict=False))
        arguments = dict(zip(link.leaves, operands[len(values) + len(keys) :], strict=True))

        def visit(eqn: JaxprEqn, *given: Any) -> Any:
            if eqn.primitive is argument_p:
                return arguments[leaf_of(eqn)]
            if eqn.primitive in loops.MARKERS:
                return given[0]
            if eqn.primitive is key_p:
                name = key_name(eqn)
                assert params is not None
                if name not in self.routes:
                    return keys[name]
                parts = self.routes[name]
                return Route(
                    [keys[part] for part in parts], tuple(galois_element(part, params) for part in parts)
                )
            return step(eqn, *given, backend=self._backend(eqn))

        results = link.compilation.jaxpr.outvars
        if isinstance(step, stepwise.Steps) and residents is None and not is_watched():
            step.run(visit, values)
        else:
            served = watched(visit) if residents is None else residents.serving(watched(visit))
            eqns = step.eqns if isinstance(step, stepwise.Steps) else self._eqns
            loops.run_repeating(eqns, served, values, results, staged)
        return [read(values, atom) for atom in results]

    def start_compiling(self, keys: Sequence[Any]) -> None:
        """Have a long program's pieces compiled in the background, on cores that encoding its weights leaves idle."""
        device = default_device()
        plain = not is_staging() and not is_traced(keys) and dispatch.mesh_for(keys) is None
        if plain and stepwise.is_long(self.link) and self._joins(device):
            pool = concurrent.futures.ThreadPoolExecutor(1)
            pool.submit(
                x64(self._steps), [x.shape for x in keys], device, True
            )  # the call meets any error again
            pool.shutdown(wait=False)

    def _joins(self, device: Any) -> bool:
        """A CPU gains nothing by joining steps, and a watcher or a budget needs each operation apart."""
        return device.platform not in stepwise.ITEMWISE and not is_watched() and self.link.budget is None

    def _steps(self, key_shapes: Sequence[tuple[int, ...]], device: Any, join: bool) -> stepwise.Steps:
        types = {name: residues(*shape) for name, shape in zip(self.key_names, key_shapes, strict=False)}
        make = functools.partial(stepwise.Steps, self.link, types, self._backend, device, join)
        return self._compiled.get((tuple(types.values()), device, join), make)

    def _stepwise(self, operands: Sequence[Any], mapped: Mapped, device: Any) -> list[Any]:
        first_key = len(self.link.frontier)
        shapes = [x.shape[m:] for x, m in zip(operands[first_key:], mapped[first_key:], strict=True)]
        step = self._steps(shapes, device, self._joins(device))
        if self.link.budget is None:
            item = functools.partial(self._evaluate, step, False, None)
            return stepwise.item_by_item(self.link, item, operands, mapped, device)
        plan = self._plan(operands, mapped, device)
        hosted = {k: operands[k] for read in plan.itinerary.steps for k in read}
        room = plan.room(self.link.budget)
        with self.link.turns:  # or calls from two threads would each take the budget
            residents = Residents(plan.itinerary, hosted, room, plan.memory.results, device)
            item = functools.partial(self._evaluate, step, False, residents)
            results = stepwise.item_by_item(self.link, item, operands, mapped, device)
            results = jax.block_until_ready([to_device(y, device) for y in results])
            residents.release()
            return results

    def _plan(self, operands: Sequence[Any], mapped: Mapped, device: Any) -> budget.MemoryPlan:
        items = operands[mapped.index(True)].shape[0] if any(mapped) else 1
        scratch = functools.partial(self._scratch, registry.platform_name(device.platform))
        make = functools.partial(
            budget.plan, self.link, self.key_names, self.routes, operands, items, scratch
        )
        return self._compiled.get(("plan", mapped, tuple(x.shape for x in operands), device), make)

    def memory(self, operands: Sequence[Any], mapped: Mapped) -> Memory:
        """What a call on the default device takes, for operands of these types. It refuses a budget that is less."""
        device = default_device()
        plan = self._plan(operands, mapped, device)
        if self.link.budget is not None:
            plan.room(self.link.budget)
        if stepwise.is_stepwise(self.link, device.platform):
            return plan.memory
        analysis = self._whole(operands, mapped, device).memory_analysis()
        return dataclasses.replace(
            plan.memory, working=getattr(analysis, "temp_size_in_bytes", plan.memory.working)
        )


def executable(
    link: Link, key_names: tuple[KeyName, ...], routes: Routes, forced: Mapping[str, str]
) -> Executable:
    """The link's executable for the back ends now in force."""
    ambient = registry.selected_backend()
    key = (key_names, routes, tuple(forced.items()), ambient, registry.generation())
    return link.executables.get(key, lambda: Executable(link, key_names, routes, forced, ambient))
