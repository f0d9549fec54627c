"""On a mesh, each device runs the GPU kernels on its own part."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

pytest.importorskip("triton")

import fhejax as fhe
from fhejax.kernels import launcher
from fhejax.kernels.cases import cases
from fhejax.kernels.triton import backend
from fhejax.ring import registry
from fhejax.ring.primitive import OPERATIONS
from tests.kernels import emulator
from tests.sharding.helpers import mesh, same_bits

pytestmark = pytest.mark.slow


def through_callback(kernel, grid, operands, results, capability):
    """The emulator under jit. Residues cross as pairs of 32-bit words, which no mode of JAX cuts."""

    def run(*words):
        arrays = (np.ascontiguousarray(w).view(x.dtype) for w, x in zip(words, operands, strict=True))
        return [y[..., None].view(np.uint32) for y in emulator._run(kernel, grid, results, *arrays)]

    words = [lax.bitcast_convert_type(x, np.uint32) for x in operands]
    pairs = jax.pure_callback(run, [jax.ShapeDtypeStruct((*y.shape, 2), np.uint32) for y in results], *words)
    return [lax.bitcast_convert_type(y, np.uint64) for y in pairs]


@pytest.fixture(autouse=True)
def kernels_anywhere(monkeypatch):
    table = registry._Backend(implementations=backend.IMPLEMENTATIONS)
    monkeypatch.setitem(registry._backends, "anywhere", table)
    monkeypatch.delitem(registry._defaults, "cuda")  # which would look for a GPU
    with jax.enable_x64(True), fhe.backend("anywhere"):
        yield


def case_of(operation, batch=()):
    return [case for case in cases("float", 4096, 3, batch) if case.operation == operation][-1]


@pytest.mark.parametrize(
    "way, operation",
    [("terms", "ckks_linear_transform"), ("limbs", "ckks_linear_transform")],
)
def test_the_emulated_kernels_give_what_they_give_on_one_device(way, operation):
    case = case_of(operation)
    operands = jax.device_put(case.sample("random"))
    with launcher.targeting(launcher.Target(90, emulator.through_emulator, True)):
        wanted = backend.IMPLEMENTATIONS[operation](*operands, **case.params)
    with launcher.targeting(launcher.Target(90, through_callback, True)), fhe.sharded(mesh(**{way: 3})):
        got = OPERATIONS[operation](*operands, **case.params)
    if way == "limbs":
        assert same_bits(got, wanted)
    else:  # each device rounds its own sum, which may move a coefficient by one
        basis = case.params["gadget"].q[:-1]
        with fhe.backend("xla"):
            gap = fhe.ring.inverse_ntt(fhe.ring.subtract(np.asarray(got), wanted, basis=basis), basis=basis)
            assert np.abs(fhe.ring.to_floats(gap, basis=basis)).max() <= 1


@pytest.mark.parametrize("way", ["batch", "terms", "limbs"])
def test_they_lower_for_four_gpus(way):
    case = case_of("ckks_linear_transform", (4,))
    function = jax.jit(functools.partial(OPERATIONS[case.operation], **case.params))
    with launcher.targeting(launcher.Target(90, launcher.through_ptx, True)), fhe.sharded(mesh(**{way: 4})):
        text = function.trace(*case.sample("largest")).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("manual_computation") == 1 and "custom_call @__gpu$xla.gpu.ptx" in text
    assert ("all_gather" in text or "all_reduce" in text) == (way != "batch")
