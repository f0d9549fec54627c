"""Programs that are packed by axes, on a tiny ring: in the clear, with one ciphertext a value, and encrypted."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fhejax as fhe
from fhejax import compiler
from fhejax.compiler import slots
from fhejax.compiler.lowering import stacks, transforms
from fhejax.compiler.passes import bsgs
from fhejax.compiler.specs import Layout
from fhejax.compiler.tiling import Tiling
from tests.support import UNIT, as_spec, by_axes, cases, client, run_encrypted, sample, simulated, worst
from tests.support import uniform as u

PARAMS = fhe.Parameters(slots=64, scale_bits=40, depth=7, insecure=True)
NHWC = "NHWC", "HWIO", "NHWC"


def conv(kernel, stride=1, **options):
    return lambda x: lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", **options)


def attention(q, k, v):
    return jnp.einsum("hts,shd->thd", jnp.einsum("thd,shd->hts", q, k), v)


def three_heads_of_five(x):
    q, k = (part.reshape(6, 3, 5) for part in jnp.split((x @ u(8, 30) + u(30)) / 4, 2, -1))
    return (q * k).reshape(6, 15) @ u(15, 4)


def spread_and_cropped(x):
    return lax.pad(x * x, 0.5, [(-2, 3, 1), (1, -2, 3)])


PROGRAMS = {
    "matrix": (lambda x: x @ u(24, 40), (8, 24)),
    "transposed": (lambda x: u(40, 24) @ x, (24, 7)),
    "table": (lambda x: u(300, 24) @ x, (24,)),
    "dense": (lambda x: ((x * u(24) + u(24)) @ u(24, 20) + u(20)) * u(20) * 0.3, (5, 24)),
    "batched": (lambda x: jnp.einsum("bij,bjk->bik", x, u(3, 6, 5)), (3, 7, 6)),
    "public": (lambda x, w: x @ w + w[0], (100, 6), fhe.Public((6,), range=UNIT)),
    "squares": (lambda x: jnp.sum(x * x), (1000,)),
    "centred": (lambda x: (x - x.mean(1, keepdims=True)) ** 2, (12, 12)),
    "attention": (attention, (6, 3, 4), (6, 3, 4), (6, 3, 4)),
    "encrypted vector": (lambda a, b: a @ b, (20, 12), (12,)),
    "outer": (lambda a, b: a[:, None] * b[None], (20,), (12,)),
    "convolution": (conv(u(5, 3, 3, 3), 2), (2, 3, 7, 9)),
    "channels last": (conv(u(3, 3, 2, 4), 2, dimension_numbers=NHWC), (1, 12, 12, 2)),
    "depthwise": (conv(u(3, 1, 3, 3), feature_group_count=3), (1, 3, 6, 6)),
    "grouped": (conv(u(6, 2, 3, 3), feature_group_count=2), (1, 4, 6, 6)),
    "encrypted kernel": (lambda x, k: conv(k, 2, dimension_numbers=NHWC)(x), (1, 6, 6, 2), (2, 2, 2, 3)),
    "kernel's gradient": (
        lambda x, y: jax.grad(lambda k: jnp.vdot(conv(k, 2)(x), y))(u(3, 2, 2, 2)),
        (2, 2, 6, 6),
        (2, 3, 3, 3),
    ),
    "pooling": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 2), (1, 2, 2), "VALID") / 4, (3, 8, 6)),
    "moves": (
        lambda x: jnp.concatenate([x[1:5, ::2], jnp.pad(x[:2, :5], ((0, 0), (1, 2)), constant_values=2.0)]),
        (9, 16),
    ),
    "heads": (
        lambda x: (x.reshape(6, 3, 8).transpose(1, 0, 2) * u(3, 1, 8)).reshape(18, 8) @ u(8, 3),
        (6, 24),
    ),
    "odd heads": (three_heads_of_five, (6, 8)),
    "flattened": (lambda x: (x * x).reshape(2, -1) @ u(45, 4), (2, 3, 5, 3)),
    "joined rows": (lambda x: (x.reshape(15, 6) @ u(6, 4) + u(4)).reshape(3, 5, 4), (3, 5, 6)),
    "gaps": (spread_and_cropped, (5, 6)),
    "transposed convolution": (lambda x: lax.conv_transpose(x, u(3, 3, 2, 3), (2, 2), "SAME"), (1, 5, 6, 2)),
    "a sparse rule between": (lambda x: jnp.cumsum(x @ u(6, 6), 0) * x, (20, 6)),
    "transposition": (lambda x: x.T * u(16, 16) + x, (16, 16)),
}


def compiled(function, *shapes, **options):
    with by_axes():
        program = simulated(function, *shapes, params=PARAMS, **options)
    return program, [sample(as_spec(shape), seed) for seed, shape in enumerate(shapes)]


def has_stacks(program):
    return slots.has_stacks(program.compilation.schedule.jaxpr.eqns)


@pytest.mark.parametrize("case", PROGRAMS.values(), ids=PROGRAMS)
def test_in_the_clear_and_against_the_sparse_packer(case):
    program, values = compiled(*case)
    oracle = simulated(*case, params=PARAMS)
    assert has_stacks(program) and not has_stacks(oracle)
    assert worst(program.simulate(*values), oracle.simulate(*values)) < 1e-12


@pytest.mark.parametrize(
    "name", [name for name in PROGRAMS if name not in ("heads", "a sparse rule between")]
)
def test_no_sparse_rule_moves_the_entries(name):
    """Of the two left out, one is so small that a sparse move is the cheapest."""
    schedule = compiled(*PROGRAMS[name])[0].compilation.schedule
    assert slots.linear_p not in {eqn.primitive for eqn in schedule.jaxpr.eqns}


@pytest.mark.parametrize("case", cases(PROGRAMS, "dense", "convolution", "attention"))
def test_encrypted(case):
    program, values = compiled(*case)
    assert worst(run_encrypted(program, *values), program.simulate(*values)) <= program.estimated_error < 1e-6


@pytest.mark.slow
def test_a_giant_step_that_outgrows_the_memory_goes_in_parts(monkeypatch):
    whole, values = compiled(*PROGRAMS["table"])
    monkeypatch.setattr(transforms, "_MOST", 1)
    parted = compiled(*PROGRAMS["table"])[0]
    assert len(parted.compilation.jaxpr.eqns) > len(whole.compilation.jaxpr.eqns)
    assert worst(run_encrypted(parted, *values), whole.simulate(*values)) <= whole.estimated_error


@pytest.mark.parametrize("after", ["pack", "scales"])
@pytest.mark.parametrize("case", cases(PROGRAMS, "public", "convolution", "attention"))
def test_a_users_rule_sees_one_ciphertext_a_value(case, after):
    seen = []

    def rule(rewriter, eqn, *operands):
        seen.extend(x.ndim for x in slots.ciphertexts(eqn.primitive, operands))
        return NotImplemented

    mine = compiler.default_pipeline().after(
        after, lambda c: compiler.rewrite(c, dict.fromkeys(slots.DIALECT, rule))
    )
    assert not has_stacks(compiled(*case, pipeline=mine)[0]) and set(seen) == {1}


def test_a_rule_on_a_stage_with_stacks_sees_one_ciphertext_a_value():
    program, values = compiled(*PROGRAMS["matrix"])
    stage = compiler.rewrite(program.stages["precision"], {"slots.add": lambda *_: NotImplemented})
    assert not slots.has_stacks(stage.jaxpr.eqns)
    assert worst(fhe.jit(stage).simulate(*values), program.simulate(*values)) < 1e-12


@pytest.mark.parametrize("name", ["attention", "channels last", "public"])
def test_text_and_files_keep_a_program_with_stacks(name):
    program, values = compiled(*PROGRAMS[name])
    for stage in (program.stages["scales"], program.compilation):
        assert compiler.to_text(compiler.from_text(compiler.to_text(stage))) == compiler.to_text(stage)
    loaded = fhe.loads(fhe.dumps(program), allow_insecure=True)
    assert loaded.interface.inputs == program.interface.inputs
    ours, theirs = program.compilation.schedule, loaded.compilation.schedule
    assert compiler.to_text(theirs) == compiler.to_text(ours)
    assert all(np.array_equal(theirs.materials[name], x) for name, x in ours.materials.items())
    # Equal weights can lie otherwise in memory, and BLAS then adds them in another order.
    assert worst(loaded.simulate(*values), program.simulate(*values)) < 1e-14


def test_few_keys_serve_a_stack():
    function, shape = PROGRAMS["table"]
    whole = compiled(function, shape)[0].interface.keys.nbytes
    pipeline = compiler.default_pipeline().replace("bsgs", compiler.Bsgs(max_key_bytes=whole // 2))
    program, values = compiled(function, shape, pipeline=pipeline)
    assert program.interface.keys.nbytes <= whole // 2
    assert worst(run_encrypted(program, *values), function(*values)) <= program.estimated_error


def fitted(function, shape, params, samples=(), **options):
    with by_axes(), jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the estimated error")
        program = fhe.jit(function, params=params, **options).compile(
            as_spec(shape), calibrate=samples or None
        )
        return program, np.asarray(function(u(*shape)))


def test_a_series_is_one_equation_and_leaves_spare_slots_clean():
    program, wanted = fitted(lambda x: jnp.exp(x).sum(1), (11, 13), PARAMS, atol=1e-5)
    assert sum(eqn.primitive is slots.series_p for eqn in program.compilation.schedule.jaxpr.eqns) == 1
    assert worst(run_encrypted(program, u(11, 13)), wanted) <= program.estimated_error <= 1e-5


@pytest.mark.slow
def test_a_series_takes_a_large_stack_in_parts(monkeypatch):
    whole, _ = fitted(jnp.exp, (5, 64), PARAMS, atol=1e-3)
    monkeypatch.setattr(stacks, "_LARGEST_PART", 2 * whole.memory().arguments // 5)
    parted, wanted = fitted(jnp.exp, (5, 64), PARAMS, atol=1e-3)
    assert parted.counts == whole.counts
    assert len(parted.compilation.jaxpr.eqns) > 2 * len(whole.compilation.jaxpr.eqns)
    assert worst(run_encrypted(parted, u(5, 64)), wanted) <= parted.estimated_error


@pytest.mark.slow
@pytest.mark.parametrize("turns", [1, 40])
def test_stacks_are_bootstrapped_and_carried_by_loops(turns):
    def layer(x, _):
        return jnp.tanh(x @ u(12, 12) / 4 + u(12)), None

    def model(x):
        return lax.scan(layer, layer(layer(x, None)[0], None)[0], length=turns)[0]

    params = fhe.Parameters(slots=64, depth=6, bootstrap=True, insecure=True)
    program, wanted = fitted(model, (12, 12), params, atol=1e-2)
    eqns = program.compilation.schedule.jaxpr.eqns
    assert any(eqn.primitive is slots.bootstrap_p and eqn.outvars[0].aval.ndim == 2 for eqn in eqns)
    assert (turns > 1) == any(eqn.primitive is slots.carry_p and eqn.params["tiling"] for eqn in eqns)
    assert worst(run_encrypted(program, u(12, 12)), wanted) <= program.estimated_error


def test_an_array_in_a_tiling_goes_on_to_other_functions():
    program, (clear,) = compiled(*PROGRAMS["matrix"])
    owner, io = client(PARAMS, 0), program.interface
    x = owner.encrypt(clear, io.inputs[0].replace(level=3))
    assert x.layout.tiling is not None and worst(owner.decrypt(x), clear) < 1e-8
    y = fhe.jit(lambda x: x[1:3].T * 0.5)(x, keys=owner.evaluation_keys("any"))
    assert y.layout.tiling is None and worst(owner.decrypt(y), clear[1:3].T * 0.5) < 1e-7
    with pytest.raises(fhe.errors.MismatchError, match="row-major"):
        fhe.to_slots(x)


def test_new_weights_fit_an_interface_with_tilings():
    program, (clear,) = compiled(*PROGRAMS["matrix"])
    with by_axes():
        other = fhe.jit(lambda x: x @ u(24, 40, seed=1).astype(np.float32)).compile(
            interface=program.interface
        )
    assert other.interface.inputs == program.interface.inputs
    assert worst(other.simulate(clear), clear @ u(24, 40, seed=1)) < 1e-6


@pytest.mark.parametrize("function", [lambda y, z: y + z, lambda y, z: z - y])
def test_a_tiled_result_with_no_level_left_meets_a_fresh_array(function):
    layout = Layout.of(Tiling((100, 50), ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2))))
    spent = fhe.Encrypted((100, 50), range=UNIT, params=PARAMS, level=0, layout=layout)
    program = fhe.jit(function).compile(spent, fhe.Encrypted((100, 50), range=UNIT, params=PARAMS, level=7))
    y, z = u(100, 50), u(100, 50, seed=1)
    assert (
        program.interface.outputs.layout == layout and worst(program.simulate(y, z), function(y, z)) < 1e-12
    )


def test_one_sample_of_a_large_program_has_as_many_draws_of_noise_as_three():
    x, params = u(1 << 17), fhe.preset("slots8192_scale40_depth7")
    f, spec = fhe.jit(lambda x: jnp.mean(x * x), params=params), fhe.Encrypted(x.shape)
    one, three = (f.compile(spec, calibrate=[x] * count).estimated_error for count in (1, 3))
    assert one == pytest.approx(three, rel=1e-6)  # fewer samples widen the sizes that float64 rounds


@pytest.mark.parametrize("rest", [lambda x: x @ u(12, 12), lambda x: u(8, 12)])
def test_what_is_multiplied_by_zero_is_not_computed(rest):
    program, (x,) = compiled(lambda x: (jnp.floor(x) @ u(12, 12)) * 0 + rest(x), (8, 12))
    assert worst(run_encrypted(program, x), rest(x)) <= program.estimated_error < 1e-6


@pytest.mark.slow
def test_maps_share_more_keys_where_theirs_would_be_many(monkeypatch):
    def keys():
        weights = u(1024, 256), u(256, 64), u(64, 512)
        function = fhe.jit(lambda x: ((x @ weights[0]) ** 2 @ weights[1]) ** 2 @ weights[2])
        return function.compile(fhe.Encrypted((32, 1024), range=(-0.01, 0.01))).interface.keys.nbytes

    monkeypatch.setattr(bsgs, "_USUAL_KEYS", (usual := keys()) - 1)
    assert keys() < usual
