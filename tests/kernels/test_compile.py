"""Every kernel compiles for sm_90, with no GPU."""

import concurrent.futures
import functools
import re

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

pytest.importorskip("triton")

from fhejax.kernels import conformance, launcher
from fhejax.kernels.cases import Residues, cases, corner_cases
from fhejax.kernels.triton import backend, tuning
from fhejax.ring.chunks import SCRATCH_BYTES


def abstract(case):
    return [
        jax.ShapeDtypeStruct((*x.shape, len(x.basis), x.width or x.basis.n), np.uint64)
        if isinstance(x, Residues)
        else x
        for x in case.operands
    ]


def trace(case, through):
    def run(*operands):
        result = backend.IMPLEMENTATIONS[case.operation](*operands, **case.params)
        return None if result is NotImplemented else result

    with launcher.targeting(launcher.Target(90, through, True)):
        return jax.jit(run).trace(*abstract(case))


def variants(chosen):
    """The kernels that the cases launch, with their arguments' types."""
    found = {}

    def record(kernel, grid, operands, results, capability):
        found[kernel, tuple(np.dtype(x.dtype) for x in (*operands, *results))] = None
        return [jax.numpy.zeros(y.shape, y.dtype) for y in results]

    for case in chosen:
        if case.operation in backend.IMPLEMENTATIONS:
            trace(case, record)
    return list(found)


def compile_all(kernels):
    futures = [launcher.compile_async(kernel, dtypes, 90) for kernel, dtypes in kernels]
    concurrent.futures.wait(futures)  # or pytest would parse a failure's source while Triton parses too
    for (kernel, dtypes), future in zip(kernels, futures, strict=True):
        name, text, shared_bytes = future.result()
        assert len(set(re.findall(rf"{name}_param_\d+", text))) == len(dtypes)
        assert ".target sm_90" in text and f".reqntid {kernel.threads}" in text
        assert shared_bytes <= 48 * 1024
        # A ninth stage swaps eight words between two lanes of a warp. A lost layout takes hundreds of shuffles.
        constants = dict(kernel.constants)
        shuffles = 16 * constants.get("TARGETS", 1) * (constants.get("STAGES") == 9)
        assert text.count("shfl") <= shuffles or name == "rotated_products", f"{kernel} has lost its layout"
        # Without a rounding mode, the driver may contract a product and a sum, and the result is wrong.
        assert not re.search(r"\b(add|sub|mul)\.f64", text)


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(
    "operation, launches",
    [("ntt", 2), ("chacha20", 1), pytest.param("ckks_multiply_relinearize", 9, marks=pytest.mark.slow)],
)
def test_an_operation_compiles_and_lowers(operation, launches):
    case = next(c for c in cases("float", 2**16, batch=(2,)) if c.operation == operation)
    compile_all(variants([case]))
    text = trace(case, launcher.through_ptx).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @__gpu$xla.gpu.ptx") == text.count("operand_layouts") == launches
    with mlir.make_ir_context():
        quoted = re.search(r'backend_config = ("[^"]*")', text)[1]
        config = ir.DictAttr(ir.Attribute.parse(ir.StringAttr(ir.Attribute.parse(quoted)).value))
        assert f".entry {config['name'].value}(" in config["kernel_data"].value and "grid_x" in config


@pytest.mark.parametrize(
    "capability, version",
    [
        (89, "8.0"),
        (100, "8.6"),
        (120, "8.7"),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [(75, "8.0"), (103, "8.8"), (121, "8.8")]),
    ],
)
def test_the_ptx_is_no_newer_than_the_gpu_needs(capability, version):
    kernel, dtypes = variants(case for case in cases("float", 4096) if case.operation == "ntt")[0]
    text = launcher.compile_async(kernel, dtypes, capability).result().text
    assert f".version {version}\n.target sm_{capability}" in text


def test_kernels_do_not_depend_on_the_level():
    at_level = functools.partial(cases, "wide float", 4096)
    assert set(variants(at_level(13))) == set(variants(at_level(3)))
    added = set(variants(at_level(14))) - set(variants(at_level(3)))  # a second digit
    assert {kernel.function.__name__ for kernel, _ in added} == {"rotated_products"}


def test_a_long_batch_of_matrices_is_taken_in_chunks():
    case = next(c for c in corner_cases(4096) if "three matrices of 3" in c.label)
    x, diagonals, *rest = abstract(case)
    many = jax.ShapeDtypeStruct((10_000, *diagonals.shape[1:]), diagonals.dtype)
    transform, sizes = backend.IMPLEMENTATIONS[case.operation], []

    def record(kernel, grid, operands, results, capability):
        sizes.extend(8 * y.size for y in results)
        return [jax.numpy.zeros(y.shape, y.dtype) for y in results]

    with launcher.targeting(launcher.Target(90, record, True)):
        result = jax.eval_shape(functools.partial(transform, **case.params), x, many, *rest)
        assert result.shape[:-2] == (10_000, 2)
        assert max(sizes) <= transform.scratch(x, many, *rest, **case.params) <= SCRATCH_BYTES


@pytest.mark.slow
def test_every_kernel_of_the_conformance_suite_compiles():
    kernels = variants(conformance.suite(tuning.RING_DEGREES))
    assert len({kernel.function for kernel, _ in kernels}) == 11
    compile_all(kernels)


def test_kernels_compile_after_a_user_has_imported_jax_triton(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # as that import leaves it
    monkeypatch.setattr(launcher, "_compilations", {})
    compile_all(variants(case for case in cases("float", 4096) if case.operation == "ntt")[:1])
