"""Compiles Triton kernels and calls them from a traced JAX function.

There are two launchers behind `launch`. "ptx" hands the PTX to XLA, which replays it in its CUDA graphs at
about 2 us a launch. That call target is internal to XLA, so "jax-triton" stands by; it costs 7 us or more.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import triton
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from fhejax._jax import mend_jax_triton
from fhejax.errors import UnsupportedError

Grid = tuple[int, int, int]
GRID_LIMITS = (2**31 - 1, 65535, 65535)

# The first PTX version to know each compute capability, where 8.0 does not.
_PTX_VERSIONS = {88: 90, 100: 86, 101: 86, 103: 88, 107: 94, 110: 90, 120: 87, 121: 88}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One variant of a Triton function whose arguments are input arrays, output arrays, and constants."""

    function: Any
    threads: int
    constants: tuple[tuple[str, int], ...]
    registers: int | None = None  # a cap on each thread's, which buys occupancy

    def __hash__(self) -> int:
        # Triton's own hash parses the function and all that it calls, under a lock that compilations hold.
        return hash((id(self.function), self.threads, self.constants, self.registers))


Types = tuple[jax.ShapeDtypeStruct, ...]
Launcher = Callable[[Kernel, Grid, Sequence[Any], Types, int], Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Target:
    """What kernels are built for. `capability` is 90 for sm_90."""

    capability: int
    launcher: Launcher
    fast_float: bool


class Ptx(NamedTuple):
    name: str
    text: str
    shared_bytes: int


_targets: list[Target] = []


def set_target(target: Target) -> None:
    """Build kernels for `target` from now on."""
    _targets[:1] = [target]


def current_target() -> Target:
    return _targets[-1]


@contextlib.contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Build for `target` inside the block, in every thread. JAX's caches know nothing of the change."""
    _targets.append(target)
    try:
        yield
    finally:
        _targets.pop()


def ptx_version(capability: int) -> int | None:
    """The PTX version to emit, 80 for 8.0. Every driver that knows the GPU reads it, unlike Triton's default.

    It is None for a GPU newer than those listed, which only Triton's own choice can serve.
    """
    return _PTX_VERSIONS.get(capability, 80 if capability <= 90 else None)


def launch(kernel: Kernel, grid: Grid, operands: Sequence[Any], result: jax.ShapeDtypeStruct) -> jax.Array:
    """Run `kernel` on row-major `operands`, of which several may be one array, and return its output."""
    return launch_many(kernel, grid, operands, (result,))[0]


def launch_many(kernel: Kernel, grid: Grid, operands: Sequence[Any], results: Types) -> Sequence[jax.Array]:
    """`launch`, with the kernel's last few arrays as outputs."""
    if not all(0 < size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise UnsupportedError(f"{kernel.function.__name__} cannot run on a grid of {grid}.")
    target = current_target()
    return target.launcher(kernel, grid, operands, results, target.capability)


def through_ptx(
    kernel: Kernel, grid: Grid, operands: Sequence[Any], results: Types, capability: int
) -> Sequence[jax.Array]:
    """Start compiling now and wait only when lowered, so that an operation's kernels compile in parallel."""
    dtypes = tuple(np.dtype(x.dtype) for x in (*operands, *results))
    ptx = compile_async(kernel, dtypes, capability)
    avals = tuple(ShapedArray(y.shape, y.dtype) for y in results)
    return _ptx_call.bind(*operands, ptx=ptx, grid=grid, threads=kernel.threads, results=avals)


def through_jax_triton(
    kernel: Kernel, grid: Grid, operands: Sequence[Any], results: Types, capability: int
) -> Sequence[jax.Array]:
    """The supported way to call Triton from JAX. It compiles when lowered, and keeps no cache on disk."""
    import jax_triton

    mend_jax_triton()
    options: dict[str, Any] = {"out_shape": results, "enable_fp_fusion": False}
    if jax_triton.__version_info__ >= (0, 4):
        compiling = {"enable_fp_fusion": False, "ptx_version": ptx_version(capability)}
        options = {"out_type": results, "backend_options": compiling}
    return jax_triton.triton_call(
        *operands,
        kernel=kernel.function,
        grid=grid,
        num_warps=kernel.threads // 32,
        num_stages=1,
        compute_capability=capability,
        **options,
        **dict(kernel.constants),
    )


def _restore_cache_directory() -> None:
    """Importing some versions of jax-triton blanks this variable, which breaks every later `triton.compile`."""
    if os.environ.get("TRITON_CACHE_DIR") == "":
        del os.environ["TRITON_CACHE_DIR"]
        os.environ.update({"TRITON_CACHE_DIR": _CACHE_DIRECTORY} if _CACHE_DIRECTORY else {})


_CACHE_DIRECTORY = os.environ.get("TRITON_CACHE_DIR")
_compilations: dict[tuple[Kernel, tuple[np.dtype, ...], int], concurrent.futures.Future[Ptx]] = {}
_compilations_lock = threading.Lock()
_pool = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="fhejax-triton")


class _Source(triton.compiler.ASTSource):
    """Runs Triton's Python front end in one thread at a time, since `ast.parse` is not safe in several.

    That costs nothing under the GIL, and the later stages release it and run in parallel.
    """

    _parsing = threading.Lock()

    def hash(self) -> str:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **kwargs)


