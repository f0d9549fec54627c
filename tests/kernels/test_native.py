"""The native back end: its bits on every path, its build, and what happens without it."""

import dataclasses
import functools
import pathlib
import shutil

import jax
import numpy as np
import pytest

from fhejax import kernels, ring
from fhejax.bench import doctor
from fhejax.ckks import pointwise
from fhejax.errors import InputError, ParameterError, UnsupportedError
from fhejax.kernels.cases import Case, Residues, cases, corner_cases, family
from fhejax.kernels.native import backend, build, operations
from fhejax.ring import registry
from tests.kernels.native import agree, backend_of, on_paths, replaying, served, through, varied

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests a CPU back end")
built = pytest.mark.skipif(
    not (build.HERE / build.library_name()).exists(), reason="needs `python -m fhejax.kernels.native.build`"
)
mathematics = [pytest.mark.slow, pytest.mark.any_jax]

SUMS = ("convert_base", "mod_down", "key_product", "sum_products")


def long_sums(n):
    """More terms than a path adds before it reduces, on each side of the sizes at which that number changes."""
    basis = ring.Basis(n, tuple(ring.primes.prime_below(n, bits) for bits in (61, 51, 50, 49, 20)))
    operands = [Residues(basis, (17, 1)), Residues(basis, (3, 17), 1)]
    return Case("sum_products", "17 terms", operands, {"basis": basis, "layout": "contiguous"})


def against_the_reference():
    quick = [*served(cases("float", 64, 3, (2,))), long_sums(32)]
    slow = [*served(corner_cases(128)), *served(cases("mixed", 2048))]
    slow += [case for case in served(cases("float", 2048, 3)) if "gadget" in case.params]
    for name in ("wide float", "long float", "wide integer"):
        slow += [case for case in cases(name, 64) if case.operation in SUMS]
    slow = [case for case in slow if not case.label.startswith(("18 by", "6 by", "1 by 17"))]
    return [*quick, *(pytest.param(case, marks=mathematics) for case in slow)]


@built
@pytest.mark.parametrize("case", against_the_reference(), ids=str)
def test_every_path_gives_the_references_bits(case):
    agree(case, on_paths(case, backend.installed().paths))


@pytest.mark.parametrize("n", [32, 128])
def test_a_conversion_to_the_primes_of_another_ring(n):
    source, target = family("float", 64).q[:1], family("float", n).q[1:3]
    x = np.arange(3 * 64, dtype=np.uint64).reshape(3, 1, 64)
    assert np.array_equal(ring.convert_base(x, source=source, target=target), x.repeat(2, axis=1))
    with pytest.raises(ParameterError, match="one ring degree"):
        ring.Gadget(source, target, (1,))
    with pytest.raises(ParameterError, match="one ring degree"):
        source + target


def test_the_suite_has_a_case_for_each_kernel():
    assert {case.operation for case in varied(64)} == set(operations.REQUESTS)


@built
@pytest.mark.parametrize("log_n", range(1, 18))
def test_transforms_of_every_size_agree_between_paths_and_invert(log_n):
    basis = family("float", 1 << log_n).q[:2]
    forward, inverse = (
        Case(name, "", [Residues(basis)], {"basis": basis}) for name in ("ntt", "inverse_ntt")
    )
    for case in (forward, inverse):
        agree(case, on_paths(case, backend.installed().paths[:-1]), backend_of("portable"))
    (x,) = forward.sample("random")
    np.testing.assert_array_equal(through(None, inverse)(through(None, forward)(x)), x)


def replayed(run, paths, chosen, fills):
    for case in chosen:
        if "empty" not in case.label:
            agree(case, {path: functools.partial(run, path, case) for path in paths}, "native", fills)


@built
@pytest.mark.slow
@pytest.mark.any_jax
def test_every_path_is_clean_under_the_sanitizers_with_ifma_emulated(tmp_path):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", build.EMULATE_IFMA]
    paths = {"ifma", *backend.installed().paths} if "avx2" in backend.installed().paths else {"portable"}
    small = [
        *varied(64),
        long_sums(32),
        *served(cases("float", 16, 2)),
        *served(cases("float", 256, 2, (13,))),
    ]
    with replaying(tmp_path, flags) as run:
        replayed(run, paths, small, ("random", "largest"))
        replayed(run, paths, served(cases("float", 8192, 2)), ("edges",))


