"""The product of raised digits and a switching key.

The batch is the fastest axis of the grid, so all its items read a tile of a key while that is in the cache.
"""

import triton
import triton.language as tl

from fhejax.kernels.triton.addressing import (
    JOB,
    destinations,
    fields,
    locate,
    pick,
    tile_start,
    twiddles,
)
from fhejax.kernels.triton.arithmetic import (
    FOLD,
    fold,
    from_bits,
    from_residue,
    load_modulus,
    product,
    rarely,
    reduce_all,
    settle,
    to_residue,
    zeros,
)
from fhejax.kernels.triton.butterflies import forward_row_stages
from fhejax.kernels.triton.memory import load_operands, load_words, prefetch, scatter_words


@triton.jit
def _load_residues(first: tl.tensor, modulus: tl.tuple, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    return [from_residue(word, modulus) for word in load_operands(first, COUNT, STEP, False)]


@triton.jit
def _add_products(sums: tl.tuple, xs: tl.tuple, words: tl.tuple, modulus: tl.tuple) -> tl.tuple:
    """sums + xs * residues. For xs within 1, each sum grows by at most 0.75."""
    updated: tl.tuple = ()
    for j in tl.static_range(len(xs)):
        updated += (sums[j] + product(from_residue(words[j], modulus), xs[j], modulus),)
    return updated


@triton.jit
def _add(sums: tl.tuple, xs: tl.tuple) -> tl.tuple:
    updated: tl.tuple = ()
    for j in tl.static_range(len(xs)):
        updated += (sums[j] + xs[j],)
    return updated


@triton.jit
def _tensor_product(
    x: tl.tensor,
    y: tl.tensor,
    component: tl.tensor,
    factor: tl.tensor,
    modulus: tl.tuple,
    COUNT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """The first two components of x * y times `factor`, still to be settled, and the third, settled."""
    x0, y0 = _load_residues(x, modulus, COUNT, STEP), _load_residues(y, modulus, COUNT, STEP)
    x1 = _load_residues(x + component, modulus, COUNT, STEP)
    y1 = _load_residues(y + component, modulus, COUNT, STEP)
    firsts: tl.tuple = ()
    seconds: tl.tuple = ()
    thirds: tl.tuple = ()
    for j in tl.static_range(COUNT):
        middle = product(x0[j], y1[j], modulus) + product(x1[j], y0[j], modulus)
        firsts += (product(product(x0[j], y0[j], modulus), factor, modulus),)
        seconds += (product(middle, factor, modulus),)
        thirds += (settle(product(x1[j], y1[j], modulus), modulus),)
    return firsts, seconds, thirds


@triton.jit
def _term(
    i: tl.tensor, digits: tl.tensor, remainders: tl.tensor, raised: tl.tensor, limbs: tl.tensor,
    kept: tl.tensor, n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The limb of term i: the `raised` digits, and then the remainders."""
    digit = digits + (i * limbs).to(tl.int64) * n
    return tl.where(i < raised, digit, remainders + ((i - raised) * kept).to(tl.int64) * n)


@triton.jit
def key_products(
    plan: tl.tensor, tables: tl.tensor, digits: tl.tensor, remainders: tl.tensor, x: tl.tensor, y: tl.tensor,
    elements: tl.tensor,
    k0: tl.tensor, k1: tl.tensor, k2: tl.tensor, k3: tl.tensor, k4: tl.tensor, k5: tl.tensor, k6: tl.tensor,
    k7: tl.tensor, k8: tl.tensor, k9: tl.tensor, k10: tl.tensor, k11: tl.tensor, k12: tl.tensor,
    k13: tl.tensor, k14: tl.tensor, k15: tl.tensor, target: tl.tensor,
    FLOAT: tl.constexpr, THREADS: tl.constexpr, COUNT: tl.constexpr, TRANSFORM: tl.constexpr,
    TENSOR: tl.constexpr, ALONE: tl.constexpr, ITEMS: tl.constexpr,
) -> None:  # fmt: skip
    """One limb of sigma(factor * addends + the sum over d of digits[d] * key[d]). Grid: items, tiles, jobs.

    The addends are the first components of x, none to two. A limb that belongs to digit `own` reads that
    digit from component `addends` of x, since raising would return it unchanged, and its other digits close the
    gap. With TENSOR, x * y stands for x. With TRANSFORM, the digits still need their second forward pass, as do the
    `remainders` that a job may add, one to each component. The sums are multiplied by `last_factor`: with
    the remainders, that is a division. ALONE says that the batch has one item. A program's warps take ITEMS
    items, and share the key through L1. Each key is an argument, because stacking them would copy them, and
    for that reason the last slots may be further targets. `ready` digits are residues even with TRANSFORM.
    """
    LANES: tl.constexpr = THREADS // ITEMS
    STEP: tl.constexpr = 16 if TRANSFORM else LANES
    job, item = plan + tl.program_id(2) * JOB, tl.program_id(0)
    modulus, n = load_modulus(job, FLOAT), tl.num_programs(1) * (COUNT * LANES)
    if ITEMS == 1:
        start = tile_start(tl.program_id(1), THREADS, COUNT, STEP)
    else:
        item = item * ITEMS + tl.arange(0, THREADS) // LANES
        start = tl.program_id(1) * (COUNT * LANES) + tl.arange(0, THREADS) % LANES
    words = fields(job, 20)
    key_at, digits_at, remainders_at, x_at, y_at, element_at, target_at, factor, last_factor = words[:9]
    sizes = [w.to(tl.int32) for w in words[9:]]
    slot, count, own, addends, divides, limbs, key_limbs, x_limbs, kept, ready, target_slot = sizes

    key = pick((k0, k1, k2, k3, k4, k5, k6, k7, k8, k9, k10, k11, k12, k13, k14, k15), slot)
    key, key_half = locate(key, key_at, item, n), key_limbs.to(tl.int64) * n
    x, component = locate(x, x_at, item, n) + start, x_limbs.to(tl.int64) * n
    has_own = (own < count).to(tl.int32)
    raised = count - has_own
    digits, remainders = locate(digits, digits_at, item, n), locate(remainders, remainders_at, item, n)
    if TRANSFORM:  # registers have no room to load ahead, so the cache does it, a line for each thread
        lines = (tl.program_id(1) * THREADS + tl.arange(0, THREADS)) * 16
        term = _term(0, digits, remainders, raised, limbs, kept, n)
        if raised + divides > 0:
            prefetch(term + lines)
        if has_own != 0:
            prefetch(key + 2 * own * key_half + lines)
            prefetch(key + (2 * own + 1) * key_half + lines)

    firsts, seconds = zeros(start, modulus, COUNT), zeros(start, modulus, COUNT)
    scale = from_bits(factor, modulus)
    if not TENSOR:
        if addends > 0:
            firsts = [product(v, scale, modulus) for v in _load_residues(x, modulus, COUNT, STEP)]
        if addends > 1:
            seconds = [
                product(v, scale, modulus) for v in _load_residues(x + component, modulus, COUNT, STEP)
            ]
    if has_own != 0:
        if TENSOR:
            y_first = locate(y, y_at, item, n) + start
            firsts, seconds, vs = _tensor_product(x, y_first, component, scale, modulus, COUNT, STEP)
        else:
            vs = _load_residues(x + addends * component, modulus, COUNT, STEP)
        own_key = key + 2 * own * key_half + start
        firsts = _add_products(firsts, vs, load_operands(own_key, COUNT, STEP, ALONE), modulus)
        seconds = _add_products(seconds, vs, load_operands(own_key + key_half, COUNT, STEP, ALONE), modulus)

    for i in tl.range(raised + 2 * divides, disable_licm=True):  # a sum holds at most 0.75 + FOLD * 0.75
        this_key = key + 2 * (i + (i >= own).to(tl.int32)) * key_half
        if TRANSFORM:
            halfway = load_words(term + start, COUNT, STEP, True)
            term = _term(i + 1, digits, remainders, raised, limbs, kept, n)
            if i < raised:
                prefetch(this_key + lines)
                prefetch(this_key + key_half + lines)
            if i + 1 < raised + 2 * divides:
                prefetch(term + lines)
            if i < ready * raised:
                rarely()
                xs = [from_residue(word, modulus) for word in halfway]
            else:
                xs = [from_bits(word, modulus) for word in halfway]
                xs = forward_row_stages(xs, twiddles(tables, job), n >> 8, start >> 8, modulus)
                xs = reduce_all(xs, modulus)
        else:
            digit = _term(i, digits, remainders, raised, limbs, kept, n)
            residues = load_operands(digit + start, COUNT, STEP, False)
            first_key = load_operands(this_key + start, COUNT, STEP, ALONE)
            second_key = load_operands(this_key + key_half + start, COUNT, STEP, ALONE)
            xs = [from_residue(word, modulus) for word in residues]
        if ((i + has_own) % FOLD == 0) & (i > 0):
            firsts, seconds = fold(firsts, modulus), fold(seconds, modulus)
        if not TRANSFORM or i < raised:
            if TRANSFORM:
                first_key = load_operands(this_key + start, COUNT, STEP, ALONE)
                second_key = load_operands(this_key + key_half + start, COUNT, STEP, ALONE)
            firsts = _add_products(firsts, xs, first_key, modulus)
            seconds = _add_products(seconds, xs, second_key, modulus)
        elif i == raised:
            firsts = _add(firsts, xs)
        else:
            seconds = _add(seconds, xs)

    indices = destinations(elements, element_at, item, start, n, COUNT, STEP)
    target = pick((target, k15, k14, k13, k12, k11, k10, k9), target_slot)
    target, scale = locate(target, target_at, item, n), from_bits(last_factor, modulus)
    scatter_words(target, indices, [to_residue(product(v, scale, modulus), modulus) for v in firsts])
    target += kept.to(tl.int64) * n
    scatter_words(target, indices, [to_residue(product(v, scale, modulus), modulus) for v in seconds])
