import gc
import os
import pathlib
import tempfile
import warnings

import jax
import pytest

from tests import compiling

# uint64 meeting int64 would silently turn into float64.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)  # for tests/sharding; all else stays on the first

# These judge the project's own mathematics, files and pictures, and reach JAX only through code that others test.
ANY_JAX = (
    "bench/test_programs.py",
    "circuits",
    "ckks/test_hidden.py",
    "ckks/test_parameters.py",
    "ckks/test_two_primes.py",
    "compiler/test_bootstraps.py",
    "compiler/test_channels.py",
    "compiler/test_composites.py",
    "compiler/test_effects.py",
    "compiler/test_images.py",
    "compiler/test_noise.py",
    "compiler/test_pitfalls.py",
    "compiler/test_placement.py",
    "compiler/test_poles.py",
    "compiler/test_sampling.py",
    "compiler/test_scales.py",
    "compiler/test_schedules.py",
    "compiler/test_squaring.py",
    "compiler/test_stacks.py",
    "compiler/test_state.py",
    "compiler/test_tilings.py",
    "docs",
    "examples",
    "frontend/test_compile_budget.py",
    "frontend/test_many_samples.py",
    "frontend/test_retraining.py",
    "frontend/test_unranged.py",
    "guard/test_checks.py",
    "importers/test_command.py",
    "importers/test_conformance.py",
    "importers/test_files.py",
    "importers/test_torch.py",
    "kernels/test_arithmetic.py",
    "kernels/test_emulated.py",
    "multiparty/test_faults.py",
    "multiparty/test_planning.py",
    "notebooks",
    "runtime/test_compact.py",
    "runtime/test_damage.py",
    "runtime/test_deployment.py",
    "runtime/test_disk.py",
    "runtime/test_exposure.py",
    "runtime/test_info.py",
    "runtime/test_large_files.py",
    "runtime/test_recovery.py",
    "runtime/test_store.py",
    "runtime/test_text_limits.py",
    "serving/test_client.py",
    "serving/test_command.py",
    "serving/test_limits.py",
    "serving/test_sessions.py",
    "test_plot.py",
    "test_progress.py",
    "text/test_reading.py",
    "text/test_stacks.py",
)


def pytest_addoption(parser):
    parser.addoption("--optimize", action="store_true", help="let XLA optimize the code of tiny rings too")


def pytest_configure(config):
    # For the workers and their subprocesses. These libraries' idle threads spin, on the core of another worker.
    for library in ("OMP", "OPENBLAS"):
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")
    folder = tempfile.TemporaryDirectory(prefix="fhejax-tests-")  # workers inherit the first process's
    config.add_cleanup(folder.cleanup)
    compiling.share_executables(pathlib.Path(folder.name))
    if not config.getoption("optimize"):
        compiling.skip_optimizing_small_modules()
    # Each full collection walks all that JAX has ever traced.
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture
def optimized(monkeypatch):
    """For a test of the code that XLA makes: what it compiles is optimized, however small."""
    monkeypatch.setattr(compiling, "CHEAP", {})


@pytest.fixture
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the estimated error")
        yield


def pytest_itemcollected(item):
    if any(item.nodeid.startswith(f"tests/{name}") for name in ANY_JAX):
        item.add_marker(pytest.mark.any_jax)
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
