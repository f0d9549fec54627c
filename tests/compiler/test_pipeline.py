"""Pipelines, the passes' options, and users' own passes and rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import fhejax as fhe
from fhejax import ckks, compiler
from fhejax.compiler import slots
from fhejax.compiler.passes import inline
from tests.support import DEEP, TINY, UNIT, all_keys, client, run_encrypted, simulated, uniform, worst

DEFAULT = compiler.default_pipeline()
SPEC = fhe.Encrypted(16, range=UNIT)
TOP = SPEC.replace(params=TINY, level=3)
W = uniform(16, 16)


def names(compilation):
    return [eqn.primitive.name for eqn in compilation.jaxpr.eqns]


def model(x):
    return (W @ x) ** 2


def test_editing_a_pipeline_leaves_it_alone():
    def mine(compilation):
        return compilation

    at = DEFAULT.names.index("pack")
    assert DEFAULT.before("pack", mine).names[at : at + 2] == ("mine", "pack")
    assert DEFAULT.after("pack", ("named", mine), compiler.cse).names[at : at + 3] == (
        "pack",
        "named",
        "cse_2",
    )
    assert DEFAULT.replace("pack", mine).passes[at] == ("pack", mine)
    assert "pack" not in DEFAULT.replace("pack").names
    assert compiler.default_pipeline() == DEFAULT
    with pytest.raises(fhe.Error, match=r"no pass 'packing'.*pack"):
        DEFAULT.replace("packing")
    with pytest.raises(fhe.Error, match=r"Bsgs\(\)"):
        DEFAULT.replace("bsgs", compiler.Bsgs)


def test_a_run_leaves_its_input_unchanged_and_reports():
    def scribble(compilation):
        compilation.workspace["seen"] = True
        return compilation

    traced = fhe.jit(model, params=TINY).trace(SPEC)
    before = str(traced), dict(traced.materials)
    done = DEFAULT.before("inline", scribble).run(traced)
    assert (str(traced), traced.materials.keys(), traced.workspace, traced.reports) == (
        before[0],
        before[1].keys(),
        {},
        (),
    )
    assert done.workspace["seen"] and tuple(done.stages) == ("scribble", *DEFAULT.names)
    reports = {report.name: report for report in done.reports}
    assert (
        reports["fuse"].matched,
        reports["fuse"].transformed,
        reports["fuse"].inserted,
        reports["fuse"].removed,
    ) == (3, 3, 1, 4)
    assert "16 diagonals" in reports["bsgs"].decisions[0] and reports["hoist"].matched == 0


@pytest.mark.parametrize("last", DEFAULT.names)
def test_a_pipeline_may_stop_anywhere_and_go_on(last):
    partial = DEFAULT.until(last).run(fhe.jit(model, params=TINY).trace(SPEC))
    assert worst(fhe.Program(partial).simulate(W[0]), model(W[0])) < 1e-5
    assert fhe.jit(partial).counts == fhe.jit(model, params=TINY).compile(SPEC).counts


def test_a_broken_pass_is_named():
    def forgetful(compilation):
        return compilation.replace(jaxpr=compilation.jaxpr.replace(eqns=compilation.jaxpr.eqns[1:]))

    with pytest.raises(fhe.Error, match=r'"forgetful" left a malformed program:\n.*not defined'):
        fhe.jit(model, pipeline=DEFAULT.after("pack", forgetful)).compile(SPEC)
    with pytest.raises(fhe.Error, match="returned NoneType"):
        fhe.jit(model, pipeline=DEFAULT.after("pack", lambda compilation: None)).compile(SPEC)


@pytest.mark.parametrize("missing", ["rescale", "parameters", "levels", "scales", "lower", "pack"])
def test_a_missing_pass_is_an_error_and_no_wrong_number(missing):
    with pytest.raises(fhe.Error):
        run_encrypted(fhe.jit(lambda x: x**3, pipeline=DEFAULT.replace(missing)).compile(SPEC), W[0])


@pytest.mark.parametrize(
    "optional", ["inline", "fold", "dead_code", "relinearize", "cse", "ranges", "bsgs", "hoist", "fuse"]
)
def test_optional_passes_can_go(optional):
    simulated(model, 16, pipeline=DEFAULT.replace(optional))


def sum_of_products(xs, ys):
    return sum(x * y for x, y in zip(xs, ys, strict=True))


@pytest.mark.parametrize(
    ("changes", "relinearizations", "rescales"),
    [
        ({}, 1, 1),
        ({"relinearize": compiler.Relinearize(eager=True)}, 16, 1),
        ({"rescale": compiler.Rescale(eager=True)}, 1, 1),
        ({"relinearize": compiler.Relinearize(eager=True), "rescale": compiler.Rescale(eager=True)}, 16, 16),
    ],
)
def test_late_and_eager_placement(changes, relinearizations, rescales):
    pipeline = DEFAULT
    for name, step in changes.items():
        pipeline = pipeline.replace(name, step)
    program = fhe.jit(sum_of_products, params=DEEP, pipeline=pipeline).compile([SPEC] * 16, [SPEC] * 16)
    assert (program.counts["relinearize"], program.counts["rescale"]) == (relinearizations, rescales)
    assert compiler.check_mathematics(program.compilation) == []


def test_rescales_cross_rotations_on_request():
    def function(x):
        return jnp.roll(x * x, 1) + jnp.roll(x * (x + 1), 2)

    crossing = DEFAULT.replace("rescale", compiler.Rescale(cross_rotations=True))
    assert [simulated(function, 16, pipeline=p).counts["rescale"] for p in (DEFAULT, crossing)] == [2, 1]


def test_common_subexpressions_and_hoisting():
    program = simulated(
        lambda x: (x * x + 1, x * x + 2, jnp.roll(x, 1), jnp.roll(x, 2), jnp.roll(x, 1) * x), 16
    )
    assert (program.counts["multiply"], program.counts["rotate"]) == (2, 2)
    assert names(program.compilation).count("ckks_rotate") == 1


def test_a_budget_of_key_bytes():
    free = fhe.jit(lambda x: W @ x).compile(TOP)
    budget = free.interface.keys.nbytes // 2
    pipeline = DEFAULT.replace("bsgs", compiler.Bsgs(max_key_bytes=budget))
    tight = fhe.jit(lambda x: W @ x, pipeline=pipeline).compile(TOP)
    assert tight.interface.keys.nbytes <= budget
    assert worst(run_encrypted(tight, W[0]), W @ W[0]) < 1e-6
    simulated(lambda x, w: w @ x, 16, fhe.Public((5, 16), range=UNIT), pipeline=pipeline, params=TINY)
    with pytest.raises(fhe.Error, match=r"the least.* is \d+ bytes"):
        fhe.jit(lambda x: W @ x, pipeline=DEFAULT.replace("bsgs", compiler.Bsgs(max_key_bytes=1))).compile(
            TOP
        )


def by_hand(x, keys):
    twice = ckks.to_ntt(ckks.add(ckks.to_coefficients(x), ckks.to_coefficients(ckks.rotate(x, 1, keys))))
    return ckks.rescale(ckks.relinearize(ckks.multiply(twice, ckks.rotate(x, 2, keys)), keys))


def test_passes_leave_hand_written_code_bit_exact():
    x, keys = client(TINY, 0).encrypt_slots(uniform(64)), all_keys(0)
    program = fhe.jit(by_hand).compile(x)
    assert [name for name in names(program.compilation) if name not in ("argument", "material", "key")] == [
        "ckks_rotate",
        "ckks_add",
        "ckks_multiply_relinearize",
    ]
    assert np.array_equal(program(x, keys=keys).data, by_hand(x, keys).data)


def test_lowering_to_the_ring_keeps_bits_and_counts():
    x, keys = client(TINY, 0).encrypt_slots(uniform(64)), all_keys(0)

    def function(x, keys):
        return ckks.rotate(x, 1, keys)

    lowered = fhe.jit(function, pipeline=DEFAULT.replace("to_ring", compiler.ToRing())).compile(x)
    assert not [name for name in names(lowered.compilation) if name.startswith("ckks_")]
    assert "key_product" in names(lowered.compilation) and lowered.counts["rotate"] == 1
    assert np.array_equal(lowered(x, keys=keys).data, function(x, keys).data)


def test_a_users_lowering():
    def negated_sum(x, y, *, basis, subtract):
        return fhe.ring.add(x, fhe.ring.negate(y, basis=basis) if subtract else y, basis=basis)

    compiler.register_lowering("ckks_add", negated_sum)
    try:
        program = fhe.jit(lambda x, y: x - y).compile(TOP, TOP)
    finally:
        compiler.register_lowering("ckks_add", None)
    assert "ckks_add" not in names(program.compilation)
    assert worst(run_encrypted(program, W[0], W[1]), W[0] - W[1]) < 1e-8


def test_a_users_pass_on_slots():
    def doubled(rewriter, eqn, x, y):
        rewriter.note("doubled a product")
        return slots.bind(slots.times_p, rewriter.keep(eqn, x, y), factor=2)

    pipeline = DEFAULT.after("pack", ("double", lambda c: compiler.rewrite(c, {slots.multiply_p: doubled})))
    program = simulated(jnp.square, 16, reference=lambda x: 2 * x * x, pipeline=pipeline)
    assert str(program.reports[7]).startswith(
        "double: matched 1, transformed 1, inserted 1, removed 0\n  doubled"
    )


shift_p = Primitive("shift")
shift_p.def_abstract_eval(lambda x, by: x)


def test_unknown_primitives_survive_until_they_get_a_rule(monkeypatch):
    monkeypatch.setattr(inline, "_expansions", {})
    function = fhe.jit(lambda x: shift_p.bind(x * x, by=2.0) * x, params=TINY)
    traced = function.trace(SPEC)
    done = DEFAULT.run(traced)
    assert compiler.check_structure(done) == compiler.check_mathematics(done) == []
    assert "`shift`" in compiler.check_semantics(traced)[0] and "`shift`" in compiler.check_semantics(done)[0]
    assert "register_rule" in compiler.check_execution(done)[0]
    with pytest.raises(fhe.Error, match="`shift`"):
        run_encrypted(fhe.Program(done), W[0])
    compiler.register_rule(shift_p, lambda x, by: x + by)
    assert compiler.check_semantics(traced) == []
    assert worst(function.compile(SPEC).simulate(W[0]), (W[0] ** 2 + 2) * W[0]) < 1e-12


def test_each_check_lists_what_is_missing():
    program = fhe.jit(model, params=TINY).compile(SPEC)
    stages, final = program.stages, program.compilation
    assert "not been packed" in compiler.check_mathematics(stages["fold"])[0]
    assert "no level" in compiler.check_mathematics(stages["pack"])[0]
    assert "no scale" in compiler.check_mathematics(stages["levels"])[0]
    assert "slots dialect" in compiler.check_execution(stages["scales"])[0]
    assert compiler.check_mathematics(final, all_keys(0)) == []
    assert (
        "relinearization key is missing"
        in compiler.check_mathematics(final, client(TINY, 0).evaluation_keys())[0]
    )
    assert all("is not bound" in line for line in compiler.check_execution(final.replace(materials={})))
    assert (
        "is read as"
        in compiler.check_structure(final.replace(materials=dict.fromkeys(final.materials, np.ones(7))))[0]
    )
    wrong = compiler.rewrite(
        stages["scales"], {slots.rescale_p: lambda r, eqn, x: r.keep(eqn, x, scale=2.0**41)}
    )
    assert "should have level" in compiler.check_mathematics(wrong)[0]
    with pytest.raises(fhe.Error, match="was assigned level"):
        compiler.lower(wrong)
    clear = fhe.jit(lambda x, w: x * shift_p.bind(w, by=1.0), params=TINY).compile(SPEC, fhe.Public(()))
    assert "has no implementation" in compiler.check_execution(clear.compilation)[0]


def test_one_function_mixes_every_level():
    @fhe.jit
    def mixed(x, w, keys):
        y = fhe.to_slots(x * x + jnp.sin(w))
        y = ckks.rotate(y, 1, keys)
        y = y.replace(data=fhe.ring.negate(y.data, basis=y.limbs))
        return fhe.from_slots(y, like=x) * x

    owner, x, w = client(TINY, 0), W[0], W[1]
    result = mixed(owner.encrypt(x), w, keys=all_keys(0))
    assert worst(owner.decrypt(result), -np.roll(x * x + np.sin(w), 1) * x) < 1e-6
    with pytest.raises(fhe.Error, match="cannot be simulated"):
        mixed.specializations[0].simulate(x, w)
    with pytest.raises(fhe.Error, match="asks for level 3"):
        fhe.jit(lambda x: fhe.to_slots(x * x, level=3)).compile(TOP)
    with pytest.raises(fhe.Error, match=r"outside fhe\.jit"):
        fhe.jit(jax.vmap(lambda x: fhe.to_slots(x).data)).compile(TOP)


def test_ciphertexts_that_cross_at_one_lower_level_meet():
    def product(x, y):
        return fhe.ckks.multiply(fhe.to_slots(x * x), fhe.to_slots(x * y))

    owner = client(TINY, 0)
    result = fhe.jit(product)(owner.encrypt(W[0]), owner.encrypt(W[1]), keys=all_keys(0))
    assert worst(owner.decrypt(result)[: len(W[0])], W[0] ** 3 * W[1]) < 1e-6


def test_stacks_below_the_top_level_cross_again_and_again():
    def added(x, y):
        return fhe.from_slots(ckks.add(fhe.to_slots(x), fhe.to_slots(y)), like=x)

    spec = fhe.Encrypted(128, params=TINY, level=2)
    assert fhe.jit(lambda x, y: added(added(x, y), y)).compile(spec, spec).interface.outputs.level == 2


def test_a_pass_that_adds_a_function_too_late_is_told_so():
    late = compiler.default_pipeline().after(
        "approximate", lambda c: compiler.rewrite(c, {"neg": lambda rewriter, eqn, x: jax.lax.sin(x)})
    )
    with pytest.raises(fhe.Error, match="`approximate` has not seen it"):
        fhe.jit(lambda x: -x, pipeline=late).compile(TOP)


def test_a_pass_cannot_change_its_input_in_place():
    def append(compilation):
        compilation.workspace["plan"]["steps"].append(2)
        return compilation

    def double(compilation):
        for array in compilation.materials.values():
            array *= 2

    traced = fhe.jit(model, params=TINY).trace(SPEC).replace(workspace={"plan": {"steps": [1]}})
    assert compiler.Pipeline([append]).run(traced).workspace == {"plan": {"steps": [1, 2]}}
    assert traced.workspace == {"plan": {"steps": [1]}}
    with pytest.raises(ValueError, match="read-only"):
        compiler.Pipeline([double]).run(traced)


def rewriting(name, rule):
    return DEFAULT.after("fold", ("mine", lambda c: compiler.rewrite(c, {name: rule})))


def test_a_material_keeps_the_numbers_that_it_was_given():
    buffer = np.zeros(16)

    def invert(rewriter, eqn, x, y):
        buffer[:] = 1 / rewriter.constant(y)
        return x * rewriter.material("inverse", buffer)

    simulated(lambda x: (x / 2.0, x / 5.0), 16, pipeline=rewriting("div", invert))
    traced = fhe.jit(model, params=TINY).trace(SPEC)
    (weights,) = (np.eye(16, dtype=array.dtype) for array in traced.materials.values())
    rebound = traced.replace(materials=dict.fromkeys(traced.materials, weights))
    weights *= 3
    assert worst(fhe.jit(rebound).simulate(W[0]), W[0] ** 2) < 1e-6


def test_a_program_compiles_without_its_materials_and_binds_them_later():
    traced = fhe.jit(model, params=TINY).trace(SPEC)
    done = DEFAULT.run(traced.replace(materials={}))
    assert compiler.check_execution(done) == [
        f"the material {name!r} is not bound" for name in traced.materials
    ]
    program = fhe.jit(done.replace(materials={**done.materials, **traced.materials}))
    assert worst(run_encrypted(program, W[0]), model(W[0])) < 1e-5


def test_other_weights_void_the_old_simulation_and_estimate():
    program = fhe.jit(model, params=TINY).compile(SPEC)
    final = program.compilation
    same = fhe.jit(final.replace(materials={name: x.copy() for name, x in final.materials.items()}))
    assert same.estimated_error == program.estimated_error
    changed = fhe.jit(final.replace(materials={name: x[::-1] for name, x in final.materials.items()}))
    assert changed.estimated_error is None
    with pytest.raises(fhe.Error, match="cannot be simulated"):
        changed.simulate(W[0])
    cut = final.replace(materials={name: x[:1] for name, x in final.materials.items()})
    assert "is read as" in compiler.check_execution(cut)[0]


def test_going_on_skips_no_pass_silently():
    program = fhe.jit(model, params=TINY).compile(SPEC)
    assert fhe.jit(compiler.Pipeline([compiler.cse]).run(program.stages["fold"])).counts == program.counts
    for late in (program, program.stages["pack"]):
        with pytest.raises(fhe.Error, match='"mine" would never run'):
            fhe.jit(late, pipeline=rewriting("mul", lambda *_: NotImplemented))
    with pytest.raises(fhe.Error, match="runs no more passes"):
        fhe.jit(program, pipeline=DEFAULT.after("select_kernels", compiler.cse))
    assert compiler.check_structure(program) == compiler.check_execution(program) == []


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda c: rewriting("mul", lambda r, eqn, x, y: None).run(c), "`mul` returned NoneType"),
        (lambda c: rewriting("mul", lambda r, eqn, x, y: [x]).run(c), "`mul` returned list"),
        (lambda c: rewriting("mul", lambda r, eqn, x, y: x[:4]).run(c), r'"mine" left.*\n.*float32\[4\]'),
        (lambda c: rewriting("mul", lambda r, eqn, x, y: r.material("w", "text")).run(c), "'w' is no plain"),
        (lambda c: compiler.rewrite(c, [model]), "takes a dict"),
        (lambda c: compiler.check_semantics(model), "f.trace"),
        (lambda c: compiler.check_mathematics(c, client(TINY, 0)), "evaluation_keys"),
        (lambda c: compiler.Pipeline(compiler.cse), "list of passes"),
        (lambda c: DEFAULT.run(c.replace(outputs=())), "before any pass"),
        (lambda c: fhe.kernels.register("ckks_ad", "mine"), "ckks_add"),
        (lambda c: fhe.kernels.register("ckks_add", model), "a function"),
        (lambda c: compiler.register_lowering("ckks_add", "xla"), "a function"),
        (lambda c: compiler.SelectKernels({"ckks_add": ["xla"]}), "is a name"),
    ],
)
def test_a_mistake_in_extending_the_compiler_names_its_cure(mistake, message):
    with pytest.raises(fhe.Error, match=message):
        mistake(fhe.jit(lambda x: x * x, params=TINY).trace(SPEC))


def test_edits_that_contradict_the_rest_of_a_text_are_found():
    function = fhe.jit(lambda x: jnp.roll(x, 1), params=TINY)
    with pytest.raises(fhe.Error, match=r"line \d+.*a result is encrypted"):
        compiler.from_text(str(function.trace(SPEC)).replace("output Encrypted", "output Public"))
    final = function.compile(SPEC).compilation
    edited = compiler.from_text(str(final).replace("step=1", "step=2"), final.materials)
    assert "Galois element" in compiler.check_mathematics(edited)[0]


def test_cse_merges_copies_whose_results_are_read_in_part():
    def halves(x, w):
        return x * jax.lax.split(w, (8, 8))[0] + jax.lax.split(w, (8, 8))[1]

    traced = fhe.jit(halves, params=TINY).trace(fhe.Encrypted(8, range=UNIT), fhe.Public(16, range=UNIT))
    merged = compiler.Pipeline([compiler.cse]).run(traced)
    assert (
        [eqn.primitive.name for eqn in merged.jaxpr.eqns].count("split")
        == merged.reports[-1].transformed
        == 1
    )
    assert worst(fhe.jit(merged).simulate(uniform(8), uniform(16)), halves(uniform(8), uniform(16))) < 1e-6
