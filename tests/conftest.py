import os
import warnings

import jax
import pytest

# uint64 meeting int64 would silently turn into float64.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)  # for tests/sharding; all else stays on the first


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Executables go to a folder of this run, which its workers and subprocesses share."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "FHEJAX_CACHE_DIR", str(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)
    )


@pytest.fixture
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the estimated error")
        yield


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
