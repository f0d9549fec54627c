"""Kernels that go through jax-triton lower for CUDA, with no GPU.

Each test has a process of its own: importing jax-triton changes the environment and JAX's rules.
"""

import importlib.metadata
import importlib.util
import re
import subprocess
import sys

import pytest

from tests.kernels.test_manual import examples

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax_triton"), reason="needs jax-triton")

# JAX's CUDA plugin packs a compiled kernel into the call. A stand-in does that here, and prints its PTX.
PRELUDE = """
from unittest import mock
import jax, numpy as np
from jaxlib import gpu_triton
import fhejax as fhe
from fhejax import kernels, ring

vars(gpu_triton).update(
    TritonKernel=print,
    TritonKernelCall=lambda *call: mock.Mock(to_proto=lambda *names: b""),
    create_array_parameter=mock.Mock(),
    get_compute_capability=lambda device: 90,
    get_serialized_metadata=mock.Mock(),
)
ring.registry._defaults.pop("cuda")  # which would look for a GPU
x = np.zeros((1, 4096), np.uint64)

def lower(function):
    with jax.enable_x64(True):
        print(jax.jit(function).trace(x).lower(lowering_platforms=("cuda",)).as_text())
"""

STANDBY = """
from fhejax.kernels import launcher
from fhejax.kernels.triton import backend

kernel, result = launcher.Kernel(backend._subtract_twice, 32, ()), jax.ShapeDtypeStruct(x.shape, x.dtype)
lower(lambda x: launcher.through_jax_triton(kernel, (1, 2, 1), [x, x, x], (result,), 120))
"""

NEGATE = """
basis = ring.Basis(4096, (40961,), family=(40961,))
lower(lambda x: negate(x, basis=basis))
with fhe.backend("mine"):
    lower(lambda x: ring.negate(x, basis=basis))
"""


def output_of(script, folder):
    path = folder / "script.py"  # Triton reads a kernel's source from its file
    path.write_text(PRELUDE + script)
    return subprocess.run([sys.executable, path], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_standby_launcher_lowers(tmp_path):
    output = output_of(STANDBY, tmp_path)
    assert re.search(r"custom_call @\w*triton", output) and ".target sm_120" in output
    if not importlib.metadata.version("jax-triton").startswith("0.3."):  # which takes no PTX version
        assert ".version 8.7" in output


def test_the_manuals_example_lowers_alone_and_as_a_back_end(tmp_path):
    example = examples()[1].replace('kernels.check("mine")', NEGATE)
    output = output_of("import jax.numpy as jnp\n" + example, tmp_path)
    assert len(re.findall(r"custom_call @\w*triton", output)) == 2 and ".entry negate_rows" in output