@built
@pytest.mark.slow
@pytest.mark.any_jax
@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_the_portable_path_runs_on_arm(tmp_path):
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    with replaying(tmp_path, ["-Wall", "-Werror"], ["aarch64-linux-gnu-g++"], emulator) as run:
        replayed(run, ["portable"], served(cases("mixed", 2048)), ("random", "largest"))


def lowered(name):
    basis = family("float", 16).q
    with jax.enable_x64(True), registry.backend(name):
        return (
            jax.jit(lambda x: ring.ntt(x, basis=basis))
            .lower(Residues(basis).sample("largest", None))
            .as_text()
        )


@built
def test_caches_tell_libraries_and_paths_apart(tmp_path):
    other = pathlib.Path(shutil.copy(build.HERE / build.library_name(), tmp_path))
    other.write_bytes(other.read_bytes() + b"\0")
    target = backend.installed().target
    assert backend.open_library(other).target != target
    assert target in lowered("native") and target in registry.fingerprint(None, "cpu")
    assert target not in lowered("xla_cpu") + registry.fingerprint("xla_cpu", "cpu")
    assert ";portable;" in lowered(backend_of("portable"))


@built
def test_a_path_that_this_processor_lacks_is_an_error():
    case = next(cases("float", 16))
    with pytest.raises(jax.errors.JaxRuntimeError, match="lacks the operation or its path"):
        jax.block_until_ready(through(backend_of("vax"), case)(*case.sample("random")))


@built
def test_a_selected_kernel_still_runs_inside_a_ckks_operation(monkeypatch):
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    basis = family("float", 16).q
    x = np.ones((2, len(basis), 16), np.uint64)
    registry.register("ring_add", "zeros", lambda x, y, basis: x - x)
    with registry.backend("zeros"):
        assert not np.any(np.asarray(pointwise.add(x, x, basis=basis, subtract=False)))


@pytest.fixture
def unloaded(monkeypatch):
    """The back end as before its first use."""
    fresh = {"load": backend.load, "failure": None, "used": False, "implementations": {}}
    monkeypatch.setitem(
        registry._backends, "native", dataclasses.replace(registry._backends["native"], **fresh)
    )
    monkeypatch.setattr(backend, "_chosen", functools.cache(backend._chosen.__wrapped__))
    monkeypatch.delenv("FHEJAX_NATIVE", raising=False)


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """A package whose sources have no library."""
    shutil.copytree(build.HERE, tmp_path / "native", ignore=shutil.ignore_patterns("core-*", build.FAILURE))
    monkeypatch.setattr(build, "HERE", tmp_path / "native")
    return build.HERE


@pytest.mark.filterwarnings("error")
def test_with_no_compiler_xla_serves_and_the_doctor_says_why(unloaded, elsewhere, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.install(elsewhere).name == build.FAILURE
    assert registry.usable_backends(None, "cpu") == ["xla_cpu", "xla"]
    report = "\n".join(doctor._kernels())
    assert (
        report.startswith("xla_cpu: ") and "native is not in use" in report and "no-such-compiler" in report
    )
    with pytest.raises(InputError, match="not available"):
        kernels.check("native")


def test_a_library_of_other_sources_is_not_loaded(elsewhere):
    (elsewhere / build.library_name()).touch()
    with (elsewhere / "src" / "path.h").open("a") as file:
        file.write("\n")
    with pytest.raises(UnsupportedError, match="built from other sources"):
        backend.installed()


def test_a_damaged_library_leaves_xla(unloaded, elsewhere):
    (elsewhere / build.library_name()).write_text("no library")
    assert registry.usable_backends(None, "cpu")[0] == "xla_cpu"
    assert build.library_name() in registry.failures("cpu")["native"]


@built
def test_the_setting_chooses_a_path(unloaded, monkeypatch):
    monkeypatch.setenv("FHEJAX_NATIVE", "fast")
    with pytest.raises(InputError, match="FHEJAX_NATIVE is 'fast'"):
        registry.usable_backends(None, "cpu")
    monkeypatch.setenv("FHEJAX_NATIVE", "portable")
    assert registry.usable_backends(None, "cpu") == ["native", "xla_cpu", "xla"]
    assert "native: portable code" in doctor._kernels()


def test_the_setting_turns_it_off(unloaded, monkeypatch):
    monkeypatch.setenv("FHEJAX_NATIVE", "off")
    assert registry.usable_backends(None, "cpu") == ["xla_cpu", "xla"]