def compile_async(
    kernel: Kernel, dtypes: tuple[np.dtype, ...], capability: int
) -> concurrent.futures.Future[Ptx]:
    """The kernel's PTX for arrays of unsigned `dtypes`. Triton caches it on disk."""
    with _compilations_lock:
        _restore_cache_directory()
        key = (kernel, dtypes, capability)
        if key not in _compilations:
            _compilations[key] = _pool.submit(_compile, *key)
        return _compilations[key]


def _compile(kernel: Kernel, dtypes: tuple[np.dtype, ...], capability: int) -> Ptx:
    constants = dict(kernel.constants)
    types = [f"*u{8 * dtype.itemsize}" for dtype in dtypes] + ["constexpr"] * len(constants)
    signature = dict(zip(kernel.function.arg_names, types, strict=True))
    compiled = triton.compile(
        _Source(kernel.function, signature, constants),
        target=triton.backends.compiler.GPUTarget("cuda", capability, 32),
        options={
            "num_warps": kernel.threads // 32,
            "num_stages": 1,
            "maxnreg": kernel.registers,
            "enable_fp_fusion": False,
            "sanitize_overflow": False,
            "ptx_version": ptx_version(capability),
        },
    )
    name = compiled.metadata.name
    return Ptx(name, _for_xla(compiled.asm["ptx"], name, len(dtypes)), compiled.metadata.shared)


def _for_xla(ptx: str, name: str, arrays: int) -> str:
    """Drop Triton's unused scratch parameters, which XLA does not pass, and all debug information."""
    ptx = re.sub(r"//.*", "", ptx.split("\t.section")[0])
    ptx = re.sub(r"(?m)^\s*(\.loc\s|\.file\s|\$L__(tmp|func_)).*$", "", ptx).replace(", debug", "")
    declared = re.findall(rf"\.param [^,)]*\b{name}_param_(\d+)", ptx.split("{")[0])
    for index in declared[arrays:]:
        ptx = re.sub(rf",\s*\.param [^,)]*\b{name}_param_{index}\b", "", ptx, count=1)
        if re.search(rf"\b{name}_param_{index}\b", ptx):
            raise UnsupportedError(f"{name} needs scratch memory, which XLA's launcher cannot give it.")
    return "\n".join(" ".join(line.split()) for line in ptx.splitlines() if line.strip()) + "\n"


@functools.cache
def _quoted(text: str) -> str:
    """As MLIR prints it. Escaping a kernel's PTX would take most of the time that lowering a launch takes."""
    return str(ir.StringAttr.get(text))


def _lower_ptx_call(
    ctx: Any,
    *operands: Any,
    ptx: concurrent.futures.Future[Ptx],
    grid: Grid,
    threads: int,
    results: tuple[ShapedArray, ...],
) -> Any:
    name, text, shared_bytes = ptx.result()
    i32 = functools.partial(ir.IntegerAttr.get, ir.IntegerType.get_signless(32))
    sizes = {"block_x": threads, "block_y": 1, "block_z": 1, "shared_mem_bytes": shared_bytes}
    sizes |= {f"grid_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    texts = {"name": name, "kernel_type": "ptx"}
    config: dict[str, Any] = {k: i32(v) for k, v in sizes.items()}
    config |= {k: ir.StringAttr.get(v) for k, v in texts.items()}
    config["output_indices"] = ir.ArrayAttr.get([i32(len(operands) + i) for i in range(len(results))])

    def row_major(avals: Sequence[ShapedArray]) -> Any:  # left unsaid, XLA is free to transpose
        orders: list[Any] = [np.arange(aval.ndim - 1, -1, -1, dtype=np.int64) for aval in avals]
        return ir.ArrayAttr.get([ir.DenseIntElementsAttr.get(o, type=ir.IndexType.get()) for o in orders])

    return stablehlo.CustomCallOp(
        [
            ir.RankedTensorType.get(y.shape, ir.IntegerType.get_unsigned(8 * y.dtype.itemsize))
            for y in results
        ],
        operands,
        call_target_name=ir.StringAttr.get("__gpu$xla.gpu.ptx"),
        backend_config=ir.StringAttr.get(
            f"{{kernel_data = {_quoted(text)}, {str(ir.DictAttr.get(config))[1:]}"
        ),
        operand_layouts=row_major(ctx.avals_in),
        result_layouts=row_major(results),
    ).results


_ptx_call = Primitive("ptx_call")
_ptx_call.multiple_results = True
_ptx_call.def_abstract_eval(lambda *operands, results, **params: results)
mlir.register_lowering(_ptx_call, _lower_ptx_call, platform="cuda")
